import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gateline.cli.commands.policy import app
from gateline.core.settings import PolicySettings
from gateline.engines import PolicyError, pack_path, read_bundle
from gateline.engines.cases import read_cases, run_cases
from tests.engines.helpers import ECHO_BUNDLE, build_rego_bundle, write_engine


def write_and_read_cases(directory, text):
    (directory / "cases.toml").write_bytes(text.encode())
    return read_cases(directory / "cases.toml")


def run_policy_test(*arguments):
    return CliRunner().invoke(app, ["test", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("engine", ["opa", "rego"])
@pytest.mark.parametrize("name", ["exfiltration", "finance", "tiers"])
async def test_shipped_pack_passes_its_cases(remote_engines, engine, name):
    pack = pack_path(name)
    bundle = read_bundle(PolicySettings(engine, pack), pack)
    results = await run_cases(remote_engines, bundle, read_cases(pack / "cases.toml"))
    assert {result.case.name: result.problems for result in results if result.problems} == {}
    assert {result.decision.effect for result in results} == {"ALLOW", "DENY", "REQUIRE_APPROVAL"}


@pytest.mark.parametrize("effect", ["DENY", "REQUIRE_APPROVAL"])
async def test_case_fails_if_omitting_a_context_value_allows_the_call(remote_engines, tmp_path, effect):
    bundle = build_rego_bundle(
        'default decision := {"effect": "ALLOW"}\n'
        f'decision := {{"effect": "{effect}"}} if input.context.user.blocked'
    )
    cases = write_and_read_cases(
        tmp_path, f'[cases.a]\ncontext.user = {{ blocked = true, id = 1 }}\nexpect = "{effect}"'
    )
    (result,) = await run_cases(remote_engines, bundle, cases)
    assert result.problems == [
        "it becomes ALLOW when context.user is left out",
        "it becomes ALLOW when context.user.blocked is left out",
    ]


async def test_each_kind_of_mismatch_is_reported(remote_engines, tmp_path):
    cases = write_and_read_cases(
        tmp_path,
        """[cases]
        a = { expect = "DENY" }
        b = { expect = "ERROR" }
        c = { expect = "REQUIRE_APPROVAL", approvers = 2, arguments.answer.effect = "REQUIRE_APPROVAL" }
        d = { expect = "DENY", reason = "late", arguments.answer.effect = "DENY" }""",
    )
    assert [result.problems for result in await run_cases(remote_engines, ECHO_BUNDLE, cases)] == [
        ["expected DENY, got ERROR (the policy gave no decision for this input)"],
        [],
        ["expected 2 approvers, got 1"],
        ["expected a reason with 'late', got []"],
    ]


def test_case_is_completed_from_defaults_and_reads_the_same_with_bom_and_crlf(tmp_path):
    text = """[defaults]
    arguments = { a = 1, b = 2 }
    [cases.one]
    tool = "pay"
    arguments.c = 3
    without = ["arguments.b"]
    context.as_of = 2026-01-01T00:00:00Z
    usage.tenant.usd.used = 5
    expect = "ALLOW"
    """
    (case,) = write_and_read_cases(tmp_path, text)
    assert case.input["action"]["arguments"] == {"a": 1, "c": 3}
    assert case.input["actor"] == {"agent": "agent", "tenant": "tenant", "on_behalf_of": None}
    assert case.input["context"] == {"mode": "paper", "as_of": "2026-01-01T00:00:00+00:00"}
    assert case.input["usage"]["tenant"] == {"usd": {"used": 5, "cost": 0, "max": None}}
    assert write_and_read_cases(tmp_path, "\ufeff" + text.replace("\n", "\r\n\r\n")) == [case]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no cases"),
        ("[cases\n", "line 1"),
        ("[[cases]]\nexpect = 'DENY'", "no cases"),
        ("[case.a]", "unknown key 'case': use cases"),
        ("cases.a = 1", "must be a table"),
        ("[cases.a]", "case 'a': it needs `expect`"),
        ("cases.a.expect = 'allow'", "expect must be one of ALLOW"),
        ("cases.a.argumnets = {}", "use arguments"),
        ("cases.a.context = 1", "context must be a table"),
        ("cases.a = { expect = 'DENY', without = ['context.dsk'] }", "'dsk'"),
        ("cases.a = { expect = 'DENY', usage.tenant.usd = 5 }", "must be a table with used"),
        ("cases.a = { expect = 'DENY', decided_at = 'noon' }", "decided_at is 'noon'"),
        ("cases.a.context.as_of = 2026-01-01T00:00:00", "needs an offset"),
    ],
)
def test_invalid_cases_file_reports_the_cause(tmp_path, text, cause):
    with pytest.raises(PolicyError, match=rf"cases\.toml: .*{cause}"):
        write_and_read_cases(tmp_path, text)


def test_command_tests_the_policy_directory_and_exits_non_zero_on_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pack_path("tiers"), "policy")
    passed = run_policy_test()
    assert (passed.exit_code, passed.stdout.splitlines()[-1]) == (0, "5 passed, 0 failed")

    write_and_read_cases(tmp_path / "policy", '[cases."a\\u001b[2J"]\nexpect = "DENY"')
    failed = run_policy_test()
    assert (failed.exit_code, failed.stdout.splitlines()[1].strip()) == (1, "expected DENY, got ALLOW")
    assert "[2J" in failed.stdout
    assert "\x1b" not in failed.stdout
    assert json.loads(run_policy_test("policy", "--json").stdout)["passed"] is False


def test_command_uses_the_projects_engine_and_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = write_engine(tmp_path, "class Engine:\n    def decide(self, input): return {'effect': 'DENY'}")
    Path("gateline.toml").write_text(f'[policy]\nengine = "{engine}"\npath = "rules"')
    Path("rules").mkdir()
    write_and_read_cases(tmp_path / "rules", "cases.a.expect = 'DENY'")
    monkeypatch.chdir("rules")
    assert run_policy_test().exit_code == 0


@pytest.mark.parametrize("language", ["rego", "cedar"])
def test_the_guides_examples_pass_its_cases(tmp_path, monkeypatch, language):
    guide = (Path(__file__).parents[2] / "docs/guides/policy.md").read_text()
    monkeypatch.chdir(tmp_path)
    for kind, name, text in re.findall(r"```(\w+)\n(?:#|//) policy/(\S+)\n(.*?)```", guide, re.DOTALL):
        if kind in (language, "toml"):
            Path(name).write_text(text)
    assert run_policy_test(".").stdout.endswith("4 passed, 0 failed\n")
