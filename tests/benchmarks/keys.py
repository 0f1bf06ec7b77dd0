"""Measures the idempotency stage's memory by key count, and its restart time with and without a cache.

python -m tests.benchmarks.keys [--keys 1000000]

The stage is a `gateline worker` process on a real broker. Its input is written directly: each call, then the
settlement that finishes it. The target is under 300 MB.
"""

import argparse
import asyncio
import hashlib
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import orjson
import psutil

from gateline.core import ids
from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.messages import Settlement
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from gateline.stream.log import Partition, read_last_record
from tests.faults.payment_tools import WorkloadLimits
from tests.faults.worker_deployment import WorkerDeployment
from tests.record_batches import pack_records

_BATCH_SIZE = 1000
_INPUT, _STATE = Partition("to.idempotency"), Partition("state.idempotency")


def generate_messages(numbers, now):
    for number in numbers:
        key, ref = hashlib.sha256(b"%d" % number).hexdigest()[:32], f"0-{number}"
        digests = dict.fromkeys(("key", "fingerprint", "owner", "context_digest"), key)
        yield CallEnvelope(ids.generate_id(now), ref, "acme", 0, now, **digests)
        yield Settlement(ref, Outcome.DONE, key=key, output='{"paid":true}')


async def publish_calls(log, numbers):
    """Publish a call and its settlement for each of `numbers`, and wait until the stage commits them."""
    async with aclosing(await log.open_writer()) as writer:
        for start in range(0, len(numbers), _BATCH_SIZE):
            batch = pack_records(generate_messages(numbers[start : start + _BATCH_SIZE], log.get_time_ms()))
            end = (await writer.write_records({_INPUT: batch}))[_INPUT].end_offset
    while orjson.loads((await read_last_record(log, _STATE)).value)["offset"] < end:
        await asyncio.sleep(0.5)


async def measure_peak_memory(worker, awaitable):
    """Return the peak RSS of `worker`, in MB, while `awaitable` runs."""
    task, peak = asyncio.ensure_future(awaitable), 0
    while not task.done():
        await asyncio.wait([task], timeout=0.05)
        peak = max(peak, psutil.Process(worker.pid).memory_info().rss)
    task.result()
    return peak / 1e6


async def main(key_count):
    with tempfile.TemporaryDirectory(prefix="gateline-keys-") as temp_directory:
        directory = Path(temp_directory)
        async with Supervisor(directory) as supervisor:
            services = EmbeddedBroker(directory / "kafka"), OpaServer(directory / "opa")
            kafka, opa = await asyncio.gather(*map(supervisor.start_service, services))
            async with WorkerDeployment(
                directory / "project", kafka, opa, WorkloadLimits(1, 1, 1, 1, 0), partitions=1
            ) as deployment:
                await deployment.start_workers(stage="idempotency")
                worker, step = deployment.workers["stage"], key_count // 10
                for done in range(0, key_count, step):
                    peak = await measure_peak_memory(
                        worker, publish_calls(deployment.operator.log, range(done, done + step))
                    )
                    print(f"{done + step:>9,} keys: at most {peak:.0f} MB", flush=True)
                for cache in ("a warm", "no"):
                    await worker.kill_process()
                    for file in (
                        deployment.get_cache_directory("stage").glob("*.db*") if cache == "no" else ()
                    ):
                        file.unlink()
                    start_time = time.monotonic()
                    worker.start_process()
                    peak = await measure_peak_memory(worker, worker.wait_until_ready(900))
                    elapsed = time.monotonic() - start_time
                    print(f"restart with {cache} cache: {elapsed:.1f} s, up to {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    asyncio.run(main(parser.parse_args().keys))
