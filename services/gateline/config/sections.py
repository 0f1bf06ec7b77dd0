"""Loads the tables of `gateline.toml` into the settings classes, with inheritance and checks across keys."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_origin

from gateline.config.identity import check_identity
from gateline.config.oauth import check_oauth_tables
from gateline.config.validation import validate_config
from gateline.config.values import CALENDAR_PERIODS, ENGINES, build_value_parsers
from gateline.core.addresses import is_secure_url
from gateline.core.erasure import CleanupSchedule
from gateline.core.errors import ConfigError
from gateline.core.setting_keys import is_table_type, list_settings, resolve_type
from gateline.core.settings import (
    CLUSTER_DEFAULTS,
    UPSTREAM_PROTOCOLS,
    Cap,
    Config,
    KafkaSettings,
    McpSettings,
    MeterCaps,
    OpenApiSettings,
    PolicySettings,
    RegistryPath,
    RulesDirectory,
    TenantSettings,
    ToolsetSettings,
)
from gateline.core.topic_limits import check_topic_limits

Table = Mapping[str, Any]


_PROTOCOL_BY_TOOL_KEY = {"errors_have_no_effect": "mcp", "statuses": "openapi", "allow_slashes": "openapi"}
_KEYS_BY_MECHANISM = {
    "OAUTHBEARER": ("token_url", "token_file", "oauth_scope", "oauth_extensions"),
    "AWS_MSK_IAM": ("msk_cluster_arn", "aws_role_arn", "aws_profile"),
}
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_SECRET_HEADER_NAME = re.compile(r"(authorization|cookie|api[-_]?key|token|secret|password)$", re.IGNORECASE)


class _ConfigPathError(ConfigError):
    """An error at a dotted key path. Each enclosing table prepends its key as the error propagates."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)

    def __str__(self) -> str:
        return ": ".join(self.args)


def parse_config(mapping: Table, root: Path, *, check_files: bool = True) -> Config:
    """Build the settings from a parsed `gateline.toml`. Relative paths are resolved against `root`."""
    validate_config(mapping)
    if "kafka" in mapping and "embedded" in mapping:
        raise _ConfigPathError(
            "embedded", "has no effect beside [kafka]; remove it, and use kafka.partitions"
        )
    root, tables = Path(root).resolve(), dict(mapping)
    parser, policy = _SettingsParser(root, check_files), None
    # Later tables inherit from these two.
    if "policy" in tables:
        with _prefix_errors("policy"):
            policy = parser.policy_defaults = parser.parse_policy(tables.pop("policy"))
    with _prefix_errors("tenant_defaults"):
        parser.tenant_defaults = parser.parse_tenant(tables.pop("tenant_defaults", {}))
    fields = (CLUSTER_DEFAULTS if "kafka" in tables else {}) | parser.parse_fields(Config, tables)
    fields["tools"] = {name: replace(toolset, name=name) for name, toolset in fields.get("tools", {}).items()}
    config = Config(root=root, policy=policy, tenant_defaults=parser.tenant_defaults, **fields)
    if config.identity:
        check_identity(config.identity, config)
    check_oauth_tables(config)
    if config.kafka and config.kafka.topic_limits:
        check_topic_limits(config.kafka.topic_limits, CleanupSchedule(round(config.erasure_deadline * 1000)))
    return config


def parse_tenant(
    mapping: Table, defaults: TenantSettings, root: Path, policy: PolicySettings | None = None
) -> TenantSettings:
    """Parse one `[tenants.X]` table. Its policy table inherits from `policy`, the deployment's policy."""
    validate_config(mapping, TenantSettings.__name__)
    parser = _SettingsParser(Path(root).resolve(), check_files=True)
    parser.tenant_defaults, parser.policy_defaults = defaults, policy or PolicySettings()
    return parser.parse_tenant(mapping)


