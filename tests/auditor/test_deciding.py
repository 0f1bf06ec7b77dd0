"""The record of roles, confirmations and `approval_ttl`: shown, verified, replayed and erased."""

import pytest

from gateline.auditor.erasure import erase
from gateline.cli.commands.audit.formatting import print_call_history
from tests.auditor.bank import connect_auditor, export_lines
from tests.auditor.test_conduct import ForgedChain
from tests.stages.test_deciding import CONFIRM, FINANCE, propose, shop  # noqa: F401


@pytest.fixture
async def recorded(shop):  # noqa: F811
    """A call that was confirmed, approved by finance and run, all after its grant had expired."""
    grant = await shop.grant(on_behalf_of="dana", ttl="1m", approval_ttl="1h")
    shop.parked = await propose(shop, CONFIRM | FINANCE, "secret-order", grant)
    await shop.advance("10m")
    await shop.confirm_call(shop.parked)
    await shop.approve(shop.parked)
    assert (await shop.wait(shop.parked)).ok
    await shop.chain()
    return shop


def close_grant_early(chain):
    issued = chain.find_all("grant_issued")[-1]
    issued.update(expires=2**50, approval_ttl=60_000)
    closing = {"type": "grant_closed", "tenant": "acme", "time": issued["time"], "grant": issued["grant"]}
    chain.records.insert(chain.records.index(issued) + 1, closing)


FORGERIES = [
    ("not confirmed", lambda chain: chain.records.remove(chain.find_first("confirmation"))),
    ("not confirmed", lambda chain: chain.find_first("confirmation").update(accepted=False)),
    ("not confirmed", lambda chain: chain.find_first("confirmation").update(digest="0" * 64)),
    ("not confirmed", lambda chain: chain.find_first("confirmation").update(confirming_grant="other")),
    ("not approved", lambda chain: chain.find_first("tenant_created").update(roles={"finance": ["bob"]})),
    ("not approved", lambda chain: chain.find_first("started").update(signatures=[])),
    ("no grant", lambda chain: chain.find_all("grant_issued")[-1].pop("approval_ttl")),
    ("no grant", close_grant_early),
]


async def test_verify_finds_each_forgery(recorded, tmp_path):
    lines = await export_lines(await connect_auditor(recorded))
    for expected_fault, forge_chain in FORGERIES:
        forge_chain(chain := ForgedChain(lines))
        assert set(chain.list_faults(tmp_path)) == {(expected_fault, recorded.parked.id)}


async def test_show_names_the_requirements_and_the_answers(recorded, capsys):
    history = await (await connect_auditor(recorded)).show(recorded.parked.id)
    (note,) = [step["note"] for step in history["path"] if step["gate"] == "approval"]
    assert note.startswith("needs confirmation, then 1 of role finance")
    assert note.endswith("dana: confirmed; alice: approve")
    print_call_history(history)
    assert {"  accepted: true", '  verdict: "approve"'} <= {*capsys.readouterr().out.splitlines()}


async def test_what_if_reports_a_dropped_requirement_as_looser(recorded, tmp_path):
    auditor = await connect_auditor(recorded)
    await propose(recorded, FINANCE | {"role": "legal"})
    await recorded.chain()
    assert (await auditor.replay()).ok
    (tmp_path / "policy.rego").write_text(
        'package gateline\ndecision := {"effect": "REQUIRE_APPROVAL", "role": "legal", "approvers": 1}'
    )
    (difference,) = (await auditor.replay(tmp_path)).differences
    assert (difference.recorded, difference.replayed, difference.direction) == (
        "REQUIRE_APPROVAL (confirmation, then 1 of role finance)",
        "REQUIRE_APPROVAL (1 of role legal)",
        "looser",
    )


async def test_what_if_uses_the_recorded_policy_data_unless_it_is_overridden(shop):  # noqa: F811
    assert (await shop.call("pay", {"order": "A"})).ok
    await shop.operator.update_tenant("acme", policy_data={"limit": 5})
    await shop.chain()
    auditor = await connect_auditor(shop)
    assert (await auditor.replay()).ok
    (difference,) = (await auditor.replay(policy_data={"limit": 5})).differences
    assert (difference.replayed, difference.direction) == ("DENY", "stricter")


async def test_a_confirmed_call_can_be_erased(recorded):
    await erase(recorded.operator, "acme", calls=recorded.parked.id)
    lines = await export_lines(await connect_auditor(recorded), payloads=True)
    assert b"secret-order" not in b"".join(lines)
