"""The harness's client: proposes tool calls and waits for their results."""

import asyncio
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, Self, override

from cachetools import FIFOCache

from gateline.client.confirmation import ConfirmationError
from gateline.client.credentials import CredentialSource
from gateline.client.encoding import encode_json, encode_request
from gateline.client.provenance import Provenance
from gateline.client.response_waiter import ResponsePredicate
from gateline.client.result import Result
from gateline.client.tenant_selection import HarnessSession
from gateline.core import ids, times
from gateline.core.codes import Code, Refusal, Status
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, GatelineError, NotFoundError, UnavailableError
from gateline.core.grants import MIN_REFERENCED_LENGTH, compute_grant_reference
from gateline.core.limits import DEFAULT_DEADLINE_MS
from gateline.telemetry import spans

_DIGEST_PATTERN = re.compile("[0-9a-f]{64}")
DEFAULT_TIMEOUT = 90.0
"""Seconds to wait for a result. It exceeds the default of `limits.max_tool_timeout`."""

_MAX_GRANT_REFERENCES = 256
_MAX_DEADLINE = 50 * 365 * 86_400
"""Seconds. No grant lasts as long, so it stands for an infinite `deadline`."""
_UNSETTLED_STATUSES = (Status.UNKNOWN, Status.PENDING, Status.APPROVAL_REQUIRED)
# These codes depend on the joined call's grant or deadline, so the joining call is proposed again.
_CALLER_SPECIFIC_CODES = (Code.GRANT_EXPIRED, Code.GRANT_REVOKED, Code.DEADLINE_PASSED, Code.BUDGET_EXCEEDED)


