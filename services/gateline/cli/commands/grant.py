"""`gateline grant`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_with_client
from gateline.cli.operator_commands import resolve_tenant, run_as_oncall, run_as_operator
from gateline.cli.options import (
    CredentialFile,
    GrantFile,
    GrantToken,
    JsonOption,
    TenantOption,
    create_grant_reader,
)
from gateline.cli.output import print_result, print_rows
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.client.oncall import OnCall
    from gateline.client.operator import Operator

app = typer.Typer(name="grant", help="Issue, list, close and revoke agents' grants.", no_args_is_help=True)


@app.command("issue", context_settings={"allow_extra_args": True})
def issue_grant(
    context: typer.Context,
    agent: Annotated[str, typer.Option(help="The name of the agent that receives the grant.")],
    capability: Annotated[list[str] | None, typer.Option(metavar="NAME", help="One or more.")] = None,
    tenant: TenantOption = None,
    profile: Annotated[str | None, typer.Option(help="A [profiles.NAME] table to start from.")] = None,
    ceiling: Annotated[str | None, typer.Option(help="READ (the default), PROPOSE or WRITE.")] = None,
    budget: Annotated[list[str] | None, typer.Option(metavar="METER=AMOUNT", help="May be repeated.")] = None,
    ttl: Annotated[str | None, typer.Option(help="Such as 15m or 7d. Default: 1h.")] = None,
    on_behalf_of: Annotated[str | None, typer.Option(help="The person for whom the agent acts.")] = None,
    session: Annotated[
        str | None, typer.Option(help="A name, such as a conversation's id, under which grants share labels.")
    ] = None,
    approval_ttl: Annotated[
        str | None, typer.Option(help="How long its parked calls stay open after it expires or is closed.")
    ] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Sign a grant, and print its token."""
    from gateline.core import grants, times

    # In `--budget usd=5 calls=3`, `calls=3` is parsed as a positional argument. A capability never contains
    # `=`, so that character distinguishes the two.
    capabilities = [
        *(capability or ()),
        *(argument for argument in context.args if "=" not in argument),
    ]
    if capabilities and not capability:
        raise ConfigError("unexpected positional argument: list capabilities after --capability")
    amounts = _parse_budget([*(budget or ()), *(argument for argument in context.args if "=" in argument)])

    async def run_issue(operator: Operator) -> None:
        token = await operator.issue_grant(
            await resolve_tenant(operator, tenant),
            agent,
            capabilities,
            profile=profile,
            ceiling=ceiling,
            budget=amounts,
            ttl=ttl,
            on_behalf_of=on_behalf_of,
            session=session,
            approval_ttl=approval_ttl,
        )
        grant = grants.read_grant(token, (await operator.read_control()).grant_keys)
        print_result(
            token, {"token": token, **grant, "expires": times.to_text(grant["expires"])}, as_json=as_json
        )

    run_as_operator(credential, run_issue)


@app.command("revoke")
def revoke_grant(
    token_or_id: Annotated[str | None, typer.Argument(metavar="TOKEN_OR_ID")] = None,
    agent: Annotated[str | None, typer.Option(help="Revoke all of this agent's grants.")] = None,
    on_behalf_of: Annotated[
        str | None, typer.Option(help="Revoke all grants for this person, and refuse new ones.")
    ] = None,
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke a grant. Once this returns, no new call under it starts."""
    if [token_or_id, agent, on_behalf_of].count(None) != 2:
        raise ConfigError("pass exactly one of TOKEN_OR_ID, --agent and --on-behalf-of")

    async def run_revoke(operator: Operator | OnCall) -> None:
        tenant_name = await resolve_tenant(operator, tenant)
        if agent is not None:
            await operator.revoke_agent(agent, tenant=tenant_name)
            print_result(
                f"revoked all grants of {agent} so far",
                {"tenant": tenant_name, "agent": agent},
                as_json=as_json,
            )
        elif on_behalf_of is not None:
            await operator.revoke_person(on_behalf_of, tenant=tenant_name)
            print_result(
                f"revoked all grants for {on_behalf_of}, and new ones until `gateline grant reinstate`",
                {"tenant": tenant_name, "on_behalf_of": on_behalf_of},
                as_json=as_json,
            )
        else:
            grant_id = await operator.revoke_grant((token_or_id or "").strip(), tenant=tenant_name)
            print_result(
                f"revoked grant {grant_id}", {"tenant": tenant_name, "id": grant_id}, as_json=as_json
            )

    run_as_oncall(credential, run_revoke)


@app.command("reinstate")
def reinstate_person(
    on_behalf_of: Annotated[str, typer.Option(help="The person who was revoked.")],
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Allow new grants for a revoked person. Their earlier grants stay revoked."""

    async def run_reinstate(operator: Operator) -> None:
        await operator.reinstate_person(on_behalf_of, tenant=(name := await resolve_tenant(operator, tenant)))
        print_result(
            f"{on_behalf_of} can get grants again",
            {"tenant": name, "on_behalf_of": on_behalf_of},
            as_json=as_json,
        )

    run_as_operator(credential, run_reinstate)


@app.command("list")
def list_grants(
    agent: Annotated[str | None, typer.Option(help="Only this agent's grants.")] = None,
    on_behalf_of: Annotated[str | None, typer.Option(help="Only the grants for this person.")] = None,
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the active grants, oldest first."""
    from gateline.core import times

    async def run_list(operator: Operator | OnCall) -> None:
        grants = await operator.list_grants(
            await resolve_tenant(operator, tenant), agent=agent, on_behalf_of=on_behalf_of
        )
        print_rows(
            (vars(grant) | {"expires": times.to_text(grant.expires)} for grant in grants),
            ["id", "agent", "on_behalf_of", "ceiling", "expires", "profile", "parent"],
            as_json=as_json,
        )

    run_as_oncall(credential, run_list)


@app.command("close")
def close_grant(
    token_or_id: Annotated[str, typer.Argument(metavar="TOKEN_OR_ID")],
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Make a grant expire now. Its parked calls stay open for its approval TTL."""

    async def run_close(operator: Operator) -> None:
        tenant_name = await resolve_tenant(operator, tenant)
        grant_id = await operator.close_grant(token_or_id.strip(), tenant=tenant_name)
        print_result(f"closed grant {grant_id}", {"tenant": tenant_name, "id": grant_id}, as_json=as_json)

    run_as_operator(credential, run_close)


@app.command("tools")
def list_granted_tools(
    tenant: TenantOption = None,
    grant: GrantToken = None,
    grant_file: GrantFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the tools that a grant may call. With --json, their schemas too."""
    from gateline.client.gateway import Gateway

    token = create_grant_reader(grant, grant_file)()
    granted_tools = run_with_client(
        Gateway.connect(tenant, credential=credential), lambda gateway: gateway.tools(token)
    )
    rows = [vars(tool) | {"disabled": bool(tool.annotations.get("disabled"))} for tool in granted_tools]
    disabled_column = ["disabled"] if any(row["disabled"] for row in rows) else []
    print_rows(
        rows, ["name", *disabled_column, "side_effect", "capability", "key", "description"], as_json=as_json
    )


def _parse_budget(pairs: list[str]) -> dict[str, str]:
    amounts: dict[str, str] = {}
    for pair in pairs:
        meter, separator, amount = pair.partition("=")
        if not separator:
            raise ConfigError(f"--budget must be METER=AMOUNT, such as usd=500, not {pair!r}")
        if meter in amounts:
            raise ConfigError(f"--budget sets the meter {meter} twice")
        amounts[meter] = amount
    return amounts
