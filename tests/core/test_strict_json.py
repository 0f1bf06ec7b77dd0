import pytest

from gateline.cli.options import parse_json_object
from gateline.core.errors import ConfigError
from gateline.core.strict_json import InexactJsonError, parse_json
from tests.core.test_proposals import encode_proposal, get_refusal_code

INEXACT_OBJECTS = ['{"amount": 1, "amount": 900}', '{"amount": 12345678901234567.89}']
MORE_INEXACT_OBJECTS = ['{"a": [{"b": 1, "\\u0062": 2}]}', '{"a": 1e-999}', '{"a": 9007199254740993.0}']


@pytest.mark.parametrize("text", INEXACT_OBJECTS + MORE_INEXACT_OBJECTS)
def test_duplicate_key_or_rounded_number_is_refused_in_an_option_and_in_a_raw_proposal(text):
    with pytest.raises(InexactJsonError):
        parse_json(text)
    with pytest.raises(ConfigError, match="--context cannot be read as written"):
        parse_json_object(text, "--context")
    assert (
        get_refusal_code(encode_proposal(arguments="here").replace(b'"here"', text.encode()))
        == "proposal_invalid"
    )


@pytest.mark.parametrize("digits", ["0.1", "4.50", "1E3", "0.10000000000000001", "18446744073709551615"])
def test_number_that_survives_parsing_is_accepted(digits):
    assert parse_json(digits) == pytest.approx(float(digits))
    assert (
        get_refusal_code(encode_proposal(arguments={"a": "here"}).replace(b'"here"', digits.encode())) is None
    )
