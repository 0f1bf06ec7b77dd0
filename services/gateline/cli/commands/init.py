"""`gateline init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gateline.cli.options import JsonOption
from gateline.cli.output import print_json, print_text
from gateline.core.errors import ConfigError

app = typer.Typer()

_TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "template"
_NEXT_STEPS = """
  gateline up                 # the broker, OPA and every stage; leave it running

Then, in a second terminal in that directory:
  export GATELINE_GRANT=$(gateline grant issue --agent bot --profile support --on-behalf-of dana)
  python agent.py             # reads orders, adds a note, and asks you to confirm a refund

The refund then waits for finance. In a third:
  gateline approvals list
  gateline approvals approve ID --as alice"""


@app.command("init")
def init_project(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Created if it does not exist.")] = Path(),
    as_json: JsonOption = False,
) -> None:
    """Create a project with tools, a policy, an agent and tests. Never overwrites a file."""
    sources = {
        file.relative_to(_TEMPLATE_DIRECTORY).as_posix().removesuffix(".in"): file
        for file in sorted(_TEMPLATE_DIRECTORY.rglob("*.in"))
    }
    gitignore_source = sources.pop("gitignore")
    if existing_files := [
        name for name in sources if (directory / name).exists() or (directory / name).is_symlink()
    ]:
        raise ConfigError(
            f"{directory.absolute()} already has {', '.join(existing_files)}, so nothing was written:"
            " pass a new directory, as in `gateline init my-project`"
        )
    files = {name: source.read_bytes() for name, source in sources.items()}
    if not (directory / ".gitignore").exists():
        files[".gitignore"] = gitignore_source.read_bytes()
    try:
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("xb") as file:
                file.write(content)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    if as_json:
        print_json({"folder": directory.absolute(), "files": list(files)})
        return
    cd_command = "" if directory.resolve() == Path.cwd() else f"\n  cd {shlex.quote(str(directory))}"
    print_text(f"Wrote {', '.join(files)}.\n\nNext:{cd_command}{_NEXT_STEPS}")
