"""Exact counts and sums of calls. Each comes with the filter that lists the calls that it counts.

A call counts once, at the time of its first record and in its current state.
"""

import math
import sqlite3
from collections import Counter, defaultdict
from decimal import Decimal
from typing import Literal, TypedDict

import orjson

from gateline.auditor.call_history import list_stops
from gateline.auditor.call_index.queries import build_condition
from gateline.auditor.selection import CallState, RecordMatcher
from gateline.core import meters, times
from gateline.core.console_links import UNVERIFIED
from gateline.core.errors import ConfigError

type CallFilter = dict[str, str]
type Dimension = Literal["agent", "tool"]

_MINUTE, _HOUR, _DAY = 60_000, 3_600_000, 86_400_000
_MAX_WINDOW_COUNT = 100


class Count(TypedDict):
    value: int
    filter: CallFilter


class Amount(TypedDict):
    value: str
    filter: CallFilter


class Totals(TypedDict):
    calls: Count
    states: dict[str, Count]
    spend: dict[str, Amount]


class NamedTotals(Totals):
    name: str | None


class WindowTotals(Totals):
    since: str
    until: str


class RefusalFigure(TypedDict):
    gate: str
    code: str
    calls: Count


class GateFigures(TypedDict):
    """The four counts add up to the previous gate's `passed`."""

    name: str
    passed: Count
    refused: Count
    replayed: Count
    parked: Count


class Overview(TypedDict):
    totals: Totals
    gates: list[GateFigures]
    refusals: list[RefusalFigure]
    window_seconds: int
    windows: list[WindowTotals]


class Ranking(TypedDict):
    total: int
    rows: list[NamedTotals]


class _Aggregate:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str | None, str | None]] = Counter()
        """By state, gate and code."""
        self.spend: defaultdict[str, Decimal] = defaultdict(Decimal)

    def add_spend(self, meter: str, amount: Decimal) -> None:
        self.spend[meter] = meters.EXACT.add(self.spend[meter], amount)

    def count_calls(self, state: str, gate: str | None = None) -> int:
        return sum(count for key, count in self.counts.items() if key[0] == state and gate in (None, key[1]))

    def build_totals(self, base: CallFilter) -> Totals:
        return Totals(
            calls=Count(value=self.counts.total(), filter=base),
            states={
                state.value: Count(value=self.count_calls(state), filter=base | {"state": state})
                for state in CallState
            },
            spend={
                meter: Amount(value=meters.format_amount(amount), filter=base | {"meter": meter})
                for meter, amount in sorted(self.spend.items())
            },
        )


def compute_overview(connection: sqlite3.Connection, matcher: RecordMatcher, base: CallFilter) -> Overview:
    """`matcher` must have both times, and `base` must be the filter that selects the same calls."""
    since, until = matcher.since or 0, matcher.until or 0
    span = until - since
    step = next((unit for unit in (_MINUTE, _HOUR) if span <= unit * _MAX_WINDOW_COUNT), None)
    step = step or _DAY * math.ceil(span / _DAY / _MAX_WINDOW_COUNT)
    total = _Aggregate()
    windows: list[WindowTotals] = []
    for number, aggregate in sorted(
        _aggregate_calls(connection, matcher, f"(time - :since) / {step}").items()
    ):
        total.counts.update(aggregate.counts)
        for meter, amount in aggregate.spend.items():
            total.add_spend(meter, amount)
        start_time = since + int(number) * step
        start, end = times.to_text(start_time), times.to_text(min(start_time + step, until))
        windows.append(
            {"since": start, "until": end, **aggregate.build_totals(base | {"since": start, "until": end})}
        )
    refusals = [
        RefusalFigure(
            gate=str(gate),
            code=str(code),
            calls=Count(value=count, filter=base | {"state": state, "gate": str(gate), "code": str(code)}),
        )
        for (state, gate, code), count in total.counts.most_common()
        if state == CallState.REFUSED
    ]
    return Overview(
        totals=total.build_totals(base),
        gates=_build_gate_figures(total, base),
        refusals=refusals,
        window_seconds=step // 1000,
        windows=windows,
    )


def compute_ranking(
    connection: sqlite3.Connection,
    matcher: RecordMatcher,
    base: CallFilter,
    dimension: Dimension,
    sort: str,
    page: slice,
) -> Ranking:
    """`sort` is `calls`, `refusals` or `spend:METER`, highest first. Equal rows are ordered by name."""
    measure, _, meter = sort.partition(":")
    if sort not in ("calls", "refusals") and not (measure == "spend" and meter):
        raise ConfigError(f"`sort` is {sort!r}; it must be calls, refusals or spend:METER, such as spend:usd")

    def get_sort_value(row: tuple[str, _Aggregate]) -> int | Decimal:
        if meter:
            return row[1].spend.get(meter, meters.ZERO)
        return row[1].counts.total() if sort == "calls" else row[1].count_calls(CallState.REFUSED)

    aggregates = _aggregate_calls(connection, matcher, f"coalesce({dimension}, '{UNVERIFIED}')")
    rows = sorted(
        ((str(name), aggregates[name]) for name in sorted(aggregates)), key=get_sort_value, reverse=True
    )
    return Ranking(
        total=len(rows),
        rows=[
            {"name": None if name == UNVERIFIED else name, **aggregate.build_totals(base | {dimension: name})}
            for name, aggregate in rows[page]
        ],
    )


def _aggregate_calls(
    connection: sqlite3.Connection, matcher: RecordMatcher, key_sql: str
) -> dict[str | int, _Aggregate]:
    condition, parameters = build_condition("calls", matcher)
    if matcher.excludes_unconfirmed:
        condition += f" AND (is_put_to_approvers OR state != '{CallState.PARKED}')"
    aggregates: defaultdict[str | int, _Aggregate] = defaultdict(_Aggregate)
    for key, state, gate, code, spend, count in connection.execute(
        f"SELECT {key_sql}, state, gate, code, spend, sum(count) FROM calls WHERE {condition}"
        " GROUP BY 1, 2, 3, 4, 5",
        parameters,
    ):
        aggregates[key].counts[state, gate, code] += count
        for meter, amount in orjson.loads(spend).items() if spend else ():
            aggregates[key].add_spend(meter, meters.EXACT.multiply(Decimal(amount), count))
    return aggregates


def _build_gate_figures(total: _Aggregate, base: CallFilter) -> list[GateFigures]:
    def build_count(state: CallState, gate: str) -> Count:
        return Count(value=total.count_calls(state, gate), filter=base | {"state": state, "gate": gate})

    stops = list_stops()
    return [
        GateFigures(
            name=gate,
            passed=Count(
                value=sum(n for key, n in total.counts.items() if key[1] in (None, *stops[index + 1 :])),
                filter=base | {"passed": gate},
            ),
            refused=build_count(CallState.REFUSED, gate),
            replayed=build_count(CallState.REPLAYED, gate),
            parked=build_count(CallState.PARKED, gate),
        )
        for index, gate in enumerate(stops)
    ]
