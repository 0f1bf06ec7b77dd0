import hashlib
import json

import pytest
import rfc8785
from hypothesis import example, given
from hypothesis import strategies as st

from gateline.core.chain import ChainHead, link_event, serialize_canonical, verify_chain
from tests.chain_records import link_record

keys = st.text(st.characters(codec="ascii"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers(1 - 2**53, 2**53 - 1) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


def build_chain(count, tenant="acme", note=""):
    head, records = ChainHead(), []
    for number in range(count):
        records.append(
            record := link_record({"type": "test", "tenant": tenant, "note": f"{note}{number}"}, head)
        )
        head = ChainHead(record["seq"], record["hash"])
    return records


@given(st.dictionaries(keys.filter(lambda key: key != "hash"), values, max_size=6))
def test_a_record_and_its_hash_are_those_of_rfc_8785(event):
    record = link_record(event, ChainHead())
    assert serialize_canonical(record) == rfc8785.dumps(record)
    claimed_hash = record.pop("hash")
    assert claimed_hash == hashlib.sha256(rfc8785.dumps(record)).hexdigest()


@given(st.dictionaries(keys.filter(lambda key: key != "hash"), values, max_size=6))
@example({"cost": {"hash": "\0"}, "a": '"hash":\0,', "seq": 9})
def test_linking_a_json_line_or_a_parsed_event_gives_the_canonical_record(event):
    record = link_record(event, head := ChainHead(7, "a" * 64))
    expected = rfc8785.dumps(record), ChainHead(8, record["hash"])
    assert link_event(json.dumps(event).encode() + b"\n", head) == expected
    assert link_event(event, head) == expected


def test_an_integer_that_other_languages_would_round_is_never_linked():
    with pytest.raises(TypeError):
        link_record({"n": 2**53}, ChainHead())


@pytest.mark.parametrize(
    "value", [1.0, -0.5, 1e-6, 1e20, [2e-7], [1, -1e30], {"a": {"b": 0.25}}, {"\U0001f600": 1, "\uff5e": 2}]
)
def test_a_record_that_other_languages_could_hash_differently_is_refused(value):
    error = verify_chain(
        [serialize_canonical(link_record({"tenant": "acme", "x": value}, ChainHead()))]
    ).error
    assert (error.seq, error.kind) == (1, "edited")


def test_text_that_looks_like_a_float_verifies():
    assert verify_chain(build_chain(2, note='{"usd":1.5,"a":[1e9]} \u20ac')).ok


def test_chain_verifies_with_any_json_formatting():
    records = build_chain(3)
    report = verify_chain(json.dumps(record, indent=1) for record in records)
    assert (report.ok, report.tenant, report.head) == (True, "acme", (3, records[-1]["hash"]))


@pytest.mark.parametrize(
    ("corrupt", "seq", "corruption_kind"),
    [
        (lambda records: [records[0], records[1] | {"note": "x"}, *records[2:]], 2, "edited"),
        (lambda records: [records[0], b"[]", *records[2:]], 2, "edited"),
        (lambda records: [records[0], *records[2:]], 2, "deleted"),
        (lambda records: [records[0], records[2], records[1], records[3]], 2, "reordered"),
        (lambda records: [records[0], records[1], records[1], *records[2:]], 3, "reordered"),
        (lambda records: [records[0], build_chain(2, "globex")[1], *records[2:]], 2, "spliced"),
        (lambda records: records[:3], 4, "cut off"),
        (lambda records: build_chain(5, note="other"), 4, "rewritten"),
    ],
)
def test_corruption_is_reported_with_its_kind_and_seq(corrupt, seq, corruption_kind):
    records = build_chain(4)
    error = verify_chain(corrupt(records), anchor=ChainHead(4, records[-1]["hash"])).error
    assert (error.seq, error.kind) == (seq, corruption_kind)


def test_duplicate_key_is_detected_in_multibyte_text():
    (record,) = build_chain(1, note="\u20ac" * 50)
    line = serialize_canonical(record).decode()
    assert verify_chain([line]).ok and not verify_chain(['{"note":"x",' + line[1:]]).ok


@given(st.data())
def test_every_single_byte_change_is_detected(data):
    lines = [bytearray(serialize_canonical(record)) for record in build_chain(3)]
    line = data.draw(st.sampled_from(lines))
    line[data.draw(st.integers(0, len(line) - 1))] ^= data.draw(st.integers(1, 255))
    assert not verify_chain(map(bytes, lines)).ok
