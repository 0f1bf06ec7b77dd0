"""Obtains the result of one planned action, including after a crash of the process that planned it."""

from collections.abc import Awaitable, Callable

from gateline.agent.limits import Stop
from gateline.agent.run import Action, Json, find_unknown_result
from gateline.agent.store import RunStore
from gateline.agent.timestamps import to_epoch_ms
from gateline.client.gateway import Gateway
from gateline.client.result import Result
from gateline.core import ids
from gateline.core.codes import Code, Status
from gateline.core.limits import DEFAULT_DEADLINE_MS

Suspension = tuple[Stop, str | None]
"""The reason for which the run is suspended, and the id of the call or approval request that it awaits."""

_STOP_BY_STATUS = {
    Status.APPROVAL_REQUIRED: Stop.APPROVAL,
    Status.UNKNOWN: Stop.OUTCOME_UNKNOWN,
}
# These codes do not depend on the call's arguments and the model cannot fix them, so they suspend the run.
STOP_BY_CODE = {
    Code.GRANT_INVALID: Stop.GRANT,
    Code.GRANT_EXPIRED: Stop.GRANT,
    Code.GRANT_REVOKED: Stop.GRANT,
    Code.TENANT_MISMATCH: Stop.GRANT,
    Code.TENANT_SUSPENDED: Stop.GRANT,
    Code.RECOVERY_REQUIRED: Stop.GRANT,
    Code.AUDIT_UNAVAILABLE: Stop.GRANT,
    Code.DEADLINE_PASSED: Stop.PENDING,
}
# These codes can depend on the time or on the harness's context, which is rebuilt for each attempt.
_TRANSIENT_CODES = (Code.PROPOSAL_INVALID, Code.TOOL_CHANGED, Code.INTERNAL_ERROR)
# These refusals precede the idempotency gate, so such a retry does not learn the earlier attempt's result.
_PRE_IDEMPOTENCY_CODES = (
    *_TRANSIENT_CODES,
    Code.TOO_LARGE,
    Code.UNKNOWN_TOOL,
    Code.TOOL_DISABLED,
    Code.CAPABILITY_MISSING,
    Code.CEILING_EXCEEDED,
    Code.MODE_FORBIDDEN,
    Code.ARGUMENTS_INVALID,
    Code.IDEMPOTENCY_KEY_REQUIRED,
)
_PROPOSAL_EXPIRY_MS = 2 * DEFAULT_DEADLINE_MS
"""A proposal with no result after this time was never sent, or can no longer start."""
_MAX_RATIONALE_LENGTH = 4000
_MAX_RETRY_IDS = 1000


