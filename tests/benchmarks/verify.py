"""Measures `audit verify` against the released commit and Keelgate: records per CPU second, and peak memory.

python -m tests.benchmarks.verify [--records 100000] [--longer 1000000] [--calls 20000]

The uniform chain repeats one WRITE. The mixed chain is recorded from `--calls` real calls on Kafka.
A size of 0 omits that chain. If GATELINE_TEST_SERVICES is set, its broker and OPA are used.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from gateline.client.credentials import get_credential_path
from gateline.core import payloads
from gateline.core.chain import ChainHead, link_event
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor
from tests.benchmarks.keelgate import SCRIPT as KEELGATE_SCRIPT
from tests.benchmarks.keelgate import run_keelgate
from tests.deployment import KafkaDeployment
from tests.services import read_services
from tests.upgrade.release import RELEASED_COMMIT, install_release

MEASUREMENT_SCRIPT = Path(__file__).with_name("verify_once.py")
CALLS_PER_GRANT, CALLS_PER_ROUND, AGENT_COUNT = 10, 500, 200


async def record_sample_chain():
    """Return a chain with the operator's records, followed by those of one WRITE under a cap."""
    settings = {"tenants": {"acme": {"caps": {"usd": {"max": "1000000000", "per": "24h"}}}}}
    async with Sandbox(Bank().registry, RULES, settings=settings) as sandbox:
        await sandbox.call("pay", build_payment("A"))
        return await sandbox.chain()


def write_uniform_export(file, chain, length):
    *operator_records, started, finished = (
        {k: v for k, v in record.items() if k != "hash"} for record in chain
    )

    def generate_events():
        yield from map(dict, operator_records)
        for n in itertools.count():
            digest = payloads.compute_digest(str(n).encode())
            call = {"call": f"{started['call'][:24]}{n:012x}", "ref": f"0-{n}", "time": started["time"] + n}
            unique_fields = {"key": digest[:32], "digest": digest, "reserved": call["time"]}
            yield started | call | unique_fields | {"payloads": started["payloads"] | {"request": digest}}
            yield finished | call

    head = ChainHead()
    with file.open("wb") as stream:
        for event in itertools.islice(generate_events(), length):
            line, head = link_event(event, head)
            stream.write(line + b"\n")


async def make_mixed_calls(deployment, call_count):
    """Make READs, WRITEs, retries, refusals and approvals, under many grants and sliding-window caps."""
    rng, gateway = random.Random(0), await deployment.gateway()
    approvers = [await deployment.approver(name) for name in ("alice", "bob")]
    grants = []

    def make_random_call(number):
        invoice, amount = str(number), rng.randrange(1, 10_000) / 100
        weighted_calls = [
            (64, "pay", build_payment(invoice, amount)),
            (20, "look_up", {"query": invoice}),
            (5, "pay", build_payment(f"retry-{number // 40}")),
            (5, "pay", build_payment(invoice, 900)),
            (3, "pay", build_payment(invoice, amount, "refuse")),
            (2, "get_quote", {}),
            (1, "pay", build_payment(invoice, 500)),
        ]
        ((_, tool, arguments),) = rng.choices(weighted_calls, [weight for weight, *_ in weighted_calls])
        grant = grants[0] if "retry" in arguments.get("invoice", "") else rng.choice(grants)
        return gateway.call(tool, arguments, grant=grant)

    for first_number in range(0, call_count, CALLS_PER_ROUND):
        for _ in range(CALLS_PER_ROUND // CALLS_PER_GRANT):
            budget = {"usd": rng.randrange(10**4, 10**6), "calls": 10**6}
            grants.append(await deployment.grant(agent=f"bot{rng.randrange(AGENT_COUNT)}", budget=budget))
        await asyncio.gather(*map(make_random_call, range(first_number, first_number + CALLS_PER_ROUND)))
        for request in await approvers[0].pending():
            await asyncio.gather(*(approver.approve(request) for approver in approvers))


async def measure_mixed_chain(directory, call_count, compare_versions):
    caps = {"usd": {"max": 10**9, "per": "1m", "by": "agent"}, "calls": {"max": 10**9, "per": "1m"}}
    settings = {"tenants": {"acme": {"approvers": ["alice", "bob"], "caps": caps}}}
    async with AsyncExitStack() as exit_stack:
        if services_file := os.environ.get("GATELINE_TEST_SERVICES"):
            kafka, opa = read_services(Path(services_file)).values()
        else:
            supervisor = await exit_stack.enter_async_context(Supervisor(directory))
            servers = EmbeddedBroker(directory / "kafka"), OpaServer(directory / "opa")
            kafka, opa = await asyncio.gather(*map(supervisor.start_service, servers))
        deployment = KafkaDeployment(directory, kafka, opa, Bank().registry, RULES, settings)
        await exit_stack.enter_async_context(deployment)
        await deployment.start_replica()
        await make_mixed_calls(deployment, call_count)
        auditor = await connect_auditor(deployment)
        await deployment.stop_replicas()
        for label, has_payloads in ("mixed export", False), ("mixed export with payloads", True):
            with (file := directory / f"{label}.jsonl").open("wb") as stream:
                async for line in auditor.export(payloads=has_payloads):
                    stream.write(line)
            await asyncio.to_thread(compare_versions, label, "export", file)
        credential_file = get_credential_path(deployment.data_directory, "auditor", "acme")
        await asyncio.to_thread(compare_versions, "mixed topics", "topics", credential_file)


def measure_verification(python, source, path):
    """Use a new process for each measurement, so that peak memory is not shared."""
    command = [python, "-P", MEASUREMENT_SCRIPT, source, path]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--longer", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run of each version is reported")
    arguments = parser.parse_args()
    released_python = install_release() or sys.exit(f"skipped: the checkout lacks commit {RELEASED_COMMIT}")
    keelgate_rate = None
    if arguments.records and KEELGATE_SCRIPT.exists():
        keelgate_row = run_keelgate("--op", "verify", "--records", arguments.records)
        keelgate_rate = keelgate_row["from_sqlite_records_per_s"]
        print(json.dumps({"keelgate": True, "records_per_s": keelgate_rate}), flush=True)

    def compare_versions(label, source, path):
        runs = [
            [measure_verification(python, source, path) for python in (sys.executable, released_python)]
            for _ in range(arguments.repeats)
        ]
        row, released_row = (
            max(rows, key=lambda row: row["records_per_cpu_s"]) for rows in zip(*runs, strict=True)
        )
        row["released_records_per_cpu_s"] = released_row["records_per_cpu_s"]
        row["times_released"] = round(row["records_per_cpu_s"] / released_row["records_per_cpu_s"], 2)
        if keelgate_rate:  # Keelgate's rate is for wall-clock time.
            row["times_keelgate"] = round(row["records_per_s"] / keelgate_rate, 2)
        print(json.dumps({"chain": label, **row}), flush=True)

    with tempfile.TemporaryDirectory() as directory:
        for length in filter(None, (arguments.records, arguments.longer)):
            file = Path(directory, "uniform.jsonl")
            write_uniform_export(file, asyncio.run(record_sample_chain()), length)
            compare_versions("uniform export, hashes only", "hashes", file)
            compare_versions("uniform export", "export", file)
        if arguments.calls:
            asyncio.run(measure_mixed_chain(Path(directory), arguments.calls, compare_versions))


if __name__ == "__main__":
    main()
