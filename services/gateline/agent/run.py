"""A run's state, built from its events. The driver and every reader use the same `apply_event`."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from gateline.agent import tracing
from gateline.agent.context import Document
from gateline.agent.erasure_labels import extract_subjects
from gateline.agent.limits import Limits, Stop, Usage, to_json_amounts
from gateline.agent.run_events import (
    ObservedEvent,
    PlannedEvent,
    ProposedEvent,
    RunEvent,
    StartedEvent,
    StoppedEvent,
    TakenEvent,
    VerifiedEvent,
)
from gateline.client.result import Result
from gateline.core import ids, times
from gateline.core.codes import Status
from gateline.core.untrusted import Untrusted

Json = dict[str, Any]


@dataclass
class ProposalAttempt:
    """One proposal of an action. An action has several only after a resume."""

    id: str
    time: int
    context: Json = field(repr=False)
    grant_claims: Json = field(repr=False)
    """The claims of the attempt's grant, and a digest of the tools that the grant allowed."""
    result: Result | None = None
    was_parked: bool = False

    @property
    def is_open(self) -> bool:
        return self.result is None or self.result.status in (Status.APPROVAL_REQUIRED, Status.PENDING)


@dataclass
class Action:
    """A tool call that the model requested."""

    step: int
    index: int
    id: str
    """The id of its first proposal."""
    tool: str = field(default="", repr=False)
    arguments: Json = field(default_factory=dict, repr=False)
    malformed: bool = False
    """True if the arguments were not a JSON object. Such an action is never proposed."""
    problem: str | None = field(default=None, repr=False)
    """For a malformed action, the cause, unless its arguments were simply not a JSON object."""
    attempts: list[ProposalAttempt] = field(default_factory=list)
    result: Result | None = None
    """None until there is a result for the model to read."""
    settled: bool = False

    @property
    def latest_result(self) -> Result | None:
        """The final result, or else the last intermediate result that the loop observed."""
        return self.result or next(
            (attempt.result for attempt in reversed(self.attempts) if attempt.result), None
        )

    def to_json(self) -> Json:
        return {
            **{name: getattr(self, name) for name in ("id", "tool", "arguments", "malformed")},
            "calls": [attempt.id for attempt in self.attempts],
            "context": self.attempts[-1].context if self.attempts else None,
            "result": self.latest_result and self.latest_result.to_json(),
        }


@dataclass
class Step:
    """One model reply, with its actions and its verdict."""

    number: int
    actions: list[Action]
    truncated: bool
    grant_claims: Json = field(repr=False)
    text: Untrusted[str] | None = None
    state: Any = field(default=None, repr=False)
    verified: bool = False
    rejected: bool = False
    feedback: str | Untrusted[str] | None = field(default=None, repr=False)
    erased: bool = False

    @property
    def is_answer(self) -> bool:
        return not self.actions and not self.truncated

    def to_json(self) -> Json:
        return {
            **{name: getattr(self, name) for name in ("number", "truncated", "rejected", "erased")},
            "text": _unwrap_text(self.text),
            "feedback": _unwrap_text(self.feedback),
            "actions": [action.to_json() for action in self.actions],
        }


