import orjson
import pytest

from gateline.stream import record_batch
from tests.record_batches import pack_records


def pack_to_values(messages):
    return [value for _, value, _ in pack_records(messages, 7)]


@pytest.mark.parametrize("sizes", [[0], [1000] * 2000, [2**21, 1, 2**21], [2**19 - 12, 1, 2**19 - 11, 1]])
def test_messages_of_any_size_round_trip_in_order(sizes):
    messages = [{"text": "x" * size} for size in sizes] + [{"text": "a line\nbreak\r\u2028"}]
    unpacked = list(map(record_batch.unpack_messages, pack_to_values(messages)))
    assert [orjson.loads(line) for _, lines in unpacked for line in lines] == messages
    assert all(header.control_offset == 7 for header, _ in unpacked)
    assert all(len(lines) == 1 or len(b"".join(lines)) <= 2**19 for _, lines in unpacked)


def test_iter_valid_messages_skips_malformed_lines():
    (value,) = pack_to_values([{"n": 1}, 7, {"n": 2, "tenant": "acme"}])
    value += b'{"torn\n{"n":3}\n'
    assert [message["n"] for message in record_batch.iter_valid_messages(value)] == [1, 2, 3]
    assert [message["n"] for message in record_batch.iter_valid_messages(value, b'"acme"')] == [2]
    assert (
        list(record_batch.iter_valid_messages(b"junk")) == list(record_batch.iter_valid_messages(None)) == []
    )


def test_a_newer_format_version_raises_instead_of_being_skipped():
    with pytest.raises(NotImplementedError, match="upgrade"):
        list(record_batch.iter_valid_messages(b'{"v":4,"control":0}\n{}\n'))
