"""`gateline tools`."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.operator_commands import run_as_oncall, run_as_operator
from gateline.cli.options import ConfigFile, CredentialFile, JsonOption
from gateline.cli.output import print_json, print_line, print_result, print_rows, print_text
from gateline.core.errors import ConfigError, GatelineError

if TYPE_CHECKING:
    from gateline.core.settings import Config, ToolsetSettings
    from gateline.tools.imported.review import Finding

app = typer.Typer(
    name="tools",
    help="List, disable and enable tools, and import those of other systems.",
    no_args_is_help=True,
)

ToolsetArgument = Annotated[str | None, typer.Argument(help="The default is every imported toolset.")]

ToolName = Annotated[str, typer.Argument(metavar="NAME")]
TenantScope = Annotated[str | None, typer.Option("--tenant", help="The default is all tenants.")]

_CONTROL_TIMEOUT = 5.0
_PENDING_STATES = ("changed", "new", "gone")


@app.command("list")
def list_tools(config_file: ConfigFile = None, as_json: JsonOption = False) -> None:
    """List the tools that `apply` would publish or withhold. If the deployment runs, show the disabled."""
    from gateline.config import load_config
    from gateline.tools import load_toolset

    config = load_config(config_file, check_files=False)
    rows: list[dict[str, Any]] = []
    for toolset, settings in config.tools.items():
        catalog = run_coroutine(load_toolset(settings, config.root).load_catalog())
        for warning in catalog.warnings:
            print_text(f"warning: {warning}", error=True)
        rows += [{"toolset": toolset, **spec.to_offer()} for spec in catalog.tools]
        rows += [
            {"toolset": toolset, "name": name, "withheld": reason}
            for name, reason in catalog.withheld.items()
        ]
    columns = ["toolset", "name", "side_effect", "capability", "tier", "withheld"]
    if scopes_by_tool := run_coroutine(_fetch_disabled_tools(config)):
        columns.append("disabled_for")
        for row in rows:
            row["disabled_for"] = scopes_by_tool.get(row["name"], [])
    print_rows(rows, columns, as_json=as_json)


async def _fetch_disabled_tools(config: Config) -> dict[str, list[str]]:
    """Return nothing if the project has no operator's credential, or its deployment is not running."""
    import asyncio

    from gateline.client.credentials import get_credential_path

    if (path := get_credential_path(config.data_directory, "operator")).exists():
        from gateline.client.operator import Operator

        with suppress(GatelineError, TimeoutError):
            async with asyncio.timeout(_CONTROL_TIMEOUT), Operator.connect(credential=path) as operator:
                return (await operator.read_control()).group_disabled_tools()
    return {}


@app.command("disable")
def disable_tool(
    tool: ToolName, tenant: TenantScope = None, credential: CredentialFile = None, as_json: JsonOption = False
) -> None:
    """Disable a tool: once this returns, no call to it starts. It needs no `apply`."""
    run_as_oncall(credential, lambda client: client.disable_tool(tool, tenant=tenant))
    fields = {"tool": tool, "tenant": tenant, "disabled": True}
    print_result(f"tool {tool} is disabled for {tenant or 'all tenants'}", fields, as_json=as_json)


@app.command("enable")
def enable_tool(
    tool: ToolName, tenant: TenantScope = None, credential: CredentialFile = None, as_json: JsonOption = False
) -> None:
    """Undo `tools disable` with the same arguments."""
    tenants = run_as_operator(credential, lambda operator: operator.enable_tool(tool, tenant=tenant))
    text = f"tool {tool} is enabled" + (f", except for {', '.join(tenants)}" if tenants else "")
    fields = {"tool": tool, "tenant": tenant, "disabled": False, "still_disabled_for": tenants}
    print_result(text, fields, as_json=as_json)


@app.command("diff")
def diff_tools(
    toolset: ToolsetArgument = None, config_file: ConfigFile = None, as_json: JsonOption = False
) -> None:
    """Show how the upstream's tools differ from gateline.lock. Fails if they do."""
    from gateline.config import load_config
    from gateline.tools.imported.lock_file import LockedToolset, read_lock
    from gateline.tools.imported.review import compare_listing
    from gateline.tools.imported.toolset import ImportedToolset

    config = load_config(config_file, check_files=False)
    locks, findings = read_lock(config.root), []
    for settings in _select_toolsets(config, toolset):
        listing = run_coroutine(ImportedToolset(settings, config.root).fetch_listing())
        findings += compare_listing(settings, locks.get(settings.name, LockedToolset()), listing)
    _print_findings(findings, as_json=as_json)
    if any(finding.state in _PENDING_STATES for finding in findings):
        raise typer.Exit(1)


