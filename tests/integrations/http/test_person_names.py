"""The HTTP API gives people's names until they are erased."""

import json

from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, connect_auditor, export_lines
from tests.auditor.test_pseudonyms import NAME, SETTINGS, get_pseudonym, list_names, pay, pay_with_approvals
from tests.integrations.console.support import publish_view
from tests.integrations.http.test_search import open_api


async def test_an_erasure_of_a_person_removes_the_name_from_every_interface():
    async with Sandbox(Bank().registry, RULES, settings=SETTINGS) as sandbox, open_api(sandbox) as api:
        operator, pseudonym = sandbox.operator, await get_pseudonym(sandbox)
        await pay(sandbox, "A", person="yusuf")
        await sandbox.grant(on_behalf_of=NAME.upper())
        await operator.revoke_person(NAME, tenant="acme")
        await operator.reinstate_person(NAME, tenant="acme")
        await (await sandbox.issuer("payer")).issue_grant("planner", on_behalf_of=NAME)
        await pay_with_approvals(sandbox, "B", 800)
        paid = await pay(sandbox, "C", 100)
        auditor = await connect_auditor(sandbox)
        await publish_view(sandbox, {}, check_alerts=True)

        async def read_interfaces():
            texts = [
                json.dumps(await api.get_json(path))
                for path in ("audit/calls", "audit/records", "view", "alerts")
            ]
            texts += [str(await auditor.show(paid.id)), str(await operator.list_grants("acme"))]
            texts += [str([change async for change in auditor.read_changes()])]
            texts += [
                str(await export_lines(auditor, payloads=True, format=name)) for name in ("csv", "jsonl")
            ]
            return ["zelda" in text.lower() for text in texts]

        assert all(await read_interfaces())
        assert b"Zelda" not in b"".join(record.value for record in await sandbox.read_records("views.acme"))
        await auditor.erase(operator, on_behalf_of=NAME.lower())
        assert not any(await read_interfaces())
        assert await list_names(auditor) == [pseudonym, pseudonym, "yusuf"]
        assert (await api.get_json("audit/records", q="zelda"))["records"] == []
        assert not (await auditor.verify()).findings
        assert (await pay(sandbox, "D", 101)).code == "budget_exceeded"
