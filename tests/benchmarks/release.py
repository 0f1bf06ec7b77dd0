"""Compares this checkout with the released commit on a no-op WRITE, with default settings.

python -m tests.benchmarks.release [lone] [peak] [capabilities] [--rounds 3] [--seconds 3]

Each side has its own client, `gateline up` and broker. The sides alternate, so that drift affects both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from gateline import programs
from tests.benchmarks.bench_project import CONFIG, CONTEXT, FILES, measure_resource_usage
from tests.project import Project
from tests.upgrade.release import RELEASED_COMMIT, install_release

CLIENT_SCRIPT = Path(__file__).with_name("release_client.py")
DEFAULT_CONFIG = CONFIG.replace("workers = 2048\n", "")
LARGE_CAPABILITY_COUNT = 2000
IDLE_CPU_FRACTION, IDLE_SAMPLE_SECONDS, IDLE_TIMEOUT = 0.25, 0.5, 3


@dataclass
class Deployment:
    name: str
    project: Project
    client: subprocess.Popen

    def get_cpu_seconds(self):
        usage = {name: cpu for name, (cpu, _) in measure_resource_usage(self.project).items()}
        return usage | {"callers": sum(psutil.Process(self.client.pid).cpu_times()[:2])}

    def wait_until_idle(self):
        """The audit and views stages lag behind the results, and must not run in the next measurement."""
        deadline = time.monotonic() + IDLE_TIMEOUT
        while time.monotonic() < deadline:
            cpu_seconds = sum(self.get_cpu_seconds().values())
            time.sleep(IDLE_SAMPLE_SECONDS)
            if sum(self.get_cpu_seconds().values()) - cpu_seconds < IDLE_CPU_FRACTION * IDLE_SAMPLE_SECONDS:
                return True
        return False

    def measure_load(self, in_flight, seconds, capability_count=1):
        load = {"in_flight": in_flight, "seconds": seconds, "capability_count": capability_count}
        before = self.get_cpu_seconds()
        print(json.dumps(load | {"context": CONTEXT}), file=self.client.stdin, flush=True)
        if not (line := self.client.stdout.readline()):
            sys.exit(
                f"the client of {self.name} exited. `gateline up` printed:\n{self.project.running.output}"
            )
        row = json.loads(line)
        row["became_idle"] = self.wait_until_idle()
        cpu_us = {
            name: round((cpu - before.get(name, 0)) / row["calls"] * 1e6)
            for name, cpu in self.get_cpu_seconds().items()
        }
        return load | row | {"cpu_us_per_call": cpu_us, "total_cpu_us_per_call": sum(cpu_us.values())}


@contextmanager
def start_deployment(name, python):
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as directory:
        project = Project(directory)
        for path, text in (FILES | {"gateline.toml": DEFAULT_CONFIG}).items():
            project.write_file(path, text)
        # The release would otherwise fetch an OPA and a Java of its own.
        search_path = [programs.ensure_opa().parent, programs.ensure_java().parent, project.env["PATH"]]
        project.env["PATH"] = os.pathsep.join(map(str, search_path))
        command = project.start_command("up", "--no-console", program=[python, "-P", "-m", "gateline"])
        with (
            command.wait_until_ready() as project.running,
            subprocess.Popen(
                [python, "-P", CLIENT_SCRIPT],
                cwd=project.root,
                env=project.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as client,
        ):
            yield Deployment(name, project, client)


def measure_series(release, checkout, options):
    """Return the rows of each series, by (label, concurrency)."""
    comparisons = []
    if "peak" in options.parts:
        comparisons += [[(release, level, 1), (checkout, level, 1)] for level in options.levels]
    if "lone" in options.parts:
        comparisons.append([(release, 1, 1), (checkout, 1, 1)])
    if "capabilities" in options.parts:
        level = options.capabilities_in_flight
        comparisons.append([(checkout, level, count) for count in (2, LARGE_CAPABILITY_COUNT)])
    series = defaultdict(list)
    for comparison in comparisons:
        for round_index in range(options.rounds):
            for deployment, level, capability_count in comparison[:: -1 if round_index % 2 else 1]:
                label = deployment.name if capability_count == 1 else f"{capability_count} capabilities"
                series[label, level].append(
                    row := deployment.measure_load(level, options.seconds, capability_count)
                )
                print(json.dumps({"what": label, **row}), flush=True)
    return series


def compute_ratios(series, options):
    """Return each comparison's two medians and their ratio. A side's peak is its best concurrency."""

    def get_median(label, level, field):
        return statistics.median(row[field] for row in series[label, level])

    def get_peak_median(label, field):
        best_level = max(options.levels, key=lambda level: get_median(label, level, "ok_per_s"))
        return get_median(label, best_level, field)

    sides, pairs = ("checkout", "release"), {}
    if "peak" in options.parts:
        pairs["peak, to the release's"] = [get_peak_median(side, "ok_per_s") for side in sides]
        pairs["CPU per call at the peak, to the release's"] = [
            get_peak_median(side, "total_cpu_us_per_call") for side in sides
        ]
    if "lone" in options.parts:
        pairs["p50 at 1, to the release's"] = [get_median(side, 1, "p50_ms") for side in sides]
    if "capabilities" in options.parts:
        pairs[f"rate with {LARGE_CAPABILITY_COUNT} capabilities, to 2"] = [
            get_median(f"{count} capabilities", options.capabilities_in_flight, "ok_per_s")
            for count in (LARGE_CAPABILITY_COUNT, 2)
        ]
    return {
        name: {"ratio": round(value / baseline, 3), "value": value, "baseline": baseline}
        for name, (value, baseline) in pairs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["lone", "peak", "capabilities"]
    parser.add_argument("parts", nargs="*", choices=parts, help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="duration of one measurement")
    parser.add_argument("--warm-up", type=float, default=8, help="seconds of load before measuring")
    parser.add_argument("--levels", type=int, nargs="+", default=[2048], help="concurrencies for `peak`")
    parser.add_argument("--capabilities-in-flight", type=int, default=1024)
    options = parser.parse_args()
    options.parts = options.parts or parts
    if not (released_python := install_release()):
        sys.exit(f"skipped: this checkout lacks the released commit {RELEASED_COMMIT}")
    with ExitStack() as stack:
        release = stack.enter_context(start_deployment("release", released_python))
        checkout = stack.enter_context(start_deployment("checkout", sys.executable))
        for deployment in (release, checkout):
            deployment.measure_load(64, options.warm_up)
        series = measure_series(release, checkout, options)
    print(json.dumps({"what": "ratios", **compute_ratios(series, options)}))


if __name__ == "__main__":
    main()
