"""The `gateline` command.

Each module in `commands/` defines a Typer `app`, and defers slow imports to keep startup fast.
"""

import errno
import gc
import importlib
import pkgutil
import sys

import typer

from gateline.cli import commands
from gateline.cli.output import print_error
from gateline.cli.strict_command import refuse_repeated_options
from gateline.core.errors import GatelineError
from gateline.runtime.gc_tuning import reduce_gc_frequency
from gateline.runtime.open_files import raise_open_file_limit


def build_app(command_name: str | None = None) -> typer.Typer:
    """Build the CLI. If `command_name` names a module in `commands/`, import only that module."""
    app = typer.Typer(
        help="The gateway between AI agents and their tools: the model proposes, deterministic code decides.",
        no_args_is_help=True,
        add_completion=False,
        # Rich tracebacks can print local variables, which contain secrets. Rich help is slow to import.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    module_names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [command_name] if command_name in module_names else module_names:
        app.add_typer(importlib.import_module(f"{commands.__name__}.{name}").app)
    refuse_repeated_options(app)
    return app


def main() -> None:
    reduce_gc_frequency()
    raise_open_file_limit()
    try:
        build_app(sys.argv[1] if sys.argv[1:] else None)(prog_name="gateline")
    except GatelineError as error:
        print_error(error, as_json="--json" in sys.argv)
        sys.exit(1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = GatelineError(f"cannot write {error.filename or 'a file'}, because its disk is full")
        print_error(cause, as_json="--json" in sys.argv)
        sys.exit(1)
    finally:
        gc.freeze()  # Skip the garbage collector's passes over all loaded modules at interpreter exit.
