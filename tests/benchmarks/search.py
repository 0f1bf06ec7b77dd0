"""Measures text search and figures: python -m tests.benchmarks.search [CALLS [PARKED]]

Copies of one real call's records and payloads, with new ids and arguments, are added to an index on disk.
Times are CPU times, and leave out the fetches from Kafka.
"""

import asyncio
import random
import sys
import tempfile
import time
from dataclasses import replace
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import orjson

from gateline.auditor import Selection
from gateline.auditor.call_index import figures, queries
from gateline.auditor.call_index.database import IndexDatabase, parse_records
from gateline.auditor.exports import get_payload_keys
from gateline.auditor.selection import RecordMatcher
from gateline.core import ids, payloads
from gateline.core.chain import ChainHead, link_event
from gateline.integrations.http.inbox import ApprovalInbox
from gateline.testing import Sandbox
from tests.integrations.http.support import PAYMENT_POLICY, create_payment_tools

DAY_MS = 86_400_000
SURNAMES = ["Müller", "Okafor", "Nguyen", "Silva", "Kowalski", "Haddad", "Tanaka"]


def measure_cpu_time(label, function):
    start_time = time.process_time()
    result = function()
    print(f"  {label:44} {1000 * (time.process_time() - start_time):7.0f} ms  {result}", flush=True)


def build_arguments(number):
    return {"payee": f"{SURNAMES[number % 7]}, order ORD-{number:07}", "amount": number % 500}


def add_calls(database, templates, stored, call_count, start_time):
    """Return the id of the first call, and the CPU seconds that indexing took."""
    head, rng, payload_offset, first_call, seconds = ChainHead(), random.Random(0), 0, None, 0
    for numbers in batched(range(call_count), 1000, strict=False):
        records, payload_records = [], []
        for number in numbers:
            call_time = start_time + number * DAY_MS // call_count
            call = ids.generate_id(call_time)
            first_call = first_call or call
            for template in templates:
                digests = {}
                for name, key in get_payload_keys(template).items():
                    content = stored[key] | {"salt": rng.randbytes(16).hex()}
                    if name == "request":
                        content["arguments"] = build_arguments(number)
                    digests[name] = payloads.compute_digest(value := orjson.dumps(content))
                    key = payloads.format_payload_key(call, digests[name])
                    payload_records.append(SimpleNamespace(offset=payload_offset, key=key, value=value))
                    payload_offset += 1
                fields = {"call": call, "ref": f"0-{number}", "time": call_time, "payloads": digests}
                fields["agent"] = f"agent-{number % 50}"
                if "cost" in template:
                    fields["cost"] = {"calls": "1", "usd": str(number % 500)}
                line, head = link_event(template | fields, head)
                records.append(SimpleNamespace(offset=head.seq - 1, value=line))
        batch_start_time = time.process_time()
        database.add_records(parse_records(records), payload_records)
        seconds += time.process_time() - batch_start_time
    return first_call, seconds


def measure_index(templates, stored, call_count, now):
    with tempfile.TemporaryDirectory() as directory:
        database = IndexDatabase(path := Path(directory, "acme.sqlite"))
        first_call, seconds = add_calls(database, templates, stored, call_count, now - DAY_MS)
        size = path.stat().st_size // call_count
        print(f"{call_count} calls: {call_count / seconds:.0f} indexed a second, {size} bytes each")
        selections = {
            "the oldest order": Selection(text="ord-0000000"),
            "the oldest call's id": Selection(text=first_call),
            "its short id": Selection(text=first_call[-8:]),
            "a name in 1 of 7 calls": Selection(text="MÜLLER"),
            "a text in every call": Selection(text="send_payment"),
            "a text in no call": Selection(text="no such order"),
            "two characters in no call": Selection(text="王伟"),
            "a name, as an approver": Selection(text="müller", put_to_approvers=True),
            "a name, in the first hour": Selection(text="müller", until="23h"),
            "every call's text, an absent person": Selection(text="send_payment", person="nobody"),
            "an absent person": Selection(person="nobody"),
        }
        for label, selection in selections.items():
            matcher = RecordMatcher(selection, now)
            measure_cpu_time(
                label, lambda m=matcher: len(queries.find_ids(database.connection, "records", m, None, 50))
            )
        for since in ("1h", "24h"):
            matcher = RecordMatcher(Selection(since, "1ms"), now)
            measure_cpu_time(
                f"figures of {since}",
                lambda m=matcher: figures.compute_overview(database.connection, m, {})["totals"]["calls"],
            )
        database.connection.close()


async def main(call_count=1_000_000, parked_count=10_000):
    async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
        await sandbox.call("send_payment", build_arguments(1), idempotency_key="a", context={"desk": "emea"})
        templates = (await sandbox.chain())[-2:]
        stored = {r.key: orjson.loads(r.value) for r in await sandbox.read_records("payloads.acme")}
        await sandbox.call("send_payment", {"payee": "Ada", "amount": 900}, idempotency_key="b")
        inbox = ApprovalInbox(approver := await sandbox.approver())
        (request,) = await approver.pending()
        for number in range(parked_count):
            arguments, call = build_arguments(number), ids.generate_id(number)
            inbox._open_requests[call] = replace(
                request, id=call, call=call, arguments=arguments, effective_arguments=arguments
            )
        print(f"{parked_count} parked calls")
        for label in ("the first search", "a later search"):
            measure_cpu_time(label, lambda: len(inbox.search_requests(Selection(text="müller"))))
        now = sandbox.log.get_time_ms()
    measure_index(templates, stored, call_count, now)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
