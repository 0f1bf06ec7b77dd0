import pytest

from gateline import GrantIssuer
from gateline.core import ids

pytest_plugins = ["tests.wire.bank"]

ISSUE = ("grant", "issue", "--tenant", "acme")


async def get_result_code(bank, token):
    return (await (await bank.gateway()).call("whoami", grant=token)).code


async def test_issue_prints_only_a_token_which_reads_and_does_not_write(gateline, bank):
    result = await gateline(*ISSUE, "--agent", "bot", "--capability", "bank:read", "bank:pay")
    (token,) = result.stdout.splitlines()
    assert await get_result_code(bank, token) is None
    tools_result = await gateline("grant", "tools", "--tenant", "acme", "--grant", token, "--json")
    assert [tool["name"] for tool in tools_result.rows] == ["whoami"]


async def test_options_add_to_a_profile(gateline):
    options = "--profile payer --capability bank:read --budget usd=0.30 calls=3 --on-behalf-of carol --json"
    grant = (await gateline(*ISSUE, "--agent", "bot", *options.split())).json
    assert grant["capabilities"] == ["bank:pay", "bank:read"]
    assert (grant["ceiling"], grant["on_behalf_of"]) == ("WRITE", "carol")
    assert grant["budget"] == {"usd": "0.3", "calls": "3"}


async def test_a_profile_alone_takes_several_budgets(gateline):
    options = "--profile payer --budget usd=5 calls=3 --json"
    grant = (await gateline(*ISSUE, "--agent", "bot", *options.split())).json
    assert grant["budget"] == {"usd": "5", "calls": "3"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--capability bank:*", "wildcard"),
        ("--capability a --budget usd", "METER=AMOUNT"),
        ("--capability a --budget usd=1 --budget usd=2", "twice"),
        ("--profile payor", "Applied: payer"),
    ],
)
async def test_an_invalid_option_is_reported_and_no_token_is_printed(gateline, options, message):
    result = await gateline(*ISSUE, "--agent", "bot", *options.split(), fails=True)
    assert message in result.stderr
    assert result.stdout == ""


async def test_revoke_takes_a_token_an_id_or_an_agent(gateline, bank):
    by_id = (await gateline(*ISSUE, "--agent", "bot", "--capability", "bank:read", "--json")).json
    by_token, by_agent, unrevoked = await bank.grant(), await bank.grant(agent="rogue"), await bank.grant()
    for arguments in ([by_id["id"]], [by_token], ["--agent", "rogue"]):
        await gateline("grant", "revoke", *arguments, "--tenant", "acme")
    codes = [await get_result_code(bank, token) for token in (by_id["token"], by_token, by_agent, unrevoked)]
    assert codes == ["grant_revoked"] * 3 + [None]


async def test_revoking_an_id_that_was_never_issued_fails(gateline, bank):
    result = await gateline(
        "grant", "revoke", ids.generate_id(bank.operator.log.get_time_ms()), "--tenant", "acme", fails=True
    )
    assert "no record of a grant" in result.stderr


async def test_with_several_tenants_one_must_be_named(gateline):
    assert "--tenant" in (await gateline("grant", "revoke", "--agent", "bot", fails=True)).stderr


async def test_close_refuses_new_calls_under_a_grant_with_an_approval_ttl(gateline, bank):
    options = "--agent bot --capability bank:read --approval-ttl 2h --json"
    grant = (await gateline(*ISSUE, *options.split())).json
    assert grant["approval_ttl"] == 7_200_000
    await gateline("grant", "close", grant["id"], "--tenant", "acme")
    assert await get_result_code(bank, grant["token"]) == "grant_expired"


async def test_grants_with_one_session_name_and_person_share_a_session(gateline):
    options = (*ISSUE, "--agent", "bot", "--profile", "payer", "--session", "chat 17", "--json")
    first, second, other = [
        (await gateline(*options, "--on-behalf-of", person)).json for person in ("ann", "ann", "bea")
    ]
    assert first["session_name"] == "chat 17"
    assert first["session"] == second["session"] != other["session"]


async def test_an_issuers_grant_is_listed_until_its_person_is_revoked(gateline, bank, tmp_path):
    await gateline(*f"tenant credential acme --issuer --profile payer --out {tmp_path}/issuer.json".split())
    person = "--tenant", "acme", "--on-behalf-of", "dora"
    async with GrantIssuer.connect(credential=tmp_path / "issuer.json") as issuer:
        token = await issuer.issue_grant("bot", on_behalf_of="Dora")
        (row,) = (await gateline("grant", "list", *person, "--json")).rows
        assert (row["agent"], row["profile"], row["capabilities"]) == ("bot", "payer", ["bank:pay"])
        await gateline("grant", "revoke", *person)
        assert await get_result_code(bank, token) == "grant_revoked"
        await gateline("grant", "reinstate", *person)
        await issuer.issue_grant("other", on_behalf_of="dora")
    assert [row["agent"] for row in (await gateline("grant", "list", *person, "--json")).rows] == ["other"]