class _SettingsParser:
    """Converts values that match the schema to the types with which the settings are annotated."""

    def __init__(self, root: Path, check_files: bool) -> None:
        self.policy_defaults, self.tenant_defaults = PolicySettings(), TenantSettings()
        self._parsers: dict[object, Callable[[Any], Any]] = build_value_parsers(root, check_files) | {
            int: int,  # JSON Schema counts 1e6 as an integer.
            KafkaSettings: self._parse_kafka,
            MeterCaps: self._parse_caps,
            PolicySettings: self.parse_policy,
            TenantSettings: self.parse_tenant,
            ToolsetSettings: self._parse_toolset,
        }

    def parse_fields(self, table_type: Any, table: Table) -> dict[str, Any]:
        """Return the value of each field of `table_type` whose key is in `table`."""
        if check_table := _TABLE_CHECKS.get(table_type):
            check_table(table)
        fields = {}
        for setting in list_settings(table_type):
            parent = table
            for key in setting.path[:-1]:
                parent = parent.get(key, {})
            if setting.path[-1] in parent:
                with _prefix_errors(".".join(setting.path)):
                    fields[setting.field_name] = self._parse_value(
                        setting.annotation, parent[setting.path[-1]]
                    )
        return fields

    def parse_policy(self, table: Table) -> PolicySettings:
        inherited = self.tenant_defaults.policy or self.policy_defaults
        policy = replace(inherited, **self.parse_fields(PolicySettings, table))
        if policy.path is None and policy.engine in ENGINES:
            with _prefix_errors("path"):
                return replace(policy, path=self._parsers[RulesDirectory]("policy"))
        return policy

    def parse_tenant(self, table: Table) -> TenantSettings:
        tenant = replace(self.tenant_defaults, **self.parse_fields(TenantSettings, table))
        # Merged by key, so that overriding one meter, role or value never removes the others.
        return replace(
            tenant,
            caps=self.tenant_defaults.caps | tenant.caps,
            roles=self.tenant_defaults.roles | tenant.roles,
            policy_data=self.tenant_defaults.policy_data | tenant.policy_data,
        )

    def _parse_kafka(self, table: Table) -> KafkaSettings:
        kafka = KafkaSettings(**self.parse_fields(KafkaSettings, table))
        return replace(kafka, logins="external") if _requires_external_logins(table) else kafka

    def _parse_caps(self, value: Table | list[Table]) -> Cap | list[Cap]:
        if isinstance(value, Mapping):
            return Cap(**self.parse_fields(Cap, value))
        caps = [Cap(**self.parse_fields(Cap, table)) for table in value]
        if len({(cap.per, cap.tz, cap.by) for cap in caps}) < len(caps):
            raise ConfigError("has two caps with the same per, tz and by; keep the one with the lower max")
        return caps

    def _parse_toolset(self, value: str | Table) -> ToolsetSettings:
        if isinstance(value, str):
            return ToolsetSettings(source=self._parsers[RegistryPath](value))
        return ToolsetSettings(**self.parse_fields(ToolsetSettings, value))

    def _parse_value(self, annotation: Any, value: Any) -> Any:
        base, alias, _ = resolve_type(annotation)
        if parse := self._parsers.get(alias) or self._parsers.get(base):
            return parse(value)
        if is_table_type(base):
            return base(**self.parse_fields(base, value))
        if get_origin(base) is dict:
            return dict(self._parse_entry(base, name, item) for name, item in value.items())
        if isinstance(value, list | tuple) and base is not Any:
            list_type = next(member for member in (base, *get_args(base)) if get_origin(member) is list)
            return [self._parse_value(get_args(list_type)[0], item) for item in value]
        return value

    def _parse_entry(self, dict_type: Any, name: str, value: Any) -> tuple[str, Any]:
        name_type, value_type = get_args(dict_type)
        with _prefix_errors(name):
            return self._parse_value(name_type, name), self._parse_value(value_type, value)


@contextmanager
def _prefix_errors(key: str) -> Iterator[None]:
    key = key if key.isprintable() else repr(key)
    try:
        yield
    except _ConfigPathError as path_error:
        raise _ConfigPathError(f"{key}.{path_error.args[0]}", path_error.args[1]) from None
    except ConfigError as error:
        raise _ConfigPathError(key, str(error)) from None


def _check_toolset(table: Table) -> None:
    if sum(key in table for key in ("source", *UPSTREAM_PROTOCOLS)) != 1:
        tables = " or ".join(UPSTREAM_PROTOCOLS)
        raise ConfigError(f'needs either source = "module:object" or an {tables} table, and not both')
    if "source" in table and "rules" in table:
        raise _ConfigPathError("rules", "apply only to imported tools; classify Python tools with @tool")
    for protocol in table.keys() & UPSTREAM_PROTOCOLS:
        tool_tables = {f"rules[{index}]": rule for index, rule in enumerate(table.get("rules", ()))}
        tool_tables |= {
            f"{protocol}.tools.{name}": keys for name, keys in table[protocol].get("tools", {}).items()
        }
        for path, keys in tool_tables.items():
            for key in keys:
                if (required_protocol := _PROTOCOL_BY_TOOL_KEY.get(key, protocol)) != protocol:
                    raise _ConfigPathError(f"{path}.{key}", f"applies only to an {required_protocol} toolset")


def _check_mcp(table: Table) -> None:
    if ("command" in table) == ("url" in table):
        raise ConfigError('needs either command = ["program", "argument"] or a url, and not both')
    for required_key, keys in (
        ("command", ("pass_env", "log_stderr")),
        ("url", ("token_env", "token_file", "headers", "ca_file")),
    ):
        for key in keys:
            if key in table and required_key not in table:
                raise _ConfigPathError(key, f"has no effect without {required_key}; remove it")
    _check_credentials(table, "url")


