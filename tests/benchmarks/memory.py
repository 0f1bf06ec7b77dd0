"""Measures the latency of `Memory` reads by fact count: python -m tests.benchmarks.memory [FACTS...]

The view is a file, and the log is in memory. On Kafka, each read adds one end-offset request.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time

import orjson

from gateline.agent import Memory
from gateline.core import times
from gateline.stream.log import Partition
from gateline.stream.memory import InMemoryPartition, MemoryLog

WORDS = [f"w{rank}x" for rank in range(20_000)]
ZIPF_CUMULATIVE_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
READ_COUNT = 200


async def measure_reads(fact_count):
    rng, log = random.Random(1), MemoryLog()
    log.topics["memory.acme"] = [InMemoryPartition()]

    def generate_text(length):
        return " ".join(rng.choices(WORDS, cum_weights=ZIPF_CUMULATIVE_WEIGHTS, k=length))

    def choose_key():
        return f"k{rng.randrange(fact_count * 2)}"  # About a fifth of the facts are corrections.

    for number in range(fact_count):
        name = choose_key()
        event = {"v": 1, "key": name, "text": generate_text(15), "subject": f"s{int(name[1:]) % 1000}"}
        event |= {"valid_from": None, "valid_to": None, "author": None, "simulated": False}
        log.append_records(Partition("memory.acme"), [(b"%d" % number, orjson.dumps(event), ())])
        log.advance_clock(1000)
    now, past = times.to_datetime(log.get_time_ms()), times.to_datetime(log.get_time_ms() - fact_count * 500)
    with tempfile.TemporaryDirectory() as cache:
        start_time = time.perf_counter()
        async with Memory(log, "acme", cache=cache) as memory:
            print(f"{fact_count} facts: the view is built in {time.perf_counter() - start_time:.2f} s")
            for name, read in {
                "get": lambda: memory.get(
                    fact_key := choose_key(), as_of=now, subject=f"s{int(fact_key[1:]) % 1000}"
                ),
                "the commonest word": lambda: memory.search(WORDS[0], as_of=now),
                "3 words": lambda: memory.search(generate_text(3), as_of=now),
                "10 words": lambda: memory.search(generate_text(10), as_of=now),
                "3 words, in the past": lambda: memory.search(generate_text(3), as_of=past),
                "3 words, one subject": lambda: memory.search(
                    generate_text(3), as_of=now, subjects=["s7", None]
                ),
            }.items():
                durations, cpu_start = [], time.process_time()
                for _ in range(READ_COUNT):
                    start_time = time.perf_counter()
                    await read()
                    durations.append((time.perf_counter() - start_time) * 1000)
                percentiles, cpu = (
                    statistics.quantiles(durations, n=100),
                    (time.process_time() - cpu_start) * 1000 / READ_COUNT,
                )
                p50, p99 = percentiles[49], percentiles[98]
                print(f"  {name:22} p50 {p50:6.2f} ms  p99 {p99:6.2f} ms  CPU {cpu:6.2f} ms")


if __name__ == "__main__":
    for facts in sys.argv[1:] or (1000, 100_000):
        asyncio.run(measure_reads(int(facts)))
