"""Runs the full chaos test: python -m tests.faults.chaos"""

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults.chaos.run import run_chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--pause", type=float, default=4, help="seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    directory = Path(tempfile.mkdtemp(prefix="gateline-chaos-"))
    print(f"logs and data: {directory} (kept if the run fails)", flush=True)
    logging.basicConfig(filename=directory / "clients.log", format="%(asctime)s %(name)s %(message)s")
    report = asyncio.run(
        run_chaos(directory, **vars(parser.parse_args()), print_line=partial(print, flush=True))
    )
    for counts in (report.fault_counts, report.event_counts):
        print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    for promise, message in report.violations[:50]:
        print(f"promise {promise}: {message}")
    print(
        f"{report.write_count} WRITEs, {report.proposal_count} proposals,"
        f" {report.fault_counts.total()} faults:"
        f" {len(report.violations)} violations, {report.unplanned_exit_count} unplanned worker exits"
    )
    if report.violations or report.unplanned_exit_count:
        return 1
    return shutil.rmtree(directory)


if __name__ == "__main__":
    sys.exit(main())
