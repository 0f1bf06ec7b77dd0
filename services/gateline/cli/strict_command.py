"""Refuses a repeated option that takes one value.

Typer would keep the last, so `grant revoke --agent a --agent b` would report success and leave `a` active.
"""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption


class _StrictCommand(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        _, _, given_parameters = self.make_parser(context).parse_args(list(arguments))
        for parameter, count in Counter(given_parameters).items():
            if (
                count > 1
                and isinstance(parameter, TyperOption)
                and not (parameter.multiple or parameter.is_flag)
            ):
                context.fail(f"{parameter.opts[0]} takes one value, but was given {count} times")
        return super().parse_args(context, arguments)


def refuse_repeated_options(app: typer.Typer) -> None:
    """Apply the check to every command of `app`, at any depth."""
    for command in app.registered_commands:
        command.cls = _StrictCommand
    for group in app.registered_groups:
        if group.typer_instance:
            refuse_repeated_options(group.typer_instance)