class ActionRunner:
    def __init__(
        self,
        gateway: Gateway,
        store: RunStore,
        get_token: Callable[[], str],
        build_context: Callable[[Action], Awaitable[Json]],
        timeout: float,
    ) -> None:
        self._gateway, self._store, self._run = gateway, store, store.run
        self._get_token, self._build_context, self._timeout = get_token, build_context, timeout

    async def run_action(self, action: Action) -> Suspension | None:
        """Run `action` and buffer its `observed` event, which the caller commits."""
        result = await self._recover_result(action) or await self._propose_call(action)
        suspension = _to_suspension(result)
        if (unknown_result := find_unknown_result(action)) and (
            result.code in _PRE_IDEMPOTENCY_CODES
            or (result.status is Status.UNKNOWN and not result.approval_id)
        ):
            suspension = Stop.OUTCOME_UNKNOWN, unknown_result.approval_id
        elif result.code in _PRE_IDEMPOTENCY_CODES and (
            earlier_result := await self._find_earlier_result(action, result)
        ):
            result, suspension = earlier_result, _to_suspension(earlier_result)
        if suspension is None:
            # Acknowledge before the commit: after a crash in between, a resume finds the result by id or key.
            await self._gateway.acknowledge(result)
        self._record_observed_event(action, result, is_settled=suspension is None)
        return suspension

    def _record_observed_event(self, action: Action, result: Result, *, is_settled: bool) -> None:
        if all(attempt.id != result.id for attempt in action.attempts):
            # The gateway re-proposed the call under a new id.
            self._record_proposed_event(action, result.id, action.attempts[-1].context)
        metadata = {name: getattr(result, name) for name in ("status", "code", "replayed", "approval_id")}
        if result.finished_at:
            metadata["finished"] = to_epoch_ms(result.finished_at, "finished_at")
        parts = {"output": result.output, "detail": result.detail}
        self._store.buffer_event(
            "observed",
            {"action": action.index, "call": result.id, "settled": is_settled, **metadata},
            {name: part.unwrap_untrusted() for name, part in parts.items() if part} or None,
            {action.id, result.id},
        )

    def _record_proposed_event(self, action: Action, call_id: str, context: Json) -> None:
        subject_count = len(self._run.subjects)
        self._store.buffer_event(
            "proposed", {"action": action.index, "call": call_id}, {"context": context}, {action.id, call_id}
        )
        if call_id != action.id or len(self._run.subjects) > subject_count:
            self._store.rewrite_plan_headers()

    async def _recover_result(self, action: Action) -> Result | None:
        """Return the result of the last proposal, or None if `action` must be proposed again.

        The idempotency key is not sufficient: a READ has none, and a refused call has released its key.
        """
        if not action.attempts:
            return None
        last_attempt = action.attempts[-1]
        if not last_attempt.is_open:
            return None
        result = await self._gateway.wait(last_attempt.id, timeout=0)
        if _is_pending(result) or result.code in (*STOP_BY_CODE, Code.OUTCOME_NOT_DONE):
            return None
        # An approver may have resolved the outcome since, and only a retry receives the resolution.
        if result.status is Status.UNKNOWN:
            self._record_observed_event(action, result, is_settled=False)
            return None
        return result

    async def _propose_call(self, action: Action) -> Result:
        run, context = self._run, await self._build_context(action)
        call_id = action.id
        if action.attempts:
            call_id = ids.generate_id(self._gateway.log.get_time_ms())
            # Idempotency keys are scoped by mode, so a retry in another mode would be a second call.
            context = context | {"mode": action.attempts[0].context.get("mode", "paper")}
        self._record_proposed_event(action, call_id, context)
        await self._store.commit_events()
        text = run.steps[-1].text
        return await self._gateway.call(
            action.tool,
            action.arguments,
            grant=self._get_token(),
            context=action.attempts[-1].context,
            idempotency_key=build_idempotency_key(run.id, action),
            rationale=(text and text.unwrap_untrusted()[:_MAX_RATIONALE_LENGTH]) or None,
            timeout=self._timeout,
            deadline=DEFAULT_DEADLINE_MS / 1000,
            call_id=call_id,
            retry_of=[attempt.id for attempt in action.attempts[:-1]][-_MAX_RETRY_IDS:],
            deduplicate=run.id,
        )

    async def _find_earlier_result(self, action: Action, refusal: Result) -> Result | None:
        """Return the result of an earlier attempt that may have passed the gate that refused the retry."""
        for attempt in action.attempts[:-1]:
            # A model error, such as an invalid argument, is refused identically in every attempt.
            is_same_refusal = (
                attempt.grant_claims == action.attempts[-1].grant_claims
                and refusal.code not in _TRANSIENT_CODES
            )
            if is_same_refusal or not attempt.is_open:
                continue
            result = await self._gateway.wait(attempt.id, timeout=0 if attempt.was_parked else self._timeout)
            may_still_run = self._gateway.log.get_time_ms() < attempt.time + _PROPOSAL_EXPIRY_MS
            if result.status is not Status.PENDING or may_still_run:
                return result
        return None


def build_idempotency_key(run_id: str, action: Action) -> str:
    return f"{run_id}/{action.step}/{action.index}"


def _is_pending(result: Result) -> bool:
    """Also true if another call with the same key is parked: only a new proposal gets its result."""
    is_parked_elsewhere = result.status is Status.APPROVAL_REQUIRED and result.approval_id is None
    return result.status is Status.PENDING or is_parked_elsewhere


def _to_suspension(result: Result) -> Suspension | None:
    if result.code in STOP_BY_CODE:
        return STOP_BY_CODE[result.code], None
    if result.confirmation:
        return Stop.CONFIRMATION, result.approval_id
    stop = Stop.PENDING if _is_pending(result) else _STOP_BY_STATUS.get(result.status)
    return None if stop is None else (stop, result.approval_id or result.id)
