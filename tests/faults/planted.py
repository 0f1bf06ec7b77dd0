"""Mutations of the production code that the checker must detect. Each edits one function's source."""

import inspect
import textwrap
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple
from unittest.mock import patch

from gateline.core import meters
from gateline.core.control import Control
from gateline.engines import PolicyEngines
from gateline.stages import budget, capability, policy, resource, tenant
from gateline.stages.approval import stage as approval_stage
from gateline.stages.approval.stage import ApprovalStage
from gateline.stages.audit import AuditStage
from gateline.stages.common import gate as gate_runtime
from gateline.stages.common.admission import AdmissionGate
from gateline.stages.common.context import StageContext
from gateline.stages.common.stateless_gate import StatelessGate
from gateline.stages.executor import stage as executor_stage
from gateline.stages.executor.stage import Executor
from gateline.stages.idempotency import gate, generations, keys, locks, waiting
from gateline.stages.settlement import reconciliation
from gateline.stages.settlement import stage as settlement
from gateline.stream import record_batch
from gateline.stream.crash_marker import CrashMarker
from gateline.stream.delivery import MessageDeliverer
from gateline.stream.fair_queue import FairQueue
from gateline.stream.recent_entries import RecentEntries
from gateline.stream.runner import StageRunner
from gateline.stream.stage_input import StageInput
from gateline.stream.task import StreamTask

_NO_DELAYS = {"worker_count": 256, "fault_rate": 0, "lagging_topic": None, "outage_kind": None}
_DUPLICATES = {"duplicate_rate": 0.3}
_HOSTILE_TOOLSET = {"has_hostile_toolset": True}
_STAGE_ERRORS = {"stage_error_rate": 0.3}
_DECIDING = {"has_deciding_workload": True}
_TRANSFERS = {"has_transfers": True}
_ACCOUNTS = {"has_account_workload": True, **_NO_DELAYS}
_POISON_CALLS = {"poison_rate": 0.3}


class PlantedBug(NamedTuple):
    promise: int
    owner: object
    function_name: str
    original_code: str
    mutated_code: str
    faults: Mapping = MappingProxyType({})
    """The fields of the simulator's `FaultPlan` that expose the bug, so that few seeds are needed."""
    first_seed: int = 0
    """Where to start searching, for a bug that few seeds expose."""

    def patch_function(self):
        """Return a context manager that replaces the function with its mutated version."""
        original = getattr(self.owner, self.function_name)
        source, namespace = textwrap.dedent(inspect.getsource(original)), {}
        assert self.original_code in source, (
            f"{self.function_name} no longer contains {self.original_code!r}: update BUGS"
        )
        exec(source.replace(self.original_code, self.mutated_code), original.__globals__, namespace)
        return patch.object(self.owner, self.function_name, namespace[self.function_name])