@dataclass
class Run:
    id: str
    model: str = ""
    task: str = field(default="", repr=False)
    instructions: str = field(default="", repr=False)
    documents: list[Document] = field(default_factory=list, repr=False)
    context: Json = field(default_factory=dict, repr=False)
    as_of: datetime | None = None
    """None if the run uses the current time: each call's `as_of` is then the time of that call."""
    limits: Limits = field(default_factory=Limits)
    usage: Usage = field(default_factory=Usage)
    steps: list[Step] = field(default_factory=list, repr=False)
    stop: Stop | None = None
    """None while a process drives the run, and also if that process crashed."""
    detail: str | None = None
    cause: Untrusted[str] | None = None
    """After a `model_error`: the provider's own message. Unlike `detail`, it is erased with the content."""
    waiting_for: str | None = None
    """The id of the undecided approval request, or of the call that has no result yet."""
    unconfirmed_result: Result | None = field(default=None, repr=False, compare=False)
    """The argument for `Gateway.confirm_call`, if the driver stopped for a confirmation. Not stored."""
    erased: bool = False
    task_erased: bool = False
    """True if the task, instructions and documents were erased."""
    subjects: set[str] = field(default_factory=set, repr=False)
    grant_claims: Json = field(default_factory=dict, repr=False)
    event_count: int = 0

    @property
    def trace_id(self) -> str:
        return tracing.to_trace_id(self.id)

    @property
    def started(self) -> datetime:
        return times.to_datetime(ids.get_timestamp(self.id))

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step.actions]

    @property
    def answer(self) -> Untrusted[str] | None:
        """The model's final answer, or None if there is none or it was rejected."""
        last_step = self.steps[-1] if self.steps else None
        return last_step.text if last_step and last_step.is_answer and not last_step.rejected else None

    def to_json(self) -> Json:
        """Serialize the run. Untrusted text is unwrapped, so do not show the result to a model."""
        field_names = (
            "id",
            "trace_id",
            "model",
            "stop",
            "detail",
            "waiting_for",
            "erased",
            "task",
            "instructions",
        )
        return {
            **{name: getattr(self, name) for name in field_names},
            "started": self.started.isoformat(),
            "as_of": self.as_of and self.as_of.isoformat(),
            "limits": to_json_amounts(self.limits),
            "usage": to_json_amounts(self.usage),
            "cause": _unwrap_text(self.cause),
            "answer": _unwrap_text(self.answer),
            "documents": [document.to_json() for document in self.documents],
            "steps": [step.to_json() for step in self.steps],
        }

    def apply_event(self, event: RunEvent, content: Json | None) -> None:
        """Apply `event` through `_apply_<type>`. `content` is None if it is absent or was erased."""
        self.event_count = event["number"] + 1
        usage: Json = {**event["usage"], "dollars": Decimal(event["usage"]["dollars"])}
        self.usage = Usage(**usage)
        self.stop = self.detail = self.cause = self.waiting_for = self.unconfirmed_result = None
        getattr(self, f"_apply_{event['type']}")(event, content)
        if event["content"] and content is None:
            self.erased = True
            if self.steps and event["type"] != "stopped":
                self.steps[-1].erased = True

    def _apply_started(self, event: StartedEvent, content: Json | None) -> None:
        self.as_of = datetime.fromisoformat(event["as_of"]) if event["as_of"] else None
        self.task_erased = content is None
        if content:
            self.task, self.instructions = content["task"], content["instructions"]
            self.documents = [Document(**document) for document in content["documents"]]
            self.context, self.subjects = content["context"], set(content["subjects"])

    def _apply_taken(self, event: TakenEvent, content: Json | None) -> None:
        dollars = event["limits"]["dollars"]
        limits: Json = {**event["limits"], "dollars": dollars and Decimal(dollars)}
        self.limits = Limits(**limits)
        self.model, self.grant_claims = event["model"], event["terms"]

    def _apply_planned(self, event: PlannedEvent, content: Json | None) -> None:
        number = len(self.steps) + 1
        actions = [Action(number, index, call) for index, call in enumerate(event["calls"])]
        self.steps.append(step := Step(number, actions, event["truncated"], self.grant_claims))
        if content:
            step.text, step.state = Untrusted(content["text"], "model"), content["state"]
            for action, call in zip(actions, content["calls"], strict=True):
                action.tool, action.arguments = call["tool"], call["arguments"] or {}
                action.settled = action.malformed = call["arguments"] is None
                action.problem = call.get("problem")

    def _apply_proposed(self, event: ProposedEvent, content: Json | None) -> None:
        context = content["context"] if content else {}
        self.subjects |= extract_subjects(context)
        attempt = ProposalAttempt(event["call"], times.from_text(event["time"]), context, self.grant_claims)
        self.steps[-1].actions[event["action"]].attempts.append(attempt)

    def _apply_observed(self, event: ObservedEvent, content: Json | None) -> None:
        action = self.steps[-1].actions[event["action"]]
        field_names = ("status", "code", "replayed", "approval_id", "finished")
        answer = {name: value for name, value in event.items() if name in field_names}
        result = Result.from_response(event["call"], answer | (content or {}))
        attempt = next(attempt for attempt in action.attempts if attempt.id == event["call"])
        attempt.result = result
        attempt.was_parked |= result.status is Status.APPROVAL_REQUIRED
        if event["settled"]:
            action.settled, action.result = True, result

    def _apply_verified(self, event: VerifiedEvent, content: Json | None) -> None:
        step = self.steps[-1]
        step.verified, step.rejected = True, event["verdict"] == "rejected"
        if content:
            text, source = content["feedback"], content["source"]
            step.feedback = text if source is None else Untrusted(text, source)

    def _apply_stopped(self, event: StoppedEvent, content: Json | None) -> None:
        self.stop, self.detail, self.waiting_for = Stop(event["stop"]), event["detail"], event["waiting_for"]
        self.cause = Untrusted(content["cause"], "provider") if content else None


def _unwrap_text(text: str | Untrusted[str] | None) -> str | None:
    return text.unwrap_untrusted() if isinstance(text, Untrusted) else text


def find_unknown_result(action: Action) -> Result | None:
    """Return an UNKNOWN result of `action`, preferring the latest one that has an `approval_id`."""
    results = [attempt.result for attempt in action.attempts if attempt.result]
    unknown_results = [result for result in results if result.status is Status.UNKNOWN]
    return next(
        (result for result in reversed(unknown_results) if result.approval_id),
        unknown_results[0] if unknown_results else None,
    )
