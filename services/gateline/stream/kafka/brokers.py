"""Requests to a specific broker. Brokers apply metadata at different times, and AdminClient picks any."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.admin import DescribeAclsRequest, DescribeClientQuotasRequest, DescribeConfigsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.protocol.types import Array, Boolean, Float64, Int16, Int32, Schema, String

from gateline.core.errors import ConfigError, CredentialError, GatelineError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.bearer_tokens import TokenError
from gateline.stream.kafka.clients import build_connection_options
from gateline.stream.kafka.release import COMMIT_LOSS_RELEASES, FeaturesRequest

_CONNECT_TIMEOUT = 10
_QUOTA_KEY = "producer_byte_rate"
_BROKER_RESOURCE = 4
_UTF8_STRING = String("utf-8")
_ENTITY = Array(("type", _UTF8_STRING), ("name", _UTF8_STRING))

# Numbers from Kafka's protocol.
_ANY, _TOPIC, _DYNAMIC_TOPIC_CONFIG, _ANY_NAME, _LATEST = 1, 2, 1, 2, -1
_UNKNOWN_TOPIC, _TOPIC_FORBIDDEN, _CLUSTER_FORBIDDEN, _NO_AUTHORIZER = 3, 29, 31, 54


class _AlterQuotasResponse(Response):  # type: ignore[misc]
    API_KEY = 49
    API_VERSION = 0
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("entries", Array(("error_code", Int16), ("error_message", _UTF8_STRING), ("entity", _ENTITY))),
    )


class _AlterQuotasRequestStruct(RequestStruct):  # type: ignore[misc]
    API_KEY = 49
    API_VERSION = 0
    RESPONSE_TYPE = _AlterQuotasResponse
    SCHEMA = Schema(
        (
            "entries",
            Array(
                ("entity", _ENTITY),
                ("ops", Array(("key", _UTF8_STRING), ("value", Float64), ("remove", Boolean))),
            ),
        ),
        ("validate_only", Boolean),
    )


class _AlterQuotasRequest(Request[_AlterQuotasRequestStruct]):  # type: ignore[misc]
    """AlterClientQuotas, which neither client library implements."""

    API_KEY = 49

    def __init__(self, quotas: Mapping[str, int | None]) -> None:
        self._entries = [([("user", user)], [(_QUOTA_KEY, n or 0, n is None)]) for user, n in quotas.items()]

    @override
    def build(self, fields: type[_AlterQuotasRequestStruct]) -> _AlterQuotasRequestStruct:
        return fields(self._entries, False)


class Acl(NamedTuple):
    """An ACL binding. The integer fields hold the Kafka protocol's enum codes."""

    resource: int
    name: str
    pattern: int
    principal: str
    host: str
    operation: int
    permission: int


@dataclass(frozen=True)
class TopicMetadata:
    leaders: dict[int, int]
    """The leader's node id by partition, or -1 if there is no leader."""
    replica_count: int


