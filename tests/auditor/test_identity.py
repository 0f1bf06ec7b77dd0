"""Chains with valid hashes, in which a delegation or a sign-in has been forged, yield conduct findings."""

import secrets
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from gateline.core import ids, tokens
from gateline.core.people import SIGN_IN_NAME
from tests.auditor.bank import connect_auditor, export_lines, parse_records, relink_records, verify_lines
from tests.integrations.identity.support import create_sandbox, open_sign_in_issuer

HOUR_MS = 3_600_000


@pytest.fixture(scope="module")
async def history():
    """One call under the last of three delegated grants, then two under a person's two sign-in grants."""
    async with create_sandbox(now=datetime(2027, 3, 1, 1, tzinfo=UTC)) as sandbox:

        def send_payment(grant, payee="x"):
            arguments = {"payee": payee, "amount": 30}
            return sandbox.call("send_payment", arguments, grant=grant, idempotency_key=secrets.token_hex())

        issuer, sign_in_issuer = await sandbox.issuer("support"), await open_sign_in_issuer(sandbox)
        root = await issuer.issue_grant("root", on_behalf_of="bob", session="s", capabilities=["pay"])
        child = await issuer.delegate_grant(root, "child", budget={"usd": 50})
        grandchild = await issuer.delegate_grant(child, "grandchild")
        first, _ = await sign_in_issuer.issue_sign_in_grant("ann", "first", "support", "a")
        second, _ = await sign_in_issuer.issue_sign_in_grant("ann", "second", "support", "b")
        # The auditor dates a revocation no earlier than the next call's record.
        await sandbox.call("read_salary", grant=root)
        await sandbox.advance("2h")
        calls = {"delegated": await send_payment(grandchild, "one"), "first": await send_payment(first)}
        calls["second"] = await send_payment(second, "one")
        for name in "delegated", "second":
            approver = (await sandbox.approver(SIGN_IN_NAME)).select_person("fay", ["finance"])
            await approver.approve(calls[name].approval_id)
            assert (await sandbox.wait(calls[name])).ok
        return SimpleNamespace(
            lines=await export_lines(await connect_auditor(sandbox)),
            call_names={result.id: name for name, result in calls.items()},
            sign_in_key=sandbox.load_credential("approver", name=SIGN_IN_NAME).key,
        )


class ForgedChain:
    def __init__(self, history):
        self.history, self.records = history, parse_records(history.lines)

    def find_record(self, record_type, **fields):
        return next(r for r in self.records if r["type"] == record_type and fields.items() <= r.items())

    def find_grant(self, agent):
        return self.find_record("grant_issued", agent=agent)

    def insert_event(self, next_record, record_type, **fields):
        event = {"type": record_type, "tenant": "acme", "time": next_record["time"], **fields}
        self.records.insert(self.records.index(next_record), event)

    def insert_after_grants(self, record_type, **fields):
        """The event is two hours older than the payments."""
        self.insert_event(self.find_grant("first"), record_type, **fields)

    def revoke_person(self, pseudonym, *later_types):
        for record_type in "person_revoked", *later_types:
            self.insert_after_grants(record_type, on_behalf_of=pseudonym)

    def replace_verdict(self, **claims):
        """Sign the delegated call's verdict again with the sign-in key."""
        start = self.find_record("started", agent="grandchild")
        claims = tokens.read_unverified_claims(start["signatures"][0]) | claims
        start["signatures"] = [tokens.sign_claims(claims, self.history.sign_in_key)]

    def list_findings(self, directory):
        findings = verify_lines(relink_records(self.records), directory).findings
        return [(self.history.call_names[finding.call], str(finding)) for finding in findings]


@pytest.fixture
def chain(history):
    return ForgedChain(history)


def assert_findings(chain, directory, call_names, text):
    findings = chain.list_findings(directory)
    assert {name for name, explanation in findings if text in explanation} == set(call_names), findings


def test_unchanged_chain_has_no_findings(chain, tmp_path):
    assert chain.list_findings(tmp_path) == []


