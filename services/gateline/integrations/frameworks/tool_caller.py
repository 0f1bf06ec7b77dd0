"""Logic shared by the adapters: tool aliases, idempotency keys, and resuming or withdrawing parked calls."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NotRequired, Self, TypedDict

from gateline.client.blocking import BlockingGateway
from gateline.client.confirmation import ConfirmationError
from gateline.client.gateway import DEFAULT_TIMEOUT, Gateway, ToolOffer
from gateline.client.provenance import Provenance
from gateline.client.result import Result
from gateline.core.aliases import build_aliases
from gateline.core.codes import Status
from gateline.core.errors import NotFoundError
from gateline.core.strict_json import find_inexact_value

GrantSource = str | Callable[[], str]
"""A grant token, or a function that returns one and is invoked on each call."""
ContextSource = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None
"""The policy context, or a function that derives it from the framework's run context."""
ProvenanceSource = Provenance | Callable[[Any], Provenance] | None
"""The conversation's provenance, or a function that finds it from the framework's run context."""

INCOMPLETE_REPLY_MESSAGE = (
    "The call was not made: your reply ended before it was complete. Send the call again."
)


def check_argument_text(text: object) -> str | None:
    """Returns an error message for the model if parsing the arguments' JSON `text` changes a value."""
    cause = find_inexact_value(text) if isinstance(text, str) else None
    return cause and f"The call was not made: {cause}."


class ParkedCall(TypedDict):
    """Saved in the framework's own state, so that any process can resume or withdraw the call."""

    id: str
    key: str
    digest: str
    """A hash of the tool name and the arguments."""
    confirmation: NotRequired[str]
    """The digest that the person is asked to confirm."""


