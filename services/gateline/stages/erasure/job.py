"""The steps of one erasure. Each is derived again from the log, so any of them can be repeated.

1. Erase the selected calls that have ended, until none is open.
2. Wait until every stage has processed its input, and look again: a result may have been on its way.
3. Wait until the brokers have dropped the bytes.
"""

from collections import Counter

from msgspec import Struct

from gateline.core.actor import Actor
from gateline.core.erasure import CleanupSchedule, ErasureStatus
from gateline.core.operator_events import ErasedEvent
from gateline.stages.erasure.calls import RecordedCall, list_open_calls, read_calls
from gateline.stages.erasure.content import FoundContent, TenantContent
from gateline.stages.erasure.disks import DiskObserver, DiskProgress, Offsets
from gateline.stream.processor import ProcessorContext

_MAX_CALLS_PER_TRANSACTION = 10_000
_MAX_LISTED_CALLS = 100


class ErasureJob(Struct, omit_defaults=True):
    status: ErasureStatus
    actor: Actor
    digests: list[bytes]
    """Keyed digests of the selectors, which may themselves be personal data."""
    call_ids: list[str]
    """The ids that were named or found. Once erased, a call's content no longer selects it."""
    proposal_offsets: list[int]
    generation: int
    whole_runs: bool
    end_offsets: dict[str, int] = {}
    """By topic, its end at the first search. A later run or fact is not covered."""
    needs_search: bool = True
    input_ends: Offsets | None = None
    """In step 2, what the stages have yet to process."""
    disk_progress: DiskProgress | None = None

    def covers_ref(self, ref: str) -> bool:
        """Whether the proposal at `ref` was published before the erasure was requested."""
        generation, _, position = ref.rpartition(".")
        if int(generation or 0) != self.generation:
            return int(generation or 0) < self.generation
        number, offset = map(int, position.split("-"))
        return number < len(self.proposal_offsets) and offset < self.proposal_offsets[number]


async def erase_selected_calls(
    job: ErasureJob, content: TenantContent, observer: DiskObserver, context: ProcessorContext
) -> str | None:
    """Run steps 1 and 2, on indexes that are up to date. Return what is awaited, or None after step 2."""
    # This precedes the search, which must see all that the stages have written.
    unprocessed = await observer.check_inputs(job.input_ends) if job.input_ends else None
    status, digests = job.status, set(job.digests)
    job.end_offsets = job.end_offsets or {
        index.partition.topic: index.end_offset for index in content.indexes.values()
    }
    selected_ids, name_ids = await content.find_selected_ids(digests, status["requested"])
    calls = await _find_calls(job, content, selected_ids)
    open_ids = list_open_calls(calls)
    ended_calls = {call_id: call for call_id, call in calls.items() if call_id not in open_ids}
    new_ids = [call_id for call_id, call in ended_calls.items() if not call.is_erased]
    has_more = len(new_ids) > _MAX_CALLS_PER_TRANSACTION
    if has_more:
        ended_calls = {call_id: calls[call_id] for call_id in new_ids[:_MAX_CALLS_PER_TRANSACTION]}
    run_ids = set(job.call_ids) - calls.keys()
    found = await content.find_content(
        {*ended_calls, *name_ids}, digests, job.end_offsets, whole_runs=job.whole_runs, run_ids=run_ids
    )
    event = ErasedEvent(erasure=status["erasure"], by=status["by"], calls=[], actor=job.actor)
    if digests:
        event.selectors = sorted(digest.hex() for digest in digests)
    run_keys = found.replacements.get(f"runs.{content.tenant}", ())
    if erased_run_ids := run_ids & {key.partition(b"/")[0].decode(errors="replace") for key in run_keys}:
        event.runs = sorted(erased_run_ids)
    record_count, removed = content.erase_content(found, ended_calls, event, name_ids)

    job.call_ids = sorted({*job.call_ids, *calls})
    status["record_count"] += record_count
    status["is_recorded"] |= not has_more
    status["call_count"], status["open_calls"] = len(calls), sorted(open_ids)[:_MAX_LISTED_CALLS]
    status["removed"] = dict(removed + Counter(status["removed"]))
    if record_count or open_ids:
        job.input_ends = job.disk_progress = status["due"] = status["completed"] = None
        if open_ids:
            return f"{len(open_ids)} of its calls must end first: reject, withdraw or resolve them, or wait"
        return "the stages have not processed it"
    if job.disk_progress is None and status["completed"] is None:
        if job.input_ends is None:
            job.input_ends = await observer.fetch_input_ends()
            return "the stages have not processed it"
        if unprocessed:
            return unprocessed
        job.disk_progress = observer.start_progress(_list_sentinels(found))
        status["due"] = context.now + CleanupSchedule.from_deployment(context.control.deployment).deadline
    job.needs_search = False
    return None


async def _find_calls(
    job: ErasureJob, content: TenantContent, selected_ids: set[str]
) -> dict[str, RecordedCall]:
    selected = await read_calls(content.chain, selected_ids.difference(job.call_ids), with_copies=False)
    root_ids = {*job.call_ids, *(id_ for id_, call in selected.items() if job.covers_ref(call.first_ref))}
    calls = await read_calls(content.chain, root_ids, with_copies=True)
    if job.disk_progress is None and job.status["completed"] is None:
        return calls
    # A retry that came after the erasure got none of its content.
    return {id_: call for id_, call in calls.items() if id_ in root_ids or job.covers_ref(call.first_ref)}


def _list_sentinels(found: FoundContent) -> Offsets:
    return [
        (topic, 0, offset)
        for topic, history in found.histories.items()
        for offset in history.list_sentinel_offsets()
    ]
