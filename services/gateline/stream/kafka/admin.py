"""`ClusterAdmin` for Kafka: diff each broker against the desired state, apply, and repeat until equal."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]  # Public, but missing from __all__.
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from gateline.core.errors import ConfigError, CredentialError, GatelineError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.core.topic_limits import fit_topic_config
from gateline.stream.admin import Permission, Principal, TopicSpec
from gateline.stream.kafka.bearer_tokens import get_token_provider, read_password
from gateline.stream.kafka.brokers import (
    Acl,
    BrokerConnection,
    connect_to_all_brokers,
    connect_to_broker,
    discover_brokers,
)
from gateline.stream.kafka.groups import GroupInspector

_CONVERGENCE_TIMEOUT = 120
_MAX_CHANGES_PER_REQUEST = 100  # A controller refuses a request that makes more than 10,000 metadata records.
_MAX_CONCURRENT_LOGINS = 16
_SCRAM_ITERATIONS = 4096  # Kafka's minimum. The passwords are random keys, so stretching adds nothing.

_DEFAULT_CLEANUP_DELAYS = {
    "log.retention.check.interval.ms": 300_000,
    "log.cleaner.backoff.ms": 15_000,
    "log.segment.delete.delay.ms": 60_000,
}
_CLEANER_SWITCHES = {"log.cleaner.enable": "false", "log.cleaner.threads": "0"}

_RESOURCE_TYPE_CODES = {"topic": 2, "group": 3, "transactional_id": 5}
_ALREADY_APPLIED_ERRORS = {KafkaError.TOPIC_ALREADY_EXISTS, KafkaError.RESOURCE_NOT_FOUND}
_AUTHORIZATION_ERRORS = {KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED}
_RETRIABLE_ERRORS = {
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.NOT_CONTROLLER,
    KafkaError.THROTTLING_QUOTA_EXCEEDED,
}


@dataclass(frozen=True)
class _ClusterChange:
    description: str
    method: str | None = None
    """The AdminClient method that applies the change, or "quotas". None if it is only informational."""
    argument: Any = field(default=None, compare=False, repr=False)


_Planner = Callable[[list[BrokerConnection]], Awaitable[list[_ClusterChange]]]
_WAIT_FOR_LEADER = _ClusterChange("a partition has no working leader", "wait")


class KafkaAdmin:
    def __init__(self, settings: KafkaSettings, replication: int) -> None:
        self._settings = settings
        self._replication_factor = replication
        self._client: AdminClient | None = None
        self._connect_lock = asyncio.Lock()
        uses_sha512 = settings.sasl_mechanism == "SCRAM-SHA-512"
        self._scram_mechanism = ScramMechanism.SCRAM_SHA_512 if uses_sha512 else ScramMechanism.SCRAM_SHA_256
        self._scram_settings = settings if uses_sha512 else replace(settings, sasl_mechanism="SCRAM-SHA-256")

    async def ensure_topics(self, topics: Sequence[TopicSpec], *, dry_run: bool = False) -> list[str]:
        durability_config = {"min.insync.replicas": "2"} if self._replication_factor >= 3 else {}
        desired_topics = [
            TopicSpec(
                self._settings.prefix + topic.name,
                topic.partitions,
                fit_topic_config({**topic.config, **durability_config}, self._settings.topic_limits),
            )
            for topic in topics
        ]
        return await self._reconcile_cluster(
            _combine_broker_plans(partial(self._plan_topics, desired_topics)), dry_run
        )

    async def ensure_principals(self, principals: Sequence[Principal], *, dry_run: bool = False) -> list[str]:
        if self._settings.has_external_logins:
            return []
        users = {self._to_username(principal.name): principal for principal in principals}
        passwords = {
            user: principal.password for user, principal in users.items() if principal.password is not None
        }
        # ACLs and quotas first, so that a new login never exists without its quota.
        descriptions = await self._reconcile_cluster(
            _combine_broker_plans(partial(self._plan_acls_and_quotas, users)), dry_run
        )
        return descriptions + await self._reconcile_cluster(partial(self._plan_logins, passwords), dry_run)

    async def remove_principals(self, names: Sequence[str]) -> list[str]:
        """Remove the ACLs and quota of each of `names`, and replace its password with a random one.

        The SCRAM credential is not deleted: a broker that replays such a deletion before its first metadata
        snapshot refuses every login.
        """
        return await self.ensure_principals(
            [Principal(name, frozenset(), secrets.token_hex(32)) for name in names]
        )

    async def fetch_cleanup_delays(self) -> dict[str, int]:
        names = [*_DEFAULT_CLEANUP_DELAYS, *_CLEANER_SWITCHES]
        configs = await _query_reachable_brokers(self._settings, lambda broker: broker.describe_config(names))
        for name, disabled_value in _CLEANER_SWITCHES.items():
            if any(config.get(name) == disabled_value for config in configs):
                raise ConfigError(
                    f"a broker has {name}={disabled_value}, so it would never remove erased content"
                )
        return {
            name: max(int(config.get(name) or default) for config in configs)
            for name, default in _DEFAULT_CLEANUP_DELAYS.items()
        }

    async def delete_topics(self, names: Sequence[str]) -> None:
        if existing := [self._settings.prefix + name for name in {*names} & {*await self.list_topics()}]:
            for topic, future in (await self._call_admin_client("delete_topics", existing)).items():
                await self._await_result(future, f"delete the topic {topic}")

    async def list_topics(self) -> list[str]:
        async with contextlib.aclosing(GroupInspector(self._settings)) as inspector:
            return list(await inspector.fetch_partition_counts())

    async def find_active_groups(self, groups: Sequence[str]) -> list[str]:
        prefix, active_groups = self._settings.prefix, []
        futures = await self._call_admin_client(
            "describe_consumer_groups", [prefix + name for name in groups]
        )
        for name in groups:
            group = await self._await_result(futures[prefix + name], f"describe the consumer group {name}")
            if group and group.members:
                active_groups.append(name)
        return active_groups

    async def aclose(self) -> None:
        # Dropping the last reference joins the client's threads, so a worker thread does it.
        await asyncio.to_thread(setattr, self, "_client", None)

    def _to_username(self, name: str) -> str:
        user = self._settings.prefix + name
        if user == self._settings.username:
            raise ConfigError(
                f"Gateline needs the name {user!r} for itself: use another administrator's login"
            )
        return user

    async def _reconcile_cluster(self, plan: _Planner, dry_run: bool = False) -> list[str]:
        applied_changes: dict[_ClusterChange, None] = {}
        deadline, backoff, has_connected = time.monotonic() + _CONVERGENCE_TIMEOUT, 0.02, False
        while True:
            try:
                await discover_brokers(self._settings)
                has_connected = True
                async with connect_to_all_brokers(self._settings) as brokers:
                    planned = dict.fromkeys(await plan(brokers))
                    new_changes = [
                        change
                        for change in planned
                        if change not in applied_changes and change != _WAIT_FOR_LEADER
                    ]
                    if not dry_run:
                        await self._apply_changes(new_changes, brokers[0])
                    applied_changes |= dict.fromkeys(new_changes)
                pending = [change.description for change in planned if change.method]
                if dry_run or not pending:
                    return [change.description for change in applied_changes]
                pending_reason = pending[0]
            except UnavailableError as error:
                # A broker that has just failed stays in the cluster metadata for a few seconds.
                if not has_connected:
                    raise
                pending_reason = str(error)
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"Kafka did not converge within {_CONVERGENCE_TIMEOUT} s: {pending_reason}"
                )
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, 0.5)

    async def _plan_topics(
        self, desired_topics: Sequence[TopicSpec], broker: BrokerConnection
    ) -> list[_ClusterChange]:
        existing_topics = await broker.describe_topics([topic.name for topic in desired_topics])
        topic_configs = await broker.describe_topic_configs(
            {t.name: t.config for t in desired_topics if t.name in existing_topics}
        )
        changes = []
        for topic in desired_topics:
            name, partition_count = topic.name, topic.partitions
            if name not in existing_topics:
                new_topic = NewTopic(
                    name, partition_count, self._replication_factor, config=dict(topic.config)
                )
                changes.append(
                    _ClusterChange(
                        f"create topic {name} (partitions: {partition_count})", "create_topics", new_topic
                    )
                )
                continue
            if existing_topics[name].replica_count < self._replication_factor:
                raise ConfigError(
                    f"topic {name} has {existing_topics[name].replica_count} replicas, but "
                    f"kafka.replication is {self._replication_factor}: reassign its partitions, or lower "
                    "the setting"
                )
            if len(existing_topics[name].leaders) < partition_count:
                description = f"grow topic {name} to {partition_count} partitions"
                changes.append(
                    _ClusterChange(description, "create_partitions", NewPartitions(name, partition_count))
                )
            if changed_config := {
                k: v for k, v in topic.config.items() if not _is_same_value(v, topic_configs[name].get(k))
            }:
                changes.append(_build_config_change(name, changed_config))
        return changes or ([] if await broker.is_serving_topics(existing_topics) else [_WAIT_FOR_LEADER])

    async def _plan_acls_and_quotas(
        self, users: Mapping[str, Principal], broker: BrokerConnection
    ) -> list[_ClusterChange]:
        quotas = await broker.describe_quotas()
        changes = [
            _ClusterChange(
                f"limit {user} to {principal.quota} bytes a second"
                if principal.quota
                else f"remove the quota of {user}",
                "quotas",
                (user, principal.quota),
            )
            for user, principal in users.items()
            if quotas.get(user) != principal.quota
        ]
        existing_acls = await broker.describe_acls()
        if existing_acls is None:
            return [*changes, _ClusterChange("skip access rules: the broker has no authorizer")]
        desired_acls = {
            self._to_acl(user, permission)
            for user, principal in users.items()
            for permission in principal.permissions
        }
        managed_principals = {f"User:{user}" for user in users}
        obsolete_acls = {acl for acl in existing_acls - desired_acls if acl.principal in managed_principals}
        # Adding before removing leaves no gap when one rule replaces another.
        changes += [_build_acl_change(acl, add=True) for acl in sorted(desired_acls - existing_acls)]
        return changes + [_build_acl_change(acl, add=False) for acl in sorted(obsolete_acls)]

    def _to_acl(self, user: str, permission: Permission) -> Acl:
        name, pattern = self._settings.prefix + permission.name, ResourcePatternType.LITERAL
        if name.endswith("*") and name != "*":
            name, pattern = name[:-1], ResourcePatternType.PREFIXED
        operation, allow = AclOperation[permission.operation.upper()], AclPermissionType.ALLOW
        return Acl(
            _RESOURCE_TYPE_CODES[permission.resource],
            name,
            pattern.value,
            f"User:{user}",
            "*",
            operation.value,
            allow.value,
        )

    async def _plan_logins(
        self, passwords: dict[str, str], brokers: list[BrokerConnection]
    ) -> list[_ClusterChange]:
        """Test each password by logging in, as Kafka cannot return it. Removes valid `passwords` entries."""
        if not passwords:
            return []
        if not self._settings.uses_sasl:
            return [_ClusterChange("skip logins: the connection to the broker does not use SASL")]
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LOGINS)

        async def try_login(user: str) -> None:
            user_settings = replace(
                self._scram_settings, username=user, password=passwords[user], password_file=None
            )
            async with semaphore:
                with contextlib.suppress(CredentialError):
                    for broker in brokers:
                        (await connect_to_broker(user_settings, broker.address)).close()
                    del passwords[user]

        await _gather_all(map(try_login, passwords.keys() & await self._fetch_scram_users()))
        credential_info = ScramCredentialInfo(self._scram_mechanism, _SCRAM_ITERATIONS)
        return [
            _ClusterChange(
                f"set the login of {user}",
                "alter_user_scram_credentials",
                UserScramCredentialUpsertion(user, credential_info, password.encode()),
            )
            for user, password in passwords.items()
        ]

    async def _fetch_scram_users(self) -> set[str]:
        users = await self._await_result(
            await self._call_admin_client("describe_user_scram_credentials"), "list logins"
        )
        return {
            user
            for user, credentials in (users or {}).items()
            if any(
                credential_info.mechanism == self._scram_mechanism
                for credential_info in credentials.scram_credential_infos
            )
        }

    async def _apply_changes(self, changes: Sequence[_ClusterChange], broker: BrokerConnection) -> None:
        for method in dict.fromkeys(change.method for change in changes if change.method):
            for batch in batched(
                (change for change in changes if change.method == method),
                _MAX_CHANGES_PER_REQUEST,
                strict=False,
            ):
                arguments = [change.argument for change in batch]
                if method == "quotas":
                    await broker.set_quotas(dict(arguments))
                else:
                    futures = await self._call_admin_client(method, arguments)
                    await _gather_all(
                        map(
                            self._await_result,
                            futures.values(),
                            (change.description for change in batch),
                            strict=False,
                        )
                    )

    async def _call_admin_client(self, method: str, *arguments: Any) -> Any:
        # A second client would replace the first, whose requests then fail.
        async with self._connect_lock:
            if self._client is None:
                self._client = await asyncio.to_thread(AdminClient, _build_client_options(self._settings))
        if self._settings.uses_tokens:
            await asyncio.to_thread(self._client.poll, 0)  # librdkafka asks for a new token only here.
        return await asyncio.to_thread(getattr(self._client, method), *arguments, request_timeout=60)

    async def _await_result(self, future: Future[Any], action: str) -> Any:
        try:
            return await asyncio.wrap_future(future)
        except KafkaException as exception:
            error = exception.args[0]
            # Another administrator may be applying the same change concurrently.
            if error.code() in _ALREADY_APPLIED_ERRORS or "already has" in error.str():
                return None
            error_type: type[GatelineError] = ConfigError
            if error.code() in _AUTHORIZATION_ERRORS:
                error_type = CredentialError
            elif error.code() in _RETRIABLE_ERRORS:
                error_type = UnavailableError
            remedy = ""
            if error.code() in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG):
                remedy = ". If the provider limits that setting, declare it under [kafka.topic_limits]"
            elif error_type is CredentialError and self._settings.has_external_logins:
                remedy = ". Create the ACLs that `gateline apply --print-acls` prints"
            reason = error.str().rstrip(".") + remedy if remedy else error.str()
            raise error_type(f"Kafka could not {action}: {reason}") from exception


async def has_authorizer(settings: KafkaSettings) -> bool:
    """Return whether every reachable broker denies this login what no ACL allows. Needs no permission."""
    return all(await _query_reachable_brokers(settings, BrokerConnection.is_deny_by_default))


async def check_releases(settings: KafkaSettings) -> None:
    await _query_reachable_brokers(settings, BrokerConnection.check_release)


async def _query_reachable_brokers(
    settings: KafkaSettings, query: Callable[[BrokerConnection], Awaitable[Any]]
) -> list[Any]:
    responses = []
    for node_id, address in (await discover_brokers(settings)).items():
        with (
            contextlib.suppress(UnavailableError),
            contextlib.closing(await connect_to_broker(settings, address, node_id)) as connection,
        ):
            responses.append(await query(connection))
    if not responses:
        raise UnavailableError(f"cannot reach any broker that {settings.bootstrap} advertises")
    return responses


def _combine_broker_plans(plan: Callable[[BrokerConnection], Awaitable[list[_ClusterChange]]]) -> _Planner:
    async def plan_all_brokers(brokers: list[BrokerConnection]) -> list[_ClusterChange]:
        return [change for changes in await _gather_all(map(plan, brokers)) for change in changes]

    return plan_all_brokers


async def _gather_all(awaitables: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but waits for all `awaitables` before it raises."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _is_same_value(expected: str, actual: str | None) -> bool:
    """Compare config values. The broker reformats numbers: it returns 0.0001 as 1.0E-4."""
    try:
        return expected == actual or float(expected) == float(actual or "")
    except ValueError:
        return False


def _build_config_change(topic: str, values: Mapping[str, str]) -> _ClusterChange:
    entries = [ConfigEntry(k, v, incremental_operation=AlterConfigOpType.SET) for k, v in values.items()]
    return _ClusterChange(
        f"set {', '.join(f'{key}={value}' for key, value in values.items())} on topic {topic}",
        "incremental_alter_configs",
        ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries),
    )


def _build_acl_change(acl: Acl, *, add: bool) -> _ClusterChange:
    pattern, operation = ResourcePatternType(acl.pattern), AclOperation(acl.operation)
    permission = AclPermissionType(acl.permission)
    resource_type = next(
        (name for name, code in _RESOURCE_TYPE_CODES.items() if code == acl.resource), "resource"
    )
    rule = (
        f"{permission.name.lower()} {acl.principal.removeprefix('User:')} to {operation.name.lower()} "
        f"{resource_type.replace('_', ' ')} {acl.name}"
        f"{'*' if pattern == ResourcePatternType.PREFIXED else ''}"
        f"{'' if acl.host == '*' else f' from {acl.host}'}"
    )
    fields = (ResourceType(acl.resource), acl.name, pattern, acl.principal, acl.host, operation, permission)
    if add:
        return _ClusterChange(rule, "create_acls", AclBinding(*fields))
    return _ClusterChange(f"no longer {rule}", "delete_acls", AclBindingFilter(*fields))


def _build_client_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap.servers": settings.bootstrap,
        "security.protocol": settings.security_protocol,
        "ssl.ca.location": settings.ca_file,
        "ssl.certificate.location": settings.cert_file,
        "ssl.key.location": settings.key_file or settings.cert_file,
        "allow.auto.create.topics": False,
        "log_level": 0,
    }
    if settings.uses_tokens:
        provider = get_token_provider(settings)
        options["sasl.mechanism"] = "OAUTHBEARER"
        options["oauth_cb"] = lambda _: (*provider.get_token(), settings.username, provider.extensions())
    elif settings.uses_sasl:
        options["sasl.mechanism"] = settings.sasl_mechanism
        options["sasl.username"] = settings.username
        options["sasl.password"] = read_password(settings)
    return {key: value for key, value in options.items() if value is not None}
