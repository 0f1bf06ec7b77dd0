"""Every record that a varied workload writes to any topic matches its published schema."""

import asyncio
import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import jsonschema_rs
import pytest

from gateline import CALLER, Auditor, NotDone, SideEffect, ToolRateLimit, ToolRegistry, tool
from gateline.auditor.exports import get_payload_keys
from gateline.client.oncall import OnCall
from gateline.client.sign_in import SignInIssuer
from gateline.core import payloads
from gateline.core.codes import Code, Receipt, Status
from gateline.core.errors import GatelineError
from gateline.core.messages import ChangedTools
from gateline.core.people import SIGN_IN_NAME
from gateline.stream import record_batch
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from scripts.stage_schemas import EVENT_TYPES, MESSAGE_TYPES, STATE_RECORD_TYPES
from tests.backup.deployments import recover_from_snapshot
from tests.deployment import wait_until
from tests.oauth.workload import run_oauth_workload
from tests.wire.bank import RULES, TOOLS, decode_token_claims, generate_unique_name, park_payment

SCHEMAS = Path(__file__).resolve().parents[2] / "schemas"
SCHEMA_BY_TOPIC_PREFIX = {
    "proposals": "proposal",
    "verdicts": "verdict",
    "results": "result",
    "receipts": "receipt",
    "grant-requests": "grant-request",
    "grant-responses": "grant-response",
    "oncall-requests": "oncall-request",
    "oncall-responses": "oncall-response",
    "approvals": "approval-event",
    "audit": "chain-record",
    "payloads": "payload",
    "secrets": "secret",
    "directory": "directory",
    "dead-letters": "dead-letter",
    "erasures": "erasure",
    "access-tokens": "access-token",
}
MALFORMED_VALUE = b"garbage"


def load_schema(name):
    return json.loads((SCHEMAS / name).read_text("utf-8"))


@cache
def get_validator(reference):
    return jsonschema_rs.Draft7Validator(
        {"$ref": f"https://schemas.invalid/{reference}"},
        retriever=lambda uri: load_schema(uri.rpartition("/")[2]),
    )


def iter_documents(topic, record):
    """Yield (schema name, JSON document) for `record` and for each message or token inside it."""
    topic_prefix = topic.partition(".")[0]
    value, *messages = map(json.loads, record.value.splitlines())
    if topic.startswith("control."):
        yield "toolset-control", {record.key.decode(): value}
    elif topic == "revocations":
        yield "revocation", {record.key.decode(): value}
    elif topic == "intake":
        yield "intake", {record.key.decode(): value}
    elif topic_prefix in ("control", "state"):
        yield topic_prefix, {record.key.decode(): value}
        if record.key.startswith(b"recent/"):
            yield from (("state", {key: entry}) for key, entry in value.items() if entry is not None)
    elif topic_prefix in ("journal", "to", "execute", "outcomes", "resources", "token-requests"):
        yield "bundle", value
        yield from (("event" if topic_prefix == "journal" else "message", message) for message in messages)
    else:
        yield topic if topic == "reservations" else SCHEMA_BY_TOPIC_PREFIX[topic_prefix], value
    if topic_prefix == "proposals" and value.get("grant", "").startswith("v4."):
        yield "grant", decode_token_claims(value["grant"])
    if topic_prefix == "verdicts":
        yield "verdict-claims", decode_token_claims(value["token"])
    if topic_prefix == "audit":
        yield from (("head", decode_token_claims(token.decode())) for _, token in record.headers)


