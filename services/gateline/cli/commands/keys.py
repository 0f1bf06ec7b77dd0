"""`gateline keys`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.operator_commands import (
    CredentialOutputFile,
    PublicKey,
    check_new_file,
    issue_credential_file,
    resolve_tenant,
    run_as_operator,
    warn_if_still_declared,
)
from gateline.cli.options import CredentialFile, JsonOption, TenantOption
from gateline.cli.output import print_result, print_rows, print_text
from gateline.config.files import write_private
from gateline.core.errors import ConfigError, NotFoundError

if TYPE_CHECKING:
    from gateline.client.operator import Operator

app = typer.Typer(name="keys", help="Rotate and retire keys and credentials.", no_args_is_help=True)

_TENANT_KINDS = ("harness", "approver", "auditor")
_KINDS = ("grant", "head", "oauth", *_TENANT_KINDS, "stage")


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Option(help="List only this tenant's keys.")] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the active keys and credentials, without their secrets."""
    keys = run_as_operator(credential, lambda operator: operator.list_keys())
    rows = [asdict(key) for key in keys if tenant in (None, key.tenant)]
    print_rows(rows, ["id", "kind", "tenant", "name", "newest", "public"], as_json=as_json)


@app.command("rotate")
def rotate_key(
    kind: Annotated[str, typer.Argument(help=f"One of {', '.join(_KINDS)}.")] = "grant",
    tenant: TenantOption = None,
    name: Annotated[str | None, typer.Option(help="The approver's or the stage's name.")] = None,
    public_key: PublicKey = None,
    out: CredentialOutputFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Activate a new key or credential. The old one stays valid until you retire it."""
    if kind not in _KINDS:
        raise ConfigError(f"KIND must be one of {', '.join(_KINDS)}")
    if (kind in ("approver", "stage")) != (name is not None):
        raise ConfigError("--name is required for an approver or a stage, and not allowed otherwise")
    if (public_key is not None and kind != "approver") or (out and kind in ("head", "oauth")):
        raise ConfigError(f"{'--out' if public_key is None else '--public-key'} does not apply to {kind}")

    async def run_rotate(operator: Operator) -> None:
        tenant_name = await resolve_tenant(operator, tenant) if kind in _TENANT_KINDS else None
        previous_key_ids = [
            key.id
            for key in await operator.list_keys()
            if (key.kind, key.tenant, key.name) == (kind, tenant_name, name)
        ]
        if kind == "approver" and not previous_key_ids:
            raise NotFoundError(f"tenant {tenant_name!r} has no approver {name!r}: use `tenant add-approver`")
        new_key: dict[str, Any]
        if kind == "grant":
            new_key = await _rotate_grant_key(operator, out)
        elif kind == "head":
            new_key = {"id": await operator.rotate_head_key(), "kind": kind, "file": None}
        elif kind == "oauth":
            new_key = {"id": await operator.rotate_oauth_key(), "kind": kind, "file": None}
        else:
            new_key = await issue_credential_file(operator, kind, tenant_name, name, public_key, out)
        lines = [
            f"{new_key['id']} is in force" + (f", and saved in {new_key['file']}" if new_key["file"] else "")
        ]
        lines += [
            f"once nothing needs the old one: gateline keys retire {key_id}" for key_id in previous_key_ids
        ]
        print_result("\n".join(lines), new_key | {"older": previous_key_ids}, as_json=as_json)

    run_as_operator(credential, run_rotate)


@app.command("add-oncall")
def add_oncall(
    name: Annotated[str, typer.Argument(help="The person, as the audit chain will name them.")],
    out: Annotated[Path, typer.Option(help="A new file for the credential.")],
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Issue a credential that may list, disable, suspend and revoke, and nothing else."""
    fields = run_as_operator(
        credential, lambda operator: issue_credential_file(operator, "oncall", None, name, None, out)
    )
    print_result(f"{fields['id']} is in force, and saved in {fields['file']}", fields, as_json=as_json)


@app.command("retire")
def retire_key(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="From `keys list`.")],
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Deactivate a key or credential. Retiring a grant key or an issuer revokes the grants that it made."""

    async def run_retire(operator: Operator) -> None:
        keys_before = await operator.list_keys()
        key = next((key for key in keys_before if key.id == key_id), None)
        if key is None:
            raise NotFoundError("no key or credential with that id is in force: see `gateline keys list`")
        retire_by_kind = {
            "grant": operator.retire_grant_key,
            "head": operator.retire_head_key,
            "oauth": operator.retire_oauth_key,
        }
        await retire_by_kind.get(key.kind, operator.retire_credential)(key_id)
        print_result(f"retired {key.kind} {key_id}", {"id": key_id, "kind": key.kind}, as_json=as_json)
        warn_if_still_declared(keys_before, await operator.list_keys())

    run_as_operator(credential, run_retire)


@app.command("generate")
def generate_key_pair(
    out: Annotated[Path, typer.Option(help="A new file for the secret key. Only its owner can read it.")],
    as_json: JsonOption = False,
) -> None:
    """Generate an approver's key pair, and print the public key. Needs no broker."""
    from gateline.core import tokens

    check_new_file(out)
    write_private(out, (secret_key := tokens.generate_secret_key()) + "\n")
    public_key = tokens.derive_public_key(secret_key)
    print_result(
        public_key,
        {"public": public_key, "id": tokens.compute_key_id(public_key), "file": str(out)},
        as_json=as_json,
    )
    print_text(
        f"Give the operator this public key. Keep {out} to yourself, and sign with --key-file.", error=True
    )


async def _rotate_grant_key(operator: Operator, output_path: Path | None) -> dict[str, Any]:
    if output_path is not None:
        check_new_file(output_path)
        operator.credential_file = output_path
    elif operator.credential_file is None:
        raise ConfigError("the operator's credential is not in a file: pass --out FILE for the new one")
    return {"id": await operator.rotate_grant_key(), "kind": "grant", "file": str(operator.credential_file)}
