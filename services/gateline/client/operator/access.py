"""Issues and retires credentials and keys, and builds their Kafka principals."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import UNSET

from gateline.client.credentials import Credential, get_credential_path
from gateline.client.operator.change import ControlChange
from gateline.client.operator.differences import diff_approvers
from gateline.client.session import DIRECTORY_PARTITION
from gateline.config.kafka_login import get_login_path
from gateline.core import signing, tokens
from gateline.core.control import ApproverEntry, CredentialEntry, KeyEntry, TenantRules
from gateline.core.directory import CredentialLocation
from gateline.core.errors import ConfigError
from gateline.core.oncall_protocol import OnCallSecret
from gateline.core.operator_events import (
    ApproverAddedEvent,
    ApproverRemovedEvent,
    CredentialIssuedEvent,
    CredentialRetiredEvent,
    GrantKeyAddedEvent,
    GrantKeyRetiredEvent,
    HeadKeyAddedEvent,
    OperatorEvent,
)
from gateline.core.people import SIGN_IN_NAME
from gateline.core.pseudonyms import compute_pseudonym
from gateline.core.secret_entries import (
    ISSUER_SECRET_PREFIX,
    HarnessSecret,
    HeadSecret,
    IssuerSecret,
)
from gateline.core.settings import KAFKA_IDENTITY_KEYS, KafkaSettings, OpaSettings
from gateline.core.tenant_scopes import covers_tenant, is_prefix_scope, select_tenants
from gateline.stream.admin import Principal
from gateline.stream.topology import load_topology


def format_principal_name(credential_id: str, role: str, tenant: str | None, name: str) -> str:
    return f"{role}.{(tenant or name).removesuffix('*')}.{credential_id}"


def build_principal(change: ControlChange, credential_id: str, password: str | None = None) -> Principal:
    entry: CredentialEntry = change.get_entry("credentials", credential_id)
    role, tenant = entry["role"], entry["tenant"]
    name = format_principal_name(credential_id, role, tenant, entry["name"])
    if role == "oncall":
        return Principal(name, load_topology().get_role_permissions(role, "*"), password)
    if tenant is None:
        deployment = change.get_entry("settings", "deployment")
        stages = load_topology().get_stage_principals(
            deployment["toolsets"], deployment.get("removed_toolsets", ()), deployment.get("memory_toolset")
        )
        return Principal(name, stages[entry["name"]], password)
    return Principal(
        name,
        load_topology().get_role_permissions(role, tenant),
        password,
        _get_tenant_rules(change, tenant)["quota"],
    )


def _get_tenant_rules(change: ControlChange, scope: str) -> TenantRules:
    rules: TenantRules = (
        change.get_entry("settings", "deployment")["tenant_defaults"]
        if is_prefix_scope(scope)
        else change.get_entry("tenants", scope)
    )
    return rules


def _select_partition(change: ControlChange, scope: str, credential_id: str) -> int:
    """The partition that the credential writes. Any would do, since the reading stage routes by tenant."""
    if is_prefix_scope(scope):
        return int(int(credential_id, 16) % change.get_entry("settings", "deployment")["partitions"])
    return int(change.get_entry("tenants", scope)["partition"])


def group_credentials_by_holder(change: ControlChange) -> dict[tuple[str, str | None, str], list[str]]:
    """Return the ids of the active credentials, keyed by (role, tenant, name)."""
    ids_by_holder: dict[tuple[str, str | None, str], list[str]] = {}
    for credential_id in change.list_names("credentials"):
        entry = change.get_entry("credentials", credential_id)
        ids_by_holder.setdefault((entry["role"], entry["tenant"], entry["name"]), []).append(credential_id)
    return ids_by_holder


def load_operator_credential(home: Path, kafka: KafkaSettings, opa: OpaSettings | None) -> Credential:
    """Return the operator's credential from `home`, or a new one, with `kafka` and `opa`. Saves nothing."""
    if (path := get_credential_path(home, "operator")).exists():
        return replace(Credential.load(path), kafka=kafka, opa=opa)
    identity, key = (secrets.token_hex(8), secrets.token_urlsafe(32)), tokens.generate_secret_key()
    return Credential(
        "operator", "operator", None, *identity, kafka, key, opa, login_file=get_login_path(path)
    )


