"""A whole deployment on a cluster where Gateline may create topics but no logins, with the printed ACLs only.

GATELINE_TEST_BROKERS=1 makes the cluster cheaper while you work on these tests.
"""

import asyncio
import json
import os
from contextlib import aclosing
from dataclasses import replace

import pytest
from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.metadata import MetadataRequest

from gateline import Approver, Gateway, GrantIssuer, Operator
from gateline.client.credentials import get_credential_path
from gateline.core.errors import CredentialError
from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.admin import KafkaAdmin
from gateline.stream.kafka.brokers import connect_to_all_brokers, discover_brokers
from gateline.stream.kafka.clients import CLIENT_ID, build_connection_options
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from tests.deployment import wait_until
from tests.managed.provider import (
    create_unsigned_token,
    derive_password,
    run_managed_cluster,
    run_token_endpoint,
)
from tests.project import Project

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

PRINCIPALS = [
    *("operator", "harness.acme", "auditor.acme", "issuer.acme", "approver.acme.alice", "approver.acme.bob"),
    *("harness.initech", "auditor.initech"),
    *(f"stage.{name}" for name in load_topology().get_stage_principals(["shop"])),
]
TOKEN_LIFETIME = 10


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    node_count = int(os.environ.get("GATELINE_TEST_BROKERS", "3"))
    usernames = [f"plain.{name}" for name in PRINCIPALS]
    async with run_managed_cluster(tmp_path_factory.mktemp("provider"), node_count, usernames) as cluster:
        yield cluster


@pytest.fixture
def create_project(cluster, opa, tmp_path, monkeypatch):
    def create_for_listener(listener, variables, **kafka_keys):
        project = Project.create_from_template(tmp_path / "project", opa=opa)
        project.add_table(
            "kafka",
            bootstrap=cluster.bootstrap_by_listener[listener],
            **({} if listener == "PASSWORD" else {"ca_file": str(cluster.authority.file)}),
            partitions=1,
            replication=cluster.node_count,
            **kafka_keys,
        )
        for name, value in variables.items():
            project.env[name] = str(value)
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir(project.root)
        return project

    return create_for_listener


def write_passwords(directory, prefix):
    for name in PRINCIPALS:
        (directory / (prefix + name)).write_text(derive_password(prefix + name) + "\n")
    return {"GATELINE_KAFKA_PASSWORD_FILE": directory / "{principal}"}


async def run_command(project, *arguments, **options):
    return await asyncio.to_thread(project.run_command, *arguments, **options)


async def add_printed_acls(cluster, project):
    completed = await run_command(project, "apply", "--print-acls")
    await cluster.add_acls(completed.stdout)
    return completed


def check_logs(project):
    """A stage that lost its connection or lacked a permission would have logged it, and then recovered."""
    output = "".join(file.read_text() for file in project.home.glob("logs/*.log"))
    assert "ready" in output and "starts again" not in output and "Traceback" not in output, output


async def exercise_every_role(cluster, project):
    created = await run_command(
        project, "tenant", "credential", "acme", "--issuer", "--profile", "support", "--out", "issuer.json"
    )
    assert "--print-acls" in created.stderr and "issuer.acme" in created.stderr
    assert (await add_printed_acls(cluster, project)).stderr == ""
    async with (
        GrantIssuer.connect(credential=project.root / "issuer.json") as issuer,
        Gateway.connect(tenant="acme") as gateway,
        Approver.connect(tenant="acme", name="alice") as approver,
    ):
        grant = await issuer.issue_grant("bot", profile="support", on_behalf_of="ann")
        assert (await gateway.call("get_order", {"order_id": "A1"}, grant=grant)).ok
        parked = await gateway.call("refund_order", {"order_id": "A1", "amount": 5}, grant=grant)
        await approver.approve(parked.approval_id)
        assert (await gateway.wait(parked.id)).ok
    await run_command(project, "audit", "erase", parked.id, "--tenant", "acme")
    await run_command(project, "audit", "verify", "--tenant", "acme")
    await run_command(project, "status")
    return grant


async def test_plain_logins_serve_every_role_and_a_retired_credential_stops_at_the_gates(
    cluster, create_project, tmp_path
):
    project = create_project(
        "PASSWORD",
        write_passwords(tmp_path, "plain."),
        logins="external",
        security_protocol="SASL_PLAINTEXT",
        sasl_mechanism="PLAIN",
        prefix="plain.",
    )
    denied = await run_command(project, "apply", check=False)
    assert denied.returncode == 1 and "--print-acls" in denied.stderr
    assert "only the principals of gateline.toml" in (await add_printed_acls(cluster, project)).stderr

    with project.start_deployment():
        grant = await exercise_every_role(cluster, project)

        # The operator is no administrator, and a harness cannot skip the gates.
        login = project.load_credential("operator").connection_settings
        async with connect_to_all_brokers(login) as brokers:
            with pytest.raises(CredentialError):
                await brokers[0].describe_acls()
        harness = project.load_credential("harness")
        async with aclosing(await KafkaLog(harness.connection_settings).open_writer()) as writer:
            with pytest.raises(CredentialError):
                await writer.write_records({Partition("to.policy"): [(None, b"{}", ())]})

        async with Gateway.connect(credential=harness) as old_gateway:
            await run_command(project, "keys", "rotate", "harness", "--tenant", "acme")
            retired = await run_command(project, "keys", "retire", harness.id)
            assert "change its secret: plain.harness.acme" in retired.stderr
            note = {"order_id": "A1", "text": "from a retired credential"}
            assert not (await old_gateway.call("add_note", note, grant=grant, timeout=0.5)).ok
        with pytest.raises(CredentialError, match="retired"):
            await Gateway.connect(credential=harness).open()
        async with Gateway.connect(tenant="acme") as gateway:
            order = await gateway.call("get_order", {"order_id": "A1"}, grant=grant)
            assert order.output.unwrap_untrusted()["notes"] == []

        assert "plain.harness.initech" in (await run_command(project, "tenant", "create", "initech")).stderr
        await add_printed_acls(cluster, project)
        async with Operator.connect() as operator, Gateway.connect(tenant="initech") as gateway:
            grant = await operator.issue_grant("initech", "bot", profile="support")
            assert (await gateway.call("get_order", {"order_id": "A1"}, grant=grant)).ok
        check_logs(project)  # Deleting a tenant fences the stages.
        deleted = await run_command(project, "tenant", "delete", "initech", "--yes")
        assert (
            "Delete the login and the ACLs of: plain.auditor.initech, plain.harness.initech" in deleted.stderr
        )
    assert "nothing to change" in (await run_command(project, "apply")).stdout


