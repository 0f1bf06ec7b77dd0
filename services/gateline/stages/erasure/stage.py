"""Stores each erasure's request, and advances the erasures, the indexes and retention between batches."""

import asyncio
import logging
from collections.abc import Iterable

import msgspec

from gateline.core.erasure import (
    ERASURES_TOPIC,
    CleanupSchedule,
    ErasureRequest,
    create_status,
    format_status_key,
)
from gateline.core.errors import GatelineError
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.erasure.content import TenantContent
from gateline.stages.erasure.disks import DiskObserver, find_unprocessed_input
from gateline.stages.erasure.job import ErasureJob, erase_selected_calls
from gateline.stages.erasure.retention import erase_expired_content, list_retentions
from gateline.stages.erasure.selector_index import (
    INDEXED_TOPICS,
    Selector,
    compute_selector_digest,
    load_cursor,
)
from gateline.stream.log import Log, Partition
from gateline.stream.missing_topics import AUDIT_TRAIL_KINDS
from gateline.stream.position import read_position
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.topology import load_topology

logger = logging.getLogger("gateline.erasure")

_SELECTOR_RETENTION_MS = 7 * 86_400_000
"""How long after an erasure is complete new records are still matched against it."""
_MAX_POLL_INTERVAL_MS = 60_000
_MIN_POLL_INTERVAL_MS = 250
_CHAIN_POLL_SECONDS = 0.02
_MAX_CHAIN_POLLS = 150

_decoder = msgspec.json.Decoder(ErasureRequest)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: ErasureStage(resources.log)


