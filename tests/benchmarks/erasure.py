"""Measures erasure on a growing history, and the cost of retention.

python -m tests.benchmarks.erasure history [--calls 100000 1000000]
python -m tests.benchmarks.erasure retention [--seconds 9] [--rounds 4]
python -m tests.benchmarks.erasure disk [--seconds 300]
"""

import argparse
import asyncio
import itertools
import statistics
import time
from contextlib import AsyncExitStack, aclosing, suppress

import orjson
import uvloop

from gateline import Gateway
from gateline.auditor import erase
from gateline.core import ids, payloads
from gateline.core.chain import ChainHead, link_event
from gateline.stream import index
from gateline.stream.log import Partition, read_last_record, read_to_end
from tests.benchmarks.bench_project import (
    CONFIG,
    CONTEXT,
    create_operator,
    issue_grant,
    make_arguments,
    measure_resource_usage,
    run_closed_loop,
    start_project,
)
from tests.benchmarks.throughput import make_caller, print_row
from tests.deployment import wait_until

CONCURRENCY = 2048
PEOPLE_PER_SIZE, CALLS_PER_PERSON, CALLS_PER_WRITE = 5, 10, 250
SHORT_DEADLINE = '\n[limits]\nerasure_deadline = "1m"\n'
RETENTION_SECONDS = 3
RETENTION = f'retention = "{RETENTION_SECONDS}s"\n'
CHAIN, PAYLOADS, RESULTS = (Partition(f"{kind}.acme") for kind in ("audit", "payloads", "results"))


async def read_values(log, partition):
    return [orjson.loads(record.value) async for batch in read_to_end(log, partition) for record in batch]


class HistoryWriter:
    """Appends copies of one real call's records, 10 ms apart, far faster than the stages would.

    The audit stage does not learn of them, so the chain forks at its next record. Erasure ignores that.
    """

    async def load_template(self, log, call_id):
        chain = await read_values(log, CHAIN)
        self.head = ChainHead(chain[-1]["seq"], chain[-1]["hash"])
        self.events = [event for event in chain if event.get("call") == call_id]
        self.result = (await read_values(log, RESULTS))[0]
        self.contents = {
            record.key.decode().partition("/")[2]: record.value
            async for batch in read_to_end(log, PAYLOADS)
            for record in batch
        }
        self.start_time = log.get_time_ms() - 2 * 86_400_000

    def build_records(self, subjects_by_number):
        records = {CHAIN: [], PAYLOADS: [], RESULTS: []}
        for number, subject in subjects_by_number:
            # An erasure covers only the refs before the end of `proposals`, so all have the template's.
            call_id, ref = ids.generate_id(now := self.start_time + 10 * number), self.result["ref"]
            for event in self.events:
                digests = {}
                for name, digest in event["payloads"].items():
                    content = payloads.generate_salt().encode().join(self.split_content(digest))
                    content = content.replace(b"template-subject", subject.encode())
                    digests[name] = payloads.compute_digest(content)
                    records[PAYLOADS].append((f"{call_id}/{digests[name]}".encode(), content, ()))
                fields = {"call": call_id, "time": now, "payloads": digests}
                line, self.head = link_event(event | fields, self.head)
                records[CHAIN].append((None, line, ()))
            result = orjson.dumps(self.result | {"id": call_id})
            records[RESULTS].append((f"{call_id}/{ref}".encode(), result, ()))
        return records

    def split_content(self, digest):
        """Return the bytes before and after the salt."""
        before, separator, after = self.contents[digest].partition(b'"salt":"')
        return before + separator, after[32:]


async def has_current_offset_index(log):
    snapshot = index.decode_snapshot(await read_last_record(log, index.get_index_partition("acme")))
    partitions = [CHAIN, PAYLOADS, RESULTS]
    return all(
        end - snapshot.get(partition.topic, index.ZoneMap()).end < 2 * index.ZONE_SIZE
        for partition, end in zip(partitions, await log.fetch_end_offsets(partitions), strict=True)
    )


def measure_cpu_seconds(project, earlier=None):
    """Return each process's CPU time since `earlier`, which is a previous return value."""
    usage = measure_resource_usage(project)
    return {name: seconds - (earlier or {}).get(name, 0) for name, (seconds, _) in usage.items()}


async def time_erasure(project, operator, subject):
    cpu_seconds, start_time = measure_cpu_seconds(project), time.perf_counter()
    while not (erasure := await erase(operator, "acme", subject=subject))["is_recorded"]:
        pass  # Only while the erasure stage is indexing.
    seconds = time.perf_counter() - start_time
    return erasure, round(seconds, 2), round(sum(measure_cpu_seconds(project, cpu_seconds).values()), 2)


