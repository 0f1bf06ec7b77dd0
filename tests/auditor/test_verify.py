import json
from dataclasses import replace

import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from gateline import ConfigError, verify_chain
from gateline.auditor import Anchor, Auditor, exports, journal, read_anchors, verify_export
from gateline.auditor import auditor as auditor_module
from gateline.core import payloads, tokens
from gateline.core.chain import HEAD_AUDIENCE, ChainHead, serialize_canonical
from gateline.core.contracts import find_violation
from gateline.stream.log import Partition
from tests.auditor.bank import (
    build_payment,
    connect_auditor,
    export_lines,
    parse_records,
    relink_records,
    verify_lines,
)
from tests.chain_records import link_record

CHAIN, PAYLOADS = Partition("audit.acme"), Partition("payloads.acme")

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abAB_"), inner, max_size=3),
    max_leaves=4,
)


def build_chain(contents, tenant="acme"):
    return relink_records({"type": "note", "time": 0, "tenant": tenant, "x": content} for content in contents)


def get_first_fault(report):
    return report.findings[0].seq, report.findings[0].fault


@settings(max_examples=150)
@given(
    st.lists(values, min_size=2, max_size=10),
    st.sampled_from(["edited", "deleted", "reordered", "spliced", "cut off"]),
    st.data(),
)
def test_each_corruption_of_a_random_chain_is_reported_at_its_first_record(contents, corruption_kind, data):
    lines = build_chain(contents)
    anchor, last_index = ChainHead(len(lines), json.loads(lines[-1])["hash"]), len(lines) - 1
    assert verify_chain(lines, "acme", anchor).ok
    assert [rfc8785.dumps(json.loads(line)) + b"\n" for line in lines] == lines
    index = data.draw(st.integers(0, last_index - (corruption_kind in ("deleted", "reordered"))))
    if corruption_kind == "edited":
        record = json.loads(lines[index])
        name = data.draw(st.sampled_from(sorted(record)))
        lines[index] = serialize_canonical(record | {name: [record[name]]})
    elif corruption_kind == "deleted":
        del lines[index : data.draw(st.integers(index + 1, last_index))]
    elif corruption_kind == "reordered":
        other = data.draw(st.integers(index + 1, last_index))
        lines[index], lines[other] = lines[other], lines[index]
    elif corruption_kind == "spliced":
        lines[index : index + data.draw(st.integers(0, 1))] = [
            data.draw(st.sampled_from(build_chain(contents, "globex")))
        ]
    else:
        del lines[index:]
    error = verify_chain(lines, "acme", anchor).error
    assert (error.seq, error.kind) == (index + 1, corruption_kind)


async def test_untampered_chain_passes_every_check(recorded_calls):
    report = await recorded_calls.auditor.verify(
        recorded_calls.anchor, operator=recorded_calls.sandbox.operator
    )
    assert (report.findings, report.not_ruled_out, report.head) == ([], [], recorded_calls.anchor.head)
    assert set(report.checked) == {"chain", "signature", "anchor", "conduct", "payloads", "journal"}


def test_a_plain_export_verifies_and_says_what_it_cannot_rule_out(recorded_calls, tmp_path):
    report = verify_lines(recorded_calls.plain, tmp_path)
    assert report.ok and report.checked == ["chain", "conduct"]
    assert "cut off" in report.not_ruled_out[0] and "payloads" in report.not_ruled_out[1]
    assert b"it is due" not in b"".join(recorded_calls.plain)


def test_exports_and_anchors_fit_their_schemas(recorded_calls):
    assert [
        problem for line in recorded_calls.full if (problem := find_violation("export", json.loads(line)))
    ] == []
    assert find_violation("anchor", recorded_calls.anchor.to_json()) is None


def test_truncation_and_rewriting_are_caught_only_by_an_anchor(recorded_calls, tmp_path):
    truncated = recorded_calls.plain[:-2]
    rewritten = relink_records(record | {"trace": "x"} for record in parse_records(recorded_calls.plain))
    assert verify_lines(truncated, tmp_path).ok and verify_lines(rewritten, tmp_path).ok
    assert get_first_fault(verify_lines(truncated, tmp_path, recorded_calls.anchor)) == (
        len(truncated) + 1,
        "cut off",
    )
    assert get_first_fault(verify_lines(rewritten, tmp_path, recorded_calls.anchor)) == (
        len(rewritten),
        "rewritten",
    )


