"""Simulate many seeds: python -m tests.faults.simulator --seeds 10000

Repeat one seed with stage logs: python -m tests.faults.simulator --first 1234 --seeds 1 --verbose
"""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.faults.checker import PromiseViolation
from tests.faults.simulator.simulation import SimulationResult, simulate_seed


def run_seed(seed, verbose):
    try:
        return simulate_seed(seed, verbose=verbose)
    except Exception:
        return SimulationResult([PromiseViolation(6, traceback.format_exc())], Counter(), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logging.basicConfig()
    # Otherwise every garbage collection would traverse the imported modules.
    gc.freeze()
    gc.set_threshold(100_000)
    seeds, start_time = range(options.first, options.first + options.seeds), time.monotonic()
    counts, failed_count = Counter(), 0
    # The default start method cannot import `run_seed` from a package's `__main__`, and would not inherit
    # the logging and GC settings.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        results = pool.map(partial(run_seed, verbose=options.verbose), seeds, chunksize=10)
        for seed, result in zip(seeds, results, strict=True):
            counts += result.counts
            failed_count += bool(result.violations)
            for promise, message in result.violations[:5]:
                print(f"seed {seed}, promise {promise}: {message}", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    print(f"{len(seeds)} seeds in {time.monotonic() - start_time:.0f} s, {failed_count} with a violation")
    return bool(failed_count)


if __name__ == "__main__":
    sys.exit(main())
