"""Reads `topology/pipeline.toml`, and derives topics and permissions from it."""

import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, Literal

from gateline.core.control import CONTROL_TOPIC, STORED_FORMAT, Control, format_toolset_control_topic
from gateline.core.erasure import CleanupSchedule
from gateline.core.oncall_protocol import ONCALL_STAGE
from gateline.core.recovery import INTAKE_TOPIC
from gateline.core.reservations import RESERVATIONS_TOPIC
from gateline.core.stage_health import HEALTH_TOPIC
from gateline.stream.admin import Permission, TopicSpec

DEAD_LETTERS = "dead-letters"
VIEWS = "views"
INDEXER = "indexer"

_GATE_OUTPUTS = ("journal", "results.{tenant}", "payloads.{tenant}")
_DEFAULT_SCHEDULE = CleanupSchedule()
type Codec = Literal["gzip", "zstd"]


@dataclass(frozen=True)
class StageSpec:
    name: str
    decides: str
    input: str
    next: str | None = None
    sends_to: Sequence[str] = ()
    writes: Sequence[str] = ()
    reads: Sequence[str] = ()
    rolls: Sequence[str] = ()
    """Topics to which it appends markers, besides the inputs that it sends to."""
    outside: bool = False
    """External clients write its input topic, so each record is one message instead of a record batch."""
    secrets: bool = False
    tables: Sequence[str] = ()
    """Further topics that it reads into its `Control`."""
    fresh: bool = False
    stateful: bool = False
    """A gate that keeps state for a call until its settlement."""
    stateless: bool = False
    """A gate that uses no transactions, so its output may repeat."""
    deduplicates: bool = False
    """The gate that follows the stateless ones."""
    trusted: bool = True
    toolset_input: str | None = None
    """A further input for each toolset, which its executor writes."""
    toolset_setting: Literal["oauth"] | None = None
    """The setting of the deployment that lists the toolsets whose `toolset_input` it reads. None for all."""
    manages_toolsets: bool = False
    module: str | None = None
    """Its code, if that is not in `gateline.stages`."""
    process: str = "gates-1"
    toolset: str | None = None

    @property
    def instance_name(self) -> str:
        """The stage instance's name, used as consumer group and principal: `budget`, `executor.desk`."""
        return f"{self.name}.{self.toolset}" if self.toolset else self.name

    @property
    def state_topic(self) -> str:
        return f"state.{self.instance_name}"

    @property
    def table_topics(self) -> list[str]:
        control_topic = CONTROL_TOPIC if self.trusted else format_toolset_control_topic(self.toolset or "")
        return [control_topic, *([f"secrets.{self.name}"] if self.secrets else []), *self.tables]

    def list_inputs(self, control: Control) -> list[str]:
        """Return `input` and the input of each toolset, since a removed one may still have outcomes."""
        if not self.toolset_input:
            return [self.input]
        toolsets = (
            tuple(control.deployment.get(self.toolset_setting, ()))
            if self.toolset_setting
            else (*control.deployment["toolsets"], *control.deployment.get("removed_toolsets", ()))
        )
        return [self.input, *(self.toolset_input.format(toolset=toolset) for toolset in toolsets)]

    def get_transactional_id(self, partition: int | str) -> str | None:
        """The id names the stored format, so that the ACLs keep a worker of another format from writing."""
        return None if self.stateless else f"stage.v{STORED_FORMAT}.{self.instance_name}.{partition}"

    def get_roller_id(self, partition: int | str) -> str:
        """The transactional id with which it writes markers."""
        return f"stage.v{STORED_FORMAT}.{self.instance_name}.roller.{partition}"


@dataclass(frozen=True)
class ViewsSpec:
    decides: str
    input: str
    changelogs: dict[str, str]
    """The changelog topic of each Faust table, by table name."""
    output: str


@dataclass(frozen=True)
class RoleSpec:
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    transactional_ids: Sequence[str] = ()

    def get_permissions(self, tenant: str) -> frozenset[Permission]:
        return frozenset(
            [Permission("topic", topic.format(tenant=tenant), "read") for topic in self.reads]
            + [Permission("topic", topic.format(tenant=tenant), "write") for topic in self.writes]
            + [
                Permission("transactional_id", _format_pattern(i, tenant), "write")
                for i in self.transactional_ids
            ]
        )


