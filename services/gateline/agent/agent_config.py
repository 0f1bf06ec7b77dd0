"""An agent's configuration: its model, its verifier and goal, and the context that it gives the policy."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from gateline.agent.context import TokenCounter, estimate_tokens
from gateline.agent.limits import Limits, Price
from gateline.agent.model import Model
from gateline.agent.run import Action, Json, Run
from gateline.client.confirmation import ConfirmationRequest
from gateline.client.gateway import DEFAULT_TIMEOUT
from gateline.core.errors import ConfigError
from gateline.core.untrusted import Untrusted

type MaybeAwaitable[T] = T | Awaitable[T]
Feedback = str | Untrusted[str]
StepVerdict = Literal["continue", "rejected", "completed"]

GOAL_NOT_MET = "The goal has not been met yet."
_RESERVED_CONTEXT_KEYS = ("as_of", "provenance", "run")


@dataclass(frozen=True)
class AgentConfig:
    model: Model
    _: KW_ONLY
    instructions: str = ""
    limits: Limits = field(default_factory=Limits)
    price: Price | None = None
    context: Mapping[str, Any] | Callable[[Run, Action], MaybeAwaitable[Mapping[str, Any]]] | None = None
    """The policy context. A function is called before each proposal."""
    verifier: Callable[[Run], MaybeAwaitable[Feedback | bool | None]] | None = None
    """Checks `run.answer`. None or True accepts it. False, or feedback text for the model, rejects it."""
    goal: Callable[[Run], MaybeAwaitable[bool]] | None = None
    """Called after each step. True completes the run; until then, every answer is rejected."""
    confirmer: Callable[[Run, ConfirmationRequest], MaybeAwaitable[bool | None]] | None = None
    """Asks the person for whom the agent acts. True confirms, False declines, and None suspends the run."""
    context_tokens: int = 100_000
    reply_tokens: int = 4096
    count_tokens: TokenCounter = estimate_tokens
    call_timeout: float = DEFAULT_TIMEOUT

    async def build_policy_context(self, run: Run, action: Action) -> Json:
        if callable(self.context):
            return validate_context({**run.context, **await _await_if_needed(self.context(run, action))})
        return run.context

    async def request_confirmation(self, run: Run, request: ConfirmationRequest) -> bool | None:
        answer = await _await_if_needed(self.confirmer(run, request)) if self.confirmer else None
        if not isinstance(answer, bool | None):  # The text "no" must not count as true.
            raise ConfigError(f"`confirmer` returned {type(answer).__name__}: return True, False or None")
        return answer

    async def evaluate_last_step(self, run: Run) -> tuple[StepVerdict, Feedback | None]:
        """Apply `goal` and `verifier` to the last step of `run`, and return the verdict and any feedback."""
        step, is_goal_met = run.steps[-1], await _await_if_needed(self.goal(run)) if self.goal else False
        if not step.is_answer:
            return "completed" if is_goal_met else "continue", None
        if self.goal and not is_goal_met:
            return "rejected", GOAL_NOT_MET
        feedback = await _await_if_needed(self.verifier(run)) if self.verifier else None
        if feedback is None or feedback is True:
            return "completed", None
        if not isinstance(feedback, str | Untrusted | bool):
            raise ConfigError(
                f"`verifier` returned {type(feedback).__name__}: "
                "return None or True to accept, or False or text to reject"
            )
        return "rejected", None if isinstance(feedback, bool) else feedback


def validate_context(context: Json) -> Json:
    if reserved_keys := [name for name in _RESERVED_CONTEXT_KEYS if name in context]:
        raise ConfigError(f"the loop sets context.{reserved_keys[0]} itself: remove that key from `context`")
    return context


async def _await_if_needed[T](value: MaybeAwaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
