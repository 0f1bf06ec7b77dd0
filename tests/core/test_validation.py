import json
import socket

import pytest

from gateline.core.validation import MAX_BACKTRACKED_CHARACTERS, MAX_PROBLEM_LENGTH, SchemaError, Validator

DRAFT7 = "http://json-schema.org/draft-07/schema#"


def run_suite(files, default):
    """Assert each test's expected result. Returns (tests run, tests whose schema was rejected)."""
    run_count, refused = 0, []
    for file in files:
        for group in json.loads(file.read_text(encoding="utf-8")):
            schema = group["schema"]
            try:
                validator = Validator(default | schema if isinstance(schema, dict) else schema)
            except SchemaError as error:
                assert "localhost:1234" in str(error), group["description"]
                refused += group["tests"]
                continue
            for test in group["tests"]:
                is_valid = validator.find_problem(test["data"]) is None
                assert is_valid == test["valid"], (file.name, group["description"], test["description"])
                run_count += 1
    return run_count, len(refused)


def test_draft7_suite_passes(shared_data):
    assert run_suite((shared_data / "json-schema/draft7").glob("*.json"), {"$schema": DRAFT7}) == (904, 0)


def test_draft7_formats_are_checked(shared_data):
    files = (shared_data / "json-schema/draft7/optional/format").glob("*.json")
    assert run_suite(files, {"$schema": DRAFT7}) == (221, 0)


def test_draft2020_suite_passes_but_for_remote_documents(shared_data):
    assert run_suite((shared_data / "json-schema/draft2020-12").glob("*.json"), {}) == (1250, 18)


def test_real_calls_keep_their_verdicts_and_arguments(shared_data):
    results = []
    for line in (shared_data / "tool-calls/open.jsonl").read_bytes().splitlines():
        call = json.loads(line)
        results.append(Validator(call["tool"]["input_schema"]).find_problem(call["arguments"]) is None)
        assert results[-1] == call["valid"], call["id"]
        assert call == json.loads(line)
    assert (len(results), sum(results)) == (999, 874)


def test_schema_without_a_draft_is_read_as_2020_12():
    assert Validator({"prefixItems": [{"type": "string"}]}).find_problem([1])


def test_problem_names_path_and_rule_but_not_the_value():
    validator = Validator({"properties": {"legs": {"items": {"maximum": 5}}}})
    assert validator.find_problem({"legs": [1, 987]}) == (
        "at /legs/1: the value is greater than the maximum of 5 (rule /properties/legs/items/maximum)"
    )


@pytest.mark.parametrize("extra", [False, {"type": "string"}])
def test_problem_with_huge_names_is_bounded(extra):
    validator = Validator({"properties": {"a": {}}, "additionalProperties": extra})
    problem = validator.find_problem({"k" * 100_000: 1})
    assert len(problem) <= MAX_PROBLEM_LENGTH
    assert "additionalProperties" in problem


@pytest.mark.parametrize("instance", [object(), {1: 2}])
def test_value_that_is_not_json_is_a_problem(instance):
    assert Validator({"type": "object", "additionalProperties": {"minLength": 1}}).find_problem(instance)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "float"}}}, "at /properties/a/type: 'float'"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#/nowhere"}, "/nowhere"),
        ({"$schema": "urn:mine"}, "urn:mine"),
        ({"const": object()}, "object"),
        ('{"type": "object"}', "not str"),
    ],
)
def test_broken_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        Validator(schema)


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_references_to_files_and_servers_are_not_followed(tmp_path, keyword):
    (tmp_path / "s.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for uri in ((tmp_path / "s.json").as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/s.json"):
            with pytest.raises(SchemaError):
                Validator({keyword: uri})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_nested_quantifiers_give_a_verdict_on_long_text():
    assert "does not match" in Validator({"pattern": "^(a+)+$"}).find_problem("a" * 1_000_000 + "b")


def test_backtracking_limit_applies_only_to_look_around_patterns():
    validator = Validator({"properties": {"to": {"pattern": r"^(?!\.)\S+$"}, "body": {"pattern": "^x*$"}}})
    assert validator.find_problem({"to": "bob", "body": "x" * 100_000}) is None
    assert "does not match" in validator.find_problem({"to": ".bob"})
    assert "too long" in validator.find_problem({"to": "b" * (MAX_BACKTRACKED_CHARACTERS + 1)})
    assert validator.find_problem({"to": "b" * MAX_BACKTRACKED_CHARACTERS}) is None


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [("(?=.*x)a", ["a" * 1_000_000]), ("(?=.*x)a", ["a"] * 1000), (r"^((?=a)a+)+\1$", ["a" * 60 + "b"])],
)
def test_aborted_match_never_counts_as_a_pass(pattern, texts):
    assert "too long" in Validator({"items": {"not": {"pattern": pattern}}}).find_problem(texts)
