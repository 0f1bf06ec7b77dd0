"""`gateline demo`."""

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import JsonOption

app = typer.Typer()


@app.command("demo")
def start_demo(as_json: JsonOption = False) -> None:
    """Run a paper-trading agent through each gate on a real broker, in a temporary directory."""
    if not run_coroutine(_run_until_stopped(as_json)):
        raise typer.Exit(130)


async def _run_until_stopped(as_json: bool) -> bool:
    from gateline.demo.renderers import JsonRenderer, TerminalRenderer
    from gateline.demo.scenario import run_demo
    from gateline.runtime.process import create_stop_event, run_unless_stopped

    renderer = JsonRenderer() if as_json else TerminalRenderer()
    if completed := await run_unless_stopped(create_stop_event(), run_demo(renderer)):
        renderer.print_section("Now with your own tools: gateline init my-project")
    return completed
