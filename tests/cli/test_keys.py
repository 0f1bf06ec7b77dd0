from gateline.client.credentials import Credential

pytest_plugins = ["tests.wire.bank"]


async def test_the_list_has_every_kind_and_no_secret(gateline, bank):
    result = await gateline("keys", "list", "--json")
    assert {row["kind"] for row in result.rows} == {
        "grant",
        "head",
        "harness",
        "approver",
        "auditor",
        "stage",
    }
    assert "k4.secret" not in result.stdout
    assert bank.load_credential("harness").secret not in result.stdout


async def test_a_grant_key_is_rotated_and_then_retired_with_its_grants(gateline, bank):
    gateway, old_grant = await bank.gateway(), await bank.grant()
    rotated = (await gateline("keys", "rotate", "--json")).json
    assert (await gateway.call("whoami", grant=old_grant)).ok
    assert "still in use" in (await gateline("keys", "retire", rotated["id"], fails=True)).stderr
    for old_key_id in rotated["older"]:
        await gateline("keys", "retire", old_key_id)
    assert (await gateway.call("whoami", grant=old_grant)).code == "grant_revoked"
    # This operator connected before the rotation, and reloads the new key from its credential file.
    assert (await gateway.call("whoami", grant=await bank.grant())).ok


async def test_grant_key_rotation_requires_an_output_file(gateline, bank, monkeypatch, tmp_path):
    monkeypatch.setenv("GATELINE_CREDENTIAL", bank.operator.credential.to_json())
    monkeypatch.setenv("GATELINE_HOME", str(tmp_path))
    assert "--out" in (await gateline("keys", "rotate", fails=True)).stderr


async def test_auditors_trust_an_old_head_key_until_it_is_retired(gateline, bank):
    (old_key_id,) = (await gateline("keys", "rotate", "head", "--json")).json["older"]
    head_keys = bank.load_credential("auditor").head_keys
    await gateline("keys", "retire", old_key_id)
    assert len(head_keys) == 2
    assert bank.load_credential("auditor").head_keys == head_keys[1:]


async def test_a_stage_credential_is_rotated_into_a_file(gateline, tmp_path):
    output_path = tmp_path / "budget.json"
    assert (
        "executor.desk" in (await gateline("keys", "rotate", "stage", "--name", "bugdet", fails=True)).stderr
    )
    rotated = (
        await gateline("keys", "rotate", "stage", "--name", "budget", "--out", output_path, "--json")
    ).json
    assert (Credential.load(output_path).name, len(rotated["older"])) == ("budget", 1)
    await gateline("keys", "retire", rotated["id"])
    assert "in force" in (await gateline("keys", "retire", rotated["id"], fails=True)).stderr


async def test_rotating_a_misspelt_approver_adds_nobody(gateline):
    result = await gateline("keys", "rotate", "approver", "--tenant", "acme", "--name", "alcie", fails=True)
    assert "no approver 'alcie'" in result.stderr
