"""Labels join a session before a call's text can be read, and the policy reads them."""

import asyncio

import pytest

from gateline import (
    CALLER,
    Auditor,
    ConfigError,
    ToolDefinitionError,
    ToolFailed,
    ToolRefusal,
    ToolRegistry,
    tool,
)
from gateline.agent.memory.tools import recall
from gateline.cli.verdict_prompt import format_evidence
from gateline.integrations.console.formatting import format_request_details
from gateline.stages.idempotency import sessions
from gateline.testing import Sandbox

POLICY = """package gateline

arguments := input.action.arguments

decision := {"effect": "DENY", "reasons": input.session.labels} if {
	input.action.tool == "show_labels"
} else := {
	"effect": object.get(arguments, "effect", "ALLOW"),
	"reasons": input.session.labels,
	"labels": object.get(arguments, "labels", []),
}
"""


@tool(capability="show", side_effect="PROPOSE")
async def show_labels() -> None:
    """The policy denies it, with the session's labels as reasons."""


@pytest.fixture
def release():
    event = asyncio.Event()
    event.set()
    return event


@pytest.fixture
async def sandbox(release):
    @tool(capability="web", side_effect="READ", labels=["untrusted"])
    async def read_page(failure: str = "") -> str:
        if failure:
            raise (ToolRefusal if failure == "refusal" else ValueError)("text")
        return "text"

    @tool(capability="mail", side_effect="WRITE", idempotency_key=CALLER, labels=["private"])
    async def take_mail(effect: str = "ALLOW", labels: list[str] = (), fails: bool = False) -> str:
        await release.wait()
        if fails:
            raise ToolFailed("text")
        return "text"

    async with Sandbox(ToolRegistry([read_page, take_mail, show_labels]), POLICY) as sandbox:
        yield sandbox
        report = await (await get_auditor(sandbox)).verify()
        assert report.ok, report.findings


def get_auditor(sandbox):
    return sandbox.get_client(Auditor, "auditor")


async def get_labels(sandbox, grant=None):
    result = await sandbox.call("show_labels", grant=grant)
    assert result.code == "policy_denied"
    return result.detail.unwrap_untrusted().replace(";", "").split()


def take_mail(sandbox, grant=None, key="k", timeout=90, **arguments):
    return sandbox.call("take_mail", arguments, idempotency_key=key, grant=grant, timeout=timeout)


@pytest.mark.parametrize("failure", ["", "refusal", "error"])
async def test_read_that_skips_the_policy_labels_only_its_own_grant(sandbox, failure):
    assert await get_labels(sandbox) == []
    await sandbox.call("read_page", {"failure": failure})
    assert await get_labels(sandbox) == ["untrusted"]
    assert await get_labels(sandbox, await sandbox.grant()) == []


@pytest.mark.parametrize(
    ("effect", "expected"), [("ALLOW", ["hr", "private"]), ("DENY", ["hr"]), ("REQUIRE_APPROVAL", ["hr"])]
)
async def test_decision_labels_always_join_and_tool_labels_only_if_the_tool_runs(sandbox, effect, expected):
    await take_mail(sandbox, effect=effect, labels=["hr"])
    assert await get_labels(sandbox) == expected


async def test_named_session_belongs_to_tenant_and_person_and_outlives_its_grant(sandbox):
    await sandbox.call("read_page", grant=await sandbox.grant(session="chat", on_behalf_of="ann", ttl="1h"))
    await sandbox.advance("30d")
    for options, expected in [
        ({"session": "chat", "on_behalf_of": "ann", "agent": "other"}, ["untrusted"]),
        ({"session": "chat", "on_behalf_of": "bea"}, []),
        ({"session": "chat"}, []),
        ({"session": "other", "on_behalf_of": "ann"}, []),
    ]:
        assert await get_labels(sandbox, await sandbox.grant(**options)) == expected
    grant = await sandbox.grant(tenant="globex", session="chat", on_behalf_of="ann")
    assert (
        await (await sandbox.gateway("globex")).call("show_labels", grant=grant)
    ).detail.unwrap_untrusted() == ""


