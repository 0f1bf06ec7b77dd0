"""Errors and help texts name what the user wrote."""

import pytest
from typer.testing import CliRunner

from gateline.cli import build_app
from gateline.cli.options import parse_json_object
from gateline.config import load_config
from gateline.core.errors import GatelineError
from gateline.core.settings import PolicySettings
from gateline.engines import read_bundle


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("path\xa0= 'a'", r"U\+00A0 \(no-break space\)"),
        ("path = \u201ca\u201d", "left double quotation mark"),
    ],
)
def test_look_alike_character_in_toml_is_named(tmp_path, line, expected):
    (tmp_path / "gateline.toml").write_text(f"[policy]\n{line}\n")
    with pytest.raises(GatelineError, match=f"line 2.*{expected}"):
        load_config(tmp_path)


@pytest.mark.parametrize("text", ["", "\n  \n", "# package gateline\n"])
def test_empty_rego_file_is_named(tmp_path, text):
    (tmp_path / "main.rego").write_text("package gateline\n")
    (tmp_path / "extra.rego").write_text(text)
    with pytest.raises(GatelineError, match=r"^extra\.rego is empty"):
        read_bundle(PolicySettings(path=tmp_path), tmp_path)


def test_grant_issue_shows_no_positional_argument():
    usage = CliRunner().invoke(build_app("grant"), ["grant", "issue", "--help"]).stdout.splitlines()[0]
    assert usage.endswith("grant issue [OPTIONS]")


def test_oversized_integer_in_an_option_names_the_limit():
    with pytest.raises(GatelineError, match="too_large: an integer has 5,000 digits; the limit is 64 bits"):
        parse_json_object(f'{{"a": {"9" * 5000}}}', "ARGUMENTS")
