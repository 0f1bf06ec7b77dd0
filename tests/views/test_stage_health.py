from contextlib import aclosing

from gateline import SideEffect, ToolRegistry, tool
from gateline.oncall.status import read_status
from gateline.stream.kafka.health import measure_stage_health
from tests.deployment import wait_until


@tool(capability="read", side_effect=SideEffect.READ)
def read_value() -> int:
    """Return 1."""
    return 1


async def test_the_views_and_status_name_the_same_stopped_and_slow_stages(deploy, monkeypatch):
    async with deploy(ToolRegistry([read_value]), replicas=0) as deployment:
        await deployment.start_replica("indexer", "audit")
        log = deployment.create_log(deployment.load_credential("stage", name="views"))

        async def measure_stages():
            stages = {stage["name"]: stage for stage in await measure_stage_health(log, ["desk"])}
            return stages["indexer"]["members"] and stages

        async with aclosing(log):
            stages, status = await wait_until(measure_stages), await read_status(deployment.operator)
            assert {name for name, stage in stages.items() if stage["members"]} == {"indexer", "audit"}
            assert stages["executor.desk"]["state"] == "stopped"
            assert all(stage["state"] == stages[stage["name"]]["state"] for stage in status["stages"])
            assert (status["indexer"], status["views"]) == (1, 0)

            await (await deployment.gateway()).call("read_value", grant=await deployment.grant(), timeout=0)
            (proposal,) = await wait_until(lambda: deployment.read_records("proposals"))
            monkeypatch.setattr(log, "get_time_ms", lambda: proposal.timestamp + 60_000)
            grant_stage = (await measure_stages())["grant"]
            assert (grant_stage["state"], grant_stage["lag"]) == ("stopped", 1)
            assert 59.8 <= grant_stage["lag_seconds"] <= 60

            async def count_one_member(*_):
                return 1

            monkeypatch.setattr("gateline.stream.kafka.groups.GroupInspector.count_members", count_one_member)
            stages = await measure_stages()
            assert (stages["grant"]["state"], stages["policy"]["state"]) == ("slow", "running")