def test_signed_head_detects_truncated_or_appended_records(recorded_calls, tmp_path):
    assert verify_lines(recorded_calls.full, tmp_path, head_keys=[recorded_calls.anchor.key]).ok
    assert get_first_fault(verify_lines(recorded_calls.full[:-1], tmp_path)) == (
        recorded_calls.anchor.seq,
        "cut off",
    )
    added = serialize_canonical(
        link_record({"type": "tenant_resumed", "time": 1, "tenant": "acme"}, recorded_calls.anchor.head)
    )
    assert get_first_fault(verify_lines([*recorded_calls.full, added], tmp_path)) == (
        recorded_calls.anchor.seq + 1,
        "not signed",
    )
    unknown_key = tokens.derive_public_key(tokens.generate_secret_key())
    assert (
        get_first_fault(verify_lines(recorded_calls.full, tmp_path, head_keys=[unknown_key]))[1]
        == "not signed"
    )


def test_anchor_signed_by_an_unknown_key_fails(recorded_calls, tmp_path):
    key = tokens.generate_secret_key()
    claims = {"aud": HEAD_AUDIENCE, "tenant": "acme", **recorded_calls.anchor.head._asdict(), "iat": "now"}
    forged = Anchor.from_token(tokens.sign_claims(claims, key), [tokens.derive_public_key(key)])
    assert get_first_fault(verify_lines(recorded_calls.plain, tmp_path, forged))[1] == "not signed"


def test_an_edited_or_dropped_payload_is_named_with_its_call(recorded_calls, tmp_path):
    edited = [line.replace(b"it is due", b"it is odd") for line in recorded_calls.full]
    dropped = [line for line in recorded_calls.full if b"it is due" not in line]
    for lines, fault in (edited, "payload edited"), (dropped, "payload missing"):
        (finding,) = verify_lines(lines, tmp_path).findings
        assert (finding.fault, finding.call) == (fault, recorded_calls.calls["paid"])


def test_forged_payload_next_to_the_original_fails(recorded_calls, tmp_path):
    index, original_line = next(
        (index, line) for index, line in enumerate(recorded_calls.full) if b"it is due" in line
    )
    edited_line = original_line.replace(b"it is due", b"it is odd")
    unreferenced_payload = {
        "payload": f"{recorded_calls.calls['paid']}/{payloads.compute_digest(b'odd')}",
        "text": "odd",
    }
    for lines, fault in [
        ([edited_line, original_line], "payload edited"),
        ([b'{"text":"it is odd",' + original_line[1:]], "edited"),
        ([json.dumps(unreferenced_payload).encode() + b"\n", original_line], "payload added"),
    ]:
        assert (
            get_first_fault(
                verify_lines(
                    [*recorded_calls.full[:index], *lines, *recorded_calls.full[index + 1 :]], tmp_path
                )
            )[1]
            == fault
        )


def test_moving_the_signed_head_does_not_hide_dropped_payloads(recorded_calls, tmp_path):
    assert get_first_fault(verify_lines([*recorded_calls.plain, recorded_calls.full[0]], tmp_path)) == (
        len(recorded_calls.plain),
        "reordered",
    )


def test_report_is_independent_of_the_chunk_size(recorded_calls, tmp_path, monkeypatch):
    expected = verify_lines(recorded_calls.full, tmp_path).to_json()
    for size in 1, len(recorded_calls.full[0]), 1000:
        monkeypatch.setattr(exports, "_CHUNK_BYTES", size)
        assert verify_lines(recorded_calls.full, tmp_path).to_json() == expected


def test_duplicate_key_is_reported_as_an_edit(recorded_calls, tmp_path):
    lines = list(recorded_calls.plain)
    lines[3] = b'{"type":"other",' + lines[3][1:]
    assert get_first_fault(verify_lines(lines, tmp_path)) == (4, "edited")


def test_float_with_a_valid_hash_is_reported_as_an_edit(recorded_calls, tmp_path):
    records = parse_records(recorded_calls.plain)
    records[3]["time"] += 0.5
    assert get_first_fault(verify_lines(relink_records(records), tmp_path)) == (4, "edited")


def test_empty_or_truncated_file_is_reported_as_cut_off(recorded_calls, tmp_path):
    assert get_first_fault(verify_lines([], tmp_path)) == (1, "cut off")
    assert get_first_fault(
        verify_lines([*recorded_calls.plain[:4], recorded_calls.plain[4][:40]], tmp_path)
    ) == (5, "cut off")