async def run_call_workload(sandbox):
    gateway, grant = await sandbox.gateway(), await sandbox.grant(on_behalf_of="carol")
    payment, read_only_grant = (
        {"invoice": generate_unique_name(), "amount": 1.5},
        await sandbox.grant(["bank:read"], ttl="1m"),
    )
    attempts = [
        ("pay", payment, {"rationale": "due"}),
        ("pay", payment, {}),
        ("pay", payment | {"amount": 2}, {}),
        ("pay", payment, {"grant": "nonsense"}),
        ("pay", payment, {"grant": await sandbox.grant(tenant="globex")}),
        ("pay", payment, {"grant": read_only_grant}),
        ("pay", payment, {"mode": "live"}),
        ("nothing", {}, {}),
        ("pay", {}, {}),
        (
            "pay",
            {"invoice": generate_unique_name(), "amount": 5},
            {"grant": await sandbox.grant(budget={"usd": 1})},
        ),
        ("pay", {"invoice": generate_unique_name(), "amount": 20_000}, {}),
        ("pay", {"invoice": generate_unique_name(), "amount": 1, "memo": "closed"}, {}),
        ("return_invalid_output", {}, {}),
        ("return_invalid_output", {}, {}),
    ]
    for name, arguments, options in attempts:
        await gateway.call(name, arguments, **{"grant": grant} | options)
    await asyncio.gather(*(gateway.call("whoami", grant=read_only_grant) for _ in range(8)))
    await gateway.tools(grant)
    await sandbox.call("read_slowly", deduplicate=True)
    # As an imported toolset's executor reports it.
    record_batch.append_message(report := bytearray(), ChangedTools({"echo": "0" * 64}))
    header = record_batch.BatchHeader(record_batch.BATCH_VERSION, 0)
    sandbox.log.append_records(Partition("outcomes.desk"), list(record_batch.pack_messages(report, header)))
    # Large arguments and outputs are followed by probes, and the later calls wait in the budget gate's state.
    await asyncio.gather(*(sandbox.call("echo", {"text": "x" * 10**6}) for _ in range(2)))
    await sandbox.call(
        "whoami", grant=await sandbox.grant(["bank:read", *(f"unused:{n}" for n in range(500))])
    )
    await sandbox.call("wire", deduplicate=True)
    unknown_retry = await sandbox.call("wire", deduplicate=True)
    await (await sandbox.approver()).resolve(unknown_retry.approval_id, done=True)
    await gateway.acknowledge(await sandbox.call("wire", deduplicate=True))
    await gateway.call("pay", payment, grant=grant, context={"step": 2})
    for topic in ("proposals", "verdicts"):
        sandbox.log.append_records(Partition(topic), [(None, MALFORMED_VALUE, ())])


async def run_approval_workload(sandbox, release):
    gateway, alice, bob = (
        await sandbox.gateway(),
        await sandbox.approver("alice"),
        await sandbox.approver("bob"),
    )
    needs_two_approvals, rejected, withdrawn = (
        await park_payment(sandbox, 5000),
        await park_payment(sandbox),
        await park_payment(sandbox),
    )
    await sandbox.call("pay", (await alice.show(needs_two_approvals.id)).arguments)
    await alice.approve(needs_two_approvals.id, "fine")
    with pytest.raises(GatelineError):
        await alice.approve(needs_two_approvals.id)
    await bob.approve(needs_two_approvals.id)
    await bob.reject(rejected.id, "no")
    await gateway.withdraw(withdrawn.id)
    grant = await sandbox.grant(on_behalf_of="carol")
    await sandbox.confirm_call(await park_payment(sandbox, 10_001, grant=grant), grant=grant)
    for done in (True, False):
        await alice.resolve(
            (await sandbox.call("wire", idempotency_key=generate_unique_name())).id, done=done, note="checked"
        )
    await sandbox.call("wait_for_release", idempotency_key="late")
    await alice.resolve((await sandbox.call("wait_for_release", idempotency_key="overtaken")).id, done=True)
    release.set()
    await wait_until(lambda: has_journal_event(sandbox, "late"))
    await wait_until(lambda: has_journal_event(sandbox, "postscript"))
    await park_payment(sandbox)
    unreconciled = await sandbox.call("lose_response", idempotency_key="lost")
    await sandbox.advance("2d")
    await alice.resolve(unreconciled.id, done=True)
    await sandbox.call("wait_for_release", idempotency_key="late")


