"""Credential files: a holder's identity, its secret, and the cluster's connection settings."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import orjson
from msgspec import Meta

from gateline.client.embedded_service import check_broker_address
from gateline.config.files import read_text, write_private
from gateline.config.kafka_login import get_login_path, load_login, warn_of_unused_login
from gateline.core import signing
from gateline.core.contracts import FORMAT_VERSION, find_violation
from gateline.core.control import TENANT_ROLES
from gateline.core.errors import CredentialError
from gateline.core.names import check_name
from gateline.core.people import SIGN_IN_NAME
from gateline.core.principals import format_holder_principal
from gateline.core.settings import KafkaSettings, OpaSettings
from gateline.core.tenant_scopes import covers_tenant

_ROLES = ["operator", "stage", "oncall", *TENANT_ROLES]
_RELEASED_KAFKA_KEYS = {
    *("bootstrap", "security_protocol", "sasl_mechanism", "username", "password"),
    *("ca_file", "cert_file", "key_file", "prefix"),
}
"""Other keys are written only if they are set, because a released client rejects unknown keys."""


@dataclass(frozen=True)
class StoredCredential:
    """A credential file. The password of a login that Gateline created is derived from `secret`."""

    v: Literal[1] = field(default=FORMAT_VERSION, kw_only=True, repr=False)
    role: Annotated[str, Meta(extra_json_schema={"enum": _ROLES})]
    name: str
    tenant: str | None
    id: str
    secret: str = field(repr=False)
    kafka: KafkaSettings
    key: str | None = field(default=None, repr=False)
    """The secret key with which an operator signs grants, or an approver verdicts."""
    opa: OpaSettings | None = None
    head_keys: list[str] = field(default_factory=list)
    """For an auditor: the public keys that sign chain heads."""


@dataclass(frozen=True)
class Credential(StoredCredential):
    file: Path | None = field(default=None, repr=False, compare=False)
    """The file that the credential was loaded from. Not serialized."""
    login_file: Path | None = field(default=None, repr=False, compare=False)
    """Where an external login is, if it is not in the environment. Not serialized."""

    def check_address(self) -> None:
        """Raise `UnavailableError` if `kafka.bootstrap` could be another project's embedded broker."""
        if self.file:
            check_broker_address(self.file, self.kafka.bootstrap)

    @property
    def connection_settings(self) -> KafkaSettings:
        self.check_address()
        if self.kafka.has_external_logins:
            principal = format_holder_principal(self.role, self.tenant, self.name)
            return load_login(self.kafka, principal, self.login_file)
        if self.login_file:
            warn_of_unused_login(self.login_file)
        if self.kafka.password or self.kafka.password_file or not self.kafka.username:
            return self.kafka
        return replace(self.kafka, password=signing.derive_broker_password(self.secret))

    @property
    def fingerprint(self) -> str:
        return signing.compute_fingerprint(self.secret, self.id, self.tenant)

    def to_json(self) -> str:
        stored = {name: value for name, value in asdict(self).items() if name not in ("file", "login_file")}
        stored["kafka"] = {
            key: value
            for key, value in stored["kafka"].items()
            if key in _RELEASED_KAFKA_KEYS or value != getattr(KafkaSettings, key)
        }
        return orjson.dumps(stored, option=orjson.OPT_INDENT_2).decode() + "\n"

    def save(self, path: Path) -> None:
        write_private(path, self.to_json())

    @classmethod
    def from_json(cls, text: str, origin: str = "the text") -> Self:
        try:
            stored = orjson.loads(text.removeprefix("\ufeff"))
        except orjson.JSONDecodeError as error:
            raise CredentialError(
                f"{origin} is not a credential: invalid JSON at line {error.lineno}"
            ) from None
        if violation_message := find_violation("credential", stored):
            raise CredentialError(f"{origin} is not a credential: {violation_message}")
        opa = stored.get("opa") and OpaSettings(**stored["opa"])
        return cls(**stored | {"kafka": KafkaSettings(**stored["kafka"]), "opa": opa})

    @classmethod
    def load(cls, path: Path) -> Self:
        credential = cls.from_json(read_text(path, CredentialError), str(path))
        # The login's path keeps its symbolic links, because Kubernetes updates a secret by replacing one.
        return replace(credential, file=path.resolve(), login_file=get_login_path(path.absolute()))


CredentialSource = Credential | Path | str | None
"""A credential, its path or its JSON text. None selects GATELINE_CREDENTIAL, else a file in `.gateline/`."""


def get_credential_path(home: Path, role: str, tenant: str | None = None, name: str | None = None) -> Path:
    directory = home / "credentials"
    if role == "operator":
        return directory / "operator.json"
    if role == "oncall":
        return directory / "oncall" / f"{name}.json"
    if role == "stage":
        return directory / "stages" / f"{name}.json"
    if name == SIGN_IN_NAME:
        return directory / "tenants" / str(tenant) / f"sign-in-{role}.json"
    return (
        directory
        / "tenants"
        / str(tenant)
        / (f"approver-{name}.json" if role == "approver" else f"{role}.json")
    )


