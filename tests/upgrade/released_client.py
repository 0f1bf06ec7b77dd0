"""Runs one command with the released client library: `released_client.py COMMAND [ARGUMENT...]`."""

import asyncio
import sys

from gateline import Auditor, Gateway, Operator


async def issue_grant():
    async with Operator.connect() as operator:
        return await operator.issue_grant("acme", "bot", profile="clerk")


async def revoke_grant(grant):
    async with Operator.connect() as operator:
        return await operator.revoke_grant(grant, tenant="acme")


async def propose_transfer(grant, name):
    async with Gateway.connect("acme") as gateway:
        return (await gateway.call("send_transfer", {"name": name}, grant=grant, timeout=0)).id


async def list_audit_faults():
    async with Auditor.connect("acme") as auditor:
        return " ".join(sorted({finding.fault for finding in (await auditor.verify()).findings}))


if __name__ == "__main__":
    print(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:])))
