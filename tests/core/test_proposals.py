import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateline.core.codes import Refusal
from gateline.core.proposals import parse_proposal, parse_timestamp, serialize_request

ENVELOPE = {"v": 1, "id": "01a2d722-75f2-7480-9fcc-51adb259a341", "grant": "g", "tool": "t", "arguments": {}}

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=20),
)
values = st.recursive(
    leaves,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(max_size=5), v, max_size=3),
    max_leaves=8,
)
objects = st.dictionaries(st.text(max_size=5), values, max_size=3)


def encode_proposal(**fields):
    return json.dumps(ENVELOPE | fields).encode()


def get_refusal_code(value):
    try:
        proposal = parse_proposal(value)
        if proposal.get("kind", "call") == "call":
            serialize_request(proposal, proposal.get("context", {}))
    except Refusal as refusal:
        return refusal.code
    return None


@given(objects, st.booleans(), st.sampled_from([None, 2]))
def test_arguments_are_serialized_exactly_as_they_were_proposed(arguments, ascii_only, indent):
    value = json.dumps(ENVELOPE | {"arguments": arguments}, ensure_ascii=ascii_only, indent=indent).encode()
    request = json.loads(serialize_request(parse_proposal(value), {}))
    assert json.dumps(request["arguments"]) == json.dumps(arguments)


@given(st.binary(max_size=8), st.integers(0, 120), st.integers(0, 8))
def test_corrupt_bytes_are_parsed_or_refused_and_never_raise(junk, index, length):
    value = encode_proposal(arguments={"a": [1.5, "x"]})
    assert get_refusal_code(value[:index] + junk + value[index + length :]) in (
        None,
        "proposal_invalid",
        "too_large",
    )


@given(
    st.sampled_from(["id", "grant", "tool", "arguments", "context", "deadline", "kind", "call"]),
    st.lists(values, max_size=2),
)
def test_a_field_of_the_wrong_type_is_refused(name, value):
    assert get_refusal_code(encode_proposal(**{name: value})) == "proposal_invalid"


@given(st.integers(min_value=2**64) | st.integers(max_value=-(2**63) - 1))
def test_an_integer_over_64_bits_is_refused_but_not_its_digits_in_a_string(number):
    assert get_refusal_code(encode_proposal(arguments={"n": [number]})) == "too_large"
    assert get_refusal_code(encode_proposal(arguments={"n": str(number)})) is None


@pytest.mark.parametrize("literal", [b"NaN", b"Infinity", b"1e999", b'"\\ud800"', b'"\xff"', b"01"])
def test_invalid_json_literal_is_refused(literal):
    assert get_refusal_code(encode_proposal(arguments={"a": "here"}).replace(b'"here"', literal))


@pytest.mark.parametrize("suffix", ["\n", " ", "0"])
def test_an_id_with_anything_after_it_is_refused(suffix):
    assert get_refusal_code(encode_proposal(id=ENVELOPE["id"] + suffix)) == "proposal_invalid"


@given(st.datetimes(timezones=st.none()), st.sampled_from(["Z", "+23:59", "-23:59", ""]))
def test_a_time_is_read_only_with_its_offset(naive_time, offset):
    if offset:
        assert isinstance(parse_timestamp(naive_time.isoformat() + offset, "deadline"), int)
    else:
        with pytest.raises(Refusal):
            parse_timestamp(naive_time.isoformat(), "deadline")


def test_each_limit_holds_just_under_and_far_over_within_capped_memory_and_time():
    # `ru_maxrss` survives exec, so a direct child would report this process's peak. The shell forks again.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "tests.fuzz.limits"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
