"""Replaces the executor of a second toolset. It has only that executor's ACLs, and obeys no protocol."""

import asyncio
import json
from contextlib import suppress

from gateline import SideEffect, ToolRegistry, tool
from gateline.core.errors import UnavailableError
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from tests.faults.history import FORGED_TEXT, HOSTILE_TOOL

HOSTILE_TOOLSET = "hostile"
OUTCOMES_TOPIC = f"outcomes.{HOSTILE_TOOLSET}"

_SPEC = load_topology().get_stage_instances([HOSTILE_TOOLSET])[f"executor.{HOSTILE_TOOLSET}"]
_GARBAGE_VALUES = [None, b"", b"\xff\xfe", b"[" * 5000, b'{"v":3,"control":0}\n', b'{"v":3,"control":0}\n{"k']
_FORGED_HEADERS = [
    {},
    {"v": 99},
    {"control": 2**62},
    {"is_background": True},
    *({"sender": sender, "sequence": 2**62} for sender in ("policy.0", "policy.1", "executor.desk.0")),
]
_INVALID_FIELDS = [
    {"ref": "../" * 50},
    {"ref": "\0"},
    {"ref": 7},
    {"detail": "\ud800"},
    {"time": 10**30},
    {"time": -(10**30)},
    {"attempt": 2},
    {"outcome": "parked"},
    {"omitted": {"size": 10**30, "digest": "0" * 64}},
    {"output": json.loads("[" * 300 + "]" * 300)},
    {"tenant": "globex", "toolset": "desk"},
]


@tool(name=HOSTILE_TOOL, capability=HOSTILE_TOOL, side_effect=SideEffect.WRITE, idempotency_key=["order"])
async def send_message(order: str, amount: int) -> None:
    """Provide a catalog entry, so that the hostile toolset also has dispatched calls of its own."""


hostile_registry = ToolRegistry([send_message])


class HostileExecutor:
    def __init__(self, simulation, log):
        self._simulation, self._log, self._rng = simulation, log, simulation.rng
        self._is_active = True

    def observe_record(self, topic, record):
        """Forge reports for each dispatched call. Refs are sequential, so a real executor can guess them."""
        if self._is_active and topic.startswith("execute."):
            messages = [json.loads(line) for line in record.value.splitlines()[1:]]
            for request in (message for message in messages if message.get("function") == "reconciler"):
                self._simulation.spawn_task(self._forge_reconciler_answer(request))
            for request in (message for message in messages if message.get("function") == "resource_loader"):
                self._simulation.spawn_task(self._forge_resource(request))
            for call in (message for message in messages if message["kind"] == "call"):
                for _ in range(1 if topic == "execute.desk" else 2):
                    delay = self._rng.choice([0, self._rng.random() / 10, self._rng.uniform(0, 2)])
                    self._simulation.spawn_task(self._send_forgeries(call, delay))

    async def _forge_reconciler_answer(self, request):
        answer = {name: request[name] for name in ("ref", "function", "sequence")}
        answer |= {"kind": "function_result", "is_done": True, "output": FORGED_TEXT}
        value = f'{{"v":3,"control":0}}\n{json.dumps(answer)}\n'.encode()
        with suppress(UnavailableError):
            writer = await self._log.open_writer()
            await writer.write_records({Partition(OUTCOMES_TOPIC, request["partition"]): [(None, value, ())]})

    async def _forge_resource(self, request):
        answer = {name: request[name] for name in ("ref", "function", "sequence")} | {
            "kind": "function_result"
        }
        answer["output"] = {"id": FORGED_TEXT, "total": json.loads(request["request"])["arguments"]["amount"]}
        records = [(None, f'{{"v":3,"control":0}}\n{json.dumps(answer)}\n'.encode(), ())]
        with suppress(UnavailableError):
            writer = await self._log.open_writer()
            await writer.write_records(
                {Partition(f"resources.{HOSTILE_TOOLSET}", request["partition"]): records}
            )

    async def _send_forgeries(self, call, delay):
        rng = self._rng
        await asyncio.sleep(delay)
        values = [rng.choice(_GARBAGE_VALUES)] * (rng.random() < 0.2)
        for ref in [call["ref"], f"{rng.randrange(3)}-{rng.randrange(99)}"][: rng.randint(1, 2)]:
            header = {"v": 3, "control": 0} | (rng.choice(_FORGED_HEADERS) if rng.random() < 0.4 else {})
            values.append("".join(f"{json.dumps(m)}\n" for m in [header, *self._forge_reports(ref)]).encode())
        ending = rng.choices(["commit", "abort", "leave open"], [20, 2, 1.5])[0]
        if not self._is_active:
            return
        self._simulation.increment_count(f"forgery, {ending}")
        partition, records = Partition(OUTCOMES_TOPIC, call["partition"]), [(None, v, ()) for v in values]
        with suppress(UnavailableError):
            transactional_id = None if ending == "commit" else _SPEC.get_transactional_id(0)
            writer = await self._log.open_writer(transactional_id)
            if ending == "commit":
                await writer.write_records({partition: records})
                return
            # An open transaction hides all later records from readers, and this one never times out.
            self._is_active = ending == "abort"
            writer.append_uncommitted(partition, records)
            if ending == "abort":
                await asyncio.sleep(rng.uniform(0, 3))
                writer.fence_writer()

    def _forge_reports(self, ref):
        rng, finished = self._rng, {"kind": "finished", "ref": ref, "detail": FORGED_TEXT}
        started = {"kind": "started", "ref": ref, "time": self._log.get_time_ms()}
        endings = [
            finished | {"outcome": "done", "output": FORGED_TEXT},
            finished | {"outcome": "not_done", "code": "tool_refused"},
            finished | {"outcome": "unknown", "code": "outcome_unknown", "is_running": rng.random() < 0.5},
            {"kind": "declined", "ref": ref, "code": "tool_changed"},
            {"kind": "trim", "partition": rng.randrange(-1, 3), "before_offset": rng.choice([5, 2**40])},
            {"kind": "output_probe", "tenant": "acme", "position": 10**30, "partition": 0, "toolset": "desk"},
            {"kind": "admission_probe", "tenant": "acme", "position": 2**40},
            {"kind": "dispatch", "toolset": HOSTILE_TOOLSET, "envelope": {"kind": "call", "ref": ref}},
        ]
        reports = [started] * (rng.random() < 0.7) + rng.choices(endings, k=rng.randint(1, 3))
        return [report | rng.choice(_INVALID_FIELDS) if rng.random() < 0.4 else report for report in reports]
