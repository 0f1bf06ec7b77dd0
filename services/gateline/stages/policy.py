"""Gate 7. The policy allows the call, denies it or requires approval. A policy error denies the call."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import orjson

from gateline.core import meters, payloads, times
from gateline.core.call_digests import is_joinable_read
from gateline.core.call_envelope import ApproverSignature, CallEnvelope, PolicyDecision
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.control import Control, PolicyEntry, is_policy_checked
from gateline.core.grants import list_delegators
from gateline.core.messages import AdmissionProbe, GateMessage, OutputProbe
from gateline.core.policy import (
    Decision,
    Effect,
    PolicyBundle,
    build_facts,
    build_policy_input,
    check_required_context,
)
from gateline.core.roles import is_eligible
from gateline.core.tokens import TokenError
from gateline.core.verdicts import read_verdict
from gateline.engines import PolicyEngines
from gateline.engines.monitor import EngineMonitor
from gateline.stages.common.backlog import Backlog, TenantMessage, get_tenant
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import PASS, GateDecision, Pass, Refuse, get_unchanged_tool
from gateline.stages.common.gate import BaseGateProcessor, apply_decision
from gateline.stages.common.labels import add_decision_labels
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.common.tenant_activity import TenantActivity
from gateline.stages.common.token_permits import route_signed_in_call
from gateline.stream.processor import ProcessorContext

logger = logging.getLogger("gateline.policy")

_BATCH_WAIT_MS = 20
_BATCH_WAIT_MS_PER_CALL = 0.25
"""Together, how long a batch waits for the engine. A fast policy needs less, so its calls are not stored."""
_MAX_EVALUATION_BYTES = 2 * 2**20


class PolicyQuery(NamedTuple):
    envelope: CallEnvelope
    facts: bytes
    """To record with the decision."""
    engine_input: dict[str, Any]


@dataclass(slots=True)
class _Step:
    """What to do with one message. With neither `query` nor `refusal`, it is forwarded."""

    message: TenantMessage
    query: PolicyQuery | None = None
    refusal: Refuse | None = None
    decision: Decision | None = None


class _Evaluation(NamedTuple):
    policy: PolicyEntry | None
    steps: deque[_Step]
    task: asyncio.Task[None] | None
    """Sets the `decision` of each step that has a `query`."""


async def open_stage(resources: StageResources) -> ProcessorFactory:
    engines = PolicyEngines(opa=resources.opa, root=resources.config.root)
    await resources.exit_stack.enter_async_context(aclosing(engines))
    activity = TenantActivity()
    monitor = resources.exit_stack.enter_context(closing(EngineMonitor(engines)))
    return lambda _: PolicyGate(engines, activity, monitor)


class PolicyGate(BaseGateProcessor):
    """Asks the engine about each tenant's part of a batch at once.

    If an answer is late, the batch commits without it. That tenant's messages then wait in state, in order,
    while the evaluation continues.
    """

    def __init__(self, engines: PolicyEngines, activity: TenantActivity, monitor: EngineMonitor) -> None:
        super().__init__()
        self._monitor = monitor
        self._engines, self._activity, self._backlog = engines, activity, Backlog()
        self._evaluations: dict[str, _Evaluation] = {}
        """By tenant. Between batches, each covers the first messages of that tenant's backlog."""

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._cancel_evaluations(list(self._evaluations))
        self._backlog.restore_queue(context.state)
        self.next_wakeup_time = 0 if self._backlog.queue else None

    async def process_batch(
        self, messages: Iterable[GateMessage], processor_context: ProcessorContext
    ) -> None:
        context, queue = StageContext(processor_context), self._backlog.queue
        decided_at = times.to_text(context.now)
        self._process_backlog(context)
        new_steps: defaultdict[str, deque[_Step]] = defaultdict(deque)
        for message in messages:
            if not isinstance(message, CallEnvelope | AdmissionProbe):
                if isinstance(message, OutputProbe):
                    message.is_tenant_alone = self._activity.is_alone(message.tenant, context.now)
                self._route_message(message, context)
            elif message.tenant in queue:
                self._backlog.enqueue_message(message.tenant, message)
            else:
                new_steps[message.tenant].append(_prepare_step(message, context.control, decided_at))
        for tenant in queue.list_names():
            if tenant not in self._evaluations:
                steps = deque(
                    _prepare_queued_step(message, context.control, decided_at)
                    for message in queue.peek_items(tenant, _MAX_EVALUATION_BYTES)
                )
                self._start_evaluation(tenant, steps, context.control)
                self._watch_evaluation(tenant)
        await self._evaluate_new_steps(new_steps, context)
        queue.save_changes()
        self.next_wakeup_time = 0 if any(map(self._is_decided, self._evaluations)) else None

    def poll_dependencies(self, control: Control) -> str | None:
        versions = {policy["bundle"] for name in control.tenants if (policy := control.get_policy(name))}
        return self._monitor.poll_failure(control.bundles[version] for version in sorted(versions))

    def on_partition_revoked(self) -> None:
        self._cancel_evaluations(list(self._evaluations))

    @property
    def has_unreported_work(self) -> bool:
        return bool(self._evaluations) or self.next_wakeup_time is not None

    async def _evaluate_new_steps(self, new_steps: dict[str, deque[_Step]], context: StageContext) -> None:
        for tenant, steps in new_steps.items():
            self._activity.record_proposal(tenant, context.now)
            self._start_evaluation(tenant, steps, context.control)
        if tasks := [task for tenant in new_steps if (task := self._evaluations[tenant].task)]:
            timeout_ms = _BATCH_WAIT_MS + _BATCH_WAIT_MS_PER_CALL * sum(map(len, new_steps.values()))
            await asyncio.wait(tasks, timeout=timeout_ms / 1000)
        for tenant, steps in new_steps.items():
            if self._is_decided(tenant):
                for step in steps:
                    self._apply_step(step, step.message, context)
                del self._evaluations[tenant]
            else:
                for step in steps:
                    self._backlog.enqueue_message(tenant, step.message)
                self._watch_evaluation(tenant)

    def _process_backlog(self, context: StageContext) -> None:
        self._cancel_evaluations(
            [
                tenant
                for tenant, evaluation in self._evaluations.items()
                if evaluation.policy != _find_policy(tenant, context.control)
            ]
        )
        for message in self._backlog.dequeue_messages(self._is_decided, context):
            steps = self._evaluations[tenant := get_tenant(message)].steps
            step = steps.popleft()
            if not steps:
                del self._evaluations[tenant]
            if isinstance(message, CallEnvelope) and not step.refusal:
                try:
                    get_unchanged_tool(message, context.control)
                except Refusal as refusal:
                    step.refusal = _refuse_call(message, refusal.code, refusal.detail)
            self._backlog.process_message(message, partial(self._apply_step, step), context)

    def _apply_step(self, step: _Step, message: TenantMessage, context: StageContext) -> None:
        if not isinstance(message, CallEnvelope):
            self._route_message(message, context)
        elif step.refusal:
            apply_decision(message, step.refusal, context)
        elif not step.query:
            _apply_policy_decision(message, PASS, context)
        else:
            assert step.decision is not None, "its evaluation has finished"
            decision = _interpret_decision(step.query, step.decision, context.control)
            _apply_policy_decision(step.query.envelope, decision, context)

    def _start_evaluation(self, tenant: str, steps: deque[_Step], control: Control) -> None:
        policy, task = _find_policy(tenant, control), None
        if policy and any(step.query for step in steps):
            bundle = control.bundles[policy["bundle"]]
            task = asyncio.create_task(self._evaluate_steps(steps, bundle, policy["timeout"]))
        self._evaluations[tenant] = _Evaluation(policy, steps, task)

    async def _evaluate_steps(self, steps: deque[_Step], bundle: PolicyBundle, timeout: float) -> None:
        inputs = [step.query.engine_input for step in steps if step.query]
        decisions = await self._engines.decide(bundle, inputs, timeout)
        for step, decision in zip((step for step in steps if step.query), decisions, strict=True):
            step.decision = decision

    def _watch_evaluation(self, tenant: str) -> None:
        def request_batch(_: object) -> None:
            self.next_wakeup_time = 0
            self.wakeup_event.set()

        if task := self._evaluations[tenant].task:
            task.add_done_callback(request_batch)

    def _is_decided(self, tenant: str) -> bool:
        evaluation = self._evaluations.get(tenant)
        return evaluation is not None and (evaluation.task is None or evaluation.task.done())

    def _cancel_evaluations(self, tenants: list[str]) -> None:
        for tenant in tenants:
            if task := self._evaluations.pop(tenant).task:
                task.cancel()