async def restart_stages(sandbox):
    """A stage deletes expired state and redelivers quarantined messages when it starts."""
    await sandbox.stop_replicas()
    await sandbox.start_replica()
    await sandbox.wait_until_idle()


async def list_session_keys(sandbox):
    await restart_stages(sandbox)
    entries = {record.key: record.value for record in await sandbox.read_records("state.idempotency")}
    return [key for key, value in entries.items() if value and b"session/" in key]


async def test_idle_grant_keeps_its_sessions_labels_and_expired_sessions_leave_no_state(sandbox):
    idle_grant = await sandbox.grant(session="chat", ttl="200d")
    await sandbox.call("read_page", grant=await sandbox.grant(session="chat", ttl="1h"))
    await sandbox.call("read_page", grant=await sandbox.grant(ttl="1h"))
    await sandbox.advance("199d")
    assert len(await list_session_keys(sandbox)) == 2  # The named session's entry and its expiry marker.
    assert await get_labels(sandbox, idle_grant) == ["untrusted"]
    await sandbox.advance("93d")
    assert await list_session_keys(sandbox) == []
    assert await get_labels(sandbox, await sandbox.grant(session="chat")) == []


async def test_replay_labels_the_session_that_retries(sandbox):
    await take_mail(sandbox, labels=["hr"])
    grant = await sandbox.grant()
    assert (await take_mail(sandbox, grant, labels=["hr"])).replayed
    assert await get_labels(sandbox, grant) == ["hr", "private"]


async def test_join_labels_the_session_before_the_call_ends(sandbox, release):
    release.clear()
    grants = [await sandbox.grant() for _ in range(3)]
    calls = [asyncio.create_task(take_mail(sandbox, grant, labels=["hr"])) for grant in grants]
    while sum(event["type"] == "joined" for event in await sandbox.read_journal()) < 2:
        await asyncio.sleep(0.005)
    release.set()
    assert all(result.ok for result in await asyncio.gather(*calls))
    for grant in grants:
        assert await get_labels(sandbox, grant) == ["hr", "private"]


@pytest.mark.parametrize(("verdict", "expected"), [("approve", ["hr", "private"]), ("reject", ["hr"])])
async def test_session_that_joined_a_parked_call_gets_tool_labels_if_it_runs(sandbox, verdict, expected):
    grant, arguments = await sandbox.grant(), {"effect": "REQUIRE_APPROVAL", "labels": ["hr"]}
    parked = await take_mail(sandbox, **arguments)
    assert (await take_mail(sandbox, grant, **arguments)).approval_id == parked.id
    await getattr(sandbox, verdict)(parked)
    await sandbox.wait(parked)
    assert await get_labels(sandbox, grant) == expected


async def test_request_that_quotes_an_earlier_error_adds_the_tools_labels(sandbox):
    failed = await sandbox.call("take_mail", {"fails": True}, deduplicate=True)
    await (await sandbox.gateway()).acknowledge(failed)
    grant = await sandbox.grant()
    repeated = await sandbox.call("take_mail", {"fails": True}, deduplicate=True, grant=grant)
    assert repeated.status == "APPROVAL_REQUIRED"
    assert await get_labels(sandbox, grant) == ["private"]


async def test_approved_call_is_decided_on_the_labels_that_its_approver_saw(sandbox):
    grant = await sandbox.grant(session="chat with Ann")
    await take_mail(sandbox, grant, key="first")
    parked = await take_mail(sandbox, grant, effect="REQUIRE_APPROVAL")
    await sandbox.call("read_page", grant=grant)
    request = await (await sandbox.approver()).show(parked.id)
    assert (request.session, request.session_labels) == ("chat with Ann", ["private"])
    assert {'session: "chat with Ann"', "session labels: private"} <= {*format_evidence(request)}
    assert format_request_details(request)["session_labels"] == ["private"]
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).ok
    history = await (await get_auditor(sandbox)).show(parked.id)
    decisions = [event["content"]["decision"] for event in history["events"] if "decision" in event]
    assert [decision["reasons"] for decision in decisions] == [["private"], ["private"]]


