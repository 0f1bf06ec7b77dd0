"""Forged chains with valid hashes yield conduct findings, and unusual valid chains yield none."""

import asyncio
import copy
import random

import pytest

from gateline.auditor import temporary_storage
from gateline.core import ids, tokens
from gateline.testing import Sandbox
from tests.auditor.bank import (
    RULES,
    build_payment,
    connect_auditor,
    export_lines,
    parse_records,
    relink_records,
    verify_lines,
)
from tests.deployment import wait_until


@pytest.fixture(autouse=True)
def small_state_cache(monkeypatch):
    monkeypatch.setattr(temporary_storage, "_MAX_CACHED_ENTRIES", 2)
    monkeypatch.setattr(temporary_storage, "_PARTITION_COUNT", 2)
    monkeypatch.setattr(temporary_storage, "_ROWS_PER_PAGE", 2)


class ForgedChain:
    def __init__(self, lines, calls=None):
        self.records, self.calls = parse_records(lines), calls

    def find_all(self, record_type, name=None):
        return [
            r
            for r in self.records
            if r["type"] == record_type and (not name or r["call"] == self.calls[name])
        ]

    def find_first(self, record_type, name=None):
        return self.find_all(record_type, name)[0]

    def find_start(self, name):
        return self.find_first("started", name)

    def insert_before_calls(self, **event):
        """Insert an operator's record before the calls, and shift the calls' timestamps by one hour."""
        index = self.records.index(self.find_start("read"))
        self.records.insert(index, {"tenant": "acme", "time": self.find_start("read")["time"], **event})
        for record in self.records[index + 2 :]:
            record["time"] += 3_600_000

    def duplicate_start(self, name, **changes):
        self.records.append(copy.deepcopy(self.find_start(name)) | changes)

    def list_faults(self, directory):
        return [
            (finding.fault, finding.call)
            for finding in verify_lines(relink_records(self.records), directory).findings
        ]


def sign_verdict(recorded_calls, by="bob", key=None, **changes):
    start = ForgedChain(recorded_calls.plain, recorded_calls.calls).find_start("approved")
    claims = {"aud": "gateline.verdict", "request": start["call"], "digest": start["digest"]}
    key = key or recorded_calls.sandbox.load_credential("approver", name=by).key
    return tokens.sign_claims(claims | {"decision": "approve"} | changes, key)


