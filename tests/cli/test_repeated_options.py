import pytest
from typer.testing import CliRunner

from gateline.cli import build_app


@pytest.mark.parametrize(
    "arguments",
    [
        "grant revoke --agent a --agent=b",
        "tools disable refund --tenant a --tenant b",
        "wait 1 --tenant a --json --tenant b",
    ],
)
def test_a_repeated_option_with_one_value_is_a_usage_error(arguments):
    result = CliRunner().invoke(build_app(arguments.split()[0]), arguments.split())
    assert result.exit_code == 2 and "takes one value, but was given 2 times" in result.output


def test_a_flag_may_be_repeated():
    assert CliRunner().invoke(build_app("topology"), ["topology", "--json", "--json"]).exit_code == 0
