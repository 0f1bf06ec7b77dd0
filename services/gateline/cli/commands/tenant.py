"""`gateline tenant`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.operator_commands import (
    CredentialOutputFile,
    PublicKey,
    issue_credential_file,
    run_as_oncall,
    run_as_operator,
    warn_if_still_declared,
)
from gateline.cli.options import AcceptDataLoss, CredentialFile, JsonOption
from gateline.cli.output import format_count, print_result, print_rows, print_text, print_warnings
from gateline.config.files import parse_toml, read_text
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.client.operator import Operator

app = typer.Typer(name="tenant", help="Manage tenants, their approvers and logins.", no_args_is_help=True)

TenantName = Annotated[str, typer.Argument(metavar="TENANT")]
SettingsFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="TOML with the keys of a [tenants.NAME] table.")
]


@app.command("list")
def list_tenants(credential: CredentialFile = None, as_json: JsonOption = False) -> None:
    """List the tenants."""
    rows = run_as_oncall(credential, lambda client: client.list_tenants())
    if not as_json:
        rows = [row | {"caps": list(row["caps"]), "roles": list(row["roles"])} for row in rows]
    print_rows(
        rows, ["name", "suspended", "approvers", "roles", "caps", "partition", "policy"], as_json=as_json
    )


@app.command("create")
def create_tenant(
    tenant: TenantName,
    approver: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be repeated.")] = None,
    settings: SettingsFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Create a tenant, without a restart. Unset keys default to [tenant_defaults]."""
    from gateline.client.credentials import get_credential_path

    tenant_settings = _read_settings(settings) | ({"approvers": approver} if approver else {})

    async def run_create(operator: Operator) -> None:
        await operator.create_tenant(tenant, **tenant_settings)
        directory = operator.home and str(get_credential_path(operator.home, "harness", tenant).parent)
        credentials_hint = (
            f"its credentials are in {directory}" if directory else "get its logins with `tenant credential`"
        )
        print_result(
            f"created tenant {tenant}: {credentials_hint}",
            {"tenant": tenant, "credentials": directory},
            as_json=as_json,
        )

    run_as_operator(credential, run_create)


