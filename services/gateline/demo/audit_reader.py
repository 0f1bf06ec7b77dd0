"""Reads the tenant's audit chain as its auditor, to find the gate at which each call stopped."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import orjson

from gateline.auditor.call_history import list_gates
from gateline.client.session import TenantSession
from gateline.core.errors import GatelineError
from gateline.core.refusals import attribute_refusal
from gateline.stream.log import Partition

_TIMEOUT = 120
_STOP_STAGES = {"refused": None, "replayed": "idempotency", "parked": "policy", "finished": "executor"}


class DemoError(GatelineError):
    """A demo step had an unexpected result."""


@dataclass(frozen=True)
class CallProgress:
    """Where a call stopped. The pipeline is linear, so the call passed every gate before `stop`."""

    stop: str
    event: str
    code: str | None
    seq: int
    """The sequence number of the audit record for `event`."""

    @property
    def passed_gate_count(self) -> int:
        return list_gates().index(self.stop)


class AuditEventReader(TenantSession):
    events: list[dict[str, Any]]

    async def _initialize_session(self) -> None:
        await super()._initialize_session()
        self.events = []
        reader = await self.log.open_reader(Partition(f"audit.{self.tenant}"))
        self._reader = await self._exit_stack.enter_async_context(aclosing(reader))

    def find_events(self, call_id: str, event_type: str) -> list[dict[str, Any]]:
        return [
            event for event in self.events if event.get("call") == call_id and event["type"] == event_type
        ]

    async def wait_for_progress(self, call_id: str, after_seq: int = 0) -> CallProgress:
        """Wait for the call's first event of a type in `_STOP_STAGES` with `seq` above `after_seq`."""
        try:
            async with asyncio.timeout(_TIMEOUT):
                while not (
                    stop_events := [
                        e
                        for event_type in _STOP_STAGES
                        for e in self.find_events(call_id, event_type)
                        if e["seq"] > after_seq
                    ]
                ):
                    self.events += [
                        orjson.loads(record.value or b"") for record in await self._reader.poll_records(1)
                    ]
        except TimeoutError:
            raise DemoError(f"the audit chain has no outcome for call {call_id} after {_TIMEOUT} s") from None
        event = min(stop_events, key=lambda stop_event: stop_event["seq"])
        stop_stage = _STOP_STAGES[event["type"]] or attribute_refusal(event["gate"], event["code"])
        return CallProgress(stop_stage, event["type"], event.get("code"), event["seq"])
