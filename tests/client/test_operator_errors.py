"""Misspelt names, missing files, interrupted commands and unavailable servers."""

from dataclasses import replace

import pytest

from gateline.client.credentials import get_credential_path
from gateline.client.operator import Operator, PartialApplyError
from gateline.config import parse_config
from gateline.core.catalog import Catalog
from gateline.core.errors import ConfigError, CredentialError, NotFoundError
from gateline.runtime.catalogs import read_catalogs
from gateline.stream.memory import MemoryWriter
from tests.client.editable_project import EditableProject
from tests.client.test_data_loss import HOURLY_CAP, create_tenants, define_payment, pay_invoice


class ProcessKilled(BaseException):
    pass


@pytest.fixture
async def project():
    async with EditableProject(define_payment(), **create_tenants()) as sandbox:
        yield sandbox


async def test_revoking_an_agent_that_never_had_a_grant_fails(project):
    await project.operator.create_tenant("initech")
    await project.grant(agent="bot")
    for agent, tenant in [("bto", "acme"), ("Bot", "acme"), ("bot", "initech")]:
        with pytest.raises(NotFoundError, match=f"no grant was ever issued to agent '{agent}'"):
            await project.operator.revoke_agent(agent, tenant=tenant)
    await project.operator.revoke_agent("bot", tenant="acme")


@pytest.mark.parametrize(
    "settings",
    [
        create_tenants(USD=HOURLY_CAP),
        create_tenants(uds=HOURLY_CAP),
        create_tenants(usd=HOURLY_CAP, Usd=HOURLY_CAP),
        {"tenant_defaults": {"caps": {"usds": HOURLY_CAP}}},
        {"profiles": {"clerk": {"capabilities": ["pay"], "budget": {"USD": 5}}}},
    ],
)
async def test_apply_refuses_a_meter_that_nearly_matches_a_charged_one(project, settings):
    with pytest.raises(ConfigError, match="does not limit 'usd'"):
        await project.apply_settings(settings)


async def test_apply_names_any_other_unused_meter(project):
    await project.apply_settings(create_tenants(tokens=HOURLY_CAP, usd=HOURLY_CAP, calls=HOURLY_CAP))
    (warning,) = await project.apply_config()
    assert warning.startswith("warning: tenants.acme.caps: no tool has a cost on meter 'tokens'")


async def test_a_misspelt_meter_is_refused_at_run_time_too(project):
    with pytest.raises(ConfigError, match="does not limit 'usd'"):
        await project.operator.create_tenant("initech", caps={"USD": HOURLY_CAP})
    with pytest.raises(ConfigError, match="does not limit 'usd'"):
        await project.operator.update_tenant("acme", caps={"USD": HOURLY_CAP})
    with pytest.raises(ConfigError, match="does not limit 'calls'"):
        await project.grant(budget={"Calls": 3})

    await project.operator.create_tenant("initech", caps={"EUR": HOURLY_CAP})
    with pytest.raises(ConfigError, match="tenant initech's caps: meter 'EUR' does not limit 'eur'"):
        await project.deploy_tools(define_payment(cost={"eur": "amount"}))


async def test_a_checkout_without_credentials_adds_no_key_and_issues_no_credential(project, tmp_path):
    kafka = project.operator.credential.kafka
    config, keys = replace(project.config, kafka=kafka), await project.operator.list_keys()
    catalogs = {"desk": await project.toolsets["desk"].load_catalog()}
    with_new_tenant = replace(config, tenants=config.tenants | {"initech": config.tenants["acme"]})
    async with Operator.load_or_create(tmp_path, kafka, log=project.log, admin=project.log) as operator:
        assert await operator.apply(config, catalogs) == []
        with pytest.raises(CredentialError, match=r"harness of initech.*operator\.json is missing"):
            await operator.apply(with_new_tenant, catalogs)
        assert await project.operator.list_keys() == keys

        await operator.rotate_grant_key()
        assert "tenant initech: create" in await operator.apply(with_new_tenant, catalogs)


@pytest.mark.parametrize("is_committed", [True, False])
async def test_the_next_apply_completes_one_that_was_killed(project, monkeypatch, is_committed):
    await project.apply_settings({"tenants": {"acme": {"approvers": ["alice"]}}})
    retired_login = f"approver.acme.{project.load_credential('approver', name='alice').id}"
    await project.wait_until_idle()
    await project.stop_replicas()
    write, logins = MemoryWriter.write_records, {retired_login}

    async def ensure_principals(principals, dry_run):
        logins.update(principal.name for principal in principals if principal.password)
        return []

    async def remove_principals(names):
        logins.difference_update(names)
        return []

    monkeypatch.setattr(project.log, "ensure_principals", ensure_principals)
    monkeypatch.setattr(project.log, "remove_principals", remove_principals)

    async def write_and_crash(writer, records):
        if is_committed:
            await write(writer, records)
        raise ProcessKilled

    with monkeypatch.context() as patch, pytest.raises(ProcessKilled):
        patch.setattr(MemoryWriter, "write_records", write_and_crash)
        await project.apply_settings({"tenants": {"acme": {}, "initech": {}}})
    assert await project.apply_config()
    assert await project.apply_config() == []

    await project.start_replica()
    gateway, grant = await project.gateway("initech"), await project.grant(tenant="initech")
    assert (await gateway.call("send_payment", {"invoice": "1", "amount": 1}, grant=grant)).ok
    assert not get_credential_path(project.data_directory, "approver", "acme", "alice").exists()
    assert retired_login not in logins
    assert sum(name.startswith("harness.initech.") for name in logins) == 1
    assert not list((project.data_directory / "pending-changes").iterdir())


async def test_an_unavailable_toolset_keeps_its_tools_and_the_rest_is_applied(project):
    project.config = replace(
        project.config, policy=replace(project.config.policy, check_reads=["send_payment"])
    )
    tenants = parse_config(create_tenants(usd=HOURLY_CAP), project.config.root).tenants
    catalogs = {"desk": Catalog([], unavailable_cause="connection refused")}
    with pytest.raises(PartialApplyError, match=r"toolset desk is unavailable.*connection refused") as raised:
        await project.operator.apply(replace(project.config, tenants=tenants), catalogs)
    assert any(line.startswith("tenant acme: ") for line in raised.value.lines)
    assert [(await pay_invoice(project, invoice)).code for invoice in "12"] == [None, "budget_exceeded"]


async def test_an_mcp_server_that_does_not_start_makes_only_its_toolset_unavailable(project, tmp_path):
    config = parse_config({"tools": {"desk": {"mcp": {"command": ["false"]}}}}, tmp_path)
    catalogs = await read_catalogs(config, allow_unavailable=True)
    assert "did not start" in catalogs["desk"].unavailable_cause
    with pytest.raises(PartialApplyError, match="did not start"):
        await project.operator.apply(replace(project.config, tools=config.tools))
    assert list((await project.operator.read_control()).tools) == ["send_payment"]


async def test_apply_warns_of_a_role_holder_who_is_not_an_approver():
    async with EditableProject() as project:
        tenant = {"approvers": ["alice"], "roles": {"finance": ["Alice", "alcie"]}}
        lines = await project.apply_settings({"tenants": {"acme": tenant}})
    (warning,) = [line for line in lines if line.startswith("warning") and "role" in line]
    assert "alcie holds the role finance but is not an approver" in warning
