"""Measures audit export, replay and policy tests by size: python -m tests.benchmarks.auditing [CALLS...]

The chain is on the in-memory log, and a private OPA evaluates the policy. Rates should not fall with size.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import aclosing, contextmanager
from pathlib import Path

import orjson

from gateline.auditor import replay_export
from gateline.auditor.exports import get_payload_keys
from gateline.core import payloads
from gateline.core.chain import ChainHead, serialize_canonical
from gateline.engines import PolicyEngines, pack_path, read_bundle
from gateline.engines.cases import locate_policy_and_cases, read_cases, run_cases
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor
from tests.chain_records import link_record

CHAIN, PAYLOADS = Partition("audit.acme"), Partition("payloads.acme")
CALLS_PER_CASE = 10


@contextmanager
def report_rate(label, count, unit):
    start_time = time.perf_counter()
    yield
    elapsed = time.perf_counter() - start_time
    print(f"  {label:24} {count:7} {unit} in {elapsed:6.2f} s: {count / elapsed:7.0f} a second", flush=True)


async def repeat_last_call(sandbox, copy_count):
    """Append `copy_count` copies of the last call's records, with new payloads. Returns the last `seq`."""
    *_, started, finished = await sandbox.chain()
    stored = {record.key: orjson.loads(record.value) for record in await sandbox.read_records(PAYLOADS.topic)}
    head = ChainHead(finished["seq"], finished["hash"])
    for number in range(copy_count):
        call = f"{started['call'][:24]}{number:012x}"
        for record in started, finished:
            salted_payloads = {
                name: orjson.dumps(stored[key] | {"salt": f"{number:032x}"})
                for name, key in get_payload_keys(record).items()
            }
            digests = {name: payloads.compute_digest(content) for name, content in salted_payloads.items()}
            event = record | {"call": call, "ref": f"1-{number}", "payloads": digests}
            del event["hash"]
            linked = link_record(event, head)
            head = ChainHead(linked["seq"], linked["hash"])
            sandbox.log.append_records(CHAIN, [(None, serialize_canonical(linked), ())])
            sandbox.log.append_records(
                PAYLOADS,
                [
                    (payloads.format_payload_key(call, digests[n]), salted_payloads[n], ())
                    for n in salted_payloads
                ],
            )
    return head.seq


async def export_and_replay(call_count, file):
    async with Sandbox(Bank().registry, RULES) as sandbox:
        await sandbox.call("pay", build_payment("A"))
        auditor = await connect_auditor(sandbox)
        await sandbox.stop_replicas()
        record_count = await repeat_last_call(sandbox, call_count - 1)
        for label, options in {
            "export": {},
            "export as CSV, payloads": {"format": "csv", "payloads": True},
            "export with payloads": {"payloads": True},
        }.items():
            with report_rate(label, record_count, "records"), file.open("wb") as stream:
                async for line in auditor.export(**options):
                    stream.write(line)
    with report_rate("replay", call_count, "calls"):
        report = await replay_export(file)
    assert (report.ok, report.decisions) == (True, call_count)


async def measure_policy_test(count, file):
    settings, cases_file = locate_policy_and_cases(pack_path("finance"), None, file.parent)
    defaults = cases_file.read_text().partition("[cases")[0]
    cases = (f'c{n} = {{ arguments.notional = {200_000 + n}, expect = "DENY" }}\n' for n in range(count))
    file.write_text(f"{defaults}[cases]\n{''.join(cases)}")
    with report_rate("policy test", count, "cases"):
        async with aclosing(PolicyEngines(opa=None, root=file.parent)) as engines:
            results = await run_cases(engines, read_bundle(settings, file.parent), read_cases(file))
    assert len(results) == count and not any(result.problems for result in results)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (5000, 50_000)):
        print(f"{size} calls")
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(export_and_replay(size, Path(directory, "chain.jsonl")))
            asyncio.run(measure_policy_test(size // CALLS_PER_CASE, Path(directory, "cases.toml")))
