"""Reads from a tenant's chain which calls share content, and which of them have ended."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from gateline.core.call_envelope import Outcome
from gateline.stream.index import ID_TIME_LENGTH, Interval, OffsetIndex, get_key_time, merge_intervals
from gateline.stream.log import Record

_TERMINAL_TYPES = ("refused", "replayed", "finished", "late", "resolved", "joined")
_MAX_INTERVALS = 256


class ChainEvent(msgspec.Struct, gc=False):
    """The fields of a chain record that erasure reads."""

    type: str
    time: int
    call: str | None = None
    ref: str = ""
    tool: str | None = None
    of: str | None = None
    repeats: str | None = None
    key: str | None = None
    outcome: str | None = None
    calls: tuple[str, ...] = ()
    name_payload: str | None = None
    expires: int = 0
    approval_ttl: int = 0

    @property
    def is_terminal(self) -> bool:
        return self.type in _TERMINAL_TYPES and self.outcome != Outcome.UNKNOWN


@dataclass(slots=True)
class RecordedCall:
    """All the proposals that have one id, which a harness may have used twice."""

    first_ref: str
    open_refs: set[str] = field(default_factory=set)
    idempotency_keys: dict[str, str] = field(default_factory=dict)
    """By ref."""
    joined_ids: set[str] = field(default_factory=set)
    """The calls whose result this one waits for."""
    is_erased: bool = False
    """An `erased` record follows its last record."""

    def add_event(self, event: ChainEvent) -> None:
        self.is_erased = False
        if event.key:
            self.idempotency_keys[event.ref] = event.key
        if event.of:
            self.joined_ids.add(event.of)
        if event.is_terminal:
            self.open_refs.discard(event.ref)
        elif event.type not in ("postscript", "reconciliation"):
            self.open_refs.add(event.ref)


_decode_event = msgspec.json.Decoder(ChainEvent).decode


def parse_events(records: Sequence[Record]) -> Iterator[tuple[int, ChainEvent]]:
    """Yield each offset and event. A damaged record is skipped: `gateline audit verify` reports it."""
    for record in records:
        try:
            event = _decode_event(record.value or b"")
        except ValueError:
            continue
        yield record.offset, event


def get_id_intervals(identifiers: Iterable[str]) -> list[Interval]:
    times = {get_key_time(prefix.encode()) for prefix in {name[:ID_TIME_LENGTH] for name in identifiers}}
    return merge_intervals(((time, time) for time in times), _MAX_INTERVALS)


async def read_calls(
    chain: OffsetIndex, call_ids: Collection[str], *, with_copies: bool
) -> dict[str, RecordedCall]:
    """Return those of `call_ids` that have a record.

    `with_copies` adds their retries, their originals and the repetitions that quote their error, and so on.
    """
    member_ids, calls, read_count = set(call_ids), dict[str, RecordedCall](), 0
    while len(member_ids) > read_count:
        read_count, calls = len(member_ids), {}
        async for batch in chain.read_records(get_id_intervals(member_ids)):
            for _, event in parse_events(batch):
                if event.call is None:
                    for call_id in calls.keys() & event.calls if event.type == "erased" else ():
                        calls[call_id].is_erased = True
                    continue
                if with_copies and not member_ids.isdisjoint((event.call, event.of, event.repeats)):
                    member_ids.update(filter(None, (event.call, event.of)))
                if event.call in member_ids:
                    if event.call not in calls:
                        calls[event.call] = RecordedCall(event.ref)
                    calls[event.call].add_event(event)
    return calls


def list_open_calls(calls: dict[str, RecordedCall]) -> set[str]:
    """A call that joined an open one is open too, since its result says which call to wait for."""
    open_ids = {call_id for call_id, call in calls.items() if call.open_refs}
    return open_ids | {call_id for call_id, call in calls.items() if not open_ids.isdisjoint(call.joined_ids)}