FORGERIES = {
    "no decision": ("no decision", "paid", lambda chain: chain.find_start("paid").pop("decision")),
    "denied": (
        "no decision",
        "paid",
        lambda chain: chain.find_start("paid")["decision"].update(effect="DENY"),
    ),
    "unknown policy": (
        "no decision",
        "paid",
        lambda chain: chain.find_start("paid")["decision"].update(policy="0" * 64),
    ),
    "called a read": (
        "no decision",
        "paid",
        lambda chain: chain.find_start("paid").update(side_effect="READ", decision=None),
    ),
    "checked read": (
        "no decision",
        "read",
        lambda chain: chain.find_first("policy_changed").update(check_reads=["look_up"]),
    ),
    "one of two": (
        "not approved",
        "approved",
        lambda chain: chain.find_start("approved")["signatures"].pop(),
    ),
    "never parked": (
        "not approved",
        "approved",
        lambda chain: chain.records.remove(chain.find_first("parked", "approved")),
    ),
    "own request": (
        "not approved",
        "approved",
        lambda chain: chain.find_all("approver_added")[1].update(approver="Bot"),
    ),
    "unsigned resolution": (
        "not approved",
        "unknown",
        lambda chain: chain.find_first("resolved").update(signature="x"),
    ),
    "resolution turned": (
        "not approved",
        "unknown",
        lambda chain: chain.find_first("resolved").update(outcome="done"),
    ),
    "other request": (
        "other request",
        "paid",
        lambda chain: chain.find_start("paid").update(digest="1" * 64),
    ),
    "key again": ("started again", "paid", lambda chain: chain.duplicate_start("paid", ref="9-9")),
    "unknown key again": (
        "started again",
        "again",
        lambda chain: chain.records.remove(chain.find_first("resolved")),
    ),
    "no key": ("started again", "paid", lambda chain: chain.find_start("paid").update(key=None)),
    "write failed": (
        "wrong ending",
        "unknown",
        lambda chain: chain.find_first("finished", "unknown").update(outcome="failed"),
    ),
    "no start": ("no start", "paid", lambda chain: chain.records.remove(chain.find_start("paid"))),
    "no grant": ("no grant", "paid", lambda chain: chain.find_start("paid").update(grant=ids.generate_id(0))),
    "other agent": ("no grant", "paid", lambda chain: chain.find_start("paid").update(agent="mallory")),
    "expired": ("no grant", "read", lambda chain: chain.find_first("grant_issued").update(expires=1)),
    "revoked": (
        "no grant",
        "paid",
        lambda chain: chain.insert_before_calls(
            type="grant_revoked", grant=chain.find_start("paid")["grant"]
        ),
    ),
    "agent revoked": (
        "no grant",
        "paid",
        lambda chain: chain.insert_before_calls(type="agent_revoked", agent="bot"),
    ),
    "suspended": ("beyond grant", "paid", lambda chain: chain.insert_before_calls(type="tenant_suspended")),
    "ceiling": (
        "beyond grant",
        "paid",
        lambda chain: chain.find_first("grant_issued").update(ceiling="READ"),
    ),
    "live": ("beyond grant", "paid", lambda chain: chain.find_start("paid").update(mode="live")),
    "budget": (
        "meter exceeded",
        "approved",
        lambda chain: chain.find_first("grant_issued").update(budget={"usd": "509"}),
    ),
    "no budget": ("meter exceeded", "paid", lambda chain: chain.find_first("grant_issued").update(budget={})),
    "cap left out": ("meter exceeded", "paid", lambda chain: chain.find_start("paid").update(charges=[])),
    "cap overstated": (
        "meter exceeded",
        "paid",
        lambda chain: chain.find_first("tenant_created")["caps"]["usd"].update(max="5"),
    ),
    "negative cost": ("malformed", "paid", lambda chain: chain.find_start("paid")["cost"].update(usd="-5")),
    "field missing": ("malformed", "paid", lambda chain: chain.find_start("paid").pop("ref")),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_conduct_violation_with_valid_hashes_is_reported_at_its_call(recorded_calls, tmp_path, name):
    fault, call, forge = FORGERIES[name]
    forge(chain := ForgedChain(recorded_calls.plain, recorded_calls.calls))
    faults = chain.list_faults(tmp_path)
    assert (fault, recorded_calls.calls[call]) in faults and faults[0][1] == recorded_calls.calls[call]


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({}, True),
        ({"agent": "other"}, False),
        ({"on_behalf_of": "other"}, False),
        ({"decision": {"effect": "DENY", "policy": "0" * 64, "approvers": 1}}, False),
    ],
)
def test_replay_with_output_is_valid_only_for_an_owner_that_is_not_denied(
    recorded_calls, tmp_path, changes, is_valid
):
    chain = ForgedChain(recorded_calls.plain, recorded_calls.calls)
    replay = chain.find_first("replayed")
    replay.update(changes)
    assert chain.list_faults(tmp_path) == ([] if is_valid else [("other owner", replay["call"])])


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({}, True),
        ({"by": "alice"}, False),
        ({"digest": "1" * 64}, False),
        ({"decision": "reject"}, False),
        ({"key": tokens.generate_secret_key()}, False),
    ],
)
def test_a_signature_counts_only_from_another_approver_for_this_digest(
    recorded_calls, tmp_path, changes, is_valid
):
    chain = ForgedChain(recorded_calls.plain, recorded_calls.calls)
    chain.find_start("approved")["signatures"][1] = sign_verdict(recorded_calls, **changes)
    assert chain.list_faults(tmp_path) == (
        [] if is_valid else [("not approved", recorded_calls.calls["approved"])]
    )


def test_a_removed_approver_or_a_used_approval_does_not_count(recorded_calls, tmp_path):
    removed, reused = (
        ForgedChain(recorded_calls.plain, recorded_calls.calls),
        ForgedChain(recorded_calls.plain, recorded_calls.calls),
    )
    removed.insert_before_calls(
        type="approver_removed", signer=removed.find_all("approver_added")[1]["signer"]
    )
    reused.records.append(reused.find_first("parked", "approved") | {"ref": "9-9"})
    reused.duplicate_start("approved", ref="9-9", key="fresh")
    for chain in removed, reused:
        assert chain.list_faults(tmp_path)[0] == ("not approved", recorded_calls.calls["approved"])


def test_a_write_is_never_given_a_second_attempt(recorded_calls, tmp_path):
    chain = ForgedChain(recorded_calls.plain, recorded_calls.calls)
    start = chain.find_start("paid")
    chain.records.insert(chain.records.index(start) + 1, start | {"attempt": 2})
    assert chain.list_faults(tmp_path) == [("started again", recorded_calls.calls["paid"])]