@dataclass(frozen=True)
class ToolOffer:
    """A tool that a grant may call."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    capability: str
    side_effect: Literal["READ", "PROPOSE", "WRITE"]
    key: list[str] | Literal["CALLER"] | None
    """The names of the arguments that form its idempotency key, or `CALLER`."""
    tier: Literal["Low", "Medium", "High", "Critical"]
    annotations: dict[str, Any]


class GrantRefused(GatelineError):
    def __init__(self, code: Code) -> None:
        super().__init__(f"{code}: {code.message}")
        self.code = code


class Gateway(HarnessSession):
    @classmethod
    def connect(cls, tenant: str | None = None, *, credential: CredentialSource = None) -> Self:
        """Create a client for `async with`."""
        return cls._from_source("harness", tenant, credential)

    @override
    def _reset_tenant_state(self) -> None:
        super()._reset_tenant_state()
        self._grant_references: FIFOCache[str, str] = FIFOCache(_MAX_GRANT_REFERENCES)

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        grant: str,
        context: Mapping[str, Any] | None = None,
        mode: str | None = None,
        as_of: datetime | str | None = None,
        idempotency_key: str | None = None,
        rationale: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        deadline: float | None = None,
        call_id: str | None = None,
        retry_of: str | Sequence[str] | None = None,
        deduplicate: bool | str = False,
        provenance: Provenance | None = None,
    ) -> Result:
        """Propose a call and return its result. A refusal is returned, not raised.

        After `timeout` seconds the result is PENDING, and the call may still run. It does not start later
        than `deadline` seconds from now (5 minutes by default). Pass `call_id`, a new UUIDv7, to persist the
        id beforehand and `wait` for the result after a crash.

        `retry_of` lists the ids of earlier attempts, which makes this call a retry even if its context
        differs. With `deduplicate`, identical calls count as one call until `acknowledge`, regardless of
        their idempotency keys. If it is a string, only calls that pass the same string are deduplicated.

        With `provenance`, the policy is told where each argument came from, and the result is added to it.
        """
        context_overrides = {
            name: value for name, value in (("mode", mode), ("as_of", as_of)) if value is not None
        }
        proposal: dict[str, Any] = {
            "grant": grant,
            "tool": tool,
            "arguments": {} if arguments is None else arguments,
            "context": {**(context or {}), **context_overrides},
        }
        if provenance is not None and isinstance(proposal["arguments"], Mapping):
            proposal["context"]["provenance"] = provenance.classify_arguments(proposal["arguments"])
        if idempotency_key is not None:
            proposal["idempotency_key"] = idempotency_key
        if retry_of:
            proposal["retry_of"] = [retry_of] if isinstance(retry_of, str) else list(retry_of)
        if deduplicate:
            proposal["deduplicate"] = deduplicate
        if rationale is not None:
            proposal["rationale"] = rationale
        if deadline is not None:
            deadline_ms = max(min(_check_seconds("deadline", deadline), _MAX_DEADLINE), -_MAX_DEADLINE) * 1000
            proposal["deadline"] = times.to_text(self.log.get_time_ms() + round(deadline_ms))
        with spans.start_call_span() as span:
            if parent := spans.format_traceparent():
                proposal["traceparent"] = parent
            result = await self._submit_proposal(proposal, _compute_wait_deadline(timeout), call_id)
            if span.is_recording():
                result_attributes = {
                    "gateline.status": str(result.status),
                    "gateline.code": str(result.code or ""),
                }
                span.set_attributes({"gen_ai.tool.call.id": result.id, **result_attributes})
            if provenance is not None and isinstance(tool, str):
                provenance.add_result(tool, result)
            return result

    async def acknowledge(self, result: Result, *, revoke: bool = False, linger: float = 0) -> None:
        """Report a deduplicated call's final result as delivered, so that an identical call is new.

        `revoke=True` cancels the acknowledgment, for a result that was discarded unread. With `linger`, the
        acknowledgment waits up to that many seconds to be written together with this client's next call.
        """
        if result.acknowledgment:
            message_id = ids.generate_id(self.log.get_time_ms())
            message = {"id": message_id, "kind": "acknowledge", "acknowledgment": result.acknowledgment}
            options = {"revoke": True} if revoke else {}
            value = encode_json({"v": FORMAT_VERSION, **message, **options}).encode()
            dispatcher = self._dispatcher or await self._open_dispatcher()
            await dispatcher.publish_record(self._sign_record(message_id, value), linger)

    async def tools(self, grant: str, *, timeout: float = DEFAULT_TIMEOUT) -> list[ToolOffer]:
        """Return the tools that `grant` may call. Raises `GrantRefused` if the grant itself is refused."""
        response = await self._require_response({"kind": "tools", "grant": grant}, timeout)
        if response["status"] != Status.OK:
            raise GrantRefused(Code(response["code"]))
        return [ToolOffer(**descriptor) for descriptor in response["output"]]

    async def wait(
        self, call_id: str, *, timeout: float | None = None, until_confirmation: bool = False
    ) -> Result:
        """Return a call's final result, or its current result after `timeout` seconds.

        Any process may wait for any call of the tenant. With `timeout=None` it waits for as long as the call
        is parked. A `call_id` with no record, such as another tenant's, returns PENDING ten minutes after the
        id's timestamp. UNKNOWN is returned immediately, until an approver or a late result resolves it. A
        retry has the status of the original call.

        With `until_confirmation`, it also returns as soon as the call needs a confirmation. An approved call
        needs one again if its resource has changed.
        """
        stop_condition = _needs_confirmation if until_confirmation else None
        return await self._wait_for_result(call_id, timeout, stop_condition) or Result(
            call_id, Status.PENDING
        )

    async def confirm_call(
        self,
        result: Result | str,
        *,
        grant: str,
        accept: bool = True,
        digest: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Result:
        """Relay the answer of the person for whom a parked call was made, and return the call's result.

        `result` is the result whose `confirmation` the person saw, or the call's id together with the
        `digest` that they saw. `grant` must be for the call's agent and person. The returned status is
        APPROVAL_REQUIRED if approvers decide next, or if the call changed and needs another confirmation.
        It is PENDING if the confirmed call has not ended within `timeout` seconds.
        An answer for a call that has already left the approval stage has no effect.

        Raises `ConfirmationError` if the grant or digest is refused, and `NotFoundError` if the call does
        not exist or waits only for approvers.
        """
        call_id = result if isinstance(result, str) else result.id
        if isinstance(result, str):
            if digest is None:
                raise GatelineError("with a call's id, pass the `digest` that the person was shown")
            result = await self.wait(call_id, timeout=0)
        elif digest is None:
            if result.confirmation is None:
                raise NotFoundError(f"the result of call {call_id} does not ask for a confirmation")
            digest = result.confirmation.digest
        if not _DIGEST_PATTERN.fullmatch(digest):
            raise ConfigError(f"`digest` must be 64 lower-case hexadecimal digits, not {digest!r:.80}")
        answer = {"call": result.approval_id or call_id, "digest": digest, "accept": accept}
        response = await self._require_response(
            {"kind": "confirm", "grant": grant, **answer}, max(timeout, DEFAULT_TIMEOUT)
        )
        if response.get("code") == Code.NOT_FOUND:
            current_result = await self._wait_for_result(call_id, 0, None)
            if (
                current_result
                and current_result.confirmation
                and current_result.approval_id != answer["call"]
            ):
                # The call was parked again since `result`. Its new request checks and records the digest.
                return await self.confirm_call(
                    current_result, grant=grant, accept=accept, digest=digest, timeout=timeout
                )
            if current_result is None or current_result.status is Status.APPROVAL_REQUIRED:
                raise NotFoundError(f"call {call_id} is not waiting for a confirmation")
        elif response["status"] != Status.OK:
            raise ConfirmationError(Code(response["code"]))
        result = await self._wait_for_result(call_id, timeout, _is_parked) or Result(call_id, Status.PENDING)
        # If `call_id` is a retry that joined the parked call, this answer is still what made the tool run.
        return replace(result, replayed=False) if response["status"] == Status.OK else result

    async def _wait_for_result(
        self, call_id: str, timeout: float | None, stop_condition: ResponsePredicate | None
    ) -> Result | None:
        """Return None if `call_id` has no record."""
        wait_deadline = _compute_wait_deadline(timeout)
        id_time = ids.get_timestamp(call_id)
        dispatcher = self._dispatcher or await self._open_dispatcher()
        with dispatcher.register_waiter(call_id.encode(), until_final=True) as waiter:
            waiter.stop_condition = stop_condition
            await dispatcher.scan_history(waiter)
            if wait_deadline is None and waiter.latest_response is None:
                lookup_timeout_ms = min(id_time - self.log.get_time_ms(), 0) + 2 * DEFAULT_DEADLINE_MS
                await asyncio.wait([waiter.completion], timeout=max(lookup_timeout_ms, 0) / 1000)
                if waiter.latest_response is None:
                    return None
            response = await waiter.wait_for_response(_get_remaining_seconds(wait_deadline))
        if response and "follows" in response:
            return Result.from_response(
                call_id,
                await self._wait_for_joined_call(
                    response, wait_deadline, until_final=True, stop_condition=stop_condition
                ),
                is_joined=True,
            )
        if response and response.get("of") and response["status"] in _UNSETTLED_STATUSES:
            response = await self._refresh_replay(response, wait_deadline)
        return Result.from_response(call_id, await self._add_rejection_note(response)) if response else None

    async def withdraw(self, call_id: str, *, timeout: float = DEFAULT_TIMEOUT) -> Result:
        """Withdraw a parked call and return its result. Raises `NotFoundError` if it is not parked."""
        current_result = await self.wait(call_id, timeout=0)
        response = await self._require_response(
            {"kind": "withdraw", "call": current_result.approval_id or call_id}, timeout
        )
        if response["status"] != Status.OK:
            raise NotFoundError(Code(response["code"]).message)
        return await self.wait(call_id, timeout=timeout)

    async def _submit_proposal(
        self, proposal: dict[str, Any], wait_deadline: float | None, caller_call_id: str | None
    ) -> Result:
        if caller_call_id is not None:
            ids.get_timestamp(caller_call_id)
        token = proposal["grant"]
        is_long_token = isinstance(token, str) and len(token) >= MIN_REFERENCED_LENGTH
        while True:
            if is_long_token:
                proposal["grant"] = self._grant_references.get(token, token)
            call_id, response = await self._send_request(
                proposal, _get_remaining_seconds(wait_deadline), caller_call_id
            )
            if is_long_token and response:
                self._update_grant_reference(token, response)
            caller_call_id = None
            if response and "follows" in response and _is_parked(response):
                # Only the joined call's own result says whether it waits for a confirmation.
                joined_response = await self._wait_for_joined_call(response, 0, until_final=True)
                if _needs_confirmation(joined_response):
                    response["confirmation"] = joined_response["confirmation"]
            if not response or "follows" not in response or response["status"] != Status.PENDING:
                return Result.from_response(call_id, response and await self._add_rejection_note(response))
            response = await self._wait_for_joined_call(
                response,
                wait_deadline,
                until_final=response["follows"]["approved"],
                stop_condition=_needs_confirmation,
            )
            if response.get("code") not in _CALLER_SPECIFIC_CODES:
                return Result.from_response(call_id, response, is_joined=True)

    def _update_grant_reference(self, token: str, response: dict[str, Any]) -> None:
        """Any result but a refusal shows that the grant gate has stored `token`."""
        if response.get("code") in (Code.GRANT_INVALID, Code.GRANT_EXPIRED):
            self._grant_references.pop(token, None)
        elif response["status"] != Status.DENIED and token not in self._grant_references:
            self._grant_references[token] = compute_grant_reference(token)

    async def _require_response(self, proposal: dict[str, Any], timeout: float) -> dict[str, Any]:
        _, response = await self._send_request(
            proposal, _get_remaining_seconds(_compute_wait_deadline(timeout))
        )
        if response is None:
            raise UnavailableError(
                f"the gates did not answer within {timeout} s: check that all stages are running"
            )
        return response

    async def _send_request(
        self, proposal: dict[str, Any], timeout: float | None, call_id: str | None = None
    ) -> tuple[str, dict[str, Any] | None]:
        call_id = call_id or ids.generate_id(self.log.get_time_ms())
        try:
            value = encode_request({"v": FORMAT_VERSION, "id": call_id, **proposal})
        except Refusal as refusal:
            return call_id, {"status": Status.DENIED, "code": refusal.code, "detail": refusal.detail}
        dispatcher = self._dispatcher or await self._open_dispatcher()
        with dispatcher.register_waiter(call_id.encode()) as waiter:
            dispatcher.enqueue_request(self._sign_record(call_id, value), waiter)
            return call_id, await waiter.wait_for_response(timeout)

    async def _wait_for_joined_call(
        self,
        join_response: dict[str, Any],
        wait_deadline: float | None,
        *,
        until_final: bool,
        stop_condition: ResponsePredicate | None = None,
    ) -> dict[str, Any]:
        """Return the response of the joined call, or `join_response` if there is none yet."""
        joined_call = join_response["follows"]
        dispatcher = self._dispatcher or await self._open_dispatcher()
        with dispatcher.register_waiter(
            joined_call["id"].encode(), until_final=until_final, ref=joined_call["ref"]
        ) as waiter:
            waiter.stop_condition = stop_condition
            await dispatcher.scan_history(waiter)
            return await waiter.wait_for_response(_get_remaining_seconds(wait_deadline)) or join_response

    async def _add_rejection_note(self, response: dict[str, Any]) -> dict[str, Any]:
        """Give a retry the note in the rejected call's result. The gates keep no copy of it."""
        if (
            response.get("code") != Code.APPROVAL_REJECTED
            or not response.get("of")
            or "status_only" in response
        ):
            return response
        original = await self._refresh_replay(response, 0)
        return original if original["code"] == Code.APPROVAL_REJECTED else response

    async def _refresh_replay(self, replay: dict[str, Any], wait_deadline: float | None) -> dict[str, Any]:
        """Update `replay` with the latest state of the original call, which was unsettled when replayed."""
        is_unknown = replay["status"] == Status.UNKNOWN
        dispatcher = self._dispatcher or await self._open_dispatcher()
        with dispatcher.register_waiter(
            replay["of"].encode(), until_final=True, ref=replay.get("of_ref")
        ) as waiter:
            await dispatcher.scan_history(waiter)
            original = await waiter.wait_for_response(
                0 if is_unknown else _get_remaining_seconds(wait_deadline)
            )
        if original is None or (is_unknown and not original["final"]):
            return replay
        field_names = ["status", "code"]
        if not replay.get("status_only"):
            field_names += ["output", "detail", "approval_id", "acknowledgment"]
        return (
            replay
            | {"code": None, "approval_id": None}
            | {name: original[name] for name in field_names if name in original}
        )


def _is_parked(response: dict[str, Any]) -> bool:
    return bool(response["status"] == Status.APPROVAL_REQUIRED)


def _needs_confirmation(response: dict[str, Any]) -> bool:
    return "confirmation" in response


def _check_seconds(name: str, seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise ConfigError(f"`{name}` is {seconds!r}; expected a number of seconds or None")
    return seconds


def _compute_wait_deadline(timeout: float | None) -> float | None:
    """Return the event loop's time after `timeout` seconds, or None to wait indefinitely."""
    if timeout is None or _check_seconds("timeout", timeout) == math.inf:
        return None
    return asyncio.get_running_loop().time() + timeout


def _get_remaining_seconds(wait_deadline: float | None) -> float | None:
    return None if wait_deadline is None else max(wait_deadline - asyncio.get_running_loop().time(), 0)
