from dataclasses import replace

import pytest

from gateline.client.credentials import get_credential_path
from gateline.core import ids, tokens
from gateline.core.errors import ConfigError, GatelineError, NotFoundError, UnavailableError
from gateline.core.limits import MAX_GRANT_LENGTH
from gateline.stream.memory import MemoryWriter
from gateline.testing import Sandbox
from tests.wire.bank import RULES, decode_token_claims, generate_unique_name, registry

DENY_ALL = 'package gateline\n\ndecision := {"effect": "DENY"}\n'
SETTINGS = {
    "policy": {"require_context": ["desk"]},
    "tenant_defaults": {"caps": {"usd": {"max": "50", "per": "1h"}}, "approvers": ["dana"]},
}


@pytest.fixture
async def sandbox():
    async with Sandbox(registry, RULES, settings=SETTINGS) as sandbox:
        yield sandbox


async def get_payment_code(sandbox, tenant, amount=1, context=None):
    arguments, grant = (
        {"invoice": generate_unique_name(), "amount": amount},
        await sandbox.grant(tenant=tenant),
    )
    context = {"desk": "eu"} if context is None else context
    return (await (await sandbox.gateway(tenant)).call("pay", arguments, grant=grant, context=context)).code


async def list_approvers(sandbox, tenant):
    return next(
        entry["approvers"] for entry in await sandbox.operator.list_tenants() if entry["name"] == tenant
    )


async def test_a_new_tenant_inherits_the_defaults_and_setting_one_cap_keeps_the_others(sandbox):
    await sandbox.operator.create_tenant("initech", caps={"calls": {"max": "1", "per": "1h"}})
    assert await list_approvers(sandbox, "initech") == ["dana"]
    assert [await get_payment_code(sandbox, "initech", n) for n in (51, 1, 1)] == [
        "budget_exceeded",
        None,
        "budget_exceeded",
    ]


async def test_a_tenant_policy_inherits_the_deployments_other_policy_settings(sandbox, tmp_path):
    (tmp_path / "own.rego").write_text(DENY_ALL)
    await sandbox.operator.create_tenant("initech", policy={"path": str(tmp_path)})
    assert await get_payment_code(sandbox, "initech", context={}) == "policy_error"
    assert await get_payment_code(sandbox, "initech") == "policy_denied"


async def test_changing_one_policy_setting_keeps_the_tenant_policy_active(sandbox, tmp_path):
    (tmp_path / "own.rego").write_text(DENY_ALL)
    await sandbox.operator.create_tenant("initech", policy={"path": str(tmp_path)})
    await sandbox.operator.update_tenant("initech", policy={"timeout": "20s"})
    assert await get_payment_code(sandbox, "initech") == "policy_denied"
    await sandbox.operator.update_tenant("initech", policy={})
    assert await get_payment_code(sandbox, "initech") is None


async def test_a_misspelt_checked_read_in_the_tenant_defaults_is_refused(sandbox):
    policy = replace(sandbox.config.policy, check_reads=["whoareyou"])
    sandbox.config = replace(
        sandbox.config, tenant_defaults=replace(sandbox.config.tenant_defaults, policy=policy)
    )
    with pytest.raises(ConfigError, match="no tool 'whoareyou'"):
        await sandbox.apply_config()


