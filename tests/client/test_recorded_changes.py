"""What `apply` lists, and the author and differences that the chain records."""

import csv
import getpass

import orjson
import pytest

from gateline import tool
from gateline.core.differences import MAX_VALUE_LENGTH, find_differences, format_difference
from gateline.core.errors import ConfigError
from tests.auditor.bank import connect_auditor
from tests.client.editable_project import EditableProject


def create_tool(name="pay", timeout=30):
    @tool(
        name=name,
        capability="pay",
        side_effect="WRITE",
        idempotency_key=["amount"],
        cost={"usd": "amount"},
        timeout=timeout,
    )
    def pay(amount: int) -> None: ...

    return pay


def create_tenants(limit, approvers):
    return {"acme": {"approvers": approvers, "caps": {"usd": {"max": limit, "per": "1h"}}}, "globex": {}}


async def read_records(project, tenant="acme"):
    await project.wait_until_idle()
    return [orjson.loads(line) async for line in (await connect_auditor(project, tenant)).export()]


async def test_dry_run_apply_and_the_chain_list_the_same_old_and_new_values():
    async with EditableProject(create_tool(), tenants=create_tenants(900, ["alice"])) as project:
        record_count = len(await read_records(project))
        tools = create_tool(timeout=2.5), create_tool("refund")
        await project.deploy_tools(*tools, dry_run=True)
        settings = {"tenants": create_tenants(500, ["alice", "carol"])}
        planned = await project.apply_settings(settings, dry_run=True)
        assert len(await read_records(project)) == record_count
        assert await project.apply_config() == planned
        differences = [
            "tenant acme: caps.usd.max: 900 -> 500",
            "tool pay: timeout: 30 -> 2.5",
            "tool refund: add (WRITE, capability pay)",
            'tenant acme: approvers: ["alice"] -> ["alice", "carol"]',
        ]
        assert sorted(planned) == sorted([*differences, "issue a credential to approver carol of acme"])
        records = (await read_records(project))[record_count:]
        assert [
            format_difference(change) for record in records for change in record.get("changes", ())
        ] == differences
        assert "caps.usd" not in str(await read_records(project, "globex"))
        assert (await (await connect_auditor(project)).verify()).ok


async def test_every_operator_record_names_its_author(monkeypatch):
    monkeypatch.delenv("GATELINE_ACTOR", raising=False)
    async with EditableProject(create_tool()) as project:
        operator, result = project.operator, await project.call("pay", {"amount": 1})
        await project.wait_until_idle()
        await (await connect_auditor(project)).erase(operator, calls=result.id)
        await operator.revoke_grant(await project.grant(), tenant="acme")
        await operator.remove_approver("acme", "bob")
        await operator.rotate_grant_key()
        monkeypatch.setenv("GATELINE_ACTOR", "=ci")
        await operator.suspend_tenant("acme")
        *records, suspension = (record for record in await read_records(project) if "ref" not in record)
        assert {"erased", "grant_revoked", "approver_removed"} < {record["type"] for record in records}
        assert all(
            record["actor"] == {"credential": "operator", "user": getpass.getuser()} for record in records
        )
        assert suspension["actor"]["user"] == "=ci"
        lines = [line.decode() async for line in (await connect_auditor(project)).export(format="csv")]
        assert list(csv.DictReader(lines))[-1]["actor"] == '"=ci (operator)"'

        monkeypatch.setenv("GATELINE_ACTOR", "a\nb")
        with pytest.raises(ConfigError, match="GATELINE_ACTOR"):
            await operator.resume_tenant("acme")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": 1}, {"a": 1.0}, []),
        ({"a": 1}, {"a": True}, ["s: a: 1 -> true"]),
        ({"a": "5"}, {"a": 5}, ['s: a: "5" -> 5']),
        ({"a": {"b": "x y"}}, {}, ['s: a.b: "x y" -> (unset)']),
        ({"a": {"b": 1}}, {"a": False}, ['s: a: {"b": 1} -> false']),
        ({}, {"a": {}}, ["s: a: (unset) -> {}"]),
    ],
)
def test_differences_distinguish_types_and_absent_keys(old, new, expected):
    assert list(map(format_difference, find_differences("s", old, new))) == expected


def test_long_values_are_shown_where_they_differ():
    (difference,) = find_differences("s", *({"a": "x" * 5000 + word + "y" * 5000} for word in ("OLD", "NEW")))
    assert "OLD" in difference["old"]
    assert "NEW" in difference["new"]
    assert len(difference["new"]) <= MAX_VALUE_LENGTH + 6
