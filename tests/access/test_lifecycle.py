"""Logins, rotation, revocation and quotas, on a running deployment."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from confluent_kafka import Producer

from gateline import Approver, Gateway, Operator
from gateline.client.approver import VerdictError
from gateline.core.errors import ConfigError, CredentialError
from tests.deployment import KafkaDeployment, wait_until
from tests.wire.bank import generate_unique_name, park_payment, registry

pytest_plugins = ["tests.wire.bank"]


@asynccontextmanager
async def run_under_load(make_call):
    """Call `make_call` repeatedly in two tasks. Yields a function that waits for four more results."""
    results, is_stopping = [], False

    async def repeat_calls():
        while not is_stopping:
            results.append(await make_call())

    async def wait_for_progress():
        target_count = len(results) + 4
        await wait_until(lambda: len(results) >= target_count or any(worker.done() for worker in workers))

    workers = [asyncio.create_task(repeat_calls()) for _ in range(2)]
    try:
        await wait_for_progress()
        yield wait_for_progress
        await wait_for_progress()
    finally:
        is_stopping = True
        await asyncio.gather(*workers)
    assert {result.status for result in results} == {"OK"}


class RotatingValue:
    """A value that can be replaced while in use. `replace_value` waits until earlier values are unused."""

    def __init__(self, value):
        self.value, self._in_use = value, []

    @asynccontextmanager
    async def use_value(self):
        self._in_use.append(value := self.value)
        try:
            yield value
        finally:
            self._in_use.remove(value)

    async def replace_value(self, value):
        self.value = value
        await wait_until(lambda: all(used is value for used in self._in_use))


async def test_a_wrong_credential_fails_at_connect(bank):
    harness = bank.load_credential("harness")
    right_login_wrong_secret = replace(harness, secret="wrong", kafka=harness.connection_settings)
    for invalid_credential in (
        replace(harness, secret="wrong"),
        replace(harness, tenant="globex"),
        right_login_wrong_secret,
    ):
        with pytest.raises(CredentialError, match="wrong or retired"):
            await Gateway(invalid_credential).open()


async def test_the_grant_key_rotates_under_load(bank):
    gateway, grant = await bank.gateway(), RotatingValue(await bank.grant())
    old_grant, old_keys = (
        grant.value,
        [key.id for key in await bank.operator.list_keys() if key.kind == "grant"],
    )

    async def call_tool():
        async with grant.use_value() as token:
            return await gateway.call("whoami", grant=token)

    async with run_under_load(call_tool) as wait_for_progress:
        await bank.operator.rotate_grant_key()
        await wait_for_progress()
        await grant.replace_value(await bank.grant())
        for key in old_keys:
            await bank.operator.retire_grant_key(key)
    assert (await gateway.call("whoami", grant=old_grant)).code == "grant_revoked"


async def test_a_harness_credential_rotates_under_load_and_the_old_one_is_rejected(bank):
    grant, old_credential = (
        await bank.grant(),
        await bank.operator.issue_credential("harness", "acme", save=False),
    )

    async def call_tool():
        async with gateway.use_value() as client:
            return await client.call("whoami", grant=grant)

    async with Gateway(old_credential) as old_client:
        gateway = RotatingValue(old_client)
        async with run_under_load(call_tool) as wait_for_progress:
            new_client = await Gateway(
                await bank.operator.issue_credential("harness", "acme", save=False)
            ).open()
            await wait_for_progress()
            await gateway.replace_value(new_client)
            await bank.operator.retire_credential(old_credential.id)
        await new_client.aclose()
        with pytest.raises(CredentialError):
            await old_client.call("whoami", grant=grant)
    with pytest.raises(CredentialError, match="retired"):
        await Gateway(old_credential).open()


async def test_an_approver_key_rotates_under_load_and_the_old_one_signs_nothing(bank):
    name, gateway, grant = generate_unique_name(), await bank.gateway(), await bank.grant()
    old_credential = await bank.operator.add_approver("acme", name)

    async def park_and_approve():
        parked = await park_payment(bank, grant=grant)
        async with approver.use_value() as client:
            await client.approve(parked.id)
            return await gateway.wait(parked.id, timeout=60)

    async with Approver(old_credential) as old_client:
        approver = RotatingValue(old_client)
        async with run_under_load(park_and_approve):
            new_client = await Approver(await bank.operator.add_approver("acme", name)).open()
            await approver.replace_value(new_client)
            await bank.operator.retire_credential(old_credential.id)
    await new_client.aclose()
    async with Approver(replace(new_client.credential, key=old_credential.key)) as stale_approver:
        with pytest.raises(VerdictError, match="not signed by a current approver"):
            await stale_approver.approve((await park_payment(bank)).id)


async def test_a_proposal_published_after_revoke_has_returned_is_refused(bank):
    gateway, background_grant = await bank.gateway(), await bank.grant()
    async with run_under_load(lambda: gateway.call("whoami", grant=background_grant)):
        for _ in range(5):
            grant = await bank.grant()
            assert (await gateway.call("whoami", grant=grant)).ok
            await bank.operator.revoke_grant(grant, tenant="acme")
            refused = await gateway.call("whoami", grant=grant)
            assert refused.code == "grant_revoked"
    assert [event["gate"] for event in await bank.read_journal(refused.id)] == ["grant"]


async def test_revoking_an_agent_ends_its_grants_so_far_in_that_tenant_parked_calls_included(bank):
    agent, acme, globex = generate_unique_name(), await bank.gateway(), await bank.gateway("globex")
    earlier_grants = [await bank.grant(agent=agent) for _ in range(2)]
    other_tenant_grant, other_agent_grant = await bank.grant(agent=agent, tenant="globex"), await bank.grant()
    parked = await park_payment(bank, grant=earlier_grants[0])
    await bank.operator.revoke_agent(agent, tenant="acme")
    grants = [*earlier_grants, other_agent_grant, await bank.grant(agent=agent)]
    assert [(await acme.call("whoami", grant=g)).code for g in grants] == [*["grant_revoked"] * 2, None, None]
    assert (await globex.call("whoami", grant=other_tenant_grant)).ok
    assert (await acme.wait(parked.id, timeout=60)).code == "grant_revoked"


async def test_a_suspended_tenant_starts_nothing_even_with_approval_and_others_go_on(bank):
    globex, grant = await bank.gateway("globex"), await bank.grant(tenant="globex")
    parked = await park_payment(bank, tenant="globex")
    await bank.operator.suspend_tenant("globex")
    try:
        assert (await globex.call("whoami", grant=grant)).code == "tenant_suspended"
        await (await bank.approver(tenant="globex")).approve(parked.id)
        assert (await globex.wait(parked.id, timeout=60)).code == "tenant_suspended"
        assert (await (await bank.gateway()).call("whoami", grant=await bank.grant())).ok
    finally:
        await bank.operator.resume_tenant("globex")
    assert (await globex.call("whoami", grant=grant)).ok


async def test_of_two_operators_creating_one_tenant_at_once_exactly_one_does(bank):
    name, login = generate_unique_name("t"), bank.operator.credential
    async with Operator(login, None) as old_client, Operator(login, None) as second:
        outcomes = await asyncio.gather(
            old_client.create_tenant(name), second.create_tenant(name), return_exceptions=True
        )
    (refusal,) = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert isinstance(refusal, ConfigError)
    assert "exists already" in str(refusal)
    outcomes.remove(refusal)
    assert [key.kind for key in await bank.operator.list_keys() if key.tenant == name] == [
        "auditor",
        "harness",
    ]
    async with Gateway(outcomes[0]) as gateway:
        assert (await gateway.call("whoami", grant=await bank.grant(tenant=name))).ok
    assert [record["type"] for record in await bank.chain(name)].count("tenant_created") == 1


def measure_throttle_seconds(login):
    """Produce 200 kB as `login`, and return the broker's throttle time in seconds."""
    throttles, failures = [0.0], []
    producer = Producer(
        {
            "bootstrap.servers": login.bootstrap,
            "security.protocol": login.security_protocol,
            "sasl.mechanism": login.sasl_mechanism,
            "sasl.username": login.username,
            "sasl.password": login.password,
            "throttle_cb": lambda event: throttles.append(event.throttle_time),
        }
    )
    producer.produce(
        login.prefix + "proposals", bytes(200_000), on_delivery=lambda error, _: failures.append(error)
    )
    producer.flush(60)
    producer.poll(0)
    assert failures == [None]
    return max(throttles)