class ErasureStage(Processor[ErasureRequest]):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._sweep_time = 0
        self._sweep_queue: list[str] = []
        """The tenants whose indexes and retention are due."""
        self._overdue_jobs: set[str] = set()

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._sweep_time = self._sweep_time or context.now + _get_sweep_interval(context)
        self.next_wakeup_time = 0 if context.state.list_keys("check/", 1) else self._sweep_time

    def decode_message(self, content: bytes, context: ProcessorContext) -> ErasureRequest:
        request = _decoder.decode(content)
        tenant = context.control.tenants.get(request.tenant)
        if tenant is None or tenant["partition"] != context.partition or not request.selectors:
            raise ValueError("the request has no `selectors`, or its `tenant` is not on this partition")
        return request

    async def process_batch(self, messages: Iterable[ErasureRequest], context: ProcessorContext) -> None:
        if requests := list(messages):
            for request in requests:
                _store_request(request, context)
            self.next_wakeup_time = 0
            return
        # One step for each transaction, so that each step sees what the previous one wrote.
        pending = {key: context.state.get(key) for key in context.state.list_keys("check/")}
        if pending and pending[key := min(pending, key=pending.__getitem__)] <= context.now:
            await self._advance_job(key.removeprefix("check/"), context)
        elif self._sweep_queue:
            await self._sweep_tenant(self._sweep_queue.pop(), context)
        elif not 0 < self._sweep_time - context.now <= _get_poll_interval(context):
            self._sweep_time = context.now + _get_sweep_interval(context)
            self._sweep_queue = await self._list_due_tenants(context)
        check_times = map(context.state.get, context.state.list_keys("check/"))
        self.next_wakeup_time = 0 if self._sweep_queue else min([self._sweep_time, *check_times])

    @property
    def has_unreported_work(self) -> bool:
        return self.next_wakeup_time == 0

    @property
    def overdue_job_count(self) -> int:
        return len(self._overdue_jobs)

    async def _list_due_tenants(self, context: ProcessorContext) -> list[str]:
        """The tenants that have a retention, or records that are not indexed."""
        tenants = [
            name
            for name, entry in context.control.tenants.items()
            if entry["partition"] == context.partition and name in context.control.secrets
        ]
        keys = [(tenant, kind) for tenant in tenants for kind in INDEXED_TOPICS]
        partitions = [Partition(f"{kind}.{tenant}") for tenant, kind in keys]
        try:
            ends = await self._log.fetch_end_offsets(partitions) if partitions else []
        except GatelineError:
            return tenants  # One tenant's missing topic must not stop the others' retention.
        unindexed = {
            tenant
            for (tenant, kind), end in zip(keys, ends, strict=True)
            if load_cursor(context.state, tenant, kind).end != end
        }
        return [name for name in tenants if name in unindexed or list_retentions(context.control, name)]

    async def _sweep_tenant(self, tenant: str, context: ProcessorContext) -> None:
        if tenant not in context.control.tenants:
            return
        content = TenantContent(self._log, tenant, context)
        try:
            if not await self._update_indexes(content, context) or await erase_expired_content(
                self._log, content, context
            ):
                self._sweep_queue.insert(0, tenant)
        except GatelineError as error:
            logger.warning("indexing and retention of tenant %s failed, and are retried: %s", tenant, error)

    async def _update_indexes(self, content: TenantContent, context: ProcessorContext) -> bool:
        """Return whether they reached their topics' ends."""
        _discard_outdated_offsets(content, context)
        indexes, is_current = list(content.indexes.values()), True
        has_jobs = bool(context.state.list_keys(f"selector/{content.tenant}/", 1))
        ends = await self._log.fetch_end_offsets([index.partition for index in indexes])
        for index, end in zip(indexes, ends, strict=True):
            digests, has_reached_end = await index.update_index(end)
            is_current &= has_reached_end
            # A call that was queued during an erasure has no record until it starts, which may be much later.
            for digest in digests if has_jobs else ():
                if name := context.state.get(f"selector/{content.tenant}/{digest.hex()}"):
                    context.state.put_value(f"search/{name}", True)
                    if context.state.get(f"check/{name}") is None:
                        context.state.put_value(f"check/{name}", context.now)
        return is_current

    async def _advance_job(self, name: str, context: ProcessorContext) -> None:
        job = context.state.load_value(f"job/{name}", ErasureJob)
        assert job is not None, "a job is never deleted"
        status, previous_status = job.status, job.status.copy()
        try:
            awaited, is_urgent = await self._run_next_step(name, job, context)
        except GatelineError as error:
            awaited, is_urgent = f"reading the log failed: {error}", False
        if status["completed"] and context.now > status["completed"] + _SELECTOR_RETENTION_MS:
            for digest in job.digests:
                if context.state.get(key := f"selector/{status['tenant']}/{digest.hex()}") == name:
                    context.state.delete_value(key)
        status["pending"] = None if status["completed"] else awaited
        # `due` is None while it waits for calls or stages, which may never end.
        deadline = CleanupSchedule.from_deployment(context.control.deployment).deadline
        if status["pending"] and context.now > (status["due"] or status["requested"] + deadline):
            self._overdue_jobs.add(name)
        else:
            self._overdue_jobs.discard(name)
        # An erasure that has waited for long is checked less often.
        delay = max(_MIN_POLL_INTERVAL_MS, (context.now - status["requested"]) // 10)
        check_time = context.now + (0 if is_urgent else min(delay, _get_poll_interval(context)))
        context.state.put_value(f"check/{name}", check_time if awaited else None)
        context.state.put_value(f"job/{name}", job)
        if status != previous_status:
            context.publish_shared_record(ERASURES_TOPIC, name.encode(), msgspec.json.encode(status))

    async def _run_next_step(
        self, name: str, job: ErasureJob, context: ProcessorContext
    ) -> tuple[str | None, bool]:
        """Return what the job waits for, and whether it can continue immediately."""
        status, observer = job.status, DiskObserver(self._log, context)
        if status["tenant"] not in context.control.tenants:  # Its topics were deleted with it.
            job.needs_search = False
            if status["completed"] is None:
                job.disk_progress = job.disk_progress or observer.start_progress([])
        elif job.needs_search or context.state.get(f"search/{name}"):
            job.needs_search, content = True, TenantContent(self._log, status["tenant"], context)
            if awaited := await self._wait_for_chain(status["tenant"], context):
                return awaited, False
            if not await self._update_indexes(content, context):
                return "the erasure stage is indexing the tenant's records", True
            context.state.delete_value(f"search/{name}")
            if awaited := await erase_selected_calls(job, content, observer, context):
                return awaited, not status["is_recorded"]
        if job.disk_progress:
            if awaited := await observer.check_progress(job.disk_progress):
                return awaited, False
            job.disk_progress, status["completed"] = None, context.now
        return None, False

    async def _wait_for_chain(self, tenant: str, context: ProcessorContext) -> str | None:
        """Wait briefly until the chain has all that is journaled now. Return why it does not."""
        audit, cause = load_topology().stages["audit"], None
        journal = Partition(audit.input, context.partition)
        (end,) = await self._log.fetch_end_offsets([journal])
        for _ in range(_MAX_CHAIN_POLLS):
            if not (cause := await find_unprocessed_input(self._log, audit, journal, end)):
                break
            await asyncio.sleep(_CHAIN_POLL_SECONDS)
        position = await read_position(self._log, Partition(audit.state_topic, context.partition))
        if position and f"audit.{tenant}" in position.missing_topics:
            return f"audit.{tenant} was deleted and is not rebuilt yet: see `gateline status`"
        return cause


def _discard_outdated_offsets(content: TenantContent, context: ProcessorContext) -> None:
    """A topic that was created again may already have grown past the stored offsets."""
    prefix = f"retention/{content.tenant}/"
    if (time := context.control.recreations.get(content.tenant)) != context.state.get(f"{prefix}recreated"):
        for kind in AUDIT_TRAIL_KINDS:
            content.indexes[kind].clear_index()
        for key in context.state.list_keys(prefix):
            if not key.startswith(f"{prefix}name/"):
                context.state.delete_value(key)
        context.state.put_value(f"{prefix}recreated", time)


def _store_request(request: ErasureRequest, context: ProcessorContext) -> None:
    status = create_status(request)
    if context.state.get(f"job/{(name := format_status_key(status))}"):
        return
    secret = bytes.fromhex(context.control.secrets[request.tenant]["key"])
    selectors: list[Selector] = [
        (kind, value) for kind, values in request.selectors.items() if kind != "call" for value in values
    ]
    # Facts and an earlier release's records have a person's name, and other records have the pseudonym.
    selectors += [
        ("person", context.control.get_pseudonym(request.tenant, name) or name)
        for name in request.selectors.get("person", ())
    ]
    digests = [compute_selector_digest(secret, selector) for selector in selectors]
    digests += map(bytes.fromhex, request.digests)
    job = ErasureJob(
        status,
        request.actor,
        digests,
        request.selectors.get("call", []),
        request.proposal_offsets,
        request.generation,
        whole_runs=not request.selectors.keys().isdisjoint(("person", "session")),
    )
    context.state.put_value(f"job/{name}", job)
    context.state.put_value(f"check/{name}", context.now)
    for digest in digests:
        context.state.put_value(f"selector/{request.tenant}/{digest.hex()}", name)


def _get_sweep_interval(context: ProcessorContext) -> int:
    """Content is kept for at most twice a retention that is shorter than the poll interval."""
    control = context.control
    retentions = [entry.get("retention") for entry in control.tenants.values()]
    retentions += [tool.retention_ms for tool in control.tools.values()]
    shortest = min(filter(None, retentions), default=_MAX_POLL_INTERVAL_MS)
    return min(_get_poll_interval(context), max(shortest, _MIN_POLL_INTERVAL_MS))


def _get_poll_interval(context: ProcessorContext) -> int:
    schedule = CleanupSchedule.from_deployment(context.control.deployment)
    return min(_MAX_POLL_INTERVAL_MS, schedule.max_cleanup_interval // 2)
