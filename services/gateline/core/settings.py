"""The definition of `gateline.toml`: each field is a key, and `schemas/config.json` is generated from them.

The aliases name kinds of values. `config/values.py` has a parser for each kind that needs more than a schema.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Required, TypedDict

from gateline.core.caps import CalendarPeriod
from gateline.core.oauth_settings import OAuthSettings
from gateline.core.setting_keys import Key

_URL = "an http or https address with no login in it"
_URL_ORIGIN = r"^https?://[^\s/@?#]+"

type Duration = Annotated[
    float, Key("a length of time, or a number of seconds", "15m", file_type=str | float)
]
type Window = Annotated[
    float | CalendarPeriod, Key('a length of time, or "day", "week" or "month"', "24h", file_type=str | float)
]
type Amount = Annotated[str, Key("a decimal number of zero or more", "1000.50", file_type=str | float)]
type Flag = Annotated[bool, Key("true or false", True)]
type TimeZone = Annotated[str, Key("an IANA time zone", "Europe/London", minLength=1)]
type Engine = Annotated[str, Key('"opa", "rego", "cedar" or module:object', "opa", minLength=1)]
type RegistryPath = Annotated[str, Key("a ToolRegistry, as module:object", "tools:registry", minLength=1)]
type RulesDirectory = Annotated[Path, Key("the directory of the rules", "policy", file_type=str, minLength=1)]
type PemFile = Annotated[str, Key("the path of a PEM file", "ca.pem", minLength=1)]
type SecretFile = Annotated[
    str, Key("the path of a file that holds a secret", "/run/secrets/shop", minLength=1)
]
type ExistingPemFile = PemFile
type LoginFile = Annotated[str, Key("the path of a file", minLength=1)]
"""It exists only on the machines that use the login."""
type Variable = Annotated[str, Key("the name of an environment variable", pattern="^[A-Za-z_][A-Za-z0-9_]*$")]
type Secret = Variable
"""The file names an environment variable, and the setting holds its value."""
type BaseUrl = Annotated[str, Key(_URL, "https://opa:8181", pattern=_URL_ORIGIN + r"(/[^\s?#]*)?$")]
type Addresses = Annotated[
    str,
    Key(
        "host:port pairs, as a list or with commas between them",
        "kafka-1:9093,kafka-2:9093",
        file_type=str | list[Annotated[str, Key(example="kafka-1:9093")]],
        minItems=1,
    ),
]
type PolicyData = Annotated[dict[str, Any], Key("a table", {"refund_limit": 200})]
type SideEffectName = Literal["READ", "PROPOSE", "WRITE"]
type ApproverName = str
type CapabilityName = str
type LabelName = str
type MeterName = str
type RoleName = str
type TenantName = str
type ToolName = str
type ToolsetName = str
type TopicConfigName = str


type TopicConfigValues = Annotated[
    dict[TopicConfigName, Annotated[int, Key("a whole number", 14400000, minimum=0)]],
    Key("a table of topic settings, with their names in quotes"),
]


class TopicLimits(TypedDict, total=False):
    """What the provider allows in a topic's settings."""

    min: TopicConfigValues
    max: TopicConfigValues
    fixed: Annotated[
        list[TopicConfigName], Key("a list of topic settings", ["compression.type"], uniqueItems=True)
    ]
    """Settings that the provider does not let a client set."""


KAFKA_IDENTITY_KEYS = (
    *("username", "password", "password_file", "cert_file", "key_file"),
    *("token_file", "aws_role_arn", "aws_profile"),
)
"""The fields of `KafkaSettings` that identify one principal, so are never copied to another's credential."""


