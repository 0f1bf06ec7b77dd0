"""An on-call credential on a real broker. `test_matrix.py` probes its ACLs."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from gateline import Auditor, Code, OnCall, SideEffect, ToolRegistry, tool
from gateline.cli import build_app
from gateline.client.credentials import get_credential_path
from gateline.core import oncall_protocol
from gateline.core.errors import ConfigError, CredentialError, NotFoundError, UnavailableError
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL, wait_until


@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"])
async def pay(order: str) -> str:
    return order


REGISTRY = ToolRegistry([pay])


@pytest.fixture(scope="module")
async def deployment(deploy):
    settings = {"tenants": {"acme": {"policy_data": {"limit": 7}}, "globex": {}}}
    async with deploy(REGISTRY, settings=settings) as deployment:
        deployment.credential = await deployment.operator.issue_credential("oncall", name="dana")
        async with OnCall(deployment.credential) as deployment.oncall:
            yield deployment


async def make_payment(deployment, grant, tenant="acme"):
    return await (await deployment.gateway(tenant)).call("pay", {"order": "secret-order"}, grant=grant)


async def run_command(deployment, *arguments):
    path = get_credential_path(deployment.data_directory, "oncall", None, "dana")
    return await asyncio.to_thread(CliRunner().invoke, build_app(), [*arguments, "--credential", str(path)])


async def test_it_disables_suspends_and_revokes_and_the_chain_names_the_person(deployment):
    oncall, operator = deployment.oncall, deployment.operator
    grants = [await deployment.grant(agent=agent, on_behalf_of=f"{agent}-user") for agent in "abc"]
    assert [grant.agent for grant in await oncall.list_grants("acme")] == ["a", "b", "c"]
    assert (await make_payment(deployment, grants[0])).ok
    await oncall.disable_tool("pay", tenant="acme")
    assert (await make_payment(deployment, grants[0])).code is Code.TOOL_DISABLED
    await operator.enable_tool("pay", tenant="acme")
    await oncall.revoke_grant(grants[0], tenant="acme")
    await oncall.revoke_agent("b", tenant="acme")
    await oncall.revoke_person("c-user", tenant="acme")
    assert {(await make_payment(deployment, grant)).code for grant in grants} == {Code.GRANT_REVOKED}
    await oncall.suspend_tenant("acme")
    assert (await make_payment(deployment, await deployment.grant())).code is Code.TENANT_SUSPENDED
    with pytest.raises(NotFoundError):
        await oncall.disable_tool("pya")

    operator_records = [record for record in await deployment.chain() if "ref" not in record]
    assert all("actor" in record for record in operator_records)
    assert [
        record["type"]
        for record in operator_records
        if record["actor"] == {"credential": "oncall", "user": "dana"}
    ] == ["tool_disabled", "grant_revoked", "agent_revoked", "person_revoked", "tenant_suspended"]
    assert (await (await deployment.get_client(Auditor, "auditor")).verify()).ok


async def test_its_commands_work_and_show_no_content(deployment):
    await make_payment(deployment, await deployment.grant(tenant="globex"), "globex")
    outputs = {}
    for command in "tools disable pay --tenant globex", "status", "tenant list --json", "dead-letters":
        result = await run_command(deployment, *command.split())
        assert result.exit_code == 0, (result.output, result.exception)
        outputs[command] = result.output
    assert "tool pay is disabled for globex" in outputs["status"]
    assert not any(text in json.dumps(outputs) for text in ("secret-order", "policy_data"))


@pytest.mark.parametrize(
    "command", ["tools enable pay", "tenant resume acme", "keys list", "dead-letters --redeliver 0"]
)
async def test_no_other_command_accepts_it(deployment, command):
    assert isinstance((await run_command(deployment, *command.split())).exception, CredentialError)


@pytest.mark.parametrize(
    "request_fields",
    [
        {"kind": "resume_tenant", "tenant": "acme"},
        {"kind": "issue_grant", "tenant": "acme"},
        {"kind": "disable_tool", "tool": "pay", "disabled": False},
    ],
    ids=lambda fields: fields["kind"],
)
async def test_the_stage_refuses_any_other_signed_request(deployment, request_fields):
    with pytest.raises(ConfigError, match="cannot make this request"):
        await deployment.oncall._send_request({"v": 1, **request_fields})


async def test_a_retired_credential_cannot_connect(deployment):
    credential = await deployment.operator.issue_credential("oncall", name="eve", save=False)
    await deployment.operator.retire_credential(credential.id)

    async def is_refused():
        try:
            await (await OnCall(credential).open()).aclose()
        except CredentialError:
            return True

    await wait_until(is_refused)


async def test_it_names_the_stopped_stages_when_its_own_is_one_of_them(deploy):
    async with (
        deploy(REGISTRY, replicas=0) as deployment,
        OnCall(await deployment.operator.issue_credential("oncall", name="dana")) as oncall,
    ):
        with pytest.raises(UnavailableError, match=r"not running: grant, .*oncall"):
            await oncall.read_status()


@pytest.mark.parametrize("situation", ["retired", "expired"])
async def test_a_request_that_waited_for_the_stage_has_no_effect_if(situation):
    async with Sandbox(REGISTRY, ALLOW_ALL) as sandbox:
        await sandbox.stop_replicas()
        credential = await sandbox.operator.issue_credential("oncall", name="dana")
        async with OnCall(credential, sandbox.log) as oncall:
            request_task = asyncio.create_task(oncall.suspend_tenant("acme"))
            await wait_until(lambda: sandbox.log.get_partition(Partition("oncall-requests")).records)
            request_task.cancel()
        if situation == "retired":
            await sandbox.operator.retire_credential(credential.id)
        else:
            sandbox.log.advance_clock(oncall_protocol.REQUEST_LIFETIME * 1000 + 1000)
        await sandbox.start_replica()
        await wait_until(
            lambda: sandbox.read_records("dead-letters" if situation == "retired" else "oncall-responses")
        )
        assert not (await sandbox.operator.read_control()).suspended