def refresh_connection_settings(
    credential: Credential, operator: Credential, change: ControlChange
) -> Credential:
    """Return `credential` with the current addresses and head keys, without the administrator's secrets."""
    cleared_fields: dict[str, Any] = dict.fromkeys(KAFKA_IDENTITY_KEYS)
    kafka = replace(operator.kafka, **cleared_fields)
    if kafka.uses_sasl and not kafka.has_external_logins:
        name = format_principal_name(credential.id, credential.role, credential.tenant, credential.name)
        mechanism = "SCRAM-SHA-256" if kafka.sasl_mechanism == "PLAIN" else kafka.sasl_mechanism
        kafka = replace(kafka, username=kafka.prefix + name, sasl_mechanism=mechanism)
    head_keys = [change.get_entry("head_keys", name)["public"] for name in change.list_names("head_keys")]
    return replace(
        credential,
        kafka=kafka,
        opa=operator.opa if (credential.role, credential.name) == ("stage", "policy") else None,
        head_keys=head_keys if credential.role == "auditor" else [],
    )


def issue_credential(
    change: ControlChange,
    operator: Credential,
    role: str,
    tenant: str | None,
    name: str,
    *,
    public_key: str | None = None,
    declared: bool = False,
    profiles: Sequence[str] = (),
) -> Credential:
    """Add a new credential to `change` and return it.

    For an approver with no `public_key`, a key pair is generated. Its secret key is stored only in the
    credential.
    """
    key = tokens.generate_secret_key() if role == "approver" and public_key is None else None
    public_key = tokens.derive_public_key(key) if key else public_key
    signer = None if public_key is None else tokens.compute_key_id(public_key)
    base_credential = Credential(
        role, name, tenant, secrets.token_hex(8), secrets.token_urlsafe(32), operator.kafka, key
    )
    credential = refresh_connection_settings(base_credential, operator, change)
    entry = CredentialEntry(
        role=role,
        tenant=tenant,
        name=name,
        declared=declared,
        fingerprint=credential.fingerprint,
        signer=signer,
    )
    if profiles:
        entry["profiles"] = list(profiles)
    change.put_entry("credentials", credential.id, entry)
    change.principals.append(
        build_principal(change, credential.id, signing.derive_broker_password(credential.secret))
    )
    change.issued_credentials.append(credential)
    change.report_lines.append(f"issue a credential to {_describe_holder(entry)}")
    if role == "oncall":
        oncall_secret = OnCallSecret(name=name, key=signing.derive_signing_key(credential.secret).hex())
        change.put_secret("oncall", credential.id, oncall_secret)
        change.journal_event(change.list_names("tenants"), _describe_issue(credential.id, entry))
    if tenant is None:
        return credential
    change.publish_json(
        DIRECTORY_PARTITION.topic,
        credential.fingerprint,
        CredentialLocation(partition=_select_partition(change, tenant, credential.id)),
    )
    change.journal_event(
        select_tenants(tenant, change.list_names("tenants")), _describe_issue(credential.id, entry)
    )
    signing_key = signing.derive_signing_key(credential.secret).hex()
    if role == "harness":
        change.put_secret("grant", credential.id, HarnessSecret(tenant=tenant, key=signing_key))
    if role == "issuer":
        grant_key = tokens.generate_secret_key()
        key_entry = KeyEntry(public=tokens.derive_public_key(grant_key), issuer=credential.id)
        change.put_entry("grant_keys", tokens.compute_key_id(key_entry["public"]), key_entry)
        secret = IssuerSecret(tenant=tenant, profiles=list(profiles), key=signing_key, grant_key=grant_key)
        if name == SIGN_IN_NAME:
            secret["sign_in"] = True
        change.put_secret("issuer", ISSUER_SECRET_PREFIX + credential.id, secret)
    if signer and public_key:
        if change.get_entry("approvers", signer):
            raise ConfigError("that public key is already in use: each approver needs a different key")
        pseudonym = compute_pseudonym(ensure_pseudonym_key(change, tenant), name)
        event = ApproverAddedEvent(
            approver=name, approver_pseudonym=pseudonym, signer=signer, public=public_key
        )
        approver = ApproverEntry(tenant=tenant, name=name, public=public_key)
        if name == SIGN_IN_NAME:
            approver["sign_in"] = event.sign_in = True
        _put_approver(change, tenant, signer, approver, event)
    return credential


