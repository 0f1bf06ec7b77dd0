"""The protocol between the loop and a language model, and a scripted model for tests."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from gateline.client.gateway import ToolOffer
from gateline.core.errors import GatelineError
from gateline.core.media import Image


class ModelError(GatelineError):
    """The model returned no usable reply. The run stops, and can be resumed.

    The message is stored with the run and is never erased, so it must not quote the conversation.
    `cause` may: it is stored with the run's erasable content.
    """

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class ToolCall:
    tool: str
    arguments: dict[str, Any] | str = field(default_factory=dict)
    """The parsed arguments, or the raw JSON text that the model generated."""
    id: str = ""
    """In a request, correlates the call with its result. The loop ignores the ids in a reply."""
    problem: str | None = None
    """In a reply, why the arguments cannot be used. The model is told, and the call is not made."""

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    """Any untrusted content in it is already fenced."""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """In a tool message, the id of the corresponding call."""
    failed: bool = False
    state: Any = None
    images: Sequence[Image] = ()
    """In a tool message. `text` has a note for each, so a model that takes no images can ignore them."""


@dataclass(frozen=True)
class Request:
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolOffer] = ()
    max_tokens: int = 4096
    step: int = 0
    """The number of replies that the run has received so far."""


@dataclass(frozen=True)
class Reply:
    """A model's reply. If `calls` is empty, `text` is the final answer to the task."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    input_tokens: int = 0
    output_tokens: int = 0
    truncated: bool = False
    state: Any = None
    """Opaque JSON that must be sent back to the provider with this message, such as signed reasoning."""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    async def complete(self, request: Request) -> Reply:
        """Raises `ModelError` if there is no reply."""


ScriptEntry = Reply | str | ToolCall | Sequence[ToolCall]
ScriptCallback = Callable[[Request], ScriptEntry]


class ScriptedModel:
    """Replies with the script entry at index `request.step`, so it also works for a resumed run.

    An entry is an answer, a call, a list of calls, a `Reply`, or a function from the request to one of those.
    If `script` is a single function, it is called for every step.
    """

    name = "scripted"

    def __init__(self, script: Sequence[ScriptEntry | ScriptCallback] | ScriptCallback) -> None:
        self._script = script
        self.requests: list[Request] = []

    async def complete(self, request: Request) -> Reply:
        self.requests.append(request)
        if not callable(self._script) and request.step >= len(self._script):
            raise ModelError(f"`script` has no entry for step {request.step + 1}")
        entry = self._script if callable(self._script) else self._script[request.step]
        response = entry(request) if callable(entry) else entry
        if isinstance(response, Reply):
            return response
        if isinstance(response, str):
            return Reply(response)
        return Reply(calls=[response] if isinstance(response, ToolCall) else response)
