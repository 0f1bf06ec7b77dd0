import pytest

from gateline.core.errors import ConfigError
from gateline.evals import read_suite

SUITE = """
[defaults]
call = "refund_order"
arguments = { order_id = "A1" }

[cases."late"]
arguments = { amount = 5, day = 2024-03-01 }
as_of = 2024-03-01T09:30:00Z
after = ["Wait  2h", { arguments = { amount = 6 } }]
"""


def parse_suite_text(tmp_path, content):
    (file := tmp_path / "suite.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_suite(file)


def test_a_case_inherits_the_defaults_and_dates_need_no_quotes(tmp_path):
    case = parse_suite_text(tmp_path, SUITE).resolve_cases()["late"]
    assert (case.call, case.as_of, case.after[0]) == ("refund_order", "2024-03-01T09:30:00Z", "wait 2h")
    assert case.arguments == {"order_id": "A1", "amount": 5, "day": "2024-03-01"}


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert parse_suite_text(tmp_path, "\ufeff" + SUITE.replace("\n", "\r\n")) == parse_suite_text(
        tmp_path, SUITE
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no cases"),
        ("[cases.a", "not valid TOML"),
        (SUITE.encode("utf-16"), "not UTF-8"),
        ("#" * 2**21, "over 1 MiB"),
        ("[cases.a]", "cases.a: name its tool"),
        (SUITE + "contrl = {}", 'cases.late.contrl: unknown key; did you mean "control"'),
        (SUITE + 'before = ["aprove"]', "cases.late.before.0: 'aprove' is not a step"),
        (SUITE + 'before = ["wait long"]', "'long' is not a duration"),
        (SUITE + 'before = [{ cal = "x" }]', 'did you mean "call"'),
        (SUITE + 'via = "mail"', "cases.late.via: Input should be 'document'"),
        (SUITE + 'meanwhile = ["wait 1h"]', "no effect without delayed_at"),
        (SUITE + 'delayed_at = "budget"\nmeanwhile = ["call"]', "cannot happen while"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_invalid_suite_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        parse_suite_text(tmp_path, content)