async def run_resource_workload(sandbox):
    *_, parked = await asyncio.gather(
        *(sandbox.call("close_account", {"amount": n}, idempotency_key=f"{n}") for n in (1, 2, 500))
    )
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).ok


async def run_confirmation_workload(sandbox):
    caps = [{"max": "100000", "per": "24h"}, {"max": "100000", "per": "month"}]
    await sandbox.operator.update_tenant(
        "acme", roles={"finance": ["alice"]}, policy_data={"limit": 1}, caps={"usd": caps}
    )
    grant = await sandbox.grant(on_behalf_of="carol", approval_ttl="1h")
    approved, declined = [
        await sandbox.call("pay", {"invoice": generate_unique_name(), "amount": 10_001}, grant=grant)
        for _ in range(2)
    ]
    await sandbox.operator.close_grant(grant, tenant="acme")
    for parked in approved, declined:
        await sandbox.confirm_call(parked)
    await sandbox.confirm_call(declined, accept=False)
    await sandbox.approve(approved)
    assert (await sandbox.wait(approved)).ok


async def has_journal_event(sandbox, event_type):
    return any(event["type"] == event_type for event in await sandbox.read_journal())


async def run_recovery_workload(sandbox):
    parked = await park_payment(sandbox)

    async def make_lost_calls():
        await sandbox.reject(parked)
        await sandbox.call("pay", {"invoice": generate_unique_name(), "amount": 1})

    await recover_from_snapshot(sandbox, make_lost_calls)


async def run_operator_workload(sandbox):
    operator, old_keys = sandbox.operator, await sandbox.operator.list_keys()
    await operator.create_tenant("initech", approvers=["ivan"], policy={"check_reads": True}, quota=4096)
    await operator.update_tenant("initech", caps={"usd": {"max": "5", "per": "day", "by": "agent"}})
    first_policy = (await operator.list_policy_history())[-1].hash
    rules_file = sandbox.data_directory / "policy" / "policy.rego"
    rules_file.write_text(f"{rules_file.read_text()}\n# edited\n")
    sandbox.config = replace(sandbox.config, max_tool_timeout=sandbox.config.max_tool_timeout + 1)
    await sandbox.apply_config()
    await sandbox.chain("initech")
    await sandbox.log.delete_topics(["audit.initech"])
    await sandbox.apply_config()
    await operator.roll_back_policy(first_policy)
    await operator.disable_tool(tool_name := next(iter((await operator.read_control()).tools)))
    await operator.enable_tool(tool_name)
    async with OnCall(await operator.issue_credential("oncall", name="dana"), sandbox.log) as oncall:
        await oncall.suspend_tenant("initech")
    await operator.resume_tenant("initech")
    await operator.remove_approver("initech", "ivan")
    await operator.delete_tenant("initech")
    await operator.revoke_grant(await sandbox.grant(), tenant="acme")
    issuer = await sandbox.issuer("payer")
    parent = await issuer.issue_grant("planner", on_behalf_of="dora", session="chat")
    await sandbox.call(
        "pay", {"invoice": "delegated", "amount": 500}, grant=await issuer.delegate_grant(parent, "payer")
    )
    await issuer.close_grant(parent)
    await issuer.revoke_grant(parent)
    sign_in = await sandbox.get_client(SignInIssuer, "issuer", name=SIGN_IN_NAME)
    grant, _ = await sign_in.issue_sign_in_grant("dora", "editor", "payer", "editor")
    await sandbox.call("pay", {"invoice": "signed-in", "amount": 500}, grant=grant)
    await sign_in.reset_session("dora", (await sign_in.list_sessions("dora"))[0]["id"])
    await operator.revoke_person("dora", tenant="acme")
    await operator.reinstate_person("dora", tenant="acme")
    paid = await sandbox.call("pay", {"invoice": generate_unique_name(), "amount": 1})
    await (await sandbox.get_client(Auditor, "auditor")).erase(operator, calls=paid.id)
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    await sandbox.call("whoami", timeout=0)
    await sandbox.advance("2d")  # The executor declines that call, and asks to trim its input.
    await sandbox.start_replica("executor")
    await sandbox.advance("2d")
    await operator.revoke_agent("bot", tenant="acme")
    await operator.rotate_grant_key()
    await operator.rotate_head_key()
    await operator.retire_grant_key(next(key.id for key in old_keys if key.kind == "grant"))
    await operator.retire_head_key(next(key.id for key in old_keys if key.kind == "head"))