def test_file_with_bom_crlf_blank_lines_and_reordered_keys_verifies(recorded_calls, tmp_path):
    lines = [
        b"\xef\xbb\xbf",
        *(
            json.dumps(dict(reversed(json.loads(line).items()))).encode() + b"\r\n\r\n"
            for line in recorded_calls.full
        ),
    ]
    (anchor := tmp_path / "head.json").write_text(
        json.dumps(recorded_calls.anchor.to_json(), indent=2), "utf-8-sig"
    )
    assert (
        verify_lines(lines, tmp_path, anchor).to_json()
        == verify_lines(recorded_calls.full, tmp_path, recorded_calls.anchor).to_json()
    )


async def test_file_in_another_format_is_a_config_error_and_not_a_finding(recorded_calls, tmp_path):
    with pytest.raises(ConfigError, match="UTF-16"):
        verify_lines([b"".join(recorded_calls.plain).decode().encode("utf-16")], tmp_path)
    with pytest.raises(ConfigError, match="not JSON Lines"):
        verify_lines(await export_lines(recorded_calls.auditor, format="csv"), tmp_path)
    with pytest.raises(ConfigError, match="cannot read"):
        verify_export(tmp_path / "absent")


def test_a_changed_empty_or_foreign_anchor_is_refused(recorded_calls, tmp_path):
    (file := tmp_path / "head.json").write_text(json.dumps(recorded_calls.anchor.to_json() | {"seq": 2}))
    with pytest.raises(ConfigError, match="has been changed"):
        read_anchors(file)
    file.write_text("")
    with pytest.raises(ConfigError, match="holds no anchor"):
        read_anchors(file)
    with pytest.raises(ConfigError, match="no anchor is for tenant 'globex'"):
        verify_lines(recorded_calls.plain, tmp_path, recorded_calls.anchor, tenant="globex")


async def test_a_record_appended_to_the_topic_is_unsigned_and_not_in_the_journal(sandbox):
    auditor = await connect_auditor(sandbox)
    forged = link_record(
        {"type": "tenant_resumed", "time": 1, "tenant": "acme"}, (await auditor.anchor()).head
    )
    sandbox.log.append_records(CHAIN, [(None, serialize_canonical(forged), ())])
    report = await auditor.verify(operator=sandbox.operator)
    assert [(finding.seq, finding.fault) for finding in report.findings] == [
        (forged["seq"], "not signed"),
        (forged["seq"], "not in journal"),
    ]
    assert not (await auditor.status())["signed"]


async def test_the_journal_shows_a_chain_that_is_short_or_different(sandbox, monkeypatch):
    monkeypatch.setattr(journal, "CHAIN_TIMEOUT", 0.1)
    auditor = await connect_auditor(sandbox)
    await sandbox.stop_replicas()
    await sandbox.grant()
    assert (await auditor.verify()).ok
    assert get_first_fault(await auditor.verify(operator=sandbox.operator))[1] == "cut off"
    entry = sandbox.log.get_partition(Partition("journal", auditor.partition)).records[0]
    entry.value = entry.value.replace(b'"1000"', b'"9000"')
    assert get_first_fault(await auditor.verify(operator=sandbox.operator)) == (1, "rewritten")


async def test_a_payload_removed_from_the_topic_with_no_erasure_on_record_fails(sandbox, monkeypatch):
    monkeypatch.setattr(auditor_module, "_ERASURE_RETRY_DELAYS", (0, 0))
    paid = await sandbox.call("pay", build_payment("A"))
    auditor = await connect_auditor(sandbox)
    sandbox.log.append_records(PAYLOADS, [((await sandbox.read_records(PAYLOADS.topic))[-1].key, None, ())])
    (finding,) = (await auditor.verify()).findings
    assert (finding.fault, finding.call) == ("payload missing", paid.id)


async def test_after_a_key_rotation_the_new_key_is_needed_and_old_anchors_still_count(sandbox):
    stale = await connect_auditor(sandbox)
    old = await stale.anchor()
    await sandbox.operator.rotate_head_key()
    await sandbox.call("look_up")
    await sandbox.chain()
    assert get_first_fault(await stale.verify())[1] == "not signed"
    credential = sandbox.load_credential("auditor")
    newest = [key for key in credential.head_keys if key != old.key]
    async with Auditor(replace(credential, head_keys=newest), sandbox.log) as auditor:
        assert (await auditor.verify(old)).findings == []