def journal_covering_credentials(change: ControlChange, new_tenant: str) -> None:
    """Record in a new tenant's chain the credentials that cover it: by a prefix, or as on-call ones."""
    for credential_id, entry in change.control.credentials.items():
        if entry["role"] == "oncall" or (entry["tenant"] and covers_tenant(entry["tenant"], new_tenant)):
            change.journal_event([new_tenant], _describe_issue(credential_id, entry))


def _describe_issue(credential_id: str, entry: CredentialEntry) -> CredentialIssuedEvent:
    return CredentialIssuedEvent(
        credential=credential_id,
        role=entry["role"],
        name=entry["name"],
        profiles=entry.get("profiles", UNSET),
    )


def retire_credential(change: ControlChange, credential_id: str) -> None:
    entry: CredentialEntry = change.get_entry("credentials", credential_id)
    role, tenant, name = entry["role"], entry["tenant"], entry["name"]
    change.put_entry("credentials", credential_id, None)
    change.removed_principals.append(format_principal_name(credential_id, role, tenant, name))
    change.retired_credential_ids.append(credential_id)
    change.report_lines.append(f"retire credential {credential_id} of {_describe_holder(entry)}")
    if role == "oncall":
        change.put_secret("oncall", credential_id, None)
    tenants = select_tenants(tenant, change.list_names("tenants")) if tenant else change.list_names("tenants")
    change.journal_event(tenants, CredentialRetiredEvent(credential=credential_id, role=role, name=name))
    if tenant is None:
        return
    change.publish_json(DIRECTORY_PARTITION.topic, entry["fingerprint"], None)
    if role == "issuer":
        change.put_secret("issuer", ISSUER_SECRET_PREFIX + credential_id, None)
        for key_id, key_entry in change.control.grant_keys.items():
            if key_entry.get("issuer") == credential_id:  # This revokes the issuer's grants.
                change.put_entry("grant_keys", key_id, None)
                change.journal_event(tenants, GrantKeyRetiredEvent(signer=key_id))
    if role == "harness":
        change.put_secret("grant", credential_id, None)
    if entry["signer"]:
        event = ApproverRemovedEvent(approver=name, signer=entry["signer"])
        _put_approver(change, tenant, entry["signer"], None, event)


def ensure_pseudonym_key(change: ControlChange, tenant: str) -> str:
    """Return the tenant's key, creating it if it has none. `change` must be committed exclusively."""
    key: str = change.get_entry("pseudonym_keys", tenant) or secrets.token_hex(32)
    change.put_entry("pseudonym_keys", tenant, key)
    return key


def _put_approver(
    change: ControlChange, tenant: str, signer: str, entry: ApproverEntry | None, event: OperatorEvent
) -> None:
    previous_names = {
        key_id: approver["name"]
        for key_id in change.list_names("approvers")
        if (approver := change.get_entry("approvers", key_id))["tenant"] == tenant
    }
    names = previous_names | {signer: entry["name"] if entry else None}
    change.put_entry("approvers", signer, entry)
    differences = diff_approvers(
        tenant, sorted({*previous_names.values()}), sorted({*filter(None, names.values())})
    )
    change.report_differences(differences)
    change.journal_event([tenant], event, differences)


def add_grant_key(change: ControlChange, secret_key: str) -> str:
    public_key = tokens.derive_public_key(secret_key)
    key_id = tokens.compute_key_id(public_key)
    if change.get_entry("retired_keys", key_id):
        raise ConfigError("this operator's grant key has been retired: run `gateline keys rotate`")
    if change.put_entry("grant_keys", key_id, KeyEntry(public=public_key)):
        change.journal_event(
            change.list_names("tenants"), GrantKeyAddedEvent(signer=key_id, public=public_key)
        )
        change.report_lines.append("add the operator's grant key")
    return key_id


def add_head_key(change: ControlChange) -> str:
    secret_key = tokens.generate_secret_key()
    public_key = tokens.derive_public_key(secret_key)
    change.put_entry("head_keys", tokens.compute_key_id(public_key), KeyEntry(public=public_key))
    change.put_secret("audit", "head", HeadSecret(key=secret_key))
    change.journal_event(
        change.list_names("tenants"),
        HeadKeyAddedEvent(signer=tokens.compute_key_id(public_key), public=public_key),
    )
    return tokens.compute_key_id(public_key)


def _describe_holder(entry: CredentialEntry) -> str:
    holder = entry["role"] if entry["name"] == entry["role"] else f"{entry['role']} {entry['name']}"
    return f"{holder} of {entry['tenant']}" if entry["tenant"] else holder