@pytest.mark.parametrize("agent", ["child", "grandchild"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"capabilities": ["pay", "read"]}, "the capability 'read'"),
        ({"budget": {"usd": "101"}}, "a budget of 101 for usd"),
        ({"budget": {"usd": "50", "eur": "1"}}, "a budget for eur"),
        ({"expires": 2**42}, "too long"),
        ({"approval_ttl": 1}, "`approval_ttl`"),
        ({"session": "0" * 32}, "changed the person or the session"),
        ({"parent": ids.generate_id(0)}, "delegated from one that is not on record"),
    ],
)
def test_delegation_that_does_not_narrow_is_found(chain, tmp_path, agent, changes, expected):
    chain.find_grant(agent).update(changes)
    assert_findings(chain, tmp_path, ["delegated"], expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ceiling": "READ"}, "the ceiling WRITE"),
        ({"on_behalf_of": None}, "changed the person or the session"),
        ({"signed_in": True}, "a sign-in created"),
    ],
)
def test_delegation_from_a_root_that_does_not_allow_it_is_found(chain, tmp_path, changes, expected):
    chain.find_grant("root").update(changes)
    assert_findings(chain, tmp_path, ["delegated"], expected)


def test_cycle_of_delegations_is_found(chain, tmp_path):
    chain.find_grant("root")["parent"] = chain.find_grant("grandchild")["grant"]
    assert_findings(chain, tmp_path, ["delegated"], "not on record")


@pytest.mark.parametrize("record_type", ["grant_revoked", "grant_closed", "agent_revoked"])
def test_call_after_an_ancestor_has_ended_is_found(chain, tmp_path, record_type):
    chain.insert_after_grants(record_type, grant=chain.find_grant("root")["grant"], agent="root")
    assert_findings(chain, tmp_path, ["delegated"], "expired or been revoked")


def test_delegates_that_together_exceed_an_ancestors_budget_are_found(chain, tmp_path):
    child, sibling = chain.find_grant("child"), chain.find_grant("first")
    del sibling["signed_in"], sibling["period"]
    sibling |= {
        name: child[name] for name in ("on_behalf_of", "session", "capabilities", "budget", "expires")
    }
    sibling["parent"] = child["grant"]
    chain.find_record("started", agent="first")["on_behalf_of"] = child["on_behalf_of"]
    assert_findings(chain, tmp_path, ["delegated"], "limit on usd is 50: 60")


def test_sign_in_grants_that_together_exceed_the_persons_budget_are_found(chain, tmp_path):
    for agent in "first", "second":
        chain.find_grant(agent)["budget"] = {"usd": "50"}
    assert_findings(chain, tmp_path, ["second"], "limit on usd is 50: 60")


@pytest.mark.parametrize("period", [[0, 24 * HOUR_MS], []])
def test_sign_in_grant_on_another_periods_budget_is_found(chain, tmp_path, period):
    chain.find_grant("second")["period"] = period
    assert_findings(chain, tmp_path, ["second"], "period of its issue")


def test_grant_issued_for_a_revoked_person_is_found(chain, tmp_path):
    chain.revoke_person(chain.find_grant("first")["on_behalf_of"])
    assert_findings(chain, tmp_path, ["first", "second"], "expired or been revoked")


def test_verdict_of_a_revoked_person_is_found(chain, tmp_path):
    chain.revoke_person(chain.find_record("verdict")["approver_pseudonym"])
    assert_findings(chain, tmp_path, ["delegated", "second"], "a revoked person")


def test_reinstated_people_may_call_and_approve(chain, tmp_path):
    chain.revoke_person(chain.find_grant("first")["on_behalf_of"], "person_reinstated")
    chain.revoke_person(chain.find_record("verdict")["approver_pseudonym"], "person_reinstated")
    assert chain.list_findings(tmp_path) == []


def test_verdict_from_a_key_that_is_not_marked_for_sign_in_is_found(chain, tmp_path):
    del chain.find_record("approver_added", sign_in=True)["sign_in"]
    assert_findings(chain, tmp_path, ["delegated", "second"], "0 of 1 valid approvals")


@pytest.mark.parametrize("claims", [{"roles": ["sales"]}, {"person": "root"}, {"person": "child"}])
def test_verdict_without_the_role_or_from_a_delegating_agent_is_found(chain, tmp_path, claims):
    chain.replace_verdict(**claims)
    assert_findings(chain, tmp_path, ["delegated"], "0 of 1 valid approvals")


@pytest.mark.parametrize("changes", [{"signed_in": None}, {"approver": "alice"}])
def test_verdict_record_that_misstates_a_sign_in_is_found(chain, tmp_path, changes):
    chain.find_record("verdict", agent="second").update(changes)
    assert_findings(chain, tmp_path, ["second"], "does not match its signature")
