import stat

from gateline import Gateway
from tests.wire.bank import generate_unique_name, park_payment

pytest_plugins = ["tests.wire.bank"]


async def test_a_tenant_is_created_suspended_and_resumed_with_no_restart(gateline, bank, tmp_path):
    name = generate_unique_name("t")
    (settings := tmp_path / "t.toml").write_bytes(
        b'\xef\xbb\xbfcaps = { usd = { max = "9", per = "1h" } }\r\n'
    )
    await gateline("tenant", "create", name, "--approver", "dana", "--settings", settings)
    gateway, grant = await bank.gateway(name), await bank.grant(tenant=name)
    assert (await gateway.call("pay", {"invoice": "A", "amount": 10}, grant=grant)).code == "budget_exceeded"

    await gateline("tenant", "suspend", name)
    assert (await gateway.call("whoami", grant=grant)).code == "tenant_suspended"
    (row,) = [row for row in (await gateline("tenant", "list", "--json")).rows if row["name"] == name]
    assert (row["suspended"], row["approvers"]) == (True, ["dana"])
    await gateline("tenant", "resume", name)
    settings.write_text('caps = { usd = { max = "10", per = "1h" } }')
    await gateline("tenant", "update", name, "--settings", settings)
    assert (await gateway.call("pay", {"invoice": "A", "amount": 10}, grant=grant)).ok
    assert "exists already" in (await gateline("tenant", "create", name, fails=True)).stderr


async def test_an_approver_signs_with_a_key_that_the_operator_never_sees(gateline, bank, tmp_path):
    key, credential_file = tmp_path / "erin.key", tmp_path / "erin.json"
    public_key = (await gateline("keys", "generate", "--out", key)).stdout.strip()
    await gateline(
        "tenant", "add-approver", "acme", "erin", "--public-key", public_key, "--out", credential_file
    )
    assert "k4.secret" not in credential_file.read_text()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600

    parked = await park_payment(bank)
    approve = ("approvals", "approve", parked.id, "--credential", credential_file)
    assert "no signing key" in (await gateline(*approve, fails=True)).stderr
    await gateline(*approve, "--key-file", key)
    await gateline("tenant", "remove-approver", "acme", public_key)
    assert (
        "retired" in (await gateline("approvals", "list", "--credential", credential_file, fails=True)).stderr
    )


async def test_a_credential_for_another_machine_is_private_and_distinct(gateline, bank, tmp_path):
    local_credential, output_path = bank.load_credential("harness"), tmp_path / "harness.json"
    await gateline("tenant", "credential", "acme", "--out", output_path)
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600
    assert bank.kafka.password not in output_path.read_text()
    assert bank.load_credential("harness") == local_credential
    async with Gateway.connect(credential=output_path) as gateway:
        assert gateway.credential.id != local_credential.id
        assert (await gateway.call("whoami", grant=await bank.grant())).ok


async def test_nothing_is_issued_unless_its_file_can_be_made(gateline, bank, tmp_path):
    (existing_file := tmp_path / "taken").write_text("mine")
    keys_before = await bank.operator.list_keys()
    for output_path in (existing_file, existing_file / "below"):
        await gateline("tenant", "credential", "acme", "--out", output_path, fails=True)
    assert existing_file.read_text() == "mine"
    assert await bank.operator.list_keys() == keys_before
