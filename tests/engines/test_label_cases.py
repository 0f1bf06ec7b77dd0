import json
import shutil

import pytest

from gateline.core.settings import PolicySettings
from gateline.engines import PolicyError, pack_path, read_bundle
from gateline.engines.cases import read_cases, run_cases
from tests.engines.helpers import build_rego_bundle


def parse_cases(directory, text):
    (directory / "cases.toml").write_text(text)
    return read_cases(directory / "cases.toml")


async def test_case_sets_the_sessions_labels_and_checks_the_decisions(remote_engines, tmp_path):
    bundle = build_rego_bundle('decision := {"effect": "ALLOW", "labels": input.session.labels}')
    cases = parse_cases(
        tmp_path,
        'defaults = { expect = "ALLOW", session_labels = ["b", "a"] }\n'
        'cases = { same.labels = ["b", "a"], other.labels = [] }',
    )
    results = await run_cases(remote_engines, bundle, cases)
    assert [result.problems for result in results] == [[], ["expected the labels [], got ['a', 'b']"]]


def test_case_with_an_invalid_label_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="session_labels must list names"):
        parse_cases(tmp_path, 'cases.a = { expect = "ALLOW", session_labels = ["Private"] }')


async def test_exfiltration_packs_data_sets_which_tools_publish(remote_engines, tmp_path):
    pack = shutil.copytree(pack_path("exfiltration"), tmp_path / "policy")
    settings = {"internal_writes": ["save_note"], "publishing_reads": ["fetch_url"]}
    (pack / "data.json").write_text(json.dumps({"exfiltration": settings}))
    cases = parse_cases(
        tmp_path,
        'defaults.session_labels = ["private", "untrusted"]\n'
        'cases.write = { tool = "save_note", expect = "ALLOW" }\n'
        'cases.read = { tool = "fetch_url", side_effect = "READ", expect = "REQUIRE_APPROVAL" }',
    )
    results = await run_cases(remote_engines, read_bundle(PolicySettings("opa", pack), pack), cases)
    assert [result.problems for result in results] == [[], []]