BUGS = {
    "the ceiling is ignored": PlantedBug(
        1, capability, "_find_refusal_code", "return Code.CEILING_EXCEEDED", "pass"
    ),
    "a denial is not followed": PlantedBug(
        1,
        policy,
        "_interpret_decision",
        "decision.effect not in (Effect.ALLOW, Effect.REQUIRE_APPROVAL)",
        "decision.failed",
    ),
    "the tool starts before its record commits": PlantedBug(
        2,
        Executor,
        "_record_start",
        "self._launch_on_commit.append(execution)",
        "self._worker_pool.launch_execution(execution)",
    ),
    "a WRITE is tried again after a crash": PlantedBug(
        3,
        executor_stage,
        "_describe_start",
        "StartedCall(stored_call,",
        "StartedCall(msgspec.structs.replace(call, side_effect=SideEffect.READ),",
        {"fault_rate": 0.04},
    ),
    "an unknown outcome frees its key": PlantedBug(
        3,
        keys,
        "_store_outcome",
        "state is None",
        "state in (None, KeyState.UNKNOWN)",
    ),
    "not done is accepted while the tool runs": PlantedBug(
        3, keys, "_apply_resolution", "entry.is_running", "False", _NO_DELAYS
    ),
    "a key expires before its ttl": PlantedBug(
        3, generations, "select_generation", "context.now) - ttl", "context.now)", _TRANSFERS
    ),
    "retry_of does not replay an expired key": PlantedBug(
        3, generations, "select_generation", "*(envelope.retry_of or ())", "", _TRANSFERS, first_seed=17
    ),
    "not done settles before the delivery delay": PlantedBug(
        3, reconciliation, "apply_answer", " and entry.is_conclusive", "", _TRANSFERS, first_seed=2
    ),
    "an early not done goes to a person": PlantedBug(
        3, reconciliation, "_record_open_answer", " and entry.not_done_time is None", "", _TRANSFERS
    ),
    "a reconciler's answer from any toolset is accepted": PlantedBug(
        15,
        settlement,
        "_apply_reconciliation_message",
        "entry.toolset == toolset",
        "True",
        _TRANSFERS | _HOSTILE_TOOLSET,
    ),
    "the cost is left out of the budget check": PlantedBug(
        4, budget, "_find_budget_refusal", "EXACT.add(meter.used, amount)", "meter.used"
    ),
    "a refusal keeps its reservation": PlantedBug(
        4,
        StageContext,
        "send_settlements",
        "outcome is not Outcome.UNKNOWN",
        "outcome not in (Outcome.UNKNOWN, Outcome.NOT_DONE)",
    ),
    "a function's refusal does not count on the rate limit": PlantedBug(
        4, budget, "_apply_settlement", "settlement.function_ran", "False", _NO_DELAYS
    ),
    "the requester may approve": PlantedBug(
        5, ApprovalStage, "_handle_verdict", "return Receipt.OWN_REQUEST", "pass"
    ),
    "one approver too few will do": PlantedBug(
        5, policy, "_interpret_decision", "= decision.approvers if", "= decision.approvers - 1 if"
    ),
    "any grant of the tenant may confirm": PlantedBug(
        5,
        approval_stage,
        "check_confirmation",
        "raise Refusal(Code.CONFIRMATION_FORBIDDEN)",
        "pass",
        _DECIDING,
        first_seed=5,
    ),
    "a role's holders count after they lose it": PlantedBug(
        5,
        Control,
        "apply_record",
        "if not isinstance(entries, dict):",
        "if not isinstance(entries, dict) or (kind == 'tenants' and entries.get(name, {}).get('roles')):",
        _DECIDING,
        first_seed=1,
    ),
    "closing a grant does not start its approval_ttl": PlantedBug(
        1,
        Control,
        "apply_record",
        "int(value) if value.isdigit() else 0",
        "2**60",
        _DECIDING,
        first_seed=6,
    ),
    "the position skips a record": PlantedBug(
        6,
        StreamTask,
        "_update_position",
        "primary_input.offset,",
        "primary_input.offset + any(batch.messages for batch in primary_input.batches),",
    ),
    "an engine's failure allows": PlantedBug(
        7,
        PolicyEngines,
        "decide",
        "build_failure_decision(cause, bundle.version)",
        "Decision('ALLOW', version=bundle.version)",
    ),
    "any tenant's grant will do": PlantedBug(
        8, tenant, "check_call", 'envelope.claims["tenant"] != envelope.tenant', "False"
    ),
    "no stage asks for the end of the control topic": PlantedBug(
        9, StreamTask, "_process_batch", "self._spec.fresh", "False"
    ),
    "the chain's head is not kept": PlantedBug(10, AuditStage, "process_batch", "list(head)", "None"),
    "another person's call counts as a retry": PlantedBug(
        12, gate, "_is_retry", "earlier_entry.owner not in (None, envelope.owner)", "False"
    ),
    "another context counts as a retry": PlantedBug(
        12, gate, "_is_retry", "earlier_entry.context == envelope.context_digest", "True"
    ),
    "a queued call keeps its position for good": PlantedBug(
        3, keys, "_dequeue_call", ".pop(ref, None)", ".get(ref)"
    ),
    "the high-water mark drops nothing": PlantedBug(
        6, gate_runtime, "_is_repeated", "return True", "return False", _DUPLICATES
    ),
    "the high-water mark drops a call that returns": PlantedBug(
        6, gate_runtime, "_is_repeated", "None if message.charges else ", ""
    ),
    "the high-water mark drops a redelivered message": PlantedBug(
        6, gate_runtime, "_is_repeated", "context.is_redelivery", "False", _STAGE_ERRORS
    ),
    "sender sequences drop nothing": PlantedBug(
        3, record_batch, "is_repeated", "return True", "return False", _DUPLICATES
    ),
    "sender sequences are lost in a restart": PlantedBug(
        10, StageInput, "advance_position", "batch.header.sequence", "0", _DUPLICATES
    ),
    "a stateless gate writes its position before its output": PlantedBug(
        6,
        StreamTask,
        "_commit_batch",
        "    appended = await self._writer.write_records(outgoing) if",
        "    if self._spec.stateless and outgoing:\n"
        "        records = self._state.prepare_commit(self._update_position(context.now))\n"
        "        await self._writer.write_records({self._changelog: records})\n"
        "    appended = await self._writer.write_records(outgoing) if",
    ),
    "every pass of a call shares one reservation": PlantedBug(
        4, budget, "_format_reservation_key", "if pass_number", "if False", _STAGE_ERRORS, first_seed=73
    ),
    "a settlement omits the pass number": PlantedBug(
        4,
        StageContext,
        "send_settlements",
        "envelope.pass_number, envelope.function_ran",
        "0, envelope.function_ran",
    ),
    "a report from any toolset is accepted": PlantedBug(
        15,
        settlement.SettlementStage,
        "_apply_report",
        "open_call.toolset != toolset",
        "False",
        _HOSTILE_TOOLSET,
    ),
    "a trim request applies to another toolset": PlantedBug(
        15, settlement.SettlementStage, "process_batch", "toolset=toolset", 'toolset="desk"', _HOSTILE_TOOLSET
    ),
    "the headers of an executor's batches are trusted": PlantedBug(
        6, StreamTask, "_open_inputs", "if is_primary else None", "", _HOSTILE_TOOLSET
    ),
    "an executor reads the control topic": PlantedBug(
        15, StageRunner, "__init__", "spec.table_topics", '["control", *spec.table_topics[1:]]'
    ),
    "a repeated start report is journaled": PlantedBug(
        15,
        settlement.SettlementStage,
        "_apply_report",
        "not is_write and envelope.attempt < report.attempt",
        "report.attempt",
        _DUPLICATES,
    ),
    "a report is discarded without catching up": PlantedBug(
        6,
        MessageDeliverer,
        "postpone_message",
        "self._primary_input.caught_up.tick < batch.tick",
        "False",
        {"lagging_topic": "to.settlement"},
    ),
    "silence is declared without catching up": PlantedBug(
        3,
        MessageDeliverer,
        "is_caught_up",
        "stage_input.caught_up.time >= time and ",
        "",
        {"outage_kind": "settlement lags"},
    ),
    "silence is never declared": PlantedBug(
        3,
        settlement,
        "_expire_silent_writes",
        "deadline > context.now",
        "True",
        {"outage_kind": "executor down", "stage_error_rate": 0, "poison_rate": 0},
    ),
    "quarantine drops its message": PlantedBug(
        4, MessageDeliverer, "_handle_failure", "if not is_refused:", "if False:", _STAGE_ERRORS
    ),
    "a report is discarded while its dispatch is quarantined": PlantedBug(
        6, MessageDeliverer, "postpone_message", "if is_dependent and", "if False and", _STAGE_ERRORS
    ),
    "a failed batch is not rolled back": PlantedBug(
        4, MessageDeliverer, "_rollback_changes", "context.state.rollback_changes()", "pass", _POISON_CALLS
    ),
    "the first call of a failed batch is refused": PlantedBug(
        14, MessageDeliverer, "process_inputs", "count == 1 and is_retry", "True", _POISON_CALLS
    ),
    "a call that kills its process is never refused": PlantedBug(
        6, CrashMarker, "is_suspect", "offset <= self._offset", "False", _POISON_CALLS
    ),
    "the fair queue does not save its cursor": PlantedBug(
        2,
        FairQueue,
        "save_changes",
        "_get_cursor_key(chunk.key), chunk.start",
        "_get_cursor_key(chunk.key), 0",
        {"worker_count": 1, "lagging_topic": "execute.desk", "fault_rate": 0.04},
        first_seed=45,
    ),
    "the calls of a batch share one cost": PlantedBug(
        11, budget, "_get_charges", "*(envelope.cost or {}).items(),", ""
    ),
    "a queued call does not wait for its lock": PlantedBug(
        13, waiting, "route_call", "status is LockStatus.QUEUED", "False", _ACCOUNTS
    ),
    "an unknown outcome releases its locks": PlantedBug(
        13, keys, "_notify_waiters", "next_state is KeyState.UNKNOWN", "False", _ACCOUNTS, first_seed=1
    ),
    "a resource loaded under another holder is used": PlantedBug(
        13,
        waiting,
        "route_call",
        "not history.is_unchanged(",
        "False and history.is_unchanged(",
        _ACCOUNTS,
        first_seed=1,
    ),
    "a waiter that ends stays in the queue": PlantedBug(
        13, locks, "_apply_to_lock", "if queued_ref != ref", "", _ACCOUNTS, first_seed=4
    ),
    "an approval survives a change of its resource": PlantedBug(
        5, resource, "_attach_resource", "tool.digest_excluded_fields", "[*resource]", _ACCOUNTS, first_seed=7
    ),
    "any toolset may answer a load": PlantedBug(
        15, resource, "_is_awaited", "return (toolset,", "return (call.toolset,", _ACCOUNTS | _HOSTILE_TOOLSET
    ),
    "a cost from the resource is not reserved": PlantedBug(
        11, budget, "_replace_reservation", "and all(", "or all(", _ACCOUNTS
    ),
    "tenants share their meters": PlantedBug(14, meters, "format_meter_key", "{tenant}", "acme"),
    "a stateless gate quarantines a message": PlantedBug(
        6,
        StatelessGate,
        "refuse_failed_message",
        "    else:\n",
        "    else:\n        return False\n",
        _STAGE_ERRORS,
    ),
    "a group of state entries is deleted with an open one": PlantedBug(
        4, RecentEntries, "apply_changes", "yield key, _encoder.encode(value)", "pass"
    ),
    "admission control does not save its backlog": PlantedBug(
        6, AdmissionGate, "process_batch", "queue.save_changes()", "pass", {"fault_rate": 0.04}
    ),
}
