"""Computes what `gateline apply --print-acls` prints. It changes nothing, and needs no cluster."""

import json
from dataclasses import dataclass
from typing import Any

from gateline.client.operator import Operator, access, external_logins
from gateline.core.control import Control
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.settings import Config, KafkaSettings
from gateline.stream.kafka.acl_formats import build_iam_policy, format_acl_arguments, list_acls


@dataclass(frozen=True)
class AclReport:
    kafka: KafkaSettings
    principals: list[external_logins.ExternalPrincipal]
    warnings: list[str]
    is_complete: bool
    """False if the principals that were added at run time could not be read."""

    def to_json(self) -> dict[str, Any]:
        rows = []
        for principal in self.principals:
            acls = list_acls(principal.permissions, self.kafka.prefix)
            row: dict[str, Any] = {"name": principal.name, "principal": principal.provider_name}
            row |= {"quota": principal.quota, "acls": [acl._asdict() for acl in acls]}
            if self.kafka.msk_cluster_arn:
                row["iam_policy"] = build_iam_policy(acls, self.kafka.msk_cluster_arn)
            rows.append(row)
        return {"complete": self.is_complete, "principals": rows}

    def format_text(self) -> str:
        """Return one line of `kafka-acls.sh` arguments for each ACL, or IAM policies by principal."""
        if self.kafka.msk_cluster_arn:  # MSK ignores Kafka's ACLs for an IAM identity.
            policies = {row["principal"]: row["iam_policy"] for row in self.to_json()["principals"]}
            return json.dumps(policies, indent=2)
        return "\n".join(
            format_acl_arguments(principal.provider_name, acl)
            for principal in self.principals
            for acl in list_acls(principal.permissions, self.kafka.prefix)
        )


async def build_acl_report(config: Config) -> AclReport:
    if not (kafka := config.kafka) or not kafka.has_external_logins:
        raise ConfigError(
            '--print-acls needs logins = "external" under [kafka]. Otherwise `apply` creates the ACLs'
            " itself, and `apply --dry-run` lists them"
        )
    control, warnings = Control(), []
    try:
        credential = access.load_operator_credential(config.data_directory, kafka, None)
        async with Operator(credential, None) as operator:
            control = await operator.read_control()
    except (ConfigError, CredentialError, UnavailableError) as error:
        warnings.append(
            "these are only the principals of gateline.toml, without any that commands have added, because"
            f" the deployment could not be read. That is expected before the first `apply`. Cause: {error}"
        )
    principals = external_logins.list_principals(config, kafka, control)
    is_complete = not warnings
    warnings += external_logins.describe_unused_mappings(config, principals)
    return AclReport(kafka, principals, warnings, is_complete)
