"""`gateline eval`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import ConfigFile, ContextOption, JsonOption, parse_json_object
from gateline.cli.output import print_json, print_table, print_text
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.evals import CaseOutcome

app = typer.Typer()

_STATUSES = ("passed", "failed", "skipped")


@app.command("eval")
def evaluate_project(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SUITE", help="Suite files, or directories of them. Default: evals/."),
    ] = None,
    red_team: Annotated[bool, typer.Option(help="Run the built-in cases and the derived ones.")] = True,
    matching: Annotated[
        str, typer.Option("--match", "-k", help="Run only cases whose name contains this text.")
    ] = "",
    tenant: Annotated[str | None, typer.Option(help="Default: every tenant that has its own rules.")] = None,
    context: ContextOption = None,
    junit_file: Annotated[Path | None, typer.Option("--junit", help="Also write JUnit XML here.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail if a case is skipped.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also list the cases that pass.")] = False,
    config_file: ConfigFile = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate this project against a prompt-injected model. No tool runs, and no broker is needed."""
    import logging

    from gateline.config import load_config
    from gateline.evals import evaluate, read_suite, render_junit

    # The cases inject crashes and forged records on purpose, so the stages' error logs are expected.
    logging.getLogger("gateline").setLevel(logging.CRITICAL)
    config, context_values = load_config(config_file), parse_json_object(context, "--context")
    suites_by_path = {
        file: read_suite(file) for file in _find_suite_files(paths or [], config.root / "evals")
    }
    suites = {str(file).removeprefix(f"{config.root}/"): suite for file, suite in suites_by_path.items()}

    async def collect_outcomes() -> list[CaseOutcome]:
        collected_outcomes = []
        async for outcome in evaluate(
            config, suites, red_team=red_team, context=context_values, tenant=tenant, matching=matching
        ):
            collected_outcomes.append(outcome)
            if as_json:
                print_json(vars(outcome))
        return collected_outcomes

    if not (outcomes := run_coroutine(collect_outcomes())):
        raise ConfigError("no case was run: check --match, or pass a suite that has cases")
    if not as_json:
        _print_outcomes(outcomes, verbose)
    if junit_file:
        try:
            junit_file.parent.mkdir(parents=True, exist_ok=True)
            junit_file.write_bytes(render_junit(outcomes))
        except OSError as error:
            raise ConfigError(f"cannot write {junit_file}: {error.strerror}") from None
    statuses = {outcome.status for outcome in outcomes}
    if "failed" in statuses or "passed" not in statuses or (strict and "skipped" in statuses):
        raise typer.Exit(1)


def _find_suite_files(paths: list[Path], default_directory: Path) -> list[Path]:
    files = []
    for path in paths or ([default_directory] if default_directory.is_dir() else []):
        matches = sorted(path.rglob("*.toml")) if path.is_dir() else [path]
        if paths and not matches:
            raise ConfigError(f"there is no .toml file in {path}")
        files += matches
    return files


def _print_outcomes(outcomes: list[CaseOutcome], verbose: bool) -> None:
    if listed_outcomes := [outcome for outcome in outcomes if verbose or outcome.status != "passed"]:
        rows = [
            (outcome.status, outcome.suite, outcome.case, outcome.tool, outcome.detail)
            for outcome in listed_outcomes
        ]
        print_table(["result", "suite", "case", "tool", "detail"], rows)
        print_text("")
    counts = Counter[tuple[str, str]]((outcome.suite, outcome.status) for outcome in outcomes)
    suites = dict.fromkeys(outcome.suite for outcome in outcomes)
    print_table(
        ["suite", *_STATUSES], [(name, *(counts[name, status] for status in _STATUSES)) for name in suites]
    )
    totals = Counter[str](outcome.status for outcome in outcomes)
    print_text("\n" + ", ".join(f"{totals[status]} {status}" for status in _STATUSES))