def _check_openapi(table: Table) -> None:
    if "://" in table["spec"]:
        raise _ConfigPathError("spec", "must be a file; download the description, and commit it")
    _check_credentials(table, "base_url")


def _check_credentials(table: Table, url_key: str) -> None:
    """Check the keys of an `UpstreamSettings` whose address is `table[url_key]`."""
    token_keys = [key for key in ("token_env", "token_file") if key in table]
    if len(token_keys) > 1:
        raise _ConfigPathError("token_file", "cannot be used beside token_env; remove one of them")
    headers = table.get("headers", {})
    for name, value in headers.items():
        with _prefix_errors("headers"), _prefix_errors(name):
            _check_header(name, value, has_token=bool(token_keys))
    has_secret = token_keys or not all(isinstance(value, str) for value in headers.values())
    if has_secret and url_key in table and not is_secure_url(table[url_key]):
        raise _ConfigPathError(url_key, "would carry the token unencrypted; use https")


def _check_header(name: str, value: str | Table, *, has_token: bool) -> None:
    if not _HEADER_NAME.fullmatch(name):
        raise ConfigError("is not the name of an HTTP header")
    if name.lower() in ("host", "content-length", "transfer-encoding", "connection"):
        raise ConfigError("is set by the HTTP client; remove it")
    if name.lower() == "authorization" and has_token:
        raise ConfigError("would replace the token; remove one of them")
    if not isinstance(value, str):
        if len(value) != 1:
            raise ConfigError('needs either env = "VARIABLE" or file = "path", and not both')
    elif _SECRET_HEADER_NAME.search(name):
        raise ConfigError('secrets stay out of this file; write { env = "VARIABLE" } or { file = "path" }')
    elif not (value.isascii() and value.isprintable()):
        raise ConfigError("must have only printable ASCII characters")


def _check_cap(table: Table) -> None:
    if "tz" in table and table["per"] not in CALENDAR_PERIODS:
        raise _ConfigPathError(
            "tz", 'applies only to a calendar period; write per = "day", "week" or "month", or remove it'
        )


def _requires_external_logins(table: Table) -> bool:
    """Gateline can create only SCRAM logins, which these clusters' clients do not use."""
    return table.get("security_protocol") == "SSL" or table.get("sasl_mechanism") in _KEYS_BY_MECHANISM


def _check_kafka(table: Table) -> None:
    protocol = table.get("security_protocol", KafkaSettings.security_protocol)
    for layer, keys in (
        ("SSL", ("ca_file", "cert_file", "key_file")),
        ("SASL", ("username", "password_env", "password_file")),
    ):
        for key in keys:
            if key in table and layer not in protocol:
                raise _ConfigPathError(
                    key, f'has no effect without {layer}; set security_protocol = "SASL_SSL"'
                )
    if "key_file" in table and "cert_file" not in table:
        raise _ConfigPathError("cert_file", "missing; add the certificate that belongs to key_file")
    for mechanism, mechanism_keys in _KEYS_BY_MECHANISM.items():
        if table.get("sasl_mechanism") == mechanism and "SASL" not in protocol:
            raise _ConfigPathError(
                "sasl_mechanism", 'has no effect without SASL; set security_protocol = "SASL_SSL"'
            )
        for key in mechanism_keys:
            if key in table and table.get("sasl_mechanism") != mechanism:
                raise _ConfigPathError(key, f'has no effect without sasl_mechanism = "{mechanism}"')
    if table.get("sasl_mechanism") == "AWS_MSK_IAM" and "msk_cluster_arn" not in table:
        raise _ConfigPathError("msk_cluster_arn", "missing; AWS_MSK_IAM needs the cluster's ARN")
    for alternatives in (("password_env", "password_file", "token_file"), ("aws_role_arn", "aws_profile")):
        if len(present_keys := [key for key in alternatives if key in table]) > 1:
            raise _ConfigPathError(present_keys[1], f"would replace {present_keys[0]}; remove one of them")
    if "token_url" in table and not is_secure_url(table["token_url"]):
        raise _ConfigPathError("token_url", "must use https, unless it is on loopback")
    if _requires_external_logins(table) and table.get("logins") == "gateline":
        raise _ConfigPathError(
            "logins", 'Gateline can create only SCRAM logins, not certificates or tokens; use "external"'
        )
    if "principals" in table and not (_requires_external_logins(table) or table.get("logins") == "external"):
        raise _ConfigPathError("principals", 'has no effect without logins = "external"')


_TABLE_CHECKS: dict[type, Callable[[Table], None]] = {
    Cap: _check_cap,
    KafkaSettings: _check_kafka,
    McpSettings: _check_mcp,
    OpenApiSettings: _check_openapi,
    ToolsetSettings: _check_toolset,
}