@dataclass(frozen=True)
class KafkaSettings:
    """Connection and authentication settings for a Kafka cluster."""

    bootstrap: Addresses
    security_protocol: Literal["SASL_SSL", "SASL_PLAINTEXT", "SSL", "PLAINTEXT"] = "SASL_SSL"
    sasl_mechanism: Literal["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN", "OAUTHBEARER", "AWS_MSK_IAM"] = (
        "SCRAM-SHA-256"
    )
    username: Annotated[str | None, Key("a user name or an OAuth client id", "admin", minLength=1)] = None
    password: Annotated[Secret | None, Key(example="KAFKA_PASSWORD", paths=["password_env"])] = field(
        default=None, repr=False
    )
    ca_file: ExistingPemFile | None = None
    cert_file: Annotated[LoginFile | None, Key("the path of a PEM file", "client.pem")] = None
    key_file: Annotated[LoginFile | None, Key("the path of a PEM file", "client.key")] = None
    prefix: Annotated[
        str,
        Key("up to 64 ASCII letters, digits or any of . _ -", "staging.", pattern="^[A-Za-z0-9._-]{0,64}$"),
    ] = ""
    """Prepended to every topic, group, transactional id and principal, so deployments can share a cluster."""
    logins: Literal["gateline", "external"] = "gateline"
    """Who creates the logins, ACLs and quotas."""
    password_file: Annotated[LoginFile | None, Key(example="/run/secrets/kafka")] = None
    token_file: Annotated[LoginFile | None, Key(example="/run/secrets/kafka-token")] = None
    token_url: Annotated[
        str | None, Key(_URL, "https://login.example/oauth2/token", pattern=_URL_ORIGIN + r"([/?][^\s#]*)?$")
    ] = None
    oauth_scope: Annotated[str | None, Key("scopes, with spaces between them", "kafka", minLength=1)] = None
    oauth_extensions: Annotated[
        str | None,
        Key(
            "name=value pairs, with commas between them",
            "logicalCluster=lkc-abc123,identityPoolId=pool-abcd",
            pattern=r"^[A-Za-z]+=[!-+\--~]+(,[A-Za-z]+=[!-+\--~]+)*$",
        ),
    ] = None
    msk_cluster_arn: Annotated[
        str | None,
        Key(
            "the ARN of an MSK cluster",
            "arn:aws:kafka:eu-west-1:111122223333:cluster/main/0a1b2c3d-1",
            pattern=r"^arn:[a-z-]+:kafka:[a-z0-9-]+:[0-9]{12}:cluster/[^/*]+/[^/*]+$",
        ),
    ] = None
    aws_role_arn: Annotated[
        str | None,
        Key(
            "the ARN of an IAM role", "arn:aws:iam::111122223333:role/gateline", pattern=r"^arn:\S+:role/\S+$"
        ),
    ] = None
    aws_profile: Annotated[str | None, Key("the name of an AWS profile", "gateline", minLength=1)] = None
    topic_limits: TopicLimits | None = field(default=None, hash=False)

    @property
    def has_external_logins(self) -> bool:
        return self.logins == "external"

    @property
    def uses_sasl(self) -> bool:
        return self.security_protocol.startswith("SASL")

    @property
    def uses_tokens(self) -> bool:
        return self.uses_sasl and self.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM")


@dataclass(frozen=True)
class OpaSettings:
    url: BaseUrl
    token: Annotated[Secret | None, Key(example="OPA_TOKEN", paths=["token_env"])] = field(
        default=None, repr=False
    )
    ca_file: ExistingPemFile | None = None


@dataclass(frozen=True)
class Cap:
    max: Amount
    per: Window
    """A sliding window in seconds, or a calendar period in `tz`."""
    tz: TimeZone = "UTC"
    by: Literal["agent", "on_behalf_of", "session"] | None = None


type MeterCaps = Annotated[
    Cap | list[Cap], Key("a table with max and per, or a list of up to 8 of them", minItems=1, maxItems=8)
]
type ApproverNames = Annotated[
    list[ApproverName], Key("a list of names, each once", ["alice", "bob"], uniqueItems=True)
]


@dataclass(frozen=True)
class PolicySettings:
    engine: Engine = "opa"
    path: RulesDirectory | None = None
    require_context: Annotated[
        list[str], Key("a list of context keys, each once", ["desk"], uniqueItems=True)
    ] = field(default_factory=list)
    check_reads: Annotated[
        list[ToolName] | bool,
        Key("true, false or a list of tools, each once", ["get_account"], uniqueItems=True),
    ] = False
    timeout: Duration = 2.0


