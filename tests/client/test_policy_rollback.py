"""Policy history, rollback, and the `apply` that follows a rollback."""

import asyncio
from dataclasses import replace

import orjson
import pytest

from gateline import ToolRegistry, tool
from gateline.config import parse_config
from gateline.core.errors import ConfigError, NotFoundError
from gateline.testing import Sandbox
from tests.auditor.bank import connect_auditor

RULES = """package gateline

decision := {"effect": "ALLOW"} if input.action.arguments.amount <= data.limit

else := {"effect": "REQUIRE_APPROVAL"} if input.context.park

else := {"effect": "DENY"}
"""


@tool(capability="pay", side_effect="WRITE", idempotency_key=["number"])
def pay(number: int, amount: int) -> int:
    return number


class PolicyProject(Sandbox):
    def __init__(self, directory, **settings):
        self.directory, self._call_count = directory, 0
        self.write_policy(100)
        super().__init__(ToolRegistry([pay]), directory / "policy", settings=settings)

    def write_policy(self, limit, name="policy"):
        (self.directory / name).mkdir(exist_ok=True)
        (self.directory / name / "rules.rego").write_text(RULES)
        (self.directory / name / "data.json").write_text(f'{{"limit": {limit}}}')
        return str(self.directory / name)

    async def apply_config(self, **tables):
        policy = {"path": str(self.directory / "policy")} | tables.get("policy", {})
        parsed = parse_config(tables | {"policy": policy}, self.directory)
        self.config = replace(self.config, **{name: getattr(parsed, name) for name in tables})
        catalogs = {name: await toolset.load_catalog() for name, toolset in self.toolsets.items()}
        return await self.operator.apply(self.config, catalogs)

    async def get_hashes(self):
        return {tenant["name"]: tenant["policy"] for tenant in await self.operator.list_tenants()}

    async def call_pay(self, amount, **options):
        self._call_count += 1
        return await self.call("pay", {"number": self._call_count, "amount": amount}, **options)


async def test_rollback_restores_data_and_settings_and_loses_no_running_or_parked_call(tmp_path, monkeypatch):
    async with PolicyProject(tmp_path) as project:
        good = (await project.get_hashes())["acme"]
        project.write_policy(10)
        monkeypatch.setenv("GATELINE_ACTOR", "ci:run-7")
        await project.apply_config(policy={"require_context": ["park"]})
        parked = await project.call_pay(50, context={"park": True})
        assert parked.status == "APPROVAL_REQUIRED"

        monkeypatch.setenv("GATELINE_ACTOR", "Zoë")
        calls = asyncio.gather(*(project.call_pay(5, context={"park": False}) for _ in range(50)))
        lines = await project.operator.roll_back_policy(good[:6].upper())
        assert all(result.ok for result in await calls)
        assert 'policy: require_context: ["park"] -> (unset)' in lines
        assert any(line.startswith("policy: files.data.json: ") for line in lines)
        assert (await project.call_pay(50)).ok
        await project.approve(parked)
        assert (await project.wait(parked)).ok

        rollback, bad, first = await project.operator.list_policy_history()
        assert (rollback.hash, rollback.action, rollback.is_current) == (good, "rollback", True)
        assert (rollback.actor["user"], bad.actor["user"]) == ("Zoë", "ci:run-7")
        assert (bad.is_rolled_back, first.is_rolled_back, first.hash) == (True, False, good)
        auditor = await connect_auditor(project)
        records = [orjson.loads(line) async for line in auditor.export()]
        assert [record["actor"]["user"] for record in records if record.get("rollback")] == ["Zoë"]
        assert (await auditor.verify()).ok
        assert (await auditor.replay()).ok


async def test_apply_skips_a_rolled_back_policy_until_it_is_reinstated(tmp_path):
    tenants = {"acme": {}, "globex": {"policy": {"timeout": 9}}}
    async with PolicyProject(tmp_path, tenants=tenants) as project:
        good = (await project.get_hashes())["acme"]
        project.write_policy(10)
        await project.apply_config()
        await project.operator.create_tenant("runtime", policy={"timeout": 8})
        bad = (await project.get_hashes())["acme"]
        await project.operator.roll_back_policy(good)
        assert set((await project.get_hashes()).values()) == {good}

        tenants |= {"acme": {"quota": 4096}, "initech": {"policy": {"timeout": 7}}}
        lines = await project.apply_config(tenants=tenants)
        (warning,) = (line for line in lines if line.startswith("warning: "))
        assert f"`gateline policy rollback {bad[:12]}`" in warning
        assert any(line.startswith("tenant acme: quota: ") for line in lines)
        assert set((await project.get_hashes()).values()) == {good}
        assert (await project.operator.read_control()).get_policy("globex")["timeout"] == 9

        project.write_policy(20)
        assert not any(line.startswith("warning: ") for line in await project.apply_config())
        (fixed,) = set((await project.get_hashes()).values())
        project.write_policy(10)  # An outdated working copy.
        await project.apply_config()
        assert set((await project.get_hashes()).values()) == {fixed} != {good}

        await project.operator.roll_back_policy(bad)
        assert await project.apply_config() == []
        assert set((await project.get_hashes()).values()) == {bad}