def _apply_policy_decision(envelope: CallEnvelope, decision: GateDecision, context: StageContext) -> None:
    decision = add_decision_labels(envelope, decision, context)
    if "signed_in" in envelope.claims:
        decision = route_signed_in_call(envelope, decision, context)
    apply_decision(envelope, decision, context)


def _find_policy(tenant: str, control: Control) -> PolicyEntry | None:
    return control.get_policy(tenant) if tenant in control.tenants else None


def _prepare_step(message: TenantMessage, control: Control, decided_at: str) -> _Step:
    if not isinstance(message, CallEnvelope):
        return _Step(message)
    try:
        return _Step(message, _prepare_query(message, control, decided_at))
    except Refusal as refusal:
        return _Step(message, refusal=_refuse_call(message, refusal.code, refusal.detail))


def _prepare_queued_step(message: TenantMessage, control: Control, decided_at: str) -> _Step:
    """The runtime would attribute an error here to an input message, which may be another tenant's."""
    try:
        return _prepare_step(message, control, decided_at)
    except Exception:
        logger.exception("the policy gate failed on a queued call")
        return _Step(message, refusal=Refuse(Code.INTERNAL_ERROR))


def _prepare_query(envelope: CallEnvelope, control: Control, decided_at: str) -> PolicyQuery | None:
    """Return None for a READ that the policy does not check."""
    tool, policy = get_unchanged_tool(envelope, control), control.get_policy(envelope.tenant)
    # Any other READ has an `owner` only if `check_reads` included it at the schema gate.
    was_included = envelope.owner and not is_joinable_read(envelope, tool)
    if not (
        is_policy_checked(policy, tool) or was_included or envelope.signatures or envelope.confirmed_digest
    ):
        return None
    if policy is None:
        raise Refusal(Code.POLICY_DENIED, "there is no policy, so only READs are allowed")
    request = envelope.parse_request()
    if request["tool"] != tool.name:
        raise Refusal(Code.INTERNAL_ERROR)  # Its approval must not authorize another tool.
    check_required_context(policy["require_context"], request["context"])
    facts = _build_call_facts(envelope, tool, request, decided_at)
    if policy_data := control.tenants[envelope.tenant].get("policy_data"):
        facts["tenant"] = policy_data
    if envelope.refreshed_resource:
        facts["resource"] = orjson.loads(envelope.refreshed_resource)
    if envelope.session_labels:
        facts["session_labels"] = envelope.session_labels
    return PolicyQuery(envelope, orjson.dumps(facts), build_policy_input(facts, request))


