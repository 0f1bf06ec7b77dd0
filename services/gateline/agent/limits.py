"""A run's limits, its usage, and its stop reasons."""

import math
from dataclasses import dataclass, fields
from decimal import Decimal

from gateline.core.codes import MessageEnum
from gateline.core.errors import ConfigError


class Stop(MessageEnum):
    """The reason for which a run stopped. None is an error. All but COMPLETED and ERASED are resumable."""

    COMPLETED = "completed", "The answer was accepted, or the goal was met."
    APPROVAL = "approval", "A call was parked for a person, and has no result yet."
    CONFIRMATION = "confirmation", "The person for whom the agent acts must confirm a call."
    OUTCOME_UNKNOWN = "outcome_unknown", "A person must say whether a call took effect."
    PENDING = "pending", "A call has no result yet."
    GRANT = "grant", "The gates do not accept the grant. Resume with another."
    MODEL_ERROR = "model_error", "The model gave no reply."
    ITERATIONS = "iterations", "The limit on iterations was reached."
    TOKENS = "tokens", "The limit on tokens was reached."
    DOLLARS = "dollars", "The limit on dollars was reached."
    SECONDS = "seconds", "The limit on time was reached."
    REJECTIONS = "rejections", "The limit on rejected answers was reached."
    ERASED = "erased", "Some of the run's content has been erased, so it cannot go on."


@dataclass(frozen=True)
class Price:
    """A model's price, in dollars per million tokens."""

    input: float | Decimal
    output: float | Decimal

    def __post_init__(self) -> None:
        _check_amount("`price.input`", self.input)
        _check_amount("`price.output`", self.output)

    def compute_cost(self, input_tokens: int, output_tokens: int) -> Decimal:
        return (Decimal(str(self.input)) * input_tokens + Decimal(str(self.output)) * output_tokens) / 10**6


@dataclass
class Usage:
    iterations: int = 0
    tokens: int = 0
    dollars: Decimal = Decimal(0)
    seconds: float = 0
    """Time during which a process drove the run. Waiting for an approval or a resume is not counted."""
    rejections: int = 0


@dataclass(frozen=True)
class Limits:
    """Limits on the whole run, across resumes. None means unlimited."""

    iterations: int | None = 25
    tokens: int | None = None
    dollars: float | Decimal | None = None
    seconds: float | None = None
    rejections: int | None = 3

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None:
                _check_amount(f"`limits.{name}`", limit)

    def find_reached_limit(self, usage: Usage) -> Stop | None:
        for name in (field.name for field in fields(self)):
            limit, used = getattr(self, name), getattr(usage, name)
            # With `rejections=0`, the run must still get its first answer.
            if limit is not None and used >= Decimal(str(limit)) and (used or name != "rejections"):
                return Stop(name)
        return None


def to_json_amounts(amounts: Limits | Usage) -> dict[str, object]:
    """Convert `amounts` to JSON, with `dollars` as an exact decimal string."""
    return vars(amounts) | {"dollars": None if amounts.dollars is None else str(amounts.dollars)}


def _check_amount(label: str, amount: object) -> None:
    if isinstance(amount, bool) or not isinstance(amount, int | float | Decimal) or not math.isfinite(amount):
        raise ConfigError(f"{label} must be a number, not {amount!r}")
    if amount < 0:
        raise ConfigError(f"{label} is {amount}; it cannot be negative")
