import json

import pytest

from tests.project import Project

CONFIG = '[tools]\nbench = "gateline.bench:registry"\n[policy]\npath = "policy"\n[tenants.load]\n'


def test_bench_counts_the_calls_that_the_chain_records(tmp_path, kafka, opa):
    project = Project.create_from_template(tmp_path, kafka, opa, {"gateline.toml": CONFIG})
    project.run_command("apply")
    with project.start_worker("all"):
        output = project.run_command(
            "bench", "--in-flight=1", "--in-flight=8", "--seconds=0.2", "--json"
        ).stdout
        read_only_grant = project.run_command(
            "grant", "issue", "--agent=a", "--capability=gateline:bench"
        ).stdout.strip()
        refused = project.run_command("bench", "--grant", read_only_grant, check=False)
        chain = project.run_command("audit", "export").stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [(row["in_flight"], row["failed"]) for row in rows] == [(1, 0), (8, 0)]
    assert chain.count('"type":"finished"') == 1 + sum(row["calls"] for row in rows)
    assert (refused.returncode, "ceiling_exceeded" in refused.stderr) == (1, True)


@pytest.mark.long
def test_bench_names_the_executor_when_its_first_call_times_out(tmp_path, kafka, opa):
    project = Project.create_from_template(tmp_path, kafka, opa, {"gateline.toml": CONFIG})
    project.run_command("apply")
    with project.start_worker("gates"):
        completed = project.run_command("bench", check=False)
    assert (completed.returncode, "start its executor" in completed.stderr) == (1, True), completed.stderr