async def measure_history(project, call_counts):
    """Every call has a subject. Each erased person's calls are spread over the whole history of one size."""
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        log, history, call_count, medians = operator.log, HistoryWriter(), 0, []
        context = CONTEXT | {"subject": "template-subject"}
        template = await gateway.call(
            "write", make_arguments(), grant=await issue_grant(operator), context=context
        )
        await asyncio.sleep(1)
        await history.load_template(log, template.id)
        for size in call_counts:
            stride, start_time = (size - call_count) // CALLS_PER_PERSON, time.perf_counter()
            subjects = (
                (n, f"erased-{size}-{n % stride}" if n % stride <= PEOPLE_PER_SIZE else f"customer-{n}")
                for n in range(call_count, size)
            )
            async with aclosing(await log.open_writer()) as writer:
                for batch in itertools.batched(subjects, CALLS_PER_WRITE, strict=False):
                    await writer.write_records(history.build_records(batch))
            # A deployment that had received these calls over hours would have indexed them.
            await wait_until(lambda: has_current_offset_index(log), 600)
            await time_erasure(project, operator, f"erased-{size}-{PEOPLE_PER_SIZE}")
            call_count, setup_seconds, samples = size, round(time.perf_counter() - start_time), []
            for person in range(PEOPLE_PER_SIZE):
                await asyncio.sleep(2)  # The previous erasure searches once more after it is recorded.
                erasure, *sample = await time_erasure(project, operator, f"erased-{size}-{person}")
                assert len(erasure["calls"]) == CALLS_PER_PERSON
                samples.append(sample)
            seconds, cpu_seconds = zip(*samples, strict=True)
            medians.append(statistics.median(seconds))
            row = {
                "calls": size,
                "seconds": seconds,
                "cpu_seconds": cpu_seconds,
                "setup_seconds": setup_seconds,
            }
            print_row("erase one person", row)
        print_row("ratios", {"largest history, to smallest": round(medians[-1] / medians[0], 2)})


async def measure_phase(project, call, seconds):
    """Measure the rate while calls expire as fast as they are made, and CPU time until all have expired."""
    cpu_seconds, call_count = measure_cpu_seconds(project), 0
    for duration in 2 * RETENTION_SECONDS, seconds:
        row = await run_closed_loop(call, CONCURRENCY, duration)
        call_count += row["calls"]
    await asyncio.sleep(2 * RETENTION_SECONDS + 1)
    cpu_seconds = measure_cpu_seconds(project, cpu_seconds)
    microseconds = {name: round(cpu / call_count * 1e6) for name, cpu in cpu_seconds.items()}
    return {"ok_per_s": row["ok_per_s"], "cpu_us": sum(microseconds.values()), "by_process": microseconds}


async def measure_retention(projects, seconds, round_count):
    """Alternates between the deployments in `projects`, by label, in the order ABBA.

    Two tenants of one deployment would limit each other's calls in flight, and neither would reach the peak.
    """
    async with AsyncExitStack() as stack:
        callers, rows = {}, {label: [] for label in projects}
        for label, project in projects.items():
            operator = await stack.enter_async_context(create_operator(project))
            gateway = await stack.enter_async_context(Gateway(project.load_credential("harness")))
            callers[label] = make_caller([(gateway, await issue_grant(operator))])
            await measure_phase(project, callers[label], 1)  # Warm up the broker.
        for round_index in range(round_count):
            for label in sorted(callers, reverse=bool(round_index % 2)):
                row = await measure_phase(projects[label], callers[label], seconds)
                rows[label].append(print_row(label, row))
    ratios = {
        field: statistics.mean(row[field] for row in rows["retention"])
        / statistics.mean(row[field] for row in rows["no retention"])
        for field in ("ok_per_s", "cpu_us")
    }
    print_row("with retention, to without", {field: round(ratio, 3) for field, ratio in ratios.items()})


def measure_file_bytes(project):
    byte_count = 0
    for pattern in "payloads.*", "results.*", "proposals-*", "to.*", "execute.*", "outcomes.*":
        for path in project.home.rglob(f"{pattern}/*.log"):
            with suppress(FileNotFoundError):
                byte_count += path.stat().st_size
    return byte_count


async def measure_content_bytes(log):
    """The size of the values that are still in the log. The files also hold tombstones, which have none."""
    sizes = [
        len(record.value or b"")
        for partition in (PAYLOADS, RESULTS)
        async for batch in read_to_end(log, partition)
        for record in batch
    ]
    return sum(sizes)


async def measure_disk(project, seconds):
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        call = make_caller([(gateway, await issue_grant(operator))])
        for step in range(1, int(seconds) // 20 + 1):
            for _ in range(20):
                await asyncio.gather(asyncio.sleep(1), *map(call, range(200)))
            sizes = {
                "content": await measure_content_bytes(operator.log),
                "files": measure_file_bytes(project),
            }
            print_row(f"MB after {4000 * step} calls", {name: round(n / 1e6, 1) for name, n in sizes.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["history", "retention", "disk"])
    parser.add_argument("--calls", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if options.part == "history":
        with start_project() as project:
            uvloop.run(measure_history(project, options.calls))
    elif options.part == "disk":
        with start_project({"gateline.toml": CONFIG + RETENTION + SHORT_DEADLINE}) as project:
            uvloop.run(measure_disk(project, options.seconds or 300))
    else:
        with start_project({"gateline.toml": CONFIG + RETENTION}) as retaining, start_project() as plain:
            projects = {"retention": retaining, "no retention": plain}
            uvloop.run(measure_retention(projects, options.seconds or 9, options.rounds))


if __name__ == "__main__":
    main()
