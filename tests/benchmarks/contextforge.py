"""Compares `gateline mcp --http` with ContextForge, each in front of the same no-op MCP server.

python -m tests.benchmarks.contextforge [--rounds 2] [--seconds 3]

Each round runs the benchmark script in ../shared/baseline, which measures ContextForge and then Gateline.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.installs import CHECKOUT, create_cached_environment

SCRIPT = CHECKOUT.parent / "shared" / "baseline" / "bench_contextforge.py"
REQUIREMENTS = Path(__file__).with_name("contextforge-requirements.txt")


def run_round(script, bin_directory, seconds):
    """Return {gateway: {concurrency: {"per_s": ..., "p50_ms": ...}}}."""
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as temp_directory:
        # The script does not delete its temporary directories.
        env = os.environ | {"TMPDIR": temp_directory}
        output = subprocess.check_output([sys.executable, script, bin_directory, str(seconds)], env=env)
    return json.loads(output.splitlines()[-1])


def compute_ratios(rounds):
    """Divide Gateline's median over `rounds` by ContextForge's. A ratio is None if a side had no success."""

    def compute_ratio(concurrency, field):
        gateline, contextforge = (
            statistics.median(row[gateway][concurrency][field] or 0 for row in rounds)
            for gateway in ("gateline", "contextforge")
        )
        return round(gateline / contextforge, 2) if gateline and contextforge else None

    return {
        "p50 at 1, to ContextForge's": compute_ratio("1", "p50_ms"),
        **{
            f"rate at {concurrency}, to ContextForge's": compute_ratio(concurrency, "per_s")
            for concurrency in rounds[0]["gateline"]
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="duration per gateway and concurrency")
    parser.add_argument("--script", type=Path, default=SCRIPT, help="the path of bench_contextforge.py")
    options, rounds = parser.parse_args(), []
    if not options.script.exists():
        sys.exit(f"skipped: ContextForge's benchmark is not at {options.script}")
    environment = create_cached_environment("contextforge", REQUIREMENTS, python="3.11")
    for round_index in range(options.rounds):
        rounds.append(run_round(options.script, environment / "bin", options.seconds))
        for gateway, results in rounds[-1].items():
            print(json.dumps({"what": gateway, "round": round_index, **results}), flush=True)
    print(json.dumps({"what": "ratios", **compute_ratios(rounds)}))


if __name__ == "__main__":
    main()
