"""Verifies one chain and prints the rate and peak memory. It also runs under the released commit.

python -P verify_once.py export|hashes FILE, or python -P verify_once.py topics CREDENTIAL_FILE
"""

import asyncio
import json
import resource
import sys
import time
from pathlib import Path

from gateline.auditor import Auditor, verify_export


def read_clocks():
    return time.perf_counter(), time.process_time()


def read_peak_memory_mb():
    if (status := Path("/proc/self/status")).exists():  # On Linux, ru_maxrss is inherited from the parent.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


async def measure_verification(source, path):
    if source == "topics":
        async with Auditor.connect(credential=path) as auditor:
            start_times, report, end_times = read_clocks(), await auditor.verify(), read_clocks()
    else:
        start_times = read_clocks()
        report, end_times = verify_export(path, hashes_only=source == "hashes"), read_clocks()
    assert report.ok, report.findings[0]
    elapsed_seconds, cpu_seconds = (end - start for start, end in zip(start_times, end_times, strict=True))
    return {
        "records": report.head.seq,
        "records_per_s": round(report.head.seq / elapsed_seconds),
        "records_per_cpu_s": round(report.head.seq / cpu_seconds),
        "peak_mb": round(read_peak_memory_mb()),
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure_verification(sys.argv[1], Path(sys.argv[2])))))
