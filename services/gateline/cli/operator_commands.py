"""Options and helpers shared by the commands that use the operator's credential."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.event_loop import run_with_client
from gateline.cli.output import print_text, print_warnings
from gateline.config.files import write_private
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.client.oncall import OnCall
    from gateline.client.operator import Operator
    from gateline.client.operator.keys import KeyInfo


PublicKey = Annotated[
    str | None,
    typer.Option(help="The approver's public key, from `keys generate`. Default: generate a key pair."),
]
CredentialOutputFile = Annotated[
    Path | None, typer.Option(help="A new file for the credential. Default: its standard path in .gateline/.")
]


def run_as_operator[T](credential: Path | None, operation: Callable[[Operator], Awaitable[T]]) -> T:
    from gateline.client.operator import Operator

    operator = Operator.connect(credential=credential)
    try:
        return run_with_client(operator, operation)
    finally:
        print_warnings(operator.login_warnings)


def run_as_oncall[T](credential: Path | None, operation: Callable[[Operator | OnCall], Awaitable[T]]) -> T:
    """Run a command that an on-call credential may run too."""
    return read_as_oncall(credential, operation, operation)


def read_as_oncall[T](
    credential: Path | None,
    operator_operation: Callable[[Operator], Awaitable[T]],
    oncall_operation: Callable[[OnCall], Awaitable[T]],
) -> T:
    from gateline.client.credentials import is_oncall_credential
    from gateline.client.oncall import OnCall

    if is_oncall_credential(credential):
        return run_with_client(OnCall.connect(credential=credential), oncall_operation)
    return run_as_operator(credential, operator_operation)


async def resolve_tenant(operator: Operator | OnCall, tenant: str | None) -> str:
    if tenant is not None:
        return tenant
    tenants: list[str] = [entry["name"] for entry in await operator.list_tenants()]
    if len(tenants) != 1:
        raise ConfigError(f"there are {len(tenants)} tenants: select one with --tenant")
    return tenants[0]


def check_new_file(path: Path) -> None:
    """Check that `path` is new and writable before a secret is generated, so that the secret is not lost."""
    if path.exists():
        raise ConfigError(f"{path} exists already: pass a new path to --out")
    try:
        write_private(path, "")
        path.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


async def issue_credential_file(
    operator: Operator,
    role: str,
    tenant: str | None,
    name: str | None,
    public_key: str | None,
    output_path: Path | None,
    *,
    profiles: Sequence[str] = (),
    prefix: str | None = None,
) -> dict[str, Any]:
    """Issue a credential and save it to `output_path`, or by default to its standard path in the project.

    Returns the fields that `--json` prints.
    """
    from gateline.client.credentials import get_credential_path

    if output_path is not None:
        check_new_file(output_path)
    elif operator.home is None:
        raise ConfigError("no project directory was found to store the credential: pass --out FILE")
    key = public_key and public_key.strip()
    credential = await operator.issue_credential(
        role, tenant, name, public_key=key, save=output_path is None, profiles=profiles, prefix=prefix
    )
    if output_path is not None:
        credential.save(output_path)
    file = output_path or get_credential_path(
        operator.home or Path(), role, credential.tenant, credential.name
    )
    return {
        "id": credential.id,
        "kind": role,
        "tenant": credential.tenant,
        "name": credential.name,
        "file": str(file),
    }


def warn_if_still_declared(keys_before: list[KeyInfo], keys_after: list[KeyInfo]) -> None:
    """Warn about each removed approver that gateline.toml still declares, since `apply` would re-add it."""
    remaining_approvers = {(key.tenant, key.name) for key in keys_after if key.kind == "approver"}
    for tenant, name in {
        (k.tenant, k.name) for k in keys_before if k.kind == "approver" and k.declared
    } - remaining_approvers:
        print_text(
            f"note: remove {name} from [tenants.{tenant}] in gateline.toml too, or the next `up` or `apply`"
            " gives that name a new key",
            error=True,
        )