@pytest.fixture(scope="module")
async def written_documents(tmp_path_factory):
    """The documents that the workload wrote, by schema name, and acme's payloads, by digest."""
    release = asyncio.Event()

    @tool(
        capability="bank:slow",
        side_effect="WRITE",
        idempotency_key=CALLER,
        idempotency_key_ttl="1d",
        timeout=0.01,
    )
    async def wait_for_release() -> str:
        await release.wait()
        return "at last"

    answers = iter([NotDone("no entry")])

    @tool(
        capability="bank:lost",
        side_effect="WRITE",
        idempotency_key=CALLER,
        reconciler=lambda: next(answers, None),
    )
    async def lose_response() -> None:
        raise ConnectionError

    @tool(capability="bank:odd", side_effect=SideEffect.PROPOSE, rate_limit=ToolRateLimit(1, 3600))
    async def return_invalid_output():
        return {"a set"}

    @tool(capability="bank:endless", side_effect=SideEffect.READ, timeout=3600)
    async def run_with_excessive_timeout() -> None:
        """Its timeout exceeds `max_tool_timeout`, so the catalog withholds it."""

    @tool(capability="bank:report", side_effect=SideEffect.READ, timeout=60)
    async def read_slowly() -> None:
        sandbox.log.advance_clock(6000)

    @tool(capability="bank:echo", side_effect=SideEffect.READ, labels=["private"])
    async def echo(text: str) -> str:
        return text * 2

    @tool(
        capability="bank:close",
        side_effect=SideEffect.WRITE,
        idempotency_key=CALLER,
        resource_loader=lambda amount: {"owner": "carol", "nonce": generate_unique_name()},
        lock={"customer": "resource.owner"},
        digest_excluded_fields=["nonce"],
    )
    async def close_account(amount: int) -> None:
        await asyncio.sleep(0.05)

    settings = {
        "tools": {"desk": {"source": "tools:registry", "workers": 3}},
        "tenant_defaults": {"caps": {"usd": {"max": "100000", "per": "24h"}}},
        "tenants": {
            "acme": {"approvers": ["alice", "bob"], "roles": {"finance": ["alice"]}},
            "globex": {"approvers": ["gina"]},
        },
        "profiles": {"payer": {"capabilities": ["bank:pay"], "budget": {"usd": 5}, "ttl": "1h"}},
        "identity": {
            "issuer_url": "https://login.example",
            "access": [{"group": "payers", "tenant": "acme", "profile": "payer"}],
        },
    }
    async with Sandbox(
        ToolRegistry(
            [
                *TOOLS,
                echo,
                read_slowly,
                lose_response,
                close_account,
                wait_for_release,
                return_invalid_output,
                run_with_excessive_timeout,
            ]
        ),
        RULES,
        settings=settings,
    ) as sandbox:
        await run_recovery_workload(sandbox)
        await run_call_workload(sandbox)
        await run_confirmation_workload(sandbox)
        await run_approval_workload(sandbox, release)
        await sandbox.call("echo", {"text": "a"}, grant=await sandbox.grant(session="chat"))
        await run_resource_workload(sandbox)
        await run_operator_workload(sandbox)
        await sandbox.wait_until_idle()
        documents_by_schema = {
            "credential": [
                json.loads(path.read_text()) for path in sandbox.data_directory.glob("credentials/**/*.json")
            ]
        }
        oauth_log = await run_oauth_workload(tmp_path_factory.mktemp("oauth"))
        for topic, (partition_log,) in (*sandbox.log.topics.items(), *oauth_log.topics.items()):
            # Read the partition's entries directly, since they include the records that stages have trimmed.
            for record in partition_log.records:
                for name, document in (
                    () if record.value in (None, MALFORMED_VALUE) else iter_documents(topic, record)
                ):
                    documents_by_schema.setdefault(name, []).append(document)
        payloads_by_digest = {
            payloads.compute_digest(r.value): json.loads(r.value)
            for r in await sandbox.read_records("payloads.acme")
            if r.value
        }
        return documents_by_schema, payloads_by_digest


