"""Call counters for one journal record, one window, or a sum of windows."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Self

from gateline.core import meters
from gateline.views.records import CallSummary


class Counters:
    def __init__(self, last_offset: int = -1) -> None:
        self.last_offset = last_offset
        """For a window: the offset of the last journal record that it includes."""
        self.counts: Counter[tuple[str, str, str]] = Counter()
        """By agent, tool and measure. The agent or tool is empty if the gates never verified it."""
        self.refusals: Counter[tuple[str, str]] = Counter()
        """By gate and code."""
        self.spend: defaultdict[tuple[str, str, str], Decimal] = defaultdict(Decimal)
        """By agent, tool and meter."""
        self._totals: CallSummary | None = None

    def __bool__(self) -> bool:
        return bool(self.counts or self.spend)

    def add_spend(self, key: tuple[str, str, str], amount: Decimal) -> None:
        self.spend[key] = meters.EXACT.add(self.spend[key], amount)

    def merge_counters(self, other: Counters) -> None:
        self.counts.update(other.counts)
        self.refusals.update(other.refusals)
        for key, amount in other.spend.items():
            self.add_spend(key, amount)
        self._totals = None

    def get_totals(self) -> CallSummary:
        if self._totals is None:
            self._totals = self.group_by(None).get("") or _build_summary(Counter(), {})
        return self._totals

    def group_by(self, column: int | None) -> dict[str, CallSummary]:
        """Return a summary per agent (`column` 0), per tool (`column` 1), or one for all (None)."""
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        spend: defaultdict[str, dict[str, Decimal]] = defaultdict(dict)
        for key, count in self.counts.items():
            counts["" if column is None else key[column]][key[2]] += count
        for key, amount in self.spend.items():
            spend_by_meter = spend["" if column is None else key[column]]
            spend_by_meter[key[2]] = meters.EXACT.add(spend_by_meter.get(key[2], meters.ZERO), amount)
        return {name: _build_summary(counts[name], spend[name]) for name in sorted({*counts, *spend})}

    def to_json(self) -> dict[str, Any]:
        return {
            "through": self.last_offset,
            "counts": list(self.counts.items()),
            "refusals": list(self.refusals.items()),
            "spend": [(key, meters.format_amount(amount)) for key, amount in self.spend.items()],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        counters = cls(stored["through"])
        counters.counts.update({tuple(key): count for key, count in stored["counts"]})
        counters.refusals.update({tuple(key): count for key, count in stored["refusals"]})
        counters.spend.update({tuple(key): Decimal(amount) for key, amount in stored["spend"]})
        return counters


def _build_summary(counts: Counter[str], spend: Mapping[str, Decimal]) -> CallSummary:
    return CallSummary(
        calls=counts["ran"] + counts["refused"] + counts["replayed"],
        ran=counts["ran"],
        refused=counts["refused"],
        replayed=counts["replayed"],
        parked=counts["parked"],
        failed=counts["failed"],
        unknown=counts["unknown"],
        spend={meter: meters.format_amount(amount) for meter, amount in spend.items()},
    )