async def test_a_tenant_that_overrides_one_policy_setting_inherits_later_rules(sandbox):
    await sandbox.operator.create_tenant("initech", policy={"require_context": []})
    assert await get_payment_code(sandbox, "initech", context={}) is None
    (sandbox.config.policy.path / "policy.rego").write_text(DENY_ALL)
    await sandbox.apply_config()
    assert await get_payment_code(sandbox, "initech", context={}) == "policy_denied"
    assert await sandbox.apply_config() == []


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Big.Co", {}, "not a valid tenant name"),
        ("initech", {"capz": {}}, "caps"),
        ("initech", {"policy": {"check_reads": ["whoareyou"]}}, "no tool 'whoareyou'"),
    ],
)
async def test_a_tenant_with_invalid_settings_is_not_created(sandbox, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        await sandbox.operator.create_tenant(name, **settings)
    assert [tenant["name"] for tenant in await sandbox.operator.list_tenants()] == ["acme", "globex"]


@pytest.mark.parametrize("committed", [True, False])
async def test_a_failed_write_results_in_one_usable_tenant_whether_or_not_it_committed(
    sandbox, monkeypatch, committed
):
    write = MemoryWriter.write_records

    async def fail_once(writer, records):
        if not any(partition.topic == "directory" for partition in records):
            return await write(writer, records)
        monkeypatch.undo()
        if committed:
            await write(writer, records)
        raise UnavailableError("the answer was lost")

    monkeypatch.setattr(MemoryWriter, "write_records", fail_once)
    harness = await sandbox.operator.create_tenant("initech")
    assert MemoryWriter.write_records is write
    assert [
        key.id
        for key in await sandbox.operator.list_keys()
        if (key.kind, key.tenant) == ("harness", "initech")
    ] == [harness.id]
    assert await get_payment_code(sandbox, "initech") is None


async def test_an_approver_removed_from_the_configuration_is_retired_even_after_a_rotation(sandbox):
    old_credential = sandbox.load_credential("approver", name="bob")
    await sandbox.operator.add_approver("acme", "bob")
    await sandbox.operator.retire_credential(old_credential.id)
    await sandbox.operator.add_approver("acme", "erin")
    sandbox.config = replace(
        sandbox.config, tenants={"acme": replace(sandbox.config.tenants["acme"], approvers=["alice"])}
    )
    await sandbox.apply_config()
    assert await list_approvers(sandbox, "acme") == ["alice", "erin"]
    assert not get_credential_path(sandbox.data_directory, "approver", "acme", "bob").exists()


async def test_an_approvers_public_key_must_be_valid_and_unique(sandbox):
    secret = tokens.generate_secret_key()
    await sandbox.operator.add_approver("acme", "erin", tokens.derive_public_key(secret))
    for invalid_key in ("", secret, tokens.derive_public_key(secret)):
        with pytest.raises(GatelineError, match="public key"):
            await sandbox.operator.add_approver("acme", "frank", invalid_key)
    assert await list_approvers(sandbox, "acme") == ["alice", "bob", "erin"]


async def test_a_grant_is_revoked_by_id_long_after_but_not_under_another_tenant(sandbox):
    token = await sandbox.grant()
    await sandbox.advance("30d")
    for token_or_id, tenant in (
        (token, "globex"),
        (decode_token_claims(token)["jti"], "globex"),
        (ids.generate_id(0), "acme"),
    ):
        with pytest.raises(NotFoundError):
            await sandbox.operator.revoke_grant(token_or_id, tenant=tenant)
    assert (await sandbox.call("whoami", grant=token)).ok
    await sandbox.operator.revoke_grant(decode_token_claims(token)["jti"], tenant="acme")
    assert (await sandbox.call("whoami", grant=token)).code == "grant_revoked"


@pytest.mark.parametrize(
    "invalid_options",
    [{"budget": {"usd": -1}}, {"budget": {"usd": "NaN"}}, {"ceiling": "ALL"}, {"ttl": 0}, {"agent": "a b"}],
)
async def test_a_grant_with_invalid_options_is_not_issued(sandbox, invalid_options):
    with pytest.raises(ConfigError):
        await sandbox.grant(**invalid_options)
    assert "grant_issued" not in {event["type"] for event in await sandbox.read_journal()}


def build_grant_options(capability_count, meter_count, name_length):
    return {
        "capabilities": ["bank:read", *(f"{n:0{name_length}}" for n in range(capability_count - 1))],
        "budget": {f"m{n:062}": 1 for n in range(meter_count)},
    }


@pytest.mark.parametrize(
    ("size", "expected_message"),
    [
        ((4097, 1, 10), "capabilities.* 4096 "),
        ((100_000, 1, 10), "capabilities.* 4096 "),
        ((1, 65, 10), "budget.* 64 "),
        ((1, 100_000, 10), "budget.* 64 "),
        ((4096, 1, 200), "token would be over 1 MiB"),
    ],
)
async def test_a_grant_over_a_limit_is_not_issued_and_the_error_has_the_limit(
    sandbox, size, expected_message
):
    with pytest.raises(ConfigError, match=expected_message):
        await sandbox.operator.issue_grant("acme", "bot", **build_grant_options(*size))
    assert "grant_issued" not in {event["type"] for event in await sandbox.read_journal()}


async def test_a_grant_just_within_every_limit_can_be_used(sandbox):
    token = await sandbox.operator.issue_grant("acme", "bot", **build_grant_options(4096, 64, 187))
    assert len(token) > 0.99 * MAX_GRANT_LENGTH
    assert (await sandbox.call("whoami", grant=token)).ok


async def test_a_corrupt_credential_file_does_not_prevent_saving_new_credentials(sandbox):
    get_credential_path(sandbox.data_directory, "auditor", "globex").write_text("{")
    sandbox.config = replace(
        sandbox.config, tenants=sandbox.config.tenants | {"initech": sandbox.config.tenants["acme"]}
    )
    await sandbox.apply_config()
    assert await get_payment_code(sandbox, "initech") is None