async def test_a_flooding_tenant_is_throttled_while_another_is_served(bank):
    throttled_credential = await bank.operator.create_tenant(generate_unique_name("t"), quota=1024)
    assert await asyncio.to_thread(measure_throttle_seconds, throttled_credential.connection_settings) > 60
    assert (
        await asyncio.to_thread(measure_throttle_seconds, bank.load_credential("harness").connection_settings)
        == 0
    )
    assert (await (await bank.gateway()).call("whoami", grant=await bank.grant())).ok


async def test_apply_changes_nothing_the_second_time_and_a_dry_run_never(kafka, opa, tmp_path):
    deployment = KafkaDeployment(tmp_path, kafka, opa, registry, settings={"tenants": {"acme": {}}})
    catalogs = {"desk": await deployment.toolsets["desk"].load_catalog()}

    async def take_snapshot():
        counts = [len(await deployment.read_records(topic)) for topic in ("control", "journal", "directory")]
        return counts, {path: path.read_bytes() for path in deployment.data_directory.rglob("*.json")}

    async with deployment.create_operator() as operator:
        deployment.operator = operator
        planned_changes = await operator.apply(deployment.config, catalogs, dry_run=True)
        assert "tenant acme: create" in planned_changes
        assert await operator.log.fetch_partition_count("control") == 0
        assert [path.name for path in deployment.data_directory.rglob("*.json")] == ["operator.json"]
        assert len(await operator.apply(deployment.config, catalogs)) == len(planned_changes)

        before = await take_snapshot()
        assert await operator.apply(deployment.config, catalogs) == []
        two_tenant_config = replace(
            deployment.config, tenants=dict.fromkeys(("acme", "globex"), deployment.config.tenants["acme"])
        )
        assert "tenant globex: create" in await operator.apply(two_tenant_config, catalogs, dry_run=True)
        assert await take_snapshot() == before
        assert await operator.log.fetch_partition_count("results.globex") == 0
