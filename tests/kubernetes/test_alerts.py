import json
import re
import subprocess

import pytest
import yaml

from tests.kubernetes.chart import CHART, ROOT, render_chart
from tests.programs import find_or_install_promtool

RULE_FILE = CHART / "alerts.yaml"
RULES = yaml.safe_load(RULE_FILE.read_text())["groups"][0]["rules"]
BUDGET, SHOP = 'gateline_stage="budget"', 'gateline_stage="executor.shop"'
REFUSALS = 'gateline_decisions_total{gateline_event="refused", gateline_code="%s"}'
RECOVERY = 'gateline_stage_recovery_required{gateline_stage="grant"}'
MISSING_TOPICS = 'gateline_stage_missing_topics{gateline_stage="audit"}'
OVERDUE_ERASURES = 'gateline_stage_overdue_jobs{gateline_stage="erasure"}'

HEALTHY_SERIES = {
    **dict.fromkeys([RECOVERY, MISSING_TOPICS, OVERDUE_ERASURES], "0x60"),
    "up{}": "1x60",
    'up{pod="b"}': "1x60",
    "gateline_ready{}": "1x60",
    'gateline_ready{pod="b"}': "1x60",
    f"gateline_stage_members{{{BUDGET}}}": "2x60",
    'gateline_stage_members{gateline_stage="indexer"}': "1x60",
    f"gateline_stage_input_age_seconds{{{BUDGET}}}": "5x60",
    f"gateline_stage_clock_ahead{{{BUDGET}}}": "0x60",
    f"gateline_stage_quarantined{{{BUDGET}}}": "0x60",
    f"gateline_dead_letters_total{{{BUDGET}}}": "3x60",
    REFUSALS % "policy_denied": "0+9x60",
    REFUSALS % "internal_error": "4x60",
    'gateline_calls_waiting{gateline_state="parked"}': "7x60",
    'gateline_calls_waiting{gateline_state="unresolved"}': "0x60",
    f"gateline_executor_overdue_fraction{{{SHOP}}}": "0.1x60",
    f"gateline_executor_upstream_unavailable{{{SHOP}}}": "0x60",
    f"gateline_executor_changed_tools{{{SHOP}}}": "0x60",
}
"""One sample a minute. Each case replaces some series, and is evaluated at minute 60."""

