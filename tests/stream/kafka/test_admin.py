import asyncio
import secrets
import socket
from dataclasses import replace

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import TopicAuthorizationFailedError, TransactionalIdAuthorizationFailed

from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.embedded import broker
from gateline.embedded.data_directory import _find_free_port
from gateline.stream.admin import Permission, Principal, TopicSpec
from gateline.stream.kafka.admin import KafkaAdmin, has_authorizer
from gateline.stream.kafka.brokers import connect_to_all_brokers
from gateline.stream.kafka.clients import build_connection_options
from tests.certificates import write_self_signed_certificate

WRITE_ORDERS = Permission("topic", "orders", "write")


@pytest.fixture
def settings(kafka):
    return replace(kafka, prefix=f"t{secrets.token_hex(4)}.")


@pytest.fixture
async def admin(settings):
    admin = KafkaAdmin(settings, 1)
    yield admin
    await admin.aclose()


def make_alice_principal(*permissions, password="first", quota=None):
    return Principal("alice", frozenset(permissions), password, quota)


def make_alice_settings(settings, password="first"):
    return replace(settings, username=settings.prefix + "alice", password=password)


async def publish_record(client_settings, topic, partition=0, **options):
    producer = AIOKafkaProducer(**build_connection_options(client_settings) | options)
    try:
        await producer.start()
        if options:
            await producer.begin_transaction()
        metadata = await producer.send_and_wait(client_settings.prefix + topic, b"x", partition=partition)
        if options:
            await producer.commit_transaction()
        return metadata.offset
    finally:
        await producer.stop()


async def test_topics_are_created_grown_and_corrected_but_never_shrunk(admin, settings):
    name = settings.prefix + "orders"
    first = TopicSpec("orders", 1, {"min.cleanable.dirty.ratio": "0.0001"})
    assert await admin.ensure_topics([first]) == [f"create topic {name} (partitions: 1)"]
    assert await admin.ensure_topics([first]) == []
    assert await admin.ensure_topics([TopicSpec("orders", 3, {"retention.ms": "-1"})]) == [
        f"grow topic {name} to 3 partitions",
        f"set retention.ms=-1 on topic {name}",
    ]
    assert await publish_record(settings, "orders", partition=2) == 0
    assert await admin.ensure_topics([first]) == []


async def test_a_dry_run_lists_the_changes_and_makes_none(admin):
    topics, principals = [TopicSpec("orders", 1, {})], [make_alice_principal(WRITE_ORDERS, quota=1000)]
    planned = await admin.ensure_topics(topics, dry_run=True)
    planned += await admin.ensure_principals(principals, dry_run=True)
    assert len(planned) == 4
    assert await admin.ensure_topics(topics) + await admin.ensure_principals(principals) == planned


async def test_two_administrators_can_apply_the_same_change_at_once(admin, settings):
    for count in (1, 2):
        await asyncio.gather(*(admin.ensure_topics([TopicSpec("orders", count, {})]) for _ in range(3)))
    assert await publish_record(settings, "orders", partition=1) == 0


async def test_a_principal_has_exactly_its_permissions(admin, settings):
    await admin.ensure_topics([TopicSpec("orders", 1, {}), TopicSpec("results.acme", 1, {})])
    await admin.ensure_principals([make_alice_principal(WRITE_ORDERS)])
    assert await publish_record(make_alice_settings(settings), "orders") == 0
    with pytest.raises(TopicAuthorizationFailedError):
        await publish_record(make_alice_settings(settings), "results.acme")

    changed = [make_alice_principal(Permission("topic", "results.*", "write"), password=None)]
    prefix = settings.prefix
    assert await admin.ensure_principals(changed) == [
        f"allow {prefix}alice to write topic {prefix}results.*",
        f"no longer allow {prefix}alice to write topic {prefix}orders",
    ]
    assert await publish_record(make_alice_settings(settings), "results.acme") == 0
    with pytest.raises(TopicAuthorizationFailedError):
        await publish_record(make_alice_settings(settings), "orders")


async def test_transactional_ids_are_granted_and_revoked(admin, settings):
    await admin.ensure_topics([TopicSpec("orders", 1, {})])
    principal = make_alice_principal(
        WRITE_ORDERS, Permission("transactional_id", "a.*", "write"), Permission("group", "a", "read")
    )
    await admin.ensure_principals([principal])
    assert await admin.ensure_principals([principal]) == []
    options = {"transactional_id": settings.prefix + "a.0"}
    assert await publish_record(make_alice_settings(settings), "orders", **options) == 0
    await admin.ensure_principals([make_alice_principal(WRITE_ORDERS)])
    with pytest.raises(TransactionalIdAuthorizationFailed):
        await publish_record(make_alice_settings(settings), "orders", **options)


