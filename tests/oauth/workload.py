"""Writes every message, event and state entry of upstream OAuth, for the test of the schemas."""

import sys

import pytest

from gateline import Auditor
from tests.oauth.servers import serve_authorization_server
from tests.oauth.support import ENVIRONMENT, SignedInPerson, build_shop_table, build_tables, create_sandbox


async def run_oauth_workload(root):
    """Return the log of a deployment whose only tenant is umbrella."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("SHOP_SECRET", ENVIRONMENT["SHOP_SECRET"])
        async with serve_authorization_server() as server:
            tables = build_tables({"shop": {"openapi": build_shop_table(root, server)}})
            async with await create_sandbox(root, tables | {"tenants": {"umbrella": {}}}) as sandbox:
                ann = await SignedInPerson.sign_in(sandbox, "ann")
                for arguments in (("refund", "large"), ("refund", "A1")):
                    await ann.call_tool(*arguments)
                assert await (await ann.connect_upstream()).fetch_account() == "ann@shop"
                await (await sandbox.get_client(Auditor, "auditor")).erase(
                    sandbox.operator, on_behalf_of="ann"
                )
                await sandbox.wait_until_idle()
                return sandbox.log
