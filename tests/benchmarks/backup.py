"""Times backup, restore and recovery: `python -m tests.benchmarks.backup CALL_COUNT...`.

It uses the services in GATELINE_TEST_SERVICES. The export covers a tenth as many calls again.
"""

import asyncio
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path

from gateline.runtime.backup.archive import BackupDirectory
from gateline.runtime.backup.create import create_backup
from gateline.runtime.backup.recover import Recoverer
from gateline.runtime.backup.restore import Restorer
from tests.backup.deployments import reopen_clients, write_export
from tests.deployment import KafkaDeployment
from tests.services import read_services
from tests.wire.bank import RULES, registry


@contextmanager
def print_duration(label):
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    yield
    seconds, cpu_seconds = time.monotonic() - start_time, time.process_time() - start_cpu_time
    print(f"  {label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU", flush=True)


async def pay_invoices(deployment, indexes):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    for batch in batched(indexes, 1000, strict=False):
        arguments = ({"invoice": f"{index}", "amount": 1, "memo": os.urandom(50).hex()} for index in batch)
        results = await asyncio.gather(*(gateway.call("pay", item, grant=grant) for item in arguments))
        assert all(result.ok for result in results)


async def measure_deployment(root, services, call_count):
    print(f"{call_count:,} WRITEs")
    async with KafkaDeployment(root, services["kafka"], services["opa"], registry, RULES) as deployment:
        await deployment.start_replica()
        await pay_invoices(deployment, range(call_count))
        with print_duration("backup"):
            summary = await create_backup(deployment.operator, root / "backup", timeout=60)
        print(f"  {summary.size / 1e6:.1f} MB, and intake was paused for {summary.pause_ms / 1000:.1f} s")
        await pay_invoices(deployment, range(call_count, call_count * 11 // 10))
        export = await write_export(deployment, root / "export")
        await deployment.stop_replicas()
        deployment.kafka = replace(deployment.kafka, prefix=f"restored-{deployment.kafka.prefix}")
        arguments = deployment.data_directory, deployment.kafka, deployment.opa
        with print_duration("restore"):
            backup = BackupDirectory(root / "backup")
            async with Restorer.from_backup(backup, backup.verify_files(), *arguments) as restorer:
                await restorer.restore_backup(1)
        await reopen_clients(deployment)
        await deployment.start_replica()
        with print_duration("recover"):
            async with Recoverer.load_or_create(*arguments) as recoverer:
                await recoverer.recover_deployment([export], accept_data_loss=True)


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as directory:
            test_services = read_services(Path(os.environ["GATELINE_TEST_SERVICES"]))
            asyncio.run(measure_deployment(Path(directory), test_services, count))