async def test_a_new_password_replaces_the_old_one(admin, settings):
    await admin.ensure_principals([make_alice_principal()])
    changes = await admin.ensure_principals([make_alice_principal(password="second")])
    assert changes == [f"set the login of {settings.prefix}alice"]
    assert await has_authorizer(make_alice_settings(settings, "second"))
    with pytest.raises(CredentialError):
        await has_authorizer(make_alice_settings(settings, "first"))


async def test_removal_revokes_login_acls_and_quota_of_that_principal_only(admin, settings):
    bob = Principal("bob", frozenset([WRITE_ORDERS]), "bobs", 2000)
    await admin.ensure_principals([make_alice_principal(WRITE_ORDERS, quota=1000), bob])
    assert len(await admin.remove_principals(["alice"])) == 3
    assert await admin.ensure_principals([bob]) == []
    async with connect_to_all_brokers(settings) as (link,):
        quotas = {
            user: n for user, n in (await link.describe_quotas()).items() if user.startswith(settings.prefix)
        }
    assert quotas == {settings.prefix + "bob": 2000}
    with pytest.raises(CredentialError):
        await has_authorizer(make_alice_settings(settings))


async def test_empty_specs_change_nothing(admin):
    assert await admin.ensure_topics([]) + await admin.ensure_principals([]) == []


async def test_a_super_user_counts_as_no_authorizer(settings):
    assert not await has_authorizer(settings)


async def test_the_administrators_own_login_is_never_changed(kafka):
    with pytest.raises(ConfigError, match="another administrator"):
        await KafkaAdmin(kafka, 1).remove_principals([kafka.username])


async def test_a_wrong_password_or_unprivileged_login_is_a_credential_error(admin, settings):
    await admin.ensure_principals([make_alice_principal()])
    for client_settings in (replace(settings, password="wrong"), make_alice_settings(settings)):
        with pytest.raises(CredentialError):
            await KafkaAdmin(client_settings, 1).ensure_topics([TopicSpec("orders", 1, {})])


async def test_more_replicas_than_brokers_is_a_config_error(settings):
    with pytest.raises(ConfigError, match=r"(?i)replication"):
        await KafkaAdmin(settings, 3).ensure_topics([TopicSpec("orders", 1, {})])


async def test_an_unreachable_broker_is_unavailable(settings):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable_settings = replace(settings, bootstrap=f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UnavailableError, match="cannot reach"):
            await KafkaAdmin(unreachable_settings, 1).ensure_topics([TopicSpec("orders", 1, {})])


@pytest.fixture
async def start_broker(tmp_path, monkeypatch):
    server = broker.EmbeddedBroker(tmp_path)

    async def start_with_properties(properties, *more_listeners):
        original_properties = broker.KafkaNode._build_properties

        def build_properties(node):
            merged = original_properties(node) | properties
            return merged | {"listeners": ",".join([merged["listeners"], *more_listeners])}

        monkeypatch.setattr(broker.KafkaNode, "_build_properties", build_properties)
        return await server.start_server()

    yield start_with_properties
    await server.stop_server()


async def test_a_broker_that_allows_everyone_counts_as_no_authorizer(start_broker):
    settings = await start_broker({"allow.everyone.if.no.acl.found": "true"})
    await KafkaAdmin(settings, 1).ensure_principals([make_alice_principal(WRITE_ORDERS)])
    assert not await has_authorizer(make_alice_settings(settings))


async def test_a_broker_without_authorizer_is_administered_over_tls_or_plaintext_and_skips_are_reported(
    start_broker, tmp_path
):
    pem = write_self_signed_certificate(tmp_path / "broker.pem", "127.0.0.1")
    tls_port = _find_free_port([])
    tls, plain = f"127.0.0.1:{tls_port}", f"127.0.0.1:{_find_free_port([tls_port])}"
    properties = {
        "authorizer.class.name": "",
        "listener.security.protocol.map": (
            "CLIENT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT,TLS:SASL_SSL,OPEN:PLAINTEXT"
        ),
        "listener.name.tls.scram-sha-256.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem,
    }
    settings = await start_broker(properties, f"TLS://{tls}", f"OPEN://{plain}")
    skipped_acls_message = "skip access rules: the broker has no authorizer"

    secure = replace(settings, bootstrap=tls, security_protocol="SASL_SSL", ca_file=str(pem))
    assert await KafkaAdmin(secure, 1).ensure_principals([make_alice_principal(WRITE_ORDERS)]) == [
        skipped_acls_message,
        "set the login of alice",
    ]
    assert not await has_authorizer(make_alice_settings(secure))
    with pytest.raises(UnavailableError, match="certificate"):
        await has_authorizer(replace(secure, ca_file=None))

    anonymous = KafkaAdmin(KafkaSettings(plain, "PLAINTEXT"), 1)
    assert await anonymous.ensure_principals([make_alice_principal(WRITE_ORDERS)]) == [
        skipped_acls_message,
        "skip logins: the connection to the broker does not use SASL",
    ]