@dataclass(frozen=True)
class TenantSettings:
    approvers: ApproverNames = field(default_factory=list)
    caps: dict[MeterName, MeterCaps] = field(default_factory=dict)
    policy: PolicySettings | None = None
    """Replaces the deployment's policy for this tenant."""
    quota: Annotated[int, Key("bytes a second, 1024 or more", 2**24, minimum=1024, maximum=2**40)] = 2**24
    """Bytes per second that each of the tenant's credentials may publish."""
    notification_urls: Annotated[
        list[
            Annotated[
                str, Key("an Apprise URL", "jsons://hooks.example.com/gateline", pattern=r"^\w+://\S+$")
            ]
        ],
        Key("a list of Apprise URLs", ["jsons://hooks.example.com/gateline"]),
    ] = field(default_factory=list, repr=False)
    notification_urls_env: Annotated[Variable | None, Key(example="ACME_NOTIFICATION_URLS")] = None
    """The variable holds further URLs, separated by whitespace. Only the views read it."""
    roles: dict[RoleName, ApproverNames] = field(default_factory=dict)
    """The approvers who hold each role that a decision may name."""
    policy_data: PolicyData = field(default_factory=dict)
    """The policy reads it as `input.tenant`."""
    retention: Annotated[Duration | None, Key(example="90d")] = None
    """How long after a call ends its content is erased."""


@dataclass(frozen=True)
class Profile:
    """A named set of grant settings."""

    capabilities: Annotated[
        list[CapabilityName],
        Key("a list of exact capabilities, each once", ["trade:paper_execute"], uniqueItems=True),
    ] = field(default_factory=list)
    ceiling: SideEffectName | None = None
    budget: dict[MeterName, Amount] = field(default_factory=dict)
    ttl: Duration | None = None
    approval_ttl: Duration | None = None


class RateLimitSettings(TypedDict, total=False):
    max: Required[Annotated[int, Key("a number of calls, 1 or more", 60, minimum=1)]]
    per: Required[Duration]
    by: Literal["agent", "on_behalf_of", "session"]


type HttpStatus = str
type StatusOutcomes = dict[HttpStatus, Literal["done", "not_done", "failed", "unknown"]]


class ToolTable(TypedDict, total=False):
    """The keys that classify an imported tool, in a rule or in the tool's own table.

    `idempotency_key` and `cost` are validated later, against the input schema that the upstream reports.
    """

    enabled: Annotated[Flag, Key(example=False)]
    side_effect: SideEffectName
    tier: Literal["Low", "Medium", "High", "Critical"]
    modes: Annotated[
        list[Literal["paper", "simulation"]],
        Key("a list of paper, simulation or both", ["paper", "simulation"], minItems=1, uniqueItems=True),
    ]
    idempotent: Flag
    errors_have_no_effect: Flag
    labels: Annotated[list[LabelName], Key("a list of up to 16 labels", ["private"], maxItems=16)]
    capability: Annotated[CapabilityName, Key("an exact capability", "files:write")]
    idempotency_key: Annotated[
        list[str], Key("a list of argument names, each once", ["order_id"], minItems=1, uniqueItems=True)
    ]
    cost: dict[
        str,
        Annotated[
            float | str | list[Any],
            Key("a number, an argument's name, context.NAME, resource.FIELD or a list", "amount"),
        ],
    ]
    resource_loader: Annotated[str, Key("module:function", "loaders:load_order", pattern=r"^[\w.]+:[\w.]+$")]
    lock: dict[str, Annotated[str, Key("an argument's name or resource.FIELD", "order_id")]]
    digest_excluded_fields: Annotated[list[str], Key("a list of the resource's fields", ["fetched_at"])]
    rate_limit: RateLimitSettings
    timeout: Duration
    idempotency_key_ttl: Duration
    reconciler: Annotated[str, Key("module:function", "reconcilers:find_refund", pattern=r"^[\w.]+:[\w.]+$")]
    max_delivery_delay: Duration
    subject: Annotated[str, Key("an argument's name or resource.FIELD", "customer_id")]
    retention: Annotated[Duration, Key(example="90d")]
    statuses: StatusOutcomes
    allow_slashes: Flag


class ImportedToolSettings(ToolTable, total=False):
    digest: Annotated[str, Key("the digest that version 0.1.0 wrote", pattern="^[0-9a-f]{64}$")]
    """Pins the tool until `gateline tools import` moves it to `gateline.lock`."""


class ToolRule(ToolTable, total=False):
    match: Required[
        Annotated[
            str | list[str],
            Key("a pattern of tool names or a list of them", ["get_*", "list_*"], minItems=1, minLength=1),
        ]
    ]


