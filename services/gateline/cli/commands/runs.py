"""`gateline runs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli import options
from gateline.cli.event_loop import run_coroutine, run_with_client
from gateline.cli.output import print_json, print_table, print_text
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.agent import Action, Agent, Replay, Run
    from gateline.client.gateway import Gateway

app = typer.Typer(name="runs", help="Inspect, resume and replay agent runs.", no_args_is_help=True)

RunReference = Annotated[str, typer.Argument(metavar="ID", help="The run's id, or its trace id.")]
_AGENT_OPTION = typer.Option("--agent", metavar="MODULE:OBJECT", help="Your Agent, such as agent:assistant.")
_MAX_VALUE_LENGTH = 300


@app.command("list")
def list_agent_runs(
    since: Annotated[
        str | None, typer.Option(help="Only runs that were active within this time: 24h.")
    ] = None,
    tenant: options.TenantOption = None,
    credential: options.CredentialFile = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the tenant's runs, oldest first."""
    from datetime import UTC, datetime, timedelta

    from gateline.agent import list_runs
    from gateline.core.durations import parse_duration

    start_time = None if since is None else datetime.now(UTC) - timedelta(seconds=parse_duration(since))
    runs = run_with_client(
        _connect_gateway(tenant, credential), lambda gateway: list_runs(gateway, start_time)
    )
    if as_json:
        for summary in runs:
            print_json(vars(summary) | {"updated": summary.updated.isoformat()})
        return
    print_table(
        ("id", "updated", "stop", "steps", "tokens", "waiting for"),
        (
            (
                summary.id,
                f"{summary.updated:%F %TZ}",
                summary.stop or "-",
                summary.usage["iterations"],
                summary.usage["tokens"],
                summary.waiting_for,
            )
            for summary in runs
        ),
    )