class BrokerConnection:
    """One connection to one broker."""

    def __init__(self, connection: Any, node_id: int, settings: KafkaSettings) -> None:
        self.node_id = node_id
        self.address = (connection.host, connection.port)
        self._connection = connection
        self._settings = settings

    async def fetch_broker_addresses(self) -> dict[int, tuple[str, int]]:
        response = await self._send_request(MetadataRequest([], False))
        return {node_id: (host, port) for node_id, host, port, _ in response.brokers}

    async def describe_topics(self, names: Collection[str]) -> dict[str, TopicMetadata]:
        """Return the metadata of the topics in `names` that exist."""
        topics = {}
        for code, name, _, partitions in (
            await self._send_request(MetadataRequest(list(names), False))
        ).topics:
            if code != _UNKNOWN_TOPIC:
                self._raise_for_error_code(code, f"describe topic {name}")
                topics[name] = TopicMetadata(
                    {p[1]: p[2] for p in partitions}, min(len(p[3]) for p in partitions)
                )
        return topics

    async def describe_topic_configs(self, keys: Mapping[str, Collection[str]]) -> dict[str, dict[str, str]]:
        """Return the topic-level values of `keys`. Broker defaults are omitted, since they may change."""
        request = DescribeConfigsRequest(
            [(_TOPIC, name, list(config_keys)) for name, config_keys in keys.items()]
        )
        configs = {}
        for code, _, _, name, entries in (await self._send_request(request)).resources:
            self._raise_for_error_code(code, f"read the settings of topic {name}")
            configs[name] = {
                key: value for key, value, _, source, *_ in entries if source == _DYNAMIC_TOPIC_CONFIG
            }
        return configs

    async def describe_config(self, keys: Collection[str]) -> dict[str, str]:
        """Return this broker's values of `keys`. A managed service may withhold some or all of them."""
        request = DescribeConfigsRequest([(_BROKER_RESOURCE, str(self.node_id), list(keys))])
        ((code, _, _, _, entries),) = (await self._send_request(request)).resources
        return {} if code else {key: value for key, value, *_ in entries}

    async def is_serving_topics(self, topics: Mapping[str, TopicMetadata]) -> bool:
        """Return whether every partition has a leader, and this broker serves the ones that it leads."""
        if any(-1 in topic.leaders.values() for topic in topics.values()):
            return False
        led_partitions = [
            (
                name,
                [
                    (partition, _LATEST)
                    for partition, node_id in topic.leaders.items()
                    if node_id == self.node_id
                ],
            )
            for name, topic in topics.items()
        ]
        response = await self._send_request(OffsetRequest(-1, 0, led_partitions))
        return not any(code for _, partitions in response.topics for _, code, *_ in partitions)

    async def describe_acls(self) -> set[Acl] | None:
        """Return all ACLs, or None if the broker has no authorizer."""
        response = await self._send_request(DescribeAclsRequest(_ANY, None, _ANY, None, None, _ANY, _ANY))
        if response.error_code == _NO_AUTHORIZER:
            return None
        self._raise_for_error_code(response.error_code, "list access rules")
        return {Acl(*resource, *rule) for *resource, rules in response.resources for rule in rules}

    async def describe_quotas(self) -> dict[str, float]:
        response = await self._send_request(DescribeClientQuotasRequest([("user", _ANY_NAME, None)], True))
        self._raise_for_error_code(response.error_code, "list quotas")
        return {
            entity[0][1]: n for entity, values in response.entries for key, n in values if key == _QUOTA_KEY
        }

    async def set_quotas(self, quotas: Mapping[str, int | None]) -> None:
        for code, _, entity in (await self._send_request(_AlterQuotasRequest(quotas))).entries:
            self._raise_for_error_code(code, f"set the quota of {entity[0][1]}")

    async def is_deny_by_default(self) -> bool:
        """Describe a random topic name. A deny-by-default broker reports an authorization failure."""
        response = await self._send_request(MetadataRequest([secrets.token_hex(16)], False))
        return bool(response.topics[0][0] == _TOPIC_FORBIDDEN)

    async def check_release(self) -> None:
        if release := COMMIT_LOSS_RELEASES.get(
            (await self._send_request(FeaturesRequest())).metadata_version
        ):
            raise ConfigError(
                f"the broker at {self.address[0]}:{self.address[1]} runs Kafka {release}, which can lose a"
                " commit when a broker fails (KAFKA-20734). Use Kafka 4.2 or, if your build has the fix, set"
                " check_release = false under [kafka]"
            )

    def close(self) -> None:
        self._connection.close()

    async def _send_request(self, request: Any) -> Any:
        try:
            return await self._connection.send(request)
        except (errors.KafkaError, OSError) as error:
            raise _build_unreachable_error(self.address, error) from error

    def _raise_for_error_code(self, code: int, action: str) -> None:
        if code in (_TOPIC_FORBIDDEN, _CLUSTER_FORBIDDEN):
            remedy = (
                "create the ACLs that `gateline apply --print-acls` prints"
                if self._settings.has_external_logins
                else 'use an administrator\'s login, or set kafka.logins = "external"'
            )
            raise CredentialError(f"Kafka does not let {self._settings.username!r} {action}: {remedy}")
        if code:
            kafka_error = errors.for_code(code)
            error_type: type[GatelineError] = UnavailableError if kafka_error.retriable else ConfigError
            raise error_type(f"Kafka could not {action}: {kafka_error.message} (error {code})")


def _build_unreachable_error(address: tuple[str, int], error: Exception) -> UnavailableError:
    return UnavailableError(f"cannot reach Kafka at {address[0]}:{address[1]}: {str(error) or 'no answer'}")


async def connect_to_broker(
    settings: KafkaSettings, address: tuple[str, int], node_id: int = -1
) -> BrokerConnection:
    options = {
        key: value
        for key, value in build_connection_options(settings).items()
        if key.startswith(("client_id", "security_", "ssl_", "sasl_"))
    }
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            return BrokerConnection(await create_conn(*address, **options), node_id, settings)
    except errors.SaslAuthenticationFailed as error:
        secret_kind = "token" if settings.uses_tokens else "password"
        raise CredentialError(f"Kafka does not accept the {secret_kind} of {settings.username!r}") from error
    except TokenError as error:
        raise error.reason from None
    except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError) as error:
        raise ConfigError(
            f"Kafka at {address[0]}:{address[1]} takes no {settings.sasl_mechanism} logins: "
            "check kafka.security_protocol, kafka.sasl_mechanism and the broker's sasl.enabled.mechanisms"
        ) from error
    except (errors.KafkaError, OSError) as error:
        raise _build_unreachable_error(address, error) from error


async def discover_brokers(settings: KafkaSettings) -> dict[int, tuple[str, int]]:
    """Return the live brokers' addresses by node id, from the first bootstrap server that responds."""
    failures = []
    for host, port, _ in collect_hosts(settings.bootstrap):
        try:
            with contextlib.closing(await connect_to_broker(settings, (host, port))) as connection:
                if addresses := await connection.fetch_broker_addresses():
                    return addresses
                failures.append(f"Kafka at {host}:{port} is still starting")
        except UnavailableError as error:
            failures.append(str(error))
    raise UnavailableError("; ".join(failures))


@contextlib.asynccontextmanager
async def connect_to_all_brokers(settings: KafkaSettings) -> AsyncIterator[list[BrokerConnection]]:
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(await connect_to_broker(settings, address, node_id)))
            for node_id, address in (await discover_brokers(settings)).items()
        ]
