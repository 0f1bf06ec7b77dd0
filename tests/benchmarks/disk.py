"""Measures the bytes that a small WRITE adds to the broker's log segments, by topic, before any compaction.

python -m tests.benchmarks.disk [--levels 1 2048] [--seconds 5]
"""

import argparse
import asyncio
import json
from collections import Counter

import uvloop

from gateline import Gateway
from tests.benchmarks.bench_project import (
    CONTEXT,
    create_operator,
    issue_grant,
    make_arguments,
    run_closed_loop,
    start_project,
)

POLL_INTERVAL = 1.5
"""Longer than the audit stage lingers, so that an unchanged chain means that it has caught up."""


def measure_segments(project):
    """Return the size of each log segment, by path."""
    return Counter({path: path.stat().st_size for path in project.home.glob("kafka/node-0/data/*/*.log")})


async def wait_for_background_stages(project):
    """Return the segments' sizes once the audit chain has stopped growing."""
    previous_size = None
    while True:
        await asyncio.sleep(POLL_INTERVAL)
        sizes = measure_segments(project)
        chain_size = sum(size for path, size in sizes.items() if path.parent.name.startswith("audit."))
        if chain_size == previous_size:
            return sizes
        previous_size = chain_size


async def measure_level(project, gateway, grant, in_flight, seconds):
    call_count = 0

    async def call_tool(_):
        nonlocal call_count
        call_count += 1
        result = await gateway.call("write", make_arguments(), grant=grant, context=CONTEXT)
        assert result.ok, result
        return True

    sizes_before = await wait_for_background_stages(project)
    await run_closed_loop(call_tool, in_flight, seconds)
    bytes_by_topic = Counter()
    for path, size in (await wait_for_background_stages(project) - sizes_before).items():
        bytes_by_topic[path.parent.name.rpartition("-")[0]] += size
    return {
        "in_flight": in_flight,
        "calls": call_count,
        "bytes_per_call": round(bytes_by_topic.total() / call_count),
        "by_topic": {topic: round(size / call_count) for topic, size in bytes_by_topic.most_common()},
    }


async def measure_levels(project, options):
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        grant = await issue_grant(operator)
        for in_flight in options.levels:
            row = await measure_level(project, gateway, grant, in_flight, options.seconds)
            print(json.dumps(row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with start_project() as project:
        uvloop.run(measure_levels(project, options))


if __name__ == "__main__":
    main()
