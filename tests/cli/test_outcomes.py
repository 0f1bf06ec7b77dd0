import pytest

from tests.wire.bank import execution_counts, generate_unique_name

pytest_plugins = ["tests.wire.bank"]

AS_ALICE = ("--tenant", "acme", "--as", "alice")


@pytest.mark.parametrize(("flag", "expected_runs"), [("--done", 1), ("--not-done", 2)])
async def test_a_resolution_decides_what_a_retry_gets(gateline, bank, flag, expected_runs):
    key, initial_run_count = generate_unique_name(), execution_counts["wire"]
    call = ("call", "wire", "--tenant", "acme", "--grant", await bank.grant(), "--key", key, "--json")
    unknown = (await gateline(*call, fails=True)).json
    assert unknown["status"] == "UNKNOWN"
    list_output = (await gateline("outcomes", "list", "--tenant", "acme")).stdout
    assert "the line went dead" in next(
        line for line in list_output.split("\n") if unknown["approval_id"] in line
    )
    await gateline("outcomes", "resolve", unknown["approval_id"], flag, *AS_ALICE)
    assert (await gateline(*call)).json["status"] == "OK"
    assert execution_counts["wire"] - initial_run_count == expected_runs


async def test_resolving_requires_the_resolve_command_and_exactly_one_flag(gateline, bank):
    unknown = await (await bank.gateway()).call(
        "wire", grant=await bank.grant(), idempotency_key=generate_unique_name()
    )
    for flags in ([], ["--done", "--not-done"]):
        assert (
            "either"
            in (await gateline("outcomes", "resolve", unknown.id, *flags, *AS_ALICE, fails=True)).stderr
        )
    assert (
        "outcomes resolve"
        in (await gateline("approvals", "approve", unknown.id, *AS_ALICE, fails=True)).stderr
    )
    assert "tool: wire" in (await gateline("outcomes", "show", unknown.id, *AS_ALICE)).stdout