@app.command("show")
def show_run(
    reference: RunReference,
    tenant: options.TenantOption = None,
    credential: options.CredentialFile = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show a run step by step. Long values are shortened, except with --json."""
    _print_run(run_coroutine(_fetch_run(reference, tenant, credential)), as_json)


@app.command("resume")
def resume_run(
    reference: RunReference,
    agent: Annotated[str, _AGENT_OPTION],
    iterations: Annotated[int | None, typer.Option(help="A new iteration limit for the whole run.")] = None,
    tokens: Annotated[int | None, typer.Option(help="A new token limit for the whole run.")] = None,
    dollars: Annotated[float | None, typer.Option(help="A new cost limit for the whole run.")] = None,
    seconds: Annotated[float | None, typer.Option(help="A new time limit for the whole run.")] = None,
    rejections: Annotated[int | None, typer.Option(help="A new rejection limit for the whole run.")] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a parked call.")] = 10,
    grant: options.GrantToken = None,
    grant_file: options.GrantFile = None,
    tenant: options.TenantOption = None,
    credential: options.CredentialFile = None,
    config: options.ConfigFile = None,
    as_json: options.JsonOption = False,
) -> None:
    """Resume a run until it stops. Exits with 1 unless the run completes."""
    from dataclasses import replace

    from gateline.agent import Stop, load_run
    from gateline.telemetry import configure

    read_grant, loaded_agent = options.create_grant_reader(grant, grant_file), _load_agent(agent, config)
    limit_options = {"iterations": iterations, "tokens": tokens, "dollars": dollars, "seconds": seconds}
    limit_overrides: Any = {
        k: v for k, v in (limit_options | {"rejections": rejections}).items() if v is not None
    }
    configure("gateline-agent")

    async def run_resume(gateway: Gateway) -> Run:
        limits = (
            replace((await load_run(gateway, reference)).limits, **limit_overrides)
            if limit_overrides
            else None
        )
        return await loaded_agent.resume(gateway, reference, grant=read_grant, limits=limits, wait=wait)

    _print_run(resumed_run := run_with_client(_connect_gateway(tenant, credential), run_resume), as_json)
    if resumed_run.stop is not Stop.COMPLETED:
        raise typer.Exit(1)


@app.command("replay")
def replay_agent_run(
    reference: RunReference,
    agent: Annotated[str | None, _AGENT_OPTION] = None,
    tenant: options.TenantOption = None,
    credential: options.CredentialFile = None,
    config: options.ConfigFile = None,
    as_json: options.JsonOption = False,
) -> None:
    """Replay a run against the project's current tools and policy, without calling a model or a tool.

    Exits with 1 if any result differs.
    """
    from gateline.agent import replay_run
    from gateline.config import load_config
    from gateline.testing import Sandbox

    async def run_replay() -> Replay:
        project_config, loaded_agent = load_config(config), _load_agent(agent, config) if agent else None
        return await replay_run(
            await _fetch_run(reference, tenant, credential),
            Sandbox(config=project_config),
            agent=loaded_agent,
        )

    report = run_coroutine(run_replay())
    differences = [
        vars(difference) | {"result": difference.result and difference.result.to_json()}
        for difference in report.differences
    ]
    if as_json:
        counts = {"checked": report.checked, "unchecked": report.unchecked}
        print_json({"run": report.run.id, "same": not differences, "differences": differences, **counts})
    else:
        for difference in report.differences:
            print_text(
                f"step {difference.step}: {difference.what} {difference.call or ''}".rstrip()
                + f": was {difference.then}, now {difference.now}"
            )
            if difference.result and difference.result.detail:
                print_text(f"  detail: {_truncate_to_line(difference.result.detail.unwrap_untrusted())}")
        summary = "would differ" if differences else "is the same"
        print_text(
            f"The run {summary}. Calls checked: {report.checked}, not checked: {len(report.unchecked)}."
        )
    if differences:
        raise typer.Exit(1)


def _connect_gateway(tenant: str | None, credential: Path | None) -> Gateway:
    from gateline.client.gateway import Gateway

    return Gateway.connect(tenant, credential=credential)


async def _fetch_run(reference: str, tenant: str | None, credential: Path | None) -> Run:
    from gateline.agent import load_run

    async with _connect_gateway(tenant, credential) as gateway:
        return await load_run(gateway, reference)


def _load_agent(reference: str, config: Path | None) -> Agent:
    from gateline.agent import Agent
    from gateline.config import locate_config
    from gateline.config.object_loader import load_object

    config_file = locate_config(config)  # A harness needs no gateline.toml.
    agent = load_object(reference, config_file.parent if config_file else Path.cwd())
    if not isinstance(agent, Agent):
        raise ConfigError(f"{reference!r} is a {type(agent).__name__}, not an Agent")
    return agent


def _print_run(agent_run: Run, as_json: bool) -> None:
    if as_json:
        return print_json(agent_run.to_json())
    usage = agent_run.usage
    print_text(f"run {agent_run.id}, trace {agent_run.trace_id}")
    print_text(f"task: {'(erased)' if agent_run.task_erased else _truncate_to_line(agent_run.task)}")
    for step in agent_run.steps:
        flags = [name for name in ("erased", "truncated", "rejected") if getattr(step, name)]
        model_text = step.text and step.text.unwrap_untrusted()
        print_text(
            " ".join(
                [
                    f"step {step.number}:",
                    *(f"({flag})" for flag in flags),
                    _truncate_to_line(model_text) if model_text else "",
                ]
            )
        )
        for action in step.actions:
            call = (
                f"{_truncate_to_line(action.tool)} {_truncate_to_line(action.arguments)}"
                if action.tool
                else action.id
            )
            print_text(f"  {call} -> {_format_action_status(action)}")
    print_text(
        f"{usage.iterations} steps, {usage.tokens} tokens, ${usage.dollars:.4f}, {usage.seconds:.1f} s"
    )
    if agent_run.stop is None:
        return print_text("not stopped: a process is driving it, or died while it did")
    if agent_run.cause:
        print_text(f"the provider reported: {_truncate_to_line(agent_run.cause.unwrap_untrusted())}")
    waiting_text = agent_run.waiting_for and f"Waiting for {agent_run.waiting_for}."
    return print_text(
        " ".join(filter(None, [f"{agent_run.stop}:", agent_run.stop.message, agent_run.detail, waiting_text]))
    )


def _format_action_status(action: Action) -> str:
    if (result := action.latest_result) is None:
        return "malformed" if action.malformed else "no result"
    return f"{result.status}{f' ({result.code})' if result.code else ''}, call {result.id}"


def _truncate_to_line(value: object) -> str:
    """Truncate `value` and collapse it to one line, so that model output cannot forge a report line."""
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