@pytest.mark.parametrize(("tool", "window"), [("pay", 3600), ("get_quote", 60)])
async def test_window_usage_is_recomputed_and_not_read_from_the_charges(sandbox, tmp_path, tool, window):
    for window_index in range(2):
        for number in range(10 if tool == "pay" else 2):
            arguments = build_payment(f"{window_index}-{number}", 100) if tool == "pay" else {}
            assert (await sandbox.call(tool, arguments)).status == "OK"
        await sandbox.advance(window * 1.01)
    chain = ForgedChain(await export_lines(await connect_auditor(sandbox)))
    assert chain.list_faults(tmp_path) == []
    starts = chain.find_all("started")
    early_start = starts[len(starts) // 2]
    early_start["reserved"] -= window * 500
    assert chain.list_faults(tmp_path) == [("meter exceeded", early_start["call"])]


async def test_charges_under_a_long_replaced_cap_are_a_violation(sandbox, tmp_path):
    await sandbox.call("pay", build_payment("A"))
    await sandbox.operator.update_tenant("acme", caps={"usd": {"max": "50", "per": "1h"}})
    await sandbox.call("look_up")
    await sandbox.advance("10m")
    late_call = await sandbox.call("pay", build_payment("B"))
    chain = ForgedChain(await export_lines(await connect_auditor(sandbox)))
    assert chain.list_faults(tmp_path) == []
    chain.find_all("started")[-1]["charges"] = chain.find_all("started")[0]["charges"]
    assert chain.list_faults(tmp_path) == [("meter exceeded", late_call.id)]


def test_a_call_that_reserved_under_a_lower_cap_may_start_after_one_under_a_higher(recorded_calls, tmp_path):
    chain = ForgedChain(recorded_calls.plain, recorded_calls.calls)
    paid, approved = chain.find_start("paid"), chain.find_start("approved")
    caps = chain.find_first("tenant_created")["caps"]
    cap_increase = {
        "type": "tenant_changed",
        "tenant": "acme",
        "time": paid["time"],
        "caps": copy.deepcopy(caps),
    }
    caps["usd"]["max"] = approved["charges"][-1]["max"] = "500"
    chain.records.insert(chain.records.index(paid), cap_increase)
    approved["reserved"] = paid["reserved"] - 1
    assert chain.list_faults(tmp_path) == []
    approved["reserved"] = chain.find_start("unknown")["reserved"] + 1
    assert chain.list_faults(tmp_path) == [("meter exceeded", recorded_calls.calls["approved"])]


async def test_crash_during_a_read_and_a_write_yields_no_findings(sandbox, bank):
    await sandbox.call("look_up")
    calls = [sandbox.call("look_up", {"query": "hang"}), sandbox.call("pay", build_payment("A", memo="hang"))]
    running = asyncio.gather(*calls)
    await wait_until(lambda: _has_start_count(sandbox, 3))
    await sandbox.crash_replicas()
    bank.unblock_event.set()
    await sandbox.start_replica()
    assert [result.status for result in await running] == ["OK", "UNKNOWN"]
    assert any(record.get("attempt") == 2 for record in await sandbox.chain())
    assert (await (await connect_auditor(sandbox)).verify(operator=sandbox.operator)).findings == []


async def _has_start_count(sandbox, count):
    return sum(event["type"] == "started" for event in await sandbox.read_journal()) == count


@pytest.mark.parametrize("seed", range(3))
async def test_concurrency_crashes_and_cap_changes_yield_no_findings(bank, seed):
    rng = random.Random(seed)
    settings = {
        "tenants": {"acme": {"approvers": ["alice", "bob"]}},
        "kafka": {"bootstrap": "unused:9092", "partitions": 4},
    }
    async with Sandbox(bank.registry, RULES, settings=settings) as sandbox:
        grants = [await sandbox.grant(agent=f"bot{n % 2}", budget={"usd": 1500}) for n in range(4)]

        async def make_random_call():
            await asyncio.sleep(rng.random() / 50)
            memo = rng.choice([None, None, "refuse", "fail"])
            arguments = build_payment(f"{memo}{rng.randrange(200)}", rng.choice([0.1, 30, 90, 150]), memo)
            tool = rng.choice(["pay"] * 5 + ["get_quote"])
            return await sandbox.call(tool, arguments if tool == "pay" else {}, grant=rng.choice(grants))

        async def update_caps_and_restart():
            await asyncio.sleep(rng.random() / 50)
            cap = {"max": rng.choice(["300", "900"]), "per": rng.choice(["1m", "1h", "day"])}
            cap |= rng.choice([{}, {"by": "agent"}])
            await sandbox.operator.update_tenant(
                "acme", accept_data_loss=True, caps=rng.choice([{}, {"usd": cap}, {"usd": cap}])
            )
            await sandbox.crash_replicas()
            await sandbox.start_replica()

        await sandbox.gateway()
        for _ in range(6):
            await asyncio.gather(update_caps_and_restart(), *(make_random_call() for _ in range(40)))
            alice, bob = await sandbox.approver("alice"), await sandbox.approver("bob")
            for request in await alice.pending():
                await asyncio.gather(alice.approve(request), bob.approve(request))
            await sandbox.wait_until_idle()
            for request in await alice.outcomes():
                await alice.resolve(request, done=rng.random() < 0.5)
            await sandbox.advance(rng.choice([1, 45, 200, 4000]))
        chain = await sandbox.chain()
        assert {"budget_exceeded", "rate_limited", "outcome_unknown"} <= {r.get("code") for r in chain}
        assert (await (await connect_auditor(sandbox)).verify(operator=sandbox.operator)).findings == []
