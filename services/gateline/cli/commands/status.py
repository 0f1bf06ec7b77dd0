"""`gateline status`."""

from typing import Any

import typer

from gateline.cli.operator_commands import read_as_oncall
from gateline.cli.options import CredentialFile, JsonOption
from gateline.cli.output import print_json, print_table, print_text, print_withheld_tools

app = typer.Typer()


@app.command("status")
def show_status(credential: CredentialFile = None, as_json: JsonOption = False) -> None:
    """Show stages, lag, tools, policy and tenants. Fails, and names the cause, if calls cannot flow."""
    from gateline.oncall.problems import describe_overdue_tool
    from gateline.oncall.status import read_status

    status = read_as_oncall(credential, read_status, lambda client: client.read_status())
    if as_json:
        print_json(status)
    else:
        _print_status(status)
    for stage in status["stages"]:
        for tool in stage["overdue_tools"]:
            if not tool["is_hanging"]:
                print_text(f"warning: {describe_overdue_tool(tool, stage['name'])}", error=True)
    for problem in status["problems"]:
        print_text(f"error: {problem['message']}", error=True)
    if not status["ok"]:
        raise typer.Exit(1)


def _print_status(status: dict[str, Any]) -> None:
    from gateline.core.control import ALL_TENANTS

    print_table(
        ["stage", "state", "members", "lag", "oldest waiting"],
        (
            [
                stage["name"],
                stage["state"],
                stage["members"] or "none",
                stage["lag"],
                f"{stage['lag_seconds']:.1f} s" if stage["lag"] else "",
            ]
            for stage in status["stages"]
        ),
    )
    for stage in status["stages"]:
        if failure := stage["last_error"]:
            print_text(
                f"{stage['name']}: last failed on a message at {failure['time']}, with {failure['type']}"
            )
    print_text(f"indexer: {'running' if status['indexer'] else 'not running, so lookups read more records'}")
    print_text(
        f"views: {'running' if status['views'] else 'not running, so there are no charts and no alerts'}\n"
    )
    print_table(
        ["tool", "toolset", "side effect", "capability", "tier"], ([*row.values()] for row in status["tools"])
    )
    print_withheld_tools(status["withheld"])
    for name, scopes in status["disabled"].items():
        print_text(
            f"tool {name} is disabled for {'all tenants' if ALL_TENANTS in scopes else ', '.join(scopes)}"
        )
    print_text("")
    print_table(
        ["tenant", "state", "partition", "policy"],
        (
            [
                row["name"],
                "suspended" if row["suspended"] else "active",
                row["partition"],
                (row["policy"] or "none")[:12],
            ]
            for row in status["tenants"]
        ),
    )
    print_text(f"\npolicy: {status['policy'] or 'none, so every PROPOSE and WRITE is denied'}")
    if correction := status["clock"]["correction"]:
        print_text(
            f"clock: the broker's clock jumped back by {correction['seconds']} s at {correction['time']}."
            f" Earlier grants that expire by {correction['peak']} stay expired: issue them again"
        )
