"""The toolsets that worker processes load. Every process appends to the same ledger file."""

import json
import os
import random
import signal
import threading
import time
from pathlib import Path

from gateline import SideEffect, ToolRegistry, tool
from tests.faults.history import TRANSFER_TOOL
from tests.faults.payment_tools import WorkloadLimits, create_registry
from tests.faults.transfer_tool import create_transfer_tool

_PROJECT_DIRECTORY = Path(__file__).parent
_LEDGER_DESCRIPTOR = os.open(_PROJECT_DIRECTORY / "ledger.jsonl", os.O_RDWR | os.O_APPEND | os.O_CREAT)
_ledger_offset, _transfers = 0, []


def _append_to_ledger(entry):
    os.write(
        _LEDGER_DESCRIPTOR, json.dumps(entry | {"time": _get_time() + entry.get("delay", 0)}).encode() + b"\n"
    )


def _get_time():
    return time.time() * 1000


def _read_transfers():
    """Return the ledger's entries about transfers, from every process."""
    global _ledger_offset
    content = os.pread(
        _LEDGER_DESCRIPTOR, os.fstat(_LEDGER_DESCRIPTOR).st_size - _ledger_offset, _ledger_offset
    )
    lines = content[: content.rfind(b"\n") + 1]
    _ledger_offset += len(lines)
    _transfers.extend(json.loads(line) for line in lines.splitlines() if TRANSFER_TOOL.encode() in line)
    return _transfers


def _kill_process():
    with (_PROJECT_DIRECTORY / "deaths").open("a") as file:
        file.write("x")
    os.kill(os.getpid(), signal.SIGKILL)


@tool(capability="faulty", side_effect=SideEffect.WRITE, idempotency_key=["order"], timeout=0.5)
def block_forever(order: str) -> None:
    """Never return."""
    threading.Event().wait()


@tool(capability="faulty", side_effect=SideEffect.WRITE, idempotency_key=["order"], timeout=1)
def crash_during_write(order: str) -> None:
    """Kill this process."""
    _kill_process()


@tool(capability="faulty", side_effect=SideEffect.READ, timeout=1)
def crash_during_read() -> None:
    """Kill this process."""
    _kill_process()


@tool(capability="faulty", side_effect=SideEffect.READ, timeout=1)
async def check_health() -> str:
    """Return a constant."""
    return "pong"


_limits = WorkloadLimits(**json.loads((_PROJECT_DIRECTORY / "limits.json").read_text()))
registry = create_registry(_limits, _append_to_ledger, random.Random())
registry.add(create_transfer_tool(_limits, _append_to_ledger, _read_transfers, _get_time, random.Random()))
faulty_registry = ToolRegistry([block_forever, crash_during_write, crash_during_read, check_health])