async def test_session_at_the_label_limit_refuses_new_labels_and_drops_none(sandbox):
    for index in range(16):
        await take_mail(sandbox, effect="DENY", labels=[f"l{index}-{number}" for number in range(16)])
    assert (await take_mail(sandbox, effect="DENY", labels=["l0-0"])).code == "policy_denied"
    for result in (await take_mail(sandbox, effect="DENY", labels=["new"]), await sandbox.call("read_page")):
        assert result.code == "policy_error" and "more than 256 labels" in result.detail.unwrap_untrusted()


async def test_decision_with_invalid_labels_is_a_policy_error_that_quotes_nothing(sandbox):
    result = await take_mail(sandbox, labels=["Secret Text"])
    assert result.code == "policy_error" and "Secret" not in result.detail.unwrap_untrusted()


async def test_quarantined_label_update_refuses_calls_until_it_is_applied(sandbox, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "apply_update", lambda *_: 1 / 0)
        await sandbox.call("read_page")
        assert (await sandbox.call("show_labels")).code == "internal_error"
    await restart_stages(sandbox)
    assert await get_labels(sandbox) == ["untrusted"]


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 257, 17])
async def test_invalid_session_name_is_refused(sandbox, name):
    with pytest.raises(ConfigError, match="`session` must be"):
        await sandbox.grant(session=name)


@pytest.mark.parametrize("labels", ["private", ["Private"], [1], [f"l{index}" for index in range(17)]])
def test_invalid_tool_labels_are_refused(labels):
    with pytest.raises(ToolDefinitionError, match="label"):
        tool(capability="a", side_effect="READ", labels=labels, name="a")(lambda: None)


async def test_session_name_is_only_in_erasable_content(sandbox):
    result = await take_mail(sandbox, await sandbox.grant(session="Ann's divorce"), labels=["hr"])
    await sandbox.wait_until_idle()
    auditor = await get_auditor(sandbox)
    started, _ = (await auditor.show(result.id))["events"]
    assert (started["content"]["request"]["session"], started["labels"]) == (
        "Ann's divorce",
        ["hr", "private"],
    )
    await auditor.erase(sandbox.operator, calls=[result.id])
    for topic in ("journal", "audit.acme", "payloads.acme", "state.idempotency", "state.budget", "control"):
        records = {record.key or record.offset: record.value for record in await sandbox.read_records(topic)}
        assert not any(b"divorce" in (value or b"") for value in records.values()), topic


async def test_memory_recall_labels_its_session():
    async with Sandbox(ToolRegistry([recall, show_labels]), POLICY) as sandbox:
        await sandbox.call("recall", {"query": "anything"})
        assert await get_labels(sandbox) == ["private", "untrusted"]


async def test_labels_survive_a_crash_on_kafka(deploy):
    @tool(capability="web", side_effect="READ", labels=["untrusted"])
    async def read_page() -> str:
        return "text"

    async with deploy(ToolRegistry([read_page, show_labels]), policy=POLICY) as deployment:
        gateway = await deployment.gateway()
        assert (await gateway.call("read_page", grant=await deployment.grant(session="chat"))).ok
        await deployment.crash_replicas()
        await deployment.start_replica()
        assert await get_labels(gateway, await deployment.grant(session="chat")) == ["untrusted"]


async def test_denial_that_may_quote_a_resource_adds_the_tools_labels():
    @tool(capability="hr", side_effect="READ", resource_loader=lambda: {"salary": 1}, labels=["private"])
    async def read_file(effect: str) -> None:
        pass

    async with Sandbox(ToolRegistry([read_file, show_labels]), POLICY) as sandbox:
        assert (await sandbox.call("read_file", {"effect": "DENY"})).code == "policy_denied"
        assert await get_labels(sandbox) == ["private"]
