"""What a tool's `reconciler` returns. None means that it cannot tell."""

from dataclasses import dataclass
from typing import Any

from gateline.tools.errors import ToolExecutionError
from gateline.tools.outputs import convert_output


@dataclass(frozen=True, slots=True)
class Done:
    """The call took effect. `output` becomes its output, as if the tool had returned it."""

    output: Any = None


@dataclass(frozen=True, slots=True)
class NotDone:
    """The call has not taken effect so far. The caller and the approvers see `detail`."""

    detail: str | None = None


@dataclass(frozen=True, slots=True)
class DoneWithoutOutput:
    """Replaces a `Done` whose output a post-hook failed on."""

    detail: str


def convert_answer(answer: object) -> Done | NotDone | None:
    """A guess at the meaning of any other value, such as False, could run a WRITE twice."""
    if isinstance(answer, NotDone) and not isinstance(answer.detail, str | None):
        raise ToolExecutionError(f"the detail of NotDone must be a str, not {type(answer.detail).__name__}")
    if not isinstance(answer, Done | NotDone | None):
        raise ToolExecutionError(
            f"a reconciler must return Done(output), NotDone() or None, not {type(answer).__name__}"
        )
    return Done(convert_output(answer.output)) if isinstance(answer, Done) else answer