@dataclass(frozen=True)
class Topology:
    stages: dict[str, StageSpec]
    views: ViewsSpec
    indexer: RoleSpec
    memory_toolset: RoleSpec
    oncall_stage: RoleSpec
    oncall_client: RoleSpec
    roles: dict[str, RoleSpec]
    topics: dict[str, dict[str, Any]]
    kinds: dict[str, dict[str, str]] = field(repr=False)

    def get_stage_instances(self, toolsets: Iterable[str]) -> dict[str, StageSpec]:
        """Return the stage instances by name: one executor per toolset, and one of each other stage."""
        stage_instances: list[StageSpec] = []
        for stage in self.stages.values():
            if "{toolset}" in stage.input:
                stage_instances += [
                    replace(
                        stage,
                        toolset=toolset,
                        input=stage.input.format(toolset=toolset),
                        writes=[topic.format(toolset=toolset) for topic in stage.writes],
                    )
                    for toolset in toolsets
                ]
            else:
                stage_instances.append(stage)
        return {stage_instance.instance_name: stage_instance for stage_instance in stage_instances}

    def group_by_process(self, toolsets: Iterable[str]) -> dict[str, list[str]]:
        """Return what each worker process of `gateline up` runs. Each executor has a process of its own."""
        processes: dict[str, list[str]] = {}
        for name, stage_instance in self.get_stage_instances(toolsets).items():
            processes.setdefault(name if stage_instance.toolset else stage_instance.process, []).append(name)
        next(iter(processes.values())).append(INDEXER)
        return processes

    def get_stage_principals(
        self, toolsets: Iterable[str], removed_toolsets: Iterable[str] = (), memory_toolset: str | None = None
    ) -> dict[str, frozenset[Permission]]:
        """Return the permissions of every stage credential: the stage instances, views and indexer."""
        principals = {}
        for name, stage_instance in self.get_stage_instances(toolsets).items():
            principals[name] = self.get_stage_permissions(stage_instance)
            if memory_toolset and stage_instance.toolset == memory_toolset:
                principals[name] |= self.memory_toolset.get_permissions("*")
        removed_instances = [
            stage_instance
            for stage_instance in self.get_stage_instances(removed_toolsets).values()
            if stage_instance.toolset
        ]
        for stage in self.stages.values():
            if stage.manages_toolsets:
                principals[stage.instance_name] = principals[stage.instance_name].union(
                    *map(self.get_stage_permissions, removed_instances)
                )
        principals[ONCALL_STAGE] |= self._get_operating_permissions()
        indexer_permissions = self.indexer.get_permissions("*") | {Permission("group", INDEXER, "read")}
        return principals | {VIEWS: self._get_views_permissions(), INDEXER: indexer_permissions}

    def is_trimmed(self, topic: str) -> bool:
        return self._find_topic_declaration(topic)["kind"] in ("inbox", "flow")

    def is_backed_up(self, topic: str) -> bool:
        """A backup waits until the trimmed topics are processed, and the views are rebuilt."""
        is_omitted = self.is_trimmed(topic) or topic in self.views.changelogs.values()
        return not is_omitted and self._find_topic_declaration(topic).get("backup", True)

    def get_shared_topics(
        self, toolsets: Iterable[str], partitions: int, schedule: CleanupSchedule = _DEFAULT_SCHEDULE
    ) -> list[TopicSpec]:
        stage_instances = self.get_stage_instances(toolsets).values()
        # Changelogs first: a stage that is assigned a new input partition needs its changelog partition.
        names = [
            *(stage_instance.state_topic for stage_instance in stage_instances),
            *self.views.changelogs.values(),
        ]
        names += [
            topic
            for stage_instance in stage_instances
            for topic in (*stage_instance.table_topics, stage_instance.input)
        ]
        names += [
            topic
            for stage_instance in stage_instances
            if stage_instance.toolset
            for topic in stage_instance.writes
        ]
        names += [name for name in self.topics if "{" not in name]
        return [self._build_topic_spec(name, partitions, schedule) for name in dict.fromkeys(names)]

    def get_tenant_topics(
        self, tenant: str, schedule: CleanupSchedule = _DEFAULT_SCHEDULE
    ) -> list[TopicSpec]:
        return [
            self._build_topic_spec(name.format(tenant=tenant), 1, schedule)
            for name in self.topics
            if "{tenant}" in name
        ]

    def get_stage_permissions(self, stage: StageSpec) -> frozenset[Permission]:
        inputs = [self.stages[name].input for name in (stage.next, *stage.sends_to) if name]
        write_topics = [
            *inputs,
            *stage.writes,
            *stage.rolls,
            stage.state_topic,
            *([DEAD_LETTERS, INTAKE_TOPIC] if stage.trusted else []),
        ]
        own_inputs = [name.format(toolset="*") for name in (stage.input, stage.toolset_input) if name]
        permissions = {
            *(
                Permission("topic", name, "read")
                for name in (*own_inputs, stage.state_topic, *stage.table_topics)
            ),
            *(Permission("topic", name.format(tenant="*", toolset="*"), "write") for name in write_topics),
            *(Permission("topic", name.format(tenant="*"), "read") for name in stage.reads),
            Permission("group", stage.instance_name, "read"),
        }
        transactional_id = stage.get_transactional_id("*") or stage.get_roller_id("*")
        permissions.add(Permission("transactional_id", transactional_id, "write"))
        # Kafka's permission to delete records also deletes the topic, which would stop its writer.
        trimmed_topics = list(filter(self.is_trimmed, own_inputs)) if stage.trusted else []
        if stage.manages_toolsets:
            trimmed_topics.append(self.stages["executor"].input.format(toolset="*"))
        return frozenset(permissions).union(Permission("topic", name, "delete") for name in trimmed_topics)

    def get_role_permissions(self, name: str, tenant: str) -> frozenset[Permission]:
        if name == "oncall":
            return self._get_oncall_permissions()
        # Most Kafka clients require a consumer group, even to read a topic.
        groups = _format_pattern(name + ".{tenant}.*", tenant)
        return self.roles[name].get_permissions(tenant) | {Permission("group", groups, "read")}

    def _get_oncall_permissions(self) -> frozenset[Permission]:
        """It may see which stages have members, to name those that are stopped."""
        groups = (Permission("group", name, "describe") for name in self.get_stage_instances([]))
        return self.oncall_client.get_permissions("*").union(groups)

    def _get_operating_permissions(self) -> frozenset[Permission]:
        topics = (name.format(stage="*", toolset="*", tenant="*") for name in self.topics)
        groups = (*self.get_stage_instances(["*"]), VIEWS, INDEXER)
        return self.oncall_stage.get_permissions("*").union(
            (Permission("topic", name, "describe") for name in topics),
            (Permission("group", name, "describe") for name in groups),
        )

    def _get_views_permissions(self) -> frozenset[Permission]:
        changelogs, stage_instances = self.views.changelogs.values(), self.get_stage_instances(["*"]).values()
        return frozenset(
            [
                Permission("topic", name, "read")
                for name in (self.views.input, RESERVATIONS_TOPIC, *changelogs)
            ]
            + [
                Permission("topic", name, "write")
                for name in (self.views.output.format(tenant="*"), HEALTH_TOPIC, *changelogs)
            ]
            + [Permission("group", VIEWS, "read"), Permission("group", INDEXER, "describe")]
            + [Permission("topic", stage_instance.input, "describe") for stage_instance in stage_instances]
            + [
                Permission("group", stage_instance.instance_name, "describe")
                for stage_instance in stage_instances
            ]
        )

    def get_codec(self, topic: str) -> Codec | None:
        """Return the codec with which stages compress `topic`, or None if it is stored uncompressed."""
        return next((codec for pattern, codec in self._codec_rules if fnmatchcase(topic, pattern)), None)

    @cached_property
    def _codec_rules(self) -> list[tuple[str, Codec | None]]:
        """Topic patterns and their codecs. The first match applies."""

        def list_topics(permission_sets: Iterable[frozenset[Permission]], operation: str) -> set[str]:
            return {
                permission.name
                for permissions in permission_sets
                for permission in permissions
                if (permission.resource, permission.operation) == ("topic", operation)
            }

        instances = self.get_stage_instances(["*"]).values()
        clients = [role.get_permissions("*") for role in (*self.roles.values(), self.oncall_client)]
        executors = [self.get_stage_permissions(instance) for instance in instances if instance.toolset]
        stage_topics = list_topics(map(self.get_stage_permissions, instances), "write")
        return [
            # An untrusted writer could store a batch that exhausts its reader's memory when decompressed.
            *((pattern, None) for pattern in list_topics([*clients, *executors], "write")),
            # Every Kafka client can read gzip, whereas zstd often needs another library.
            *((pattern, "gzip") for pattern in stage_topics & list_topics(clients, "read")),
            *((pattern, "zstd") for pattern in stage_topics),
        ]

    def _find_topic_declaration(self, topic: str) -> dict[str, Any]:
        topic_prefix = topic.partition(".")[0]
        return next(
            declaration for name, declaration in self.topics.items() if name.partition(".")[0] == topic_prefix
        )

    def _build_topic_spec(self, name: str, partitions: int, schedule: CleanupSchedule) -> TopicSpec:
        declaration = self._find_topic_declaration(name)
        config = {**self.kinds["all"], **self.kinds[declaration["kind"]], **declaration.get("config", {})}
        if declaration.get("content"):
            config |= _build_cleanup_config(config, schedule)
        if self.get_codec(name):
            config["compression.type"] = "producer"
        return TopicSpec(name, partitions if declaration.get("partitioned") else 1, config)