async def test_calls_and_administration_continue_while_oauth_tokens_expire(cluster, create_project, tmp_path):
    with run_token_endpoint(TOKEN_LIFETIME) as endpoint:
        project = create_project(
            "TOKEN",
            write_passwords(tmp_path, "oauth."),
            sasl_mechanism="OAUTHBEARER",
            token_url=endpoint.url,
            prefix="oauth.",
        )
        await add_printed_acls(cluster, project)
        with project.start_deployment():
            grant = await exercise_every_role(cluster, project)
            async with Operator.connect() as operator, Gateway.connect(tenant="acme") as gateway:
                await operator.create_tenant("early")
                endpoint.requests.clear()
                note_count = 0
                # A token is replaced at half its lifetime at the earliest, so three have then expired.
                while min(_count_requests(endpoint, name) for name in ("harness.acme", "stage.views")) < 5:
                    note_count += 1
                    note = {"order_id": "A2", "text": str(note_count)}
                    result = await gateway.call("add_note", note, grant=grant)
                    assert result.output.unwrap_untrusted() == {"notes": note_count}
                    await asyncio.sleep(0.2)
                await operator.create_tenant("late")  # With the admin client of "early".
            await run_command(project, "status")
            check_logs(project)


def _count_requests(endpoint, principal):
    return sum(client_id == f"oauth.{principal}" for client_id, _ in endpoint.requests)


async def test_client_certificates_give_each_credential_its_own_identity(cluster, create_project, tmp_path):
    names = {name: f"CN={name},O=Example Inc" for name in PRINCIPALS if "initech" not in name}
    for name, subject in names.items():
        cluster.authority.issue_certificate(tmp_path / f"{name}.pem", subject)
    # With no prefix, the operator's ACLs name each kind of topic.
    project = create_project(
        "CERTIFICATE",
        {"GATELINE_KAFKA_CERT_FILE": tmp_path / "{principal}.pem"},
        security_protocol="SSL",
        cert_file=str(tmp_path / "operator.pem"),
    )
    project.add_table("kafka.principals", **{json.dumps(name): subject for name, subject in names.items()})
    project.add_table("kafka.topic_limits", fixed=["compression.type", "unclean.leader.election.enable"])
    await cluster.add_acls((await run_command(project, "apply", "--print-acls")).stdout)
    with project.start_deployment():
        await exercise_every_role(cluster, project)
        check_logs(project)
    assert "operator.pem" not in get_credential_path(project.home, "harness", "acme").read_text()


@pytest.fixture
def token_login(cluster, tmp_path):
    return KafkaSettings(
        cluster.bootstrap_by_listener["TOKEN"],
        sasl_mechanism="OAUTHBEARER",
        ca_file=str(cluster.authority.file),
        logins="external",
        username="reader",
        token_file=str(tmp_path / "token"),
    )


async def test_a_connection_outlives_its_token_only_because_gateline_authenticates_again(
    token_login, tmp_path
):
    (tmp_path / "token").write_text(create_unsigned_token("reader", 8))
    address = next(iter((await discover_brokers(token_login)).values()))
    options = {
        key: value
        for key, value in build_connection_options(token_login).items()
        if key.startswith(("security_", "ssl_", "sasl_"))
    }
    unpatched = await create_conn(*address, client_id="other", **options)
    patched = await create_conn(*address, client_id=CLIENT_ID, **options)
    (tmp_path / "token").write_text(create_unsigned_token("reader", 600))

    async def is_disconnected():
        await asyncio.gather(*(patched.send(MetadataRequest([], False)) for _ in range(3)))
        try:
            await unpatched.send(MetadataRequest([], False))
        except errors.KafkaConnectionError:
            return True

    await wait_until(is_disconnected)
    assert (await patched.send(MetadataRequest([], False))).brokers
    patched.close()


async def test_an_expired_token_is_reported_as_refused_not_as_an_outage(token_login, tmp_path):
    (tmp_path / "token").write_text(create_unsigned_token("reader", -0.5))
    async with aclosing(KafkaLog(token_login)) as log:
        with pytest.raises(CredentialError, match="does not accept this credential"):
            await log.fetch_partition_count("directory")
    async with aclosing(KafkaAdmin(replace(token_login, prefix="expired."), 1)) as admin:
        with pytest.raises(CredentialError, match="does not accept the token of 'reader'"):
            await admin.fetch_cleanup_delays()
