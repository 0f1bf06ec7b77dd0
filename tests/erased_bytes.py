"""Plants unique strings on a dedicated broker, erases them, and searches every file that was written."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from aiokafka.record.memory_records import MemoryRecords

from gateline import SideEffect, ToolRegistry, tool
from gateline.agent import Agent, Memory, ScriptedModel
from gateline.auditor import Selection, erase, list_erasures
from gateline.core import times
from gateline.embedded.broker import EmbeddedBroker
from tests.auditor.bank import RULES, connect_auditor
from tests.deployment import KafkaDeployment, wait_until

SOURCES = (
    "arguments",
    "context",
    "output",
    "error",
    "note",
    "resource",
    "run",
    "memory",
    "session",
    "subject",
    "person",
)


def load_account(customer):
    return {"address": f"{customer}-resource"}


@tool(
    capability="pay",
    side_effect=SideEffect.WRITE,
    idempotency_key=["memo"],
    resource_loader=load_account,
)
def pay(customer: str, memo: str, amount: int) -> str:
    """Pay a customer. An amount of 0 fails."""
    if not amount:
        raise OSError(f"{customer}-error")
    return f"{customer}-output"


def read_decompressed(path):
    """Return the bytes of `path` and, if it is a log segment, the decompressed keys and values in it."""
    parts = [path.read_bytes()]
    if re.fullmatch(r"\d{20}\.log.*", path.name):
        batches = MemoryRecords(parts[0])
        while batches.has_next():
            if (batch := batches.next_batch()).compression_type:
                parts += [field or b"" for record in batch for field in (record.key, record.value)]
    return b"\n".join(parts)


def find_planted_strings(customer, root):
    """Return each source whose string is in a file, with the file's directory. Files may vanish meanwhile."""
    pattern, matches = re.compile(rf"{customer}-({'|'.join(SOURCES)})".encode(), re.IGNORECASE), set()
    for parent, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError):
                if not re.fullmatch(r"\d{20}\.(time)?index.*", name):  # Sparse files of offsets.
                    found = pattern.findall(read_decompressed(Path(parent, name)))
                    matches.update((source.decode(), Path(parent).name) for source in found)
    return matches


async def plant_strings(deployment, memory, customer):
    gateway, approver = await deployment.gateway(), await deployment.approver("alice")
    grant = await deployment.grant(session=f"{customer}-session", on_behalf_of=f"{customer}-person")
    subject = f"{customer}-subject"
    options = {"grant": grant, "context": {"subject": subject, "address": f"{customer}-context"}}
    arguments = {"customer": customer, "memo": f"{customer}-arguments", "amount": 500}
    parked = await gateway.call("pay", arguments, **options)
    for name in "alice", "bob":
        await (await deployment.approver(name)).approve(parked.id, f"{customer}-note")
    assert (await gateway.wait(parked.id)).status == "OK"
    unknown = await gateway.call("pay", {"customer": customer, "memo": customer, "amount": 0}, **options)
    await approver.resolve(unknown.id, done=True, note=f"{customer}-note")
    await Agent(ScriptedModel(["done"])).run(gateway, f"{customer}-run", as_of="now", **options)
    await Agent(ScriptedModel(["done"])).run(gateway, f"{customer}-run", as_of="now", grant=grant)
    await memory.remember(f"{customer}-memory", subject=subject)
    return lambda: gateway.call("pay", arguments, **options)


async def check_erased_bytes(root, opa, deadline_seconds, *, is_applied_late):
    """Erase one of two customers on an idle deployment. Return how many seconds that took.

    With `is_applied_late`, the topics are created for the default deadline and changed once written.
    """
    settings = {} if is_applied_late else {"limits": {"erasure_deadline": deadline_seconds}}
    broker = EmbeddedBroker(root / "kafka")
    (cache := root / "cache").mkdir()
    try:
        kafka = await broker.start_server()
        async with KafkaDeployment(root, kafka, opa, ToolRegistry([pay]), RULES, settings) as deployment:
            await deployment.start_replica(cache=cache)
            auditor = await connect_auditor(deployment)
            auditor.index_path = cache / "search.sqlite"
            async with Memory.of(await deployment.gateway(), cache=cache) as memory:
                await plant_strings(deployment, memory, "Hopper")
                repeat_payment = await plant_strings(deployment, memory, "Lovelace")
                anchor = await auditor.anchor()
                assert (await auditor.list_calls(Selection(text="Lovelace")))["calls"]
                await wait_until(lambda: ("output", "cache") in find_planted_strings("Lovelace", root), 90)
                assert {source for source, _ in find_planted_strings("Lovelace", root)} == {*SOURCES}

                deployment.config = replace(deployment.config, erasure_deadline=deadline_seconds)
                await deployment.apply_config()
                try:
                    async with asyncio.timeout(deadline_seconds + 120):
                        erasure = await erase(
                            deployment.operator,
                            "acme",
                            subject="Lovelace-subject",
                            on_behalf_of="Lovelace-person",
                            wait=True,
                        )
                except TimeoutError:
                    raise AssertionError(await list_erasures(deployment.operator)) from None

                # A server does both every few seconds.
                assert not (await auditor.list_calls(Selection(text="Lovelace")))["calls"]
                await memory.search("Lovelace", as_of=datetime.now(UTC))
                assert find_planted_strings("Lovelace", root) == set()
            assert {source for source, _ in find_planted_strings("Hopper", root)} == {*SOURCES}
            assert (await auditor.verify(anchor, operator=deployment.operator)).findings == []
            assert (await list_erasures(deployment.operator))[0]["completed"] == erasure["completed"]
            repeated = await repeat_payment()
            assert (repeated.status, repeated.replayed, repeated.output) == ("OK", True, None)
    finally:
        await broker.stop_server()
    return (times.from_text(erasure["completed"]) - times.from_text(erasure["requested"])) / 1000
