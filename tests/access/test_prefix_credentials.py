"""A harness's credential for a prefix of tenants, on real Kafka."""

import asyncio

import psutil
import pytest

from gateline import CredentialError, Gateway
from gateline.core import signing
from gateline.stream.log import Partition
from tests.deployment import wait_until
from tests.wire.bank import registry

TENANTS = ["shop-1", "shop-2", "shop-3"]


@pytest.fixture(scope="module")
async def deployment(deploy):
    tenants = {name: {"approvers": ["alice"]} for name in ("other", *TENANTS[:2])}
    async with deploy(registry, settings={"tenants": tenants}) as deployment:
        credential = await deployment.operator.issue_credential("harness", prefix="shop-", save=False)
        await deployment.operator.create_tenant(TENANTS[2])
        async with Gateway(credential) as deployment.prefix_gateway:
            yield deployment


async def test_present_and_future_tenants_are_served_apart_on_the_same_connections(deployment):
    grants = {tenant: await deployment.grant(tenant=tenant) for tenant in TENANTS}

    async def call_tool(tenant, grant_tenant=None):
        gateway = deployment.prefix_gateway.select_tenant(tenant)
        return await gateway.call("whoami", grant=grants[grant_tenant or tenant])

    def list_connections():
        return {connection.laddr for connection in psutil.Process().net_connections()}

    first_result = await call_tool(TENANTS[0])
    connections = list_connections()
    results = await asyncio.gather(*(call_tool(tenant) for tenant in TENANTS * 20))
    assert len(list_connections() - connections) < len(TENANTS) - 1
    assert [result.output.unwrap_untrusted()["tenant"] for result in results] == TENANTS * 20
    assert (await call_tool(TENANTS[1], TENANTS[0])).code == "tenant_mismatch"
    other_gateway = deployment.prefix_gateway.select_tenant(TENANTS[1])
    assert (await other_gateway.wait(first_result.id, timeout=0)).status == "PENDING"


async def test_a_tenant_outside_the_prefix_is_refused_by_the_client_and_by_the_gate(deployment):
    gateway = deployment.prefix_gateway
    with pytest.raises(CredentialError, match="covers 'shop-\\*'"):
        gateway.select_tenant("other")
    modified_gateway = gateway.select_tenant("shop-4")
    modified_gateway._selected_tenant = "shop-1"
    modified_gateway._requests = Partition("proposals")
    await modified_gateway._open_dispatcher()
    signing_key = signing.derive_signing_key(gateway.credential.secret)
    modified_gateway._signing_key = signing.derive_tenant_key(signing_key, b"other")
    modified_gateway._headers[-1] = signing.TENANT_HEADER, b"other"
    await modified_gateway.call("whoami", grant=await deployment.grant(tenant="other"), timeout=0)
    await wait_until(lambda: deployment.read_records("dead-letters"))
    (dead_letter,) = await deployment.read_records("dead-letters")
    assert b"no tenant of the credential" in dead_letter.value
