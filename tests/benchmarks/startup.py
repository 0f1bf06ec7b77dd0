"""Measures command startup times and the CPU usage of an idle `up`: python -m tests.benchmarks.startup"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

from tests.benchmarks.bench_project import measure_resource_usage
from tests.project import Project

GRANT_COMMAND = "grant issue --agent bot --profile support"
COMMANDS = [GRANT_COMMAND, 'call get_order {"order_id":"A1"}', "approvals list", "audit anchor", "status"]
WARM_UP_SECONDS, IDLE_SECONDS = 10, 20


def measure_duration(label, action, rounds=5):
    durations = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start_time)
    print(json.dumps({"what": label, "median_s": round(statistics.median(durations), 2)}), flush=True)


def measure_without_broker(project):
    # A user's environment lacks the pytest plugins that Gateline's test dependencies install.
    env = project.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest = [sys.executable, "-m", "pytest", "-p", "gateline.pytest_plugin", "-k", "retried"]

    def run_pytest(*extra_arguments):
        subprocess.run(
            [*pytest, *extra_arguments], cwd=project.root, env=env, capture_output=True, check=True
        )

    measure_duration("--help", lambda: project.run_command("--help"))
    measure_duration("pytest, to collect the first test", lambda: run_pytest("--collect-only"))
    measure_duration("pytest, to run it", run_pytest)


def measure_with_broker(project):
    with project.start_deployment():
        pass
    start_time = time.perf_counter()
    with project.start_deployment(console=True) as project.running:
        ready = time.perf_counter() - start_time
        project.running.wait_for_line("console: ")
        print(
            json.dumps({"ready_s": round(ready, 1), "console_s": round(time.perf_counter() - start_time, 1)})
        )
        time.sleep(WARM_UP_SECONDS)
        before = measure_resource_usage(project)
        time.sleep(IDLE_SECONDS)
        idle = {
            name: 100 * (cpu - before[name][0]) / IDLE_SECONDS
            for name, (cpu, _) in measure_resource_usage(project).items()
        }
        del idle["callers"]
        shares = {name: round(share, 1) for name, share in idle.items()}
        print(json.dumps({"idle_percent": round(sum(idle.values()), 1), **shares}))
        project.env["GATELINE_GRANT"] = project.run_command(*GRANT_COMMAND.split()).stdout.strip()
        for command in COMMANDS:
            measure_duration(command, lambda command_line=command: project.run_command(*command_line.split()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as directory:
        measure_without_broker(new_project := Project.create_from_template(directory))
        measure_with_broker(new_project)
