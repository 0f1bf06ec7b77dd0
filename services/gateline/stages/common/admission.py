"""Admission control at the first stateful gate, so that one tenant's flood does not queue up in every stage.

Each tenant has a window of bytes in flight between this gate and the settlement stage. Its further messages
wait here, in order. Time inside a tool does not count.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from gateline.core.call_envelope import CallEnvelope
from gateline.core.messages import (
    Acknowledgment,
    AdmissionProbe,
    AnsweredCall,
    GateMessage,
    ParkedCallCommand,
    RefusedCall,
)
from gateline.stages.common.backlog import Backlog, TenantMessage, estimate_size, get_tenant
from gateline.stages.common.context import StageContext
from gateline.stages.common.gate import CallCheck, EventHandler, GateProcessor, drop_repeats
from gateline.stages.common.person_accounts import AccountMigrator
from gateline.stages.common.refusal_aggregation import (
    AGGREGATED_GATE,
    REFUSAL_WINDOW_MS,
    flush_windows,
    record_refusal,
)
from gateline.stages.common.reservation_reports import ReservationReporter
from gateline.stages.common.resources import ProcessorFactory
from gateline.stages.common.tenant_activity import TenantActivity
from gateline.stream.flow_window import FlowWindow
from gateline.stream.processor import ProcessorContext
from gateline.stream.topology import StageSpec

SHARED_WINDOW_BYTES = 512 * 2**10
EXCLUSIVE_WINDOW_BYTES = 32 * 2**20
"""The window while no other tenant is active. Below the shared one, it could fill before a probe is due."""
_LARGE_MESSAGE_BYTES = 64 * 2**10
_PROBE_POLL_MS = 1000


class AdmissionGate(GateProcessor):
    """Drops the stateless gates' repeats, and passes the rest to the gate's functions as windows allow."""

    def __init__(
        self, check_call: CallCheck, handle_event: EventHandler | None, activity: TenantActivity
    ) -> None:
        super().__init__(check_call, handle_event)
        self._activity, self._backlog = activity, Backlog()
        self._windows: defaultdict[str, FlowWindow] = defaultdict(FlowWindow)
        self._refusal_flush_time: int | None = None
        self._reporter, self._migrator = ReservationReporter(), AccountMigrator()

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._backlog.restore_queue(context.state)
        self._reporter, self._migrator = ReservationReporter(), AccountMigrator()
        self._windows.clear()  # Their probes may have been rolled back.
        self.next_wakeup_time = self._refusal_flush_time = 0

    async def process_batch(
        self, messages: Iterable[GateMessage], processor_context: ProcessorContext
    ) -> None:
        messages, context = drop_repeats(messages, processor_context), self._create_context(processor_context)
        self._migrator.migrate_accounts(processor_context)
        flush_time = self._refusal_flush_time
        # The upper bound is exceeded if the broker's clock was set back.
        if flush_time is not None and not 0 < flush_time - context.now <= REFUSAL_WINDOW_MS:
            self._refusal_flush_time = flush_windows(context)
        if processor_context.is_redelivery:
            return await super().process_batch(messages, processor_context)
        queue = self._backlog.queue
        tenants = dict.fromkeys(queue.list_names())
        for message in messages:
            if proposal := _select_proposal(message):
                tenants[tenant := get_tenant(proposal)] = None
                self._activity.record_proposal(tenant, context.now)
                if tenant in queue or not self._has_capacity(context.now, tenant):
                    self._backlog.enqueue_message(tenant, proposal)
                else:
                    self._windows[tenant].sent += estimate_size(proposal)
                    self._process_message(proposal, context)
            elif isinstance(message, AdmissionProbe):
                self._acknowledge_probe(message, context.now)
            else:
                self._process_message(message, context)
        for proposal in self._backlog.dequeue_messages(partial(self._has_capacity, context.now), context):
            self._windows[get_tenant(proposal)].sent += estimate_size(proposal)
            self._backlog.process_message(proposal, self._process_message, context)
        queue.save_changes()
        for tenant in tenants:
            if position := self._windows[tenant].start_probe(SHARED_WINDOW_BYTES, context.now):
                self._route_message(AdmissionProbe(tenant, position), context)
        wakeup_times = [self._compute_wakeup_time(tenant, context) for tenant in queue.list_names()]
        self._reporter.report_changes(context)
        due_times = [*wakeup_times, self._refusal_flush_time, self._reporter.report_time]
        self.next_wakeup_time = min(filter(None, due_times), default=None)
        return None

    def _route_message(self, message: GateMessage, context: StageContext) -> None:
        if isinstance(message, RefusedCall) and message.gate == AGGREGATED_GATE:
            self.next_wakeup_time = self._refusal_flush_time = record_refusal(message, context)
        else:
            super()._route_message(message, context)

    @property
    def has_unreported_work(self) -> bool:
        return self.next_wakeup_time == 0 or bool(self._backlog.queue)

    def _acknowledge_probe(self, probe: AdmissionProbe, now: int) -> None:
        window, queue = self._windows[probe.tenant], self._backlog.queue
        window.acknowledge_probe(probe.position)
        if (
            probe.tenant in queue
            and not self._activity.is_alone(probe.tenant, now)
            and estimate_size(queue.peek_items(probe.tenant, 1)[0]) >= _LARGE_MESSAGE_BYTES
        ):
            window.pause_sending(now)

    def _compute_wakeup_time(self, tenant: str, context: StageContext) -> int:
        if context.processor_context.is_full:
            return context.now
        window = self._windows[tenant]
        return window.resume_time if window.is_paused(context.now) else context.now + _PROBE_POLL_MS

    def _has_capacity(self, now: int, tenant: str) -> bool:
        limit = EXCLUSIVE_WINDOW_BYTES if self._activity.is_alone(tenant, now) else SHARED_WINDOW_BYTES
        return self._windows[tenant].has_capacity(limit, now)


def create_gate_factory(
    spec: StageSpec, check_call: CallCheck, handle_event: EventHandler | None
) -> ProcessorFactory:
    if not spec.deduplicates:
        return lambda _: GateProcessor(check_call, handle_event)
    activity = TenantActivity()
    return lambda _: AdmissionGate(check_call, handle_event, activity)


def _select_proposal(message: GateMessage) -> TenantMessage | None:
    """Return `message` if it comes from the stateless gates, which send one for each proposal."""
    if isinstance(message, CallEnvelope):
        return None if message.charges else message  # With `charges`, it comes back from a later stage.
    return (
        message
        if isinstance(message, RefusedCall | AnsweredCall | ParkedCallCommand | Acknowledgment)
        else None
    )
