"""`gateline policy`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.operator_commands import run_as_operator
from gateline.cli.options import CredentialFile, JsonOption
from gateline.cli.output import (
    format_count,
    print_changes,
    print_json,
    print_line,
    print_table,
    print_warnings,
)
from gateline.core.actor import format_actor
from gateline.core.untrusted import escape_nonprintable

if TYPE_CHECKING:
    from gateline.client.operator.policy_history import PolicyRevision
    from gateline.core.catalog import ToolSpec
    from gateline.core.settings import Config
    from gateline.engines.cases import PolicyCaseResult

app = typer.Typer(
    name="policy", help="Test policy rules, list their history and roll them back.", no_args_is_help=True
)


@app.command("test")
def run_tests(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="DIR", help="The rules and their cases.toml. Default: the project's policy."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a policy against its table of cases. Needs no broker."""
    results = run_coroutine(_run_policy_cases(directory))
    for result in results:
        if as_json:
            print_json(result.to_json())
            continue
        status_label = typer.style("FAIL", fg="red") if result.problems else typer.style("ok  ", fg="green")
        typer.echo(f"{status_label} {escape_nonprintable(result.case.name)}")
        for problem in result.problems:
            typer.echo(f"       {escape_nonprintable(problem)}")
    failed_count = sum(bool(result.problems) for result in results)
    if not as_json:
        typer.echo(f"{len(results) - failed_count} passed, {failed_count} failed")
    if failed_count:
        raise typer.Exit(1)


@app.command("history")
def list_history(
    tenant: Annotated[str | None, typer.Option(help="Only the policies that applied to this tenant.")] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List each change of policy, newest first: its hash, its time and its author."""
    revisions = run_as_operator(credential, lambda operator: operator.list_policy_history(tenant))
    if not as_json:
        columns = ("hash", "state", "scope", "time (UTC)", "by", "action", "changed")
        return print_table(columns, map(_format_revision, revisions))
    for revision in revisions:
        print_json(revision.to_json())
    return None


@app.command("rollback")
def roll_back_policy(
    hash_prefix: Annotated[
        str, typer.Argument(metavar="HASH", help="A hash from `policy history`, or its first digits.")
    ],
    # Not `TenantOption`: GATELINE_TENANT must not silently narrow a deployment-wide rollback.
    tenant: Annotated[str | None, typer.Option(help="Only this tenant. Default: the deployment.")] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Restore an earlier policy, with its data files and settings. No restart is needed."""
    from gateline.client.operator import WARNING_PREFIX

    lines = run_as_operator(
        credential, lambda operator: operator.roll_back_policy(hash_prefix, tenant=tenant)
    )
    changes = [line for line in lines if not line.startswith(WARNING_PREFIX)]
    warnings = [line.removeprefix(WARNING_PREFIX) for line in lines if line.startswith(WARNING_PREFIX)]
    if as_json:
        return print_json({"changes": changes, "warnings": warnings})
    print_changes(changes)
    print_warnings(warnings)
    return print_line(
        f"{format_count(len(changes), 'change')} made. `apply` skips the replaced policy from now on"
        if changes
        else "nothing to change: that policy is in force"
    )


def _format_revision(revision: PolicyRevision) -> tuple[str, ...]:
    changed_keys = (str(change["key"]).removeprefix("files.") for change in revision.changes)
    return (
        revision.hash[:12] if revision.hash else "none",
        "current" if revision.is_current else "rolled back" if revision.is_rolled_back else "-",
        revision.scope,
        f"{revision.time:%Y-%m-%d %H:%M:%S}" if revision.time else "unknown",
        format_actor(revision.actor) if revision.actor else "unknown",
        revision.action,
        ", ".join(key for key in changed_keys if key != "hash"),
    )


async def _run_policy_cases(directory: Path | None) -> list[PolicyCaseResult]:
    from contextlib import aclosing

    from gateline.config import load_config, locate_config
    from gateline.engines import PolicyEngines, read_bundle
    from gateline.engines.case_inputs import CaseEnvironment
    from gateline.engines.cases import locate_policy_and_cases, read_cases, run_cases

    config_file = locate_config()  # A pack can be tested outside any project.
    root, config = (config_file.parent, load_config(config_file)) if config_file else (Path.cwd(), None)
    settings, cases_file = locate_policy_and_cases(directory, config, root)
    bundle, cases = read_bundle(settings, root), read_cases(cases_file)
    tool_names = {case.input["action"].get("tool") for case in cases if "tool" in case.explicit_keys}
    tools = await _load_tools(config, tool_names) if config and tool_names else {}
    async with aclosing(PolicyEngines(opa=None, root=root)) as engines:
        return await run_cases(engines, bundle, cases, CaseEnvironment(config, settings.path, tools))


async def _load_tools(config: Config, tool_names: set[str]) -> dict[str, ToolSpec]:
    """A toolset that cannot be loaded is an error only if one of `tool_names` might be in it."""
    import asyncio

    from gateline.runtime.catalogs import read_catalogs

    results = await asyncio.gather(
        *(read_catalogs(replace(config, tools={name: toolset})) for name, toolset in config.tools.items()),
        return_exceptions=True,
    )
    catalogs = [catalog for result in results if isinstance(result, dict) for catalog in result.values()]
    tools = {tool.name: tool for catalog in catalogs for tool in catalog.tools}
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors and tool_names - tools.keys():
        raise errors[0]
    return tools