CASES = {
    "healthy": ({}, []),
    "a rolling restart": (
        {
            "up{}": "1x57 0 0 0",
            "gateline_ready{}": "1x57 0 0 0",
            f"gateline_stage_members{{{BUDGET}}}": "2x59 0",
        },
        [],
    ),
    "no scrape target": (dict.fromkeys(HEALTHY_SERIES, "_x60"), ["MetricsAbsent"]),
    "a dead process": ({"up{}": "1x50 0x9"}, ["ProcessDown"]),
    "an unready process": ({"gateline_ready{}": "1x40 0x19"}, ["ProcessNotReady"]),
    "an outage of Kafka": (
        {name: "1x52 0x7" for name in HEALTHY_SERIES if "ready" in name}
        | {name: "1x52 stale" for name in HEALTHY_SERIES if "members" in name},
        ["NoProcessReady"],
    ),
    "stopped views": ({name: "1x50 stale" for name in HEALTHY_SERIES if "members" in name}, ["ViewsStopped"]),
    "a stopped gate": ({f"gateline_stage_members{{{BUDGET}}}": "2x55 0x4"}, ["StageStopped"]),
    "a stopped indexer": ({'gateline_stage_members{gateline_stage="indexer"}': "0x60"}, ["IndexerStopped"]),
    "lag": ({f"gateline_stage_input_age_seconds{{{BUDGET}}}": "0x50 61+60x9"}, ["StageLagging"]),
    "a restored log": ({RECOVERY: "0x58 1 1"}, ["RecoveryRequired"]),
    "a deleted chain": ({MISSING_TOPICS: "0x58 1 1"}, ["AuditUnavailable"]),
    "an overdue erasure": ({OVERDUE_ERASURES: "0x50 1x9"}, ["ErasureOverdue"]),
    "a clock jump": ({f"gateline_stage_clock_ahead{{{BUDGET}}}": "0x55 1x4"}, ["BrokerClockAhead"]),
    "the first policy error": ({REFUSALS % "policy_error": "_x58 1 1 1"}, ["PolicyErrors"]),
    "an old policy error": ({REFUSALS % "policy_error": "_x30 1x30"}, []),
    "another internal error": ({REFUSALS % "internal_error": "4x57 5 5 5"}, ["InternalErrors"]),
    "quarantine": ({f"gateline_stage_quarantined{{{BUDGET}}}": "0x50 1x9"}, ["MessagesQuarantined"]),
    "a dead letter": ({f"gateline_dead_letters_total{{{BUDGET}}}": "0x57 1 1 1"}, ["DeadLetters"]),
    "a counter reset": ({f"gateline_dead_letters_total{{{BUDGET}}}": "3x57 0 0 0"}, []),
    "an old unknown outcome": (
        {'gateline_calls_waiting{gateline_state="unresolved"}': "0x20 1x39"},
        ["OutcomesUnresolved"],
    ),
    "a new unknown outcome": ({'gateline_calls_waiting{gateline_state="unresolved"}': "0x50 1x9"}, []),
    "hanging tools": ({f"gateline_executor_overdue_fraction{{{SHOP}}}": "0.25x60"}, ["ToolsHanging"]),
    "an upstream outage": (
        {f"gateline_executor_upstream_unavailable{{{SHOP}}}": "1x60"},
        ["UpstreamUnavailable"],
    ),
    "a changed tool": ({f"gateline_executor_changed_tools{{{SHOP}}}": "2x60"}, ["ToolsChanged"]),
}


def list_rule_metrics():
    return {name for rule in RULES for name in re.findall(r"(gateline_\w+)\{", rule["expr"])}


def run_promtool(*arguments):
    promtool = find_or_install_promtool() or pytest.skip("promtool is not on PATH")
    completed = subprocess.run([promtool, *arguments], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_each_alert_has_a_case_and_reads_documented_metrics():
    assert {f"Gateline{name}" for _, names in CASES.values() for name in names} == {r["alert"] for r in RULES}
    documented_metrics = re.findall(r"`(gateline_\w+)`", (ROOT / "docs/reference/health-port.md").read_text())
    assert list_rule_metrics() <= set(documented_metrics)


@pytest.mark.long
def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    tests = [
        {
            "name": case,
            "interval": "1m",
            "input_series": [
                {"series": series.replace("{", '{job="gateline", namespace="agents", '), "values": values}
                for series, values in (HEALTHY_SERIES | changed_series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Gateline{name}"}}', "value": 1} for name in names
                    ],
                }
            ],
        }
        for case, (changed_series, names) in CASES.items()
    ]
    (test_file := tmp_path / "tests.json").write_text(
        json.dumps({"rule_files": [str(RULE_FILE)], "tests": tests})
    )
    run_promtool("test", "rules", test_file)


@pytest.mark.long
def test_the_charts_rules_are_valid(tmp_path):
    rules = render_chart(monitoring={"enabled": True})["PrometheusRule", "gateline"]["spec"]
    (rule_file := tmp_path / "rules.json").write_text(json.dumps(rules))
    run_promtool("check", "rules", rule_file)


def test_the_charts_rules_select_only_their_namespace():
    rules = render_chart(monitoring={"enabled": True})["PrometheusRule", "gateline"]["spec"]
    selectors = [s for rule in rules["groups"][0]["rules"] for s in re.findall(r"\{.*?\}", rule["expr"])]
    assert len(selectors) >= len(RULES)
    assert all('namespace="agents"' in selector for selector in selectors)


def test_the_runbook_has_one_entry_for_each_alert():
    headings = re.findall(r"^### (Gateline\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert headings == [rule["alert"] for rule in RULES]