def find_home() -> Path:
    """Return GATELINE_HOME, else `.gateline/` in the working directory or next to `gateline.toml`."""
    if home_variable := os.environ.get("GATELINE_HOME"):
        return Path(home_variable)
    if config := os.environ.get("GATELINE_CONFIG"):
        return (Path(config) if Path(config).is_dir() else Path(config).parent) / ".gateline"
    working_directory = Path.cwd()
    project_directories = [
        directory
        for directory in (working_directory, *working_directory.parents)
        if (directory / "gateline.toml").is_file()
    ]
    return (
        working_directory
        if (working_directory / ".gateline").is_dir() or not project_directories
        else project_directories[0]
    ) / ".gateline"


def find_credential(
    role: str,
    tenant: str | None = None,
    name: str | None = None,
    source: CredentialSource = None,
    *,
    allow_any_approver: bool = False,
) -> Credential:
    """Load a credential from `source`, and check that it matches `role`, `tenant` and `name`.

    With `allow_any_approver`, several matching files are not an error if they belong to one tenant.
    """
    if source is None:
        source = _find_default_source(role, tenant, name, allow_any_approver)
    credential = _load_credential(source)
    is_covered = (
        tenant and credential.tenant and covers_tenant(credential.tenant, check_name("tenant", tenant))
    )
    for field_name, expected, actual in (
        ("role", role, credential.role),
        ("tenant", None if is_covered else tenant, credential.tenant),
        ("name", name, credential.name),
    ):
        if expected is not None and expected != actual:
            raise CredentialError(f"the credential's {field_name} is {actual!r}, but {expected!r} is needed")
    return credential


def is_oncall_credential(source: CredentialSource) -> bool:
    source = source or os.environ.get("GATELINE_CREDENTIAL")
    return bool(source and _load_credential(source).role == "oncall")


def find_credential_file(credential: Credential, source: CredentialSource) -> Path | None:
    """Return the path in `source` or GATELINE_CREDENTIAL, if that file contains `credential`."""
    source = source or os.environ.get("GATELINE_CREDENTIAL")
    if not source or isinstance(source, Credential) or _is_json(source):
        return None
    return Path(source).resolve() if _load_credential(source) == credential else None


def _is_json(source: Path | str) -> bool:
    return isinstance(source, str) and source.lstrip("\ufeff \t\r\n'\"").startswith("{")


def _load_credential(source: Credential | Path | str) -> Credential:
    if isinstance(source, Credential):
        return source
    return Credential.from_json(str(source)) if _is_json(source) else Credential.load(Path(source))


def _find_default_source(
    role: str, tenant: str | None, name: str | None, allow_any_approver: bool
) -> Credential | Path:
    """Return GATELINE_CREDENTIAL if it has `role`, else the file for `role` in `.gateline/`."""
    if not (environment_source := os.environ.get("GATELINE_CREDENTIAL")):
        return _find_path_in_home(role, tenant, name, allow_any_approver)
    if (credential := _load_credential(environment_source)).role == role:
        return credential
    mismatch = f"the role of GATELINE_CREDENTIAL is {credential.role!r}, but {role!r} is needed"
    # A fallback would exceed the on-call permissions, and record the change under the operator's name.
    if credential.role == "oncall":
        raise CredentialError(f"{mismatch}: ask the operator, or pass another credential with --credential")
    try:
        return _find_path_in_home(role, tenant, name, allow_any_approver)
    except CredentialError as error:
        raise CredentialError(f"{mismatch}, and {error}") from None


def _find_path_in_home(role: str, tenant: str | None, name: str | None, allow_any_approver: bool) -> Path:
    home = find_home()
    if tenant is not None:
        check_name("tenant", tenant)
    if name is not None and role == "approver":
        check_name("approver", name)
    matches = sorted(home.glob(str(get_credential_path(Path(), role, tenant or "*", name or "*"))))
    is_single_tenant = len({path.parent for path in matches}) == 1
    if len(matches) == 1 or (allow_any_approver and is_single_tenant):
        return matches[0]
    if matches:
        selector = "approver (--as)" if is_single_tenant else "tenant (--tenant)"
        raise CredentialError(f"{home} has {len(matches)} {role} credentials: specify the {selector}")
    tenants = sorted({path.parent.name for path in home.glob("credentials/tenants/*/*.json")})
    if tenant is not None and tenants and tenant not in tenants:
        raise CredentialError(
            f"there is no {role} credential for {tenant!r} in {home}, whose tenants are"
            f" {', '.join(tenants[:10])}{', ...' if len(tenants) > 10 else ''}. Check the name, run"
            " `gateline apply` if the tenant is new, or set GATELINE_CREDENTIAL to the path of a"
            " credential file"
        )
    filter_text = "".join(
        f" {label} {value!r}" for label, value in (("named", name), ("for", tenant)) if value
    )
    raise CredentialError(
        f"there is no {role} credential{filter_text} in {home}. Run `gateline up` or `gateline apply` in the"
        " project, or set GATELINE_CREDENTIAL to the path of a credential file"
    )