@app.command("import")
def import_tools(
    toolset: ToolsetArgument = None,
    accept: Annotated[
        list[str] | None,
        typer.Option("--accept", metavar="TOOL@DIGEST", help="Pin the definition that has this digest."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Do not modify any file.")] = False,
    config_file: ConfigFile = None,
    as_json: JsonOption = False,
) -> None:
    """Pin the upstream's new tools in gateline.lock. Fails while a changed one is not accepted."""
    from copy import deepcopy

    from gateline.config import find_config, load_config
    from gateline.tools.imported import lock_file, review
    from gateline.tools.imported.rules import check_rules
    from gateline.tools.imported.toolset import ImportedToolset

    file = find_config(config_file)
    config = load_config(file, check_files=False)
    toolsets, locks = _select_toolsets(config, toolset), lock_file.read_lock(config.root)
    listings = {
        settings.name: run_coroutine(ImportedToolset(settings, config.root).fetch_listing())
        for settings in toolsets
    }
    accepted_digests = review.parse_accept_options(accept or (), listings.values())
    original_locks, findings = deepcopy(locks), []
    for settings in toolsets:
        lock = locks.setdefault(settings.name, lock_file.LockedToolset())
        findings += review.import_listing(settings, lock, listings[settings.name], accepted_digests)
    locks = {name: lock for name, lock in locks.items() if name in config.tools}
    if is_written := not dry_run and locks != original_locks:
        lock_file.write_lock(config.root, locks)
        for settings in toolsets:
            review.remove_legacy_digests(file, settings, locks[settings.name])
    _print_findings(findings, as_json=as_json)
    if is_written and not as_json:
        print_text(f"Written to {config.root / lock_file.FILE_NAME}. Review it, then run `gateline apply`.")
    for settings in toolsets:
        names = [finding.tool for finding in findings if finding.toolset == settings.name]
        for warning in check_rules(settings, {*names} - {review.INSTRUCTIONS}):
            print_text(f"warning: {warning}", error=True)
    if any(finding.state in ("changed", "new") for finding in findings):
        print_text("A definition that is not accepted stays withheld. Read each change.", error=True)
        raise typer.Exit(1)


def _select_toolsets(config: Config, name: str | None) -> list[ToolsetSettings]:
    from gateline.core.settings import UPSTREAM_PROTOCOLS

    toolsets = [settings for settings in config.tools.values() if settings.protocol]
    if not toolsets:
        tables = " or ".join(f"[tools.NAME.{protocol}]" for protocol in UPSTREAM_PROTOCOLS)
        raise ConfigError(f"gateline.toml defines no imported toolset: add {tables}")
    if selected := [settings for settings in toolsets if name in (None, settings.name)]:
        return selected
    names = ", ".join(settings.name for settings in toolsets)
    raise ConfigError(f"TOOLSET must be one of the imported toolsets: {names}")


def _print_findings(findings: list[Finding], *, as_json: bool) -> None:
    if as_json:
        for finding in findings:
            print_json(vars(finding))
        return
    for toolset in dict.fromkeys(finding.toolset for finding in findings):
        own_findings = [finding for finding in findings if finding.toolset == toolset]
        for finding in own_findings:
            if finding.state not in ("unchanged", "disabled"):
                _print_finding(finding)
        state_counts = Counter(finding.state for finding in own_findings)
        print_line(f"{toolset}: {', '.join(f'{count} {state}' for state, count in state_counts.items())}")


def _print_finding(finding: Finding) -> None:
    note = finding.reason or finding.side_effect
    print_line(f"{finding.state:10}{finding.tool}{f': {note}' if note else ''}")
    if finding.state in ("changed", "new"):
        print(finding.diff)
        print_line(f"To pin this definition: --accept {finding.tool}@{finding.digest}")
        print()