class SecretSource(TypedDict, total=False):
    env: Annotated[Variable, Key(example="SHOP_KEY")]
    file: SecretFile


class UpstreamSettings(TypedDict, total=False):
    """The keys that every protocol of imported toolsets has."""

    token_env: Annotated[Variable, Key(example="SHOP_TOKEN")]
    token_file: SecretFile
    headers: dict[
        str, Annotated[str | SecretSource, Key("a string, or a table with env or file for a secret", "2")]
    ]
    ca_file: PemFile
    prefix: Annotated[
        str, Key("up to 32 ASCII letters, digits or any of _ . -", "git_", pattern="^[A-Za-z0-9_.-]{0,32}$")
    ]
    tools: dict[ToolName, ImportedToolSettings]
    oauth: OAuthSettings


class McpSettings(UpstreamSettings, total=False):
    command: Annotated[
        list[str],
        Key(
            "a list of the program and its arguments", ["mcp-server-git", "--repository", "repo"], minItems=1
        ),
    ]
    pass_env: Annotated[
        list[Variable], Key("a list of environment variables, each once", ["PATH", "HOME"], uniqueItems=True)
    ]
    url: Annotated[str, Key(_URL, "https://tools.example.com/mcp", pattern=_URL_ORIGIN + r"(/[^\s#]*)?$")]
    start_timeout: Duration
    log_stderr: Flag


class OpenApiSettings(UpstreamSettings, total=False):
    spec: Required[Annotated[str, Key("the path of an OpenAPI description", "shop.yaml", minLength=1)]]
    base_url: Required[Annotated[BaseUrl, Key(example="https://shop.example/v1")]]
    idempotency_header: Annotated[
        str, Key("the name of an HTTP header", "Idempotency-Key", pattern="^[A-Za-z0-9_-]+$")
    ]
    statuses: StatusOutcomes


UPSTREAM_PROTOCOLS = ("mcp", "openapi")
"""The fields of `ToolsetSettings` that hold an `UpstreamSettings`."""


@dataclass(frozen=True)
class ToolsetSettings:
    source: RegistryPath | None = None
    mcp: McpSettings | None = None
    openapi: OpenApiSettings | None = None
    workers: Annotated[
        int, Key("the calls that may run at once, from 1 to 10000", 256, minimum=1, maximum=10_000)
    ] = 256
    rules: Annotated[list[ToolRule], Key("a list of tables, each under [[tools.NAME.rules]]")] = field(
        default_factory=list
    )
    name: Annotated[str, Key(paths=[])] = field(default="", compare=False)

    @property
    def protocol(self) -> str | None:
        """The protocol of an imported toolset, or None."""
        return next((name for name in UPSTREAM_PROTOCOLS if getattr(self, name) is not None), None)

    @property
    def upstream(self) -> Mapping[str, Any]:
        """The table of `protocol`. Empty unless the toolset is imported."""
        return getattr(self, self.protocol) if self.protocol else {}

    @property
    def upstream_url(self) -> str | None:
        """Without its query, which may hold a secret."""
        url: str | None = self.upstream.get("url") or self.upstream.get("base_url")
        return url and url.partition("?")[0]


type Toolset = Annotated[
    ToolsetSettings,
    Key("a ToolRegistry as module:object, or a table", "tools:registry", type=["string", "object"]),
]
"""A string is short for a table with only `source`."""


type ClaimName = Annotated[str, Key("the name of a claim", "sub", minLength=1)]


class AccessRule(TypedDict, total=False):
    group: Required[
        Annotated[str, Key('a group, in which {tenant} matches a tenant, or "*"', "support", minLength=1)]
    ]
    tenant: TenantName
    profile: Annotated[str, Key("the name of a profile", "support")]
    approver: Flag
    roles: Annotated[list[RoleName], Key("a list of up to 32 roles", ["finance"], maxItems=32)]
    auditor: Flag