@app.command("update")
def update_tenant(
    tenant: TenantName,
    settings: SettingsFile,
    accept_data_loss: AcceptDataLoss = False,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Replace the caps or quota, or keys of the policy, of a tenant that is not in gateline.toml."""
    tenant_settings = _read_settings(settings)
    options = tenant_settings | {"accept_data_loss": accept_data_loss}
    print_warnings(run_as_operator(credential, lambda operator: operator.update_tenant(tenant, **options)))
    print_result(
        f"updated tenant {tenant}", {"tenant": tenant, "updated": list(tenant_settings)}, as_json=as_json
    )


@app.command("suspend")
def suspend_tenant(
    tenant: TenantName, credential: CredentialFile = None, as_json: JsonOption = False
) -> None:
    """Suspend a tenant: none of its calls starts until it is resumed."""
    run_as_oncall(credential, lambda client: client.suspend_tenant(tenant))
    print_result(f"tenant {tenant} is suspended", {"tenant": tenant, "suspended": True}, as_json=as_json)


@app.command("resume")
def resume_tenant(tenant: TenantName, credential: CredentialFile = None, as_json: JsonOption = False) -> None:
    """Resume a suspended tenant."""
    run_as_operator(credential, lambda operator: operator.resume_tenant(tenant))
    print_result(f"tenant {tenant} is active", {"tenant": tenant, "suspended": False}, as_json=as_json)


@app.command("delete")
def delete_tenant(
    tenant: TenantName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. Required without a terminal.")] = False,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the audit chain, which is kept. Also works afterwards."),
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(help="How long to wait for its calls. Default: max_tool_timeout plus 2m.")
    ] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Permanently delete a tenant, except for its audit chain. Run it again to finish an interrupted one."""
    if export and (export.exists() or not export.parent.is_dir()):
        raise ConfigError(f"--export must be a new file in an existing directory, not {export}")
    control = run_as_operator(credential, lambda operator: operator.read_control())
    if not yes and tenant in control.tenants and tenant not in control.deleted_tenants:
        _confirm_deletion(tenant)

    async def run_delete(operator: Operator) -> int:
        entry = await operator.delete_tenant(tenant, timeout=timeout)
        if export:
            await _export_chain(operator, tenant, export)
        return entry.get("unresolved_count", 0)

    if unresolved_count := run_as_operator(credential, run_delete):
        print_warnings(
            [f"the outcome of {format_count(unresolved_count, 'call')} stays unknown: see `tenant_deleted`"]
        )
    print_result(
        f"deleted tenant {tenant}: its audit chain is kept on audit.{tenant}"
        + (f" and in {export}" if export else "")
        + "\n`gateline audit erasures` shows when its content has left the disks",
        {"tenant": tenant, "deleted": True, "unresolved": unresolved_count, "export": export},
        as_json=as_json,
    )


def _confirm_deletion(tenant: str) -> None:
    if not sys.stdin.isatty():
        raise ConfigError(f"standard input is not a terminal: pass --yes to delete tenant {tenant!r}")
    print_text(
        f"This ends the open calls of {tenant}, and deletes its content, credentials, keys and spending."
        " It cannot be undone, and the name cannot be used again.",
        error=True,
    )
    if typer.prompt("Type the tenant's name to confirm", err=True).strip() != tenant:
        raise ConfigError(f"that is not {tenant!r}, so nothing was deleted")


async def _export_chain(operator: Operator, tenant: str, file: Path) -> None:
    from gateline.auditor.exports import SignedHead, to_line
    from gateline.auditor.topics import TenantTopics

    topics = TenantTopics(operator.log, tenant)
    tail = await topics.read_tail()
    try:
        with file.open("xb") as stream:
            stream.write(to_line(SignedHead(tail.token or "")))
            async for batch in topics.read_chain(0, tail.end_offset):
                stream.writelines(to_line(record.value or b"null") for record in batch)
    except OSError as error:
        raise ConfigError(
            f"the tenant is deleted, but {file} could not be written: {error.strerror}"
        ) from None


@app.command("add-approver")
def add_approver(
    tenant: TenantName,
    name: str,
    public_key: PublicKey = None,
    out: CredentialOutputFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Add an approver, who can decide the tenant's requests."""
    credential_info = run_as_operator(
        credential,
        lambda operator: issue_credential_file(operator, "approver", tenant, name, public_key, out),
    )
    print_result(
        f"added approver {name}: the credential is in {credential_info['file']}",
        credential_info,
        as_json=as_json,
    )


@app.command("remove-approver")
def remove_approver(
    tenant: TenantName,
    approver: Annotated[str, typer.Argument(metavar="NAME_OR_PUBLIC_KEY")],
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Remove one approver key by public key, or all of an approver's keys by name."""

    async def run_remove_approver(operator: Operator) -> None:
        keys_before = await operator.list_keys()
        await operator.remove_approver(tenant, approver.strip())
        print_result(f"removed {approver}", {"tenant": tenant, "removed": approver}, as_json=as_json)
        warn_if_still_declared(keys_before, await operator.list_keys())

    run_as_operator(credential, run_remove_approver)


@app.command("credential")
def write_credential(
    out: Annotated[Path, typer.Option(help="The file to create. Only its owner can read it.")],
    tenant: Annotated[str | None, typer.Argument(metavar="TENANT")] = None,
    role: Annotated[str | None, typer.Option(help="harness (the default), approver or auditor.")] = None,
    issuer: Annotated[bool, typer.Option("--issuer", help="It may issue grants of each --profile.")] = False,
    profile: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be repeated.")] = None,
    prefix: Annotated[
        str | None, typer.Option(help="Cover all tenants with this prefix, instead of TENANT.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The approver's name.")] = None,
    public_key: PublicKey = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Write a new credential for another machine. It can be retired independently."""
    if role not in (None, "harness", "approver", "auditor"):
        raise ConfigError(f"--role must be harness, approver or auditor, not {role!r}")
    if (tenant is None) == (prefix is None):
        raise ConfigError("pass exactly one of TENANT and --prefix")
    if issuer != bool(profile) or (issuer and role):
        raise ConfigError("--issuer and --profile go together, and without --role")
    role = "issuer" if issuer else role or "harness"
    if (role == "approver") != (name is not None):
        raise ConfigError("--name is required with --role approver, and not allowed otherwise")

    async def run_write_credential(operator: Operator) -> None:
        if name and not any((key.tenant, key.name) == (tenant, name) for key in await operator.list_keys()):
            raise ConfigError(f"tenant {tenant!r} has no approver {name!r}: use `tenant add-approver`")
        credential_info = await issue_credential_file(
            operator, role, tenant, name, public_key, out, profiles=profile or (), prefix=prefix
        )
        print_result(
            f"wrote {role} credential {credential_info['id']} to {out}", credential_info, as_json=as_json
        )
        if operator.credential.kafka.bootstrap.startswith(("127.", "localhost:")):
            print_text("note: the broker's address is local, so this works on this machine only", error=True)

    run_as_operator(credential, run_write_credential)


def _read_settings(file: Path | None) -> dict[str, Any]:

    try:
        settings = parse_toml(read_text(file)) if file else {}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None
    if settings.keys() & {"tenant", "tenants", "self"}:
        raise ConfigError(f"{file} must contain only the tenant's keys, with no [tenants.NAME] heading")
    return settings