def _interpret_decision(query: PolicyQuery, decision: Decision, control: Control) -> GateDecision:
    envelope = query.envelope
    payload = payloads.serialize_with_salt(
        {"reasons": decision.reasons, "facts": orjson.Fragment(query.facts)}
    )
    envelope.policy_decision = PolicyDecision(
        decision.effect,
        decision.version,
        decision.approvers,
        payload.decode(),
        role=decision.role,
        confirmation=decision.confirmation,
        labels=decision.labels or None,
    )
    envelope.signatures = envelope.signatures and _collect_verified_approvals(
        envelope, decision.role, control
    )
    if decision.effect not in (Effect.ALLOW, Effect.REQUIRE_APPROVAL):
        code = Code.POLICY_ERROR if decision.failed else Code.POLICY_DENIED
        return _refuse_call(envelope, code, "; ".join(decision.reasons))
    if envelope.is_key_taken:
        return Pass("idempotency")
    if envelope.budget_refusal:
        return Refuse(*envelope.budget_refusal)
    if decision.confirmation and envelope.confirmed_digest != envelope.digest:
        return Pass("approval")
    required_count = decision.approvers if decision.effect == Effect.REQUIRE_APPROVAL else 0
    if len(envelope.signatures or ()) >= max(required_count, envelope.earlier_error is not None):
        return PASS
    return Pass("approval")


def _refuse_call(envelope: CallEnvelope, code: Code, detail: str | None) -> Refuse:
    if envelope.has_loader:
        return Refuse(code, detail)  # Its budget refusal may reveal the resource's cost.
    # The idempotency gate refuses an unfunded call whose key is unused. Return the same refusal here, or
    # the caller would learn that the key is in use.
    return Refuse(*envelope.budget_refusal or (code, detail))


def _collect_verified_approvals(
    envelope: CallEnvelope, role: str | None, control: Control
) -> list[ApproverSignature]:
    """Return one verified approval per current approver who holds `role`.

    Signatures are verified again, because an approver may have been removed or lost the role since.
    """
    signatures_by_approver: dict[str, ApproverSignature] = {}
    for signature in envelope.signatures or ():
        with suppress(TokenError):
            verdict = read_verdict(signature["token"], control.approvers)
            signed_fields = verdict["tenant"], verdict["digest"], verdict["decision"]
            if signed_fields == (envelope.tenant, envelope.digest, "approve") and is_eligible(
                verdict, role, envelope.tenant, control
            ):
                signatures_by_approver[verdict["approver"].lower()] = signature
    return list(signatures_by_approver.values())


def _build_call_facts(
    envelope: CallEnvelope, tool: ToolSpec, request: dict[str, Any], decided_at: str
) -> dict[str, Any]:
    usage: dict[str, dict[str, Any]] = {"grant": {}, "tenant": {}}
    for charge in envelope.charges or ():
        if charge["scope"] in usage:
            other = usage[charge["scope"]].get(charge["meter"])
            remaining = float(charge["max"] or "inf") - float(charge["used"])
            if (
                other
                and (float("inf") if other["max"] is None else other["max"] - other["used"]) <= remaining
            ):
                continue  # Of several limits on one meter, the policy reads the one with the least remaining.
            usage[charge["scope"]][charge["meter"]] = {
                "used": meters.to_number(charge["used"]),
                "cost": meters.to_number(charge["amount"]),
                "max": charge["max"] and meters.to_number(charge["max"]),
            }
    grant = envelope.claims
    actor: dict[str, Any] = {
        "agent": grant["agent"],
        "tenant": envelope.tenant,
        "on_behalf_of": grant["on_behalf_of"],
    }
    if "ancestors" in grant:
        actor["delegators"] = list_delegators(grant)
    return build_facts(tool, request["arguments"], actor, usage, decided_at)