class GovernedToolCaller:
    def __init__(
        self,
        gateway: Gateway | BlockingGateway,
        grant: GrantSource,
        context: ContextSource,
        provenance: ProvenanceSource,
    ) -> None:
        self._gateway, self._context, self._provenance = gateway, context, provenance
        self._names_by_alias: dict[str, str] = {}
        self._grant = grant if callable(grant) else lambda: grant

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a tool share its connection."""
        return self

    async def list_tools(self) -> dict[str, ToolOffer]:
        """Returns the granted tools, keyed by an alias that every model provider accepts."""
        tools: list[ToolOffer] = await self._call_gateway("tools", self._grant())
        alias_by_name = build_aliases(tool.name for tool in tools)
        self._names_by_alias = {alias: name for name, alias in alias_by_name.items()}
        return {alias_by_name[tool.name]: tool for tool in tools}

    async def call_tool(
        self,
        tool: ToolOffer,
        arguments: Mapping[str, Any],
        key: str,
        run_context: object,
        parked: ParkedCall | None = None,
        confirmed_digest: object = None,
    ) -> tuple[Result, ParkedCall | None]:
        """Proposes a call. If it is parked, save the second value, and pass it as `parked` on a resume.

        `confirmed_digest` comes from the application, and is the digest that the person has confirmed.
        """
        digest = derive_idempotency_key(tool, arguments, "", None)
        if parked is None:
            result = await self._propose_call(tool, arguments, key, run_context)
        elif parked["digest"] == digest:
            key = parked["key"]
            result = await self._resume_call(tool, arguments, run_context, parked, confirmed_digest)
        else:
            # The application edited the arguments during the pause. At most one of the two calls may run.
            result = await self._withdraw_call(parked)
            if result.status is Status.DENIED:
                result = await self._propose_call(tool, arguments, key, run_context)
        if not _is_parked(result):
            return result, None
        parked = ParkedCall(id=result.id, key=key, digest=digest)
        if result.confirmation:
            parked["confirmation"] = result.confirmation.digest
        return result, parked

    async def _resume_call(
        self,
        tool: ToolOffer,
        arguments: Mapping[str, Any],
        run_context: object,
        parked: ParkedCall,
        confirmed_digest: object,
    ) -> Result:
        earlier = await self._wait_for_result(parked, 0)
        if earlier.confirmation and earlier.confirmation.digest == confirmed_digest:
            result: Result = await self._call_gateway("confirm_call", earlier, grant=self._grant())
            return result
        if earlier.status not in (Status.APPROVAL_REQUIRED, Status.PENDING):
            return earlier  # A retry would reopen a request that has expired or was withdrawn.
        # Unlike `wait`, a retry returns at once if the call is undecided, and blocks if it is approved.
        retry = await self._propose_call(
            tool, arguments, parked["key"], run_context, [parked["id"], earlier.approval_id]
        )
        is_same_call = retry.replayed or retry.approval_id == earlier.approval_id
        if _is_parked(earlier) and (is_same_call or retry.status is Status.DENIED):
            # A refused retry, as under a narrower grant, leaves the request open.
            return await self._wait_for_result(parked, 0)
        return retry

    async def reject_call(self, parked: ParkedCall) -> Result:
        """Declines or withdraws the call. Its result is not DENIED if it was approved first."""
        if "confirmation" in parked:
            with suppress(ConfirmationError, NotFoundError):  # A withdrawal needs no grant and no digest.
                result: Result = await self._call_gateway(
                    "confirm_call",
                    parked["id"],
                    grant=self._grant(),
                    accept=False,
                    digest=parked["confirmation"],
                )
                return result
        return await self._withdraw_call(parked)

    async def _withdraw_call(self, parked: ParkedCall) -> Result:
        try:
            result: Result = await self._call_gateway("withdraw", parked["id"])
        except NotFoundError:
            return await self._wait_for_result(parked, DEFAULT_TIMEOUT)
        return result

    async def deliver_result(self, alias: str, result: Result, run_context: object) -> str:
        """Acknowledges `result`, so that an identical call is a new one, and returns the model's text."""
        if provenance := self._get_provenance(run_context):
            provenance.add_result(self._names_by_alias.get(alias, alias), result)
        await self._call_gateway("acknowledge", result)
        return result.for_model()

    def _get_provenance(self, run_context: object) -> Provenance | None:
        return self._provenance(run_context) if callable(self._provenance) else self._provenance

    async def _wait_for_result(self, parked: ParkedCall, timeout: float) -> Result:
        result: Result = await self._call_gateway("wait", parked["id"], timeout=timeout)
        return result

    async def _propose_call(
        self,
        tool: ToolOffer,
        arguments: Mapping[str, Any],
        key: str,
        run_context: object,
        earlier_ids: Iterable[str | None] = (),
    ) -> Result:
        context = self._context(run_context) if callable(self._context) else self._context
        if provenance := self._get_provenance(run_context):
            context = {**(context or {}), "provenance": provenance.classify_arguments(arguments)}
        result: Result = await self._call_gateway(
            "call",
            tool.name,
            arguments,
            grant=self._grant(),
            context=context,
            idempotency_key=key,
            deduplicate=True,
            retry_of=[call_id for call_id in earlier_ids if call_id],
        )
        return result

    async def _call_gateway(self, method: str, *arguments: Any, **options: Any) -> Any:
        bound_method = getattr(self._gateway, method)
        if isinstance(self._gateway, BlockingGateway):
            return await asyncio.to_thread(bound_method, *arguments, **options)
        return await bound_method(*arguments, **options)


def derive_idempotency_key(tool: ToolOffer, arguments: Mapping[str, Any], call_id: str, scope: object) -> str:
    """Hashes the call and `scope`. `call_id` alone is not unique: some providers reuse `call_0` per reply.

    `scope` must differ between replies, and be the same when a paused run is resumed in another process.
    """
    parts = json.dumps([scope, call_id, tool.name, arguments], sort_keys=True, default=str)
    return hashlib.sha256(parts.encode()).hexdigest()


def _is_parked(result: Result) -> bool:
    """Without an `approval_id`, the request is another call's, which this one cannot await or withdraw."""
    return result.status is Status.APPROVAL_REQUIRED and result.approval_id is not None


def build_pause_details(tool: ToolOffer, result: Result) -> dict[str, Any]:
    """Returns the application's data for a paused run. `id` is for `Gateway.wait` and `Gateway.withdraw`."""
    details: dict[str, Any] = {"tool": tool.name, "id": result.id, "approval_id": result.approval_id}
    if request := result.confirmation:
        details["confirmation"] = request.to_json()
    return details