def _format_pattern(pattern: str, tenant: str) -> str:
    """Kafka matches only prefixes, so the name ends at the first `*`, which may be in `tenant`."""
    return "".join(pattern.format(tenant=tenant).partition("*")[:2])


def _build_cleanup_config(config: dict[str, str], schedule: CleanupSchedule) -> dict[str, str]:
    """The settings under which erased content leaves a topic by the deadline."""
    if "compact" in config["cleanup.policy"]:
        age = str(schedule.compacted_segment_age)
        return {"segment.ms": age, "max.compaction.lag.ms": age, "min.compaction.lag.ms": "0"}
    age_ms, retention = schedule.trimmed_segment_age, int(config["retention.ms"])
    if retention < 0:
        return {"segment.ms": str(age_ms)}
    return dict.fromkeys(("segment.ms", "retention.ms"), str(min(age_ms // 2, retention)))


def _link_gates(entries: Sequence[dict[str, Any]], next_stage: str) -> Iterator[StageSpec]:
    """Derive each gate's topics from its position in `entries`."""
    stateful_names: list[str] = []
    for entry, next_name in zip(
        entries, [*(entry["name"] for entry in entries[1:]), next_stage], strict=True
    ):
        entry.setdefault("input", f"to.{entry['name']}")
        gate = StageSpec(**entry, next=next_name)
        if not stateful_names and not gate.stateful:
            yield replace(gate, stateless=True)
            continue
        # The first stateful gate passes withdrawals on to the approval stage.
        sends_to = dict.fromkeys([*(stateful_names or ["approval"]), *gate.sends_to])
        yield replace(
            gate,
            sends_to=list(sends_to),
            writes=[*_GATE_OUTPUTS, *gate.writes],
            deduplicates=not stateful_names,
        )
        if gate.stateful:
            stateful_names.append(gate.name)


@cache
def load_topology() -> Topology:
    return parse_topology((files("gateline") / "topology" / "pipeline.toml").read_text("utf-8"))


def parse_topology(text: str) -> Topology:
    declaration = tomllib.loads(text)
    stages = [StageSpec(**stage) for stage in declaration["stages"]]
    return Topology(
        stages={stage.name: stage for stage in (*_link_gates(declaration["gates"], stages[0].name), *stages)},
        views=ViewsSpec(**declaration["views"]),
        indexer=RoleSpec(**declaration["indexer"]),
        memory_toolset=RoleSpec(**declaration["memory_toolset"]),
        oncall_stage=RoleSpec(**declaration["oncall_stage"]),
        oncall_client=RoleSpec(**declaration["oncall_client"]),
        roles={name: RoleSpec(**role) for name, role in declaration["roles"].items()},
        topics=declaration["topics"],
        kinds=declaration["kinds"],
    )