async def test_rollback_for_one_tenant_lasts_until_the_shared_policy_is_edited(tmp_path):
    async with PolicyProject(tmp_path) as project:
        good = (await project.get_hashes())["acme"]
        project.write_policy(10)
        await project.apply_config()
        bad = (await project.get_hashes())["acme"]
        await project.operator.roll_back_policy(good, tenant="acme")
        (warning,) = await project.apply_config()
        assert "--tenant acme" in warning
        assert await project.get_hashes() == {"acme": good, "globex": bad}
        history = await project.operator.list_policy_history("acme")
        assert [(revision.hash, revision.is_rolled_back) for revision in history] == [
            (good, False),
            (bad, True),
            (good, False),
        ]
        assert [revision.hash for revision in await project.operator.list_policy_history("globex")] == [
            bad,
            good,
        ]

        project.write_policy(20)
        await project.apply_config()
        assert len(set((await project.get_hashes()).values()) - {good, bad}) == 1


async def test_tenants_own_policies_roll_back_separately_from_the_deployments(tmp_path):
    async with PolicyProject(tmp_path) as project:
        operator, path = project.operator, project.write_policy(1, "own")
        await project.apply_config(tenants={"acme": {"policy": {"path": path}}, "globex": {}})
        await operator.create_tenant("runtime", policy={"path": path})
        before = await project.get_hashes()
        project.write_policy(2, "own")
        await project.apply_config()
        await operator.update_tenant("runtime", policy={"path": path})

        with pytest.raises(NotFoundError, match="only in that of --tenant acme, --tenant runtime"):
            await operator.roll_back_policy(before["acme"])
        with pytest.raises(NotFoundError, match="not in the history of tenant globex"):
            await operator.roll_back_policy(before["acme"], tenant="globex")
        for tenant in ("acme", "runtime"):
            await operator.roll_back_policy(before["acme"], tenant=tenant)
        assert await operator.update_tenant("runtime", quota=4096) == []
        assert len(await operator.update_tenant("runtime", policy={"path": path})) == 1
        await project.apply_config()
        assert await project.get_hashes() == before


async def test_default_policy_of_tenants_rolls_back_for_all_that_inherit_it(tmp_path):
    async with PolicyProject(tmp_path) as project:
        defaults = {"policy": {"path": project.write_policy(1, "defaults")}}
        await project.apply_config(tenant_defaults=defaults, tenants={"acme": {}, "globex": {}})
        await project.operator.create_tenant("runtime")
        before = await project.get_hashes()
        project.write_policy(2, "defaults")
        await project.apply_config()
        await project.operator.roll_back_policy(before["acme"])
        assert len(await project.apply_config()) == 1
        assert await project.get_hashes() == before


async def test_policy_that_precedes_the_history_can_be_restored(tmp_path):
    async with PolicyProject(tmp_path) as project:
        operator, good = project.operator, (await project.get_hashes())["acme"]
        project.write_policy(10)
        await project.apply_config()
        await operator.commit_change(
            lambda change: [change.put_entry("policy_history", index, None) for index in "01"]
        )
        (current,) = await operator.list_policy_history()
        assert (current.time, current.actor, current.is_current) == (None, None, True)
        await operator.roll_back_policy(good)
        assert [revision.hash for revision in await operator.list_policy_history()] == [good, current.hash]


async def test_invalid_rollbacks_change_nothing(tmp_path):
    async with PolicyProject(tmp_path) as project:
        operator, current = project.operator, (await project.get_hashes())["acme"]
        for text in ("", "abc", "HEAD~1"):
            with pytest.raises(ConfigError, match="4 to 64 hexadecimal digits"):
                await operator.roll_back_policy(text)
        with pytest.raises(NotFoundError, match="gateline policy history"):
            await operator.roll_back_policy("0" * 20)
        with pytest.raises(NotFoundError, match="no tenant 'nobody'"):
            await operator.roll_back_policy(current, tenant="nobody")
        assert await operator.roll_back_policy(current) == []
        assert len(await operator.list_policy_history()) == 1


async def test_apply_and_the_chain_show_the_lines_of_a_rule_that_changed():
    rules = 'package gateline\n\n# Refunds.\ndecision := {"effect": "ALLOW"} if input.context.amount <= 100\n'
    async with Sandbox(ToolRegistry([]), rules) as sandbox:
        edited_rules = rules.replace("100", "50").replace("# Refunds.\n", "")
        (sandbox.data_directory / "policy/policy.rego").write_text(edited_rules + "\nlimit := 5\n")
        lines = await sandbox.apply_config()
        assert 'policy: policy.rego line 5: (unset) -> "limit := 5"' in lines
        *_, record = [record for record in await sandbox.chain() if record["type"] == "policy_changed"]
        assert any("<= 100" in (change["old"] or "") for change in record["changes"])
        assert any("<= 50" in (change["new"] or "") for change in record["changes"])