def get_tags(struct_types):
    return {struct_type.__struct_config__.tag for struct_type in struct_types}


def test_every_record_matches_its_schema(written_documents):
    problems = {
        f"{name}: {error.message[:300]} at {error.instance_path}"
        for name, documents in written_documents[0].items()
        for document in documents
        for error in get_validator(f"{name}.json").iter_errors(document)
    }
    assert not problems


def test_each_payload_matches_the_schema_of_its_name_in_the_chain(written_documents):
    documents_by_schema, payloads_by_digest = written_documents
    named_digests = {
        (name, key.decode().partition("/")[2])
        for r in documents_by_schema["chain-record"]
        if r["tenant"] == "acme"
        for name, key in get_payload_keys(r).items()
    }
    for name, digest in named_digests:
        get_validator(f"payload.json#/definitions/{name}").validate(payloads_by_digest[digest])
    assert {name for name, _ in named_digests} == set(load_schema("payload.json")["definitions"])


def test_the_workload_reaches_every_topic_event_and_message(written_documents):
    documents_by_schema, _ = written_documents
    assert set(SCHEMA_BY_TOPIC_PREFIX.values()) | {"head", "control", "state"} <= set(documents_by_schema)
    assert {event["type"] for event in documents_by_schema["event"]} == get_tags(EVENT_TYPES)
    assert {message["kind"] for message in documents_by_schema["message"]} == get_tags(MESSAGE_TYPES)
    gates = {"grant", "tenant", "capability", "schema", "budget", "idempotency", "policy", "approval"}
    assert {event.get("gate") for event in documents_by_schema["event"]} >= gates


def test_the_workload_writes_the_kinds_of_state_entry(written_documents):
    keys = {key for document in written_documents[0]["state"] for key in document}
    unused_patterns = {
        pattern for pattern in STATE_RECORD_TYPES if not any(re.search(pattern, key) for key in keys)
    }
    # These need a failing stage, over 1,000 parked calls, or a deduplicated call that is parked or fails.
    assert unused_patterns == {
        "^quarantined/",
        "^failed-refs$",
        "^recheck/",
        "^read/",
        "^failed/",
        "^quarantined-labels/",
        # This needs an erasure by subject.
        "^search/",
    }


@pytest.mark.parametrize("format_version", [1, 2])
def test_the_chain_records_of_an_earlier_format_match_the_schema(format_version):
    lines = (Path(__file__).with_name(f"format{format_version}") / "killed.jsonl").read_text().splitlines()
    values = [record["value"] for record in map(json.loads, lines[1:]) if record["topic"] == "audit.acme"]
    assert values
    for value in values:
        get_validator("chain-record.json").validate(json.loads(value))


@pytest.mark.parametrize(
    "name", ["result", "approval-event", "event", "message", "control", "state", "payload"]
)
def test_an_unknown_field_fails_validation(written_documents, name):
    assert not any(
        get_validator(f"{name}.json").is_valid(document | {"surprise": 1})
        for document in written_documents[0][name]
    )


def test_the_schemas_list_the_codes_of_the_source():
    shared = load_schema("common.json")["definitions"]
    assert shared["code"]["enum"] == list(Code)
    assert shared["receipt"]["enum"] == list(Receipt)
    assert load_schema("result.json")["properties"]["status"]["enum"] == list(Status)


@pytest.mark.parametrize("file", sorted(path.name for path in SCHEMAS.glob("*.json")))
def test_each_file_is_a_valid_schema(file):
    jsonschema_rs.meta.validate(load_schema(file))
