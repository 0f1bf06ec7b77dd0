"""The final or current result of a call."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from gateline.client.confirmation import ConfirmationRequest
from gateline.core import times
from gateline.core.codes import CONFIRMATION_MESSAGE, STATUS_MESSAGES, Code, Status
from gateline.core.media import Image, extract_images, replace_media
from gateline.core.untrusted import Untrusted


@dataclass(frozen=True)
class Result:
    id: str
    status: Status
    code: Code | None = None
    output: Untrusted[Any] | None = None
    """None if the tool did not run, or if its output was not stored."""
    detail: Untrusted[str] | None = None
    """The policy's reasons, a tool's refusal, or the schema rule that failed."""
    replayed: bool = False
    """True for an earlier call's result: the tool did not run again, and nothing was charged."""
    approval_id: str | None = None
    """The id of the open request, for APPROVAL_REQUIRED and UNKNOWN."""
    finished_at: datetime | None = None
    """The time at which the replayed call finished."""
    is_stale: bool = False
    """True if this deduplicated call replays an unacknowledged call that finished over an hour ago."""
    acknowledgment: str | None = field(default=None, repr=False)
    """The token that `Gateway.acknowledge` sends."""
    confirmation: ConfirmationRequest | None = field(default=None, repr=False)
    """Set while the person for whom the call was made must confirm it. See `Gateway.confirm_call`."""

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    @property
    def message(self) -> str:
        """The fixed message of the code or status. It contains no untrusted text."""
        if self.confirmation:
            return CONFIRMATION_MESSAGE
        return self.code.message if self.code else STATUS_MESSAGES[self.status]

    @property
    def images(self) -> list[Image]:
        """The images in an MCP tool's output. `for_model` has only a note for each."""
        return extract_images(self.output.unwrap_untrusted()) if self.output else []

    @property
    def text_output(self) -> Untrusted[Any] | None:
        """`output` with a short note in place of binary data."""
        return self.output and Untrusted(replace_media(self.output.unwrap_untrusted()), self.output.source)

    def for_model(self) -> str:
        """Return the text for a model: the fixed message, then `output` and `detail` in untrusted tags."""
        summary = f"{self.status}{f' ({self.code})' if self.code else ''}: {self.message}"
        if self.replayed:
            finish_text = (
                f", which ended at {self.finished_at:%Y-%m-%d %H:%M:%S} UTC" if self.finished_at else ""
            )
            summary += f" This is the result of an earlier, identical call{finish_text}. Nothing ran now."
        if self.is_stale:
            summary += " If you meant a new call, send it again."
        if self.status in (Status.APPROVAL_REQUIRED, Status.PENDING):
            summary += f" Its id is {self.approval_id or self.id}."
        return "\n".join(
            [summary, *(part.fenced() for part in (self.text_output, self.detail) if part is not None)]
        )

    def to_json(self) -> dict[str, Any]:
        """Return a JSON object. `output` and `detail` are unwrapped, so do not pass it to a model."""
        return {
            **{name: getattr(self, name) for name in ("id", "status", "code", "replayed", "approval_id")},
            "finished_at": self.finished_at and self.finished_at.isoformat(),
            "message": self.message,
            "output": self.output and self.output.unwrap_untrusted(),
            "detail": self.detail and self.detail.unwrap_untrusted(),
            **({"confirmation": self.confirmation.to_json()} if self.confirmation else {}),
        }

    @classmethod
    def from_response(cls, call_id: str, response: dict[str, Any] | None, *, is_joined: bool = False) -> Self:
        if response is None:
            return cls(call_id, Status.PENDING)
        code, detail = response.get("code"), response.get("detail")
        return cls(
            call_id,
            Status(response["status"]),
            code and Code(code),
            Untrusted(response["output"], "tool") if "output" in response else None,
            None if detail is None else Untrusted(detail, "detail"),
            response.get("replayed", is_joined and response["final"] and "follows" not in response),
            response.get("approval_id"),
            times.to_datetime(response["finished"]) if "finished" in response else None,
            response.get("stale", False),
            response.get("acknowledgment"),
            ConfirmationRequest.from_record(response["confirmation"]) if "confirmation" in response else None,
        )
