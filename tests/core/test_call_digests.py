import orjson
from hypothesis import given
from hypothesis import strategies as st

from gateline.core.call_digests import _normalize_numbers, _serialize_normalized


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**63), 2**64).map(float))
def test_no_whole_float_escapes_normalization(number):
    for value in (number, [number], {"a": number, "b": 1}):
        assert orjson.dumps(_serialize_normalized(value)) == orjson.dumps(_normalize_numbers(value))