@dataclass(frozen=True)
class IdentitySettings:
    """The OpenID Connect provider with which people sign in."""

    issuer_url: Annotated[str, Key(_URL, "https://login.example", pattern=_URL_ORIGIN + r"(/[^\s?#]*)?$")]
    access: Annotated[list[AccessRule], Key("a list of tables, each under [[identity.access]]", minItems=1)]
    audience: Annotated[str | None, Key("the `aud` of access tokens", "api://gateline", minLength=1)] = None
    """None selects each server's own address."""
    scopes: Annotated[
        list[Annotated[str, Key("an OAuth scope", "gateline", pattern=r"^[!#-\[\]-~]+$")]],
        Key("a list of OAuth scopes", ["gateline"]),
    ] = field(default_factory=list)
    id_claim: ClaimName = "sub"
    display_claim: Annotated[ClaimName, Key(example="email")] = "email"
    groups_claim: Annotated[ClaimName, Key(example="groups")] = "groups"
    console_client_id: Annotated[str | None, Key("an OAuth client's id", "gateline", minLength=1)] = None
    console_secret_env: Annotated[Variable | None, Key(example="OIDC_SECRET")] = None
    console_url: Annotated[BaseUrl | None, Key(example="https://gateline.example.com")] = None
    ca_file: PemFile | None = None

    @property
    def required_scopes(self) -> list[str]:
        """`scopes` without those of OpenID Connect, which providers may leave out of an access token."""
        return [
            scope for scope in self.scopes if scope not in ("openid", "profile", "email", "offline_access")
        ]


@dataclass(frozen=True)
class Config:
    root: Annotated[Path, Key(paths=[])]
    """The project directory. Modules and relative paths are resolved against it."""
    tools: dict[ToolsetName, Toolset] = field(default_factory=dict)
    policy: PolicySettings | None = None
    tenants: dict[TenantName, TenantSettings] = field(default_factory=dict)
    tenant_defaults: TenantSettings = field(default_factory=TenantSettings)
    profiles: dict[str, Profile] = field(default_factory=dict)
    identity: IdentitySettings | None = None
    kafka: KafkaSettings | None = None
    """Includes the administrator's credentials. None selects the embedded broker."""
    opa: OpaSettings | None = None
    """None selects the embedded OPA server."""
    partitions: Annotated[
        int,
        Key(
            "the partitions of each pipeline topic, from 1 to 64",
            4,
            paths=["embedded.partitions", "kafka.partitions"],
            minimum=1,
            maximum=64,
        ),
    ] = 1
    replication: Annotated[
        int,
        Key(
            "the replicas of each partition, from 1 to 9",
            3,
            paths=["kafka.replication"],
            minimum=1,
            maximum=9,
        ),
    ] = 1
    check_release: Annotated[
        bool,
        Key("whether to refuse a Kafka release that can lose a commit", True, paths=["kafka.check_release"]),
    ] = True
    kafka_principals: Annotated[
        dict[str, Annotated[str, Key("the name that the provider assigned", "sa-abc123", minLength=1)]],
        Key("a table with the principals' names in quotes", paths=["kafka.principals"]),
    ] = field(default_factory=dict)
    """The provider's name for each principal that does not have its fixed name."""
    approvals_expire: Annotated[Duration, Key(paths=["approvals.expires"])] = 86_400.0
    max_tool_timeout: Annotated[Duration, Key(paths=["limits.max_tool_timeout"])] = 60.0
    erasure_deadline: Annotated[Duration, Key(example="24h", paths=["limits.erasure_deadline"])] = 86_400.0
    alerts_webhook: Annotated[
        str | None,
        Key(
            _URL,
            "https://alerts.example.com/gateline",
            paths=["alerts.webhook"],
            pattern=_URL_ORIGIN + r"([/?][^\s#]*)?$",
        ),
    ] = field(default=None, repr=False)
    alerts_console_url: Annotated[
        BaseUrl | None, Key(example="https://gateline.example.com", paths=["alerts.console_url"])
    ] = None

    @property
    def console_url(self) -> str | None:
        """The console's address for consent links."""
        url = (self.identity and self.identity.console_url) or self.alerts_console_url
        return url.rstrip("/") if url else None

    @property
    def data_directory(self) -> Path:
        """The directory for keys, credentials, caches and the embedded broker's data."""
        return self.root / ".gateline"


CLUSTER_DEFAULTS: dict[str, Any] = {"partitions": 4, "replication": 3}
"""The defaults that replace `Config`'s when there is a `[kafka]` table."""
