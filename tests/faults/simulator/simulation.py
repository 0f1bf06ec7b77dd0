"""Simulates one seed: the production stages, a workload and injected faults, in virtual time."""

import asyncio
import contextvars
import hashlib
import json
import logging
import math
import random
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override
from unittest.mock import patch

from gateline.client.operator import Operator
from gateline.config import parse_config
from gateline.core.errors import UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.engines import PolicyEngines
from gateline.engines.contract import to_decision
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from gateline.testing.deployment import InProcessDeployment
from gateline.tools import RegistryToolset
from tests.faults.checker import PromiseViolation, check_promises
from tests.faults.deciding_workload import DecidingWorkload
from tests.faults.history import ACCOUNT_TOOLS, HOSTILE_TOOL, TRANSFER_TOOL, RunHistory, collect_keys
from tests.faults.label_checks import format_decision_label
from tests.faults.payment_tools import WorkloadLimits, create_registry
from tests.faults.simulator.broker import SimulatedBroker, SimulatedConnection
from tests.faults.simulator.duplicates import RecordDuplicator
from tests.faults.simulator.hostile_executor import (
    HOSTILE_TOOLSET,
    OUTCOMES_TOPIC,
    HostileExecutor,
    hostile_registry,
)
from tests.faults.simulator.loop import VirtualTimeLoop
from tests.faults.simulator.outages import OUTAGE_KINDS, Outage
from tests.faults.simulator.process import (
    MAX_STALL_SECONDS,
    SimulatedClient,
    SimulatedWorker,
    get_stage_permissions,
)
from tests.faults.simulator.stage_errors import InjectedError, StageErrorInjector
from tests.faults.transfer_tool import create_transfer_tool
from tests.faults.workload import APPROVERS, Workload, build_project_settings

PROJECT_DIRECTORY = Path(__file__).parents[1] / "project"
LIMITS = WorkloadLimits(
    spending_cap=300, max_quotes=2, window=8, tool_timeout=1.5, failure_rate=0.3, transfer_key_ttl=5
)

_FAULT_PHASE_SECONDS = 16
_RECOVERY_SECONDS = 45
"""By this time every stall, freeze and restart that began in the fault phase has ended."""
_ORDER_COUNT = 14
_APPROVAL_TTL = 10
_MAX_DRAIN_SECONDS = 240
_LAGGING_TOPICS = ["to.budget", "execute.desk", "to.settlement", "outcomes.desk"]
_PENDING_STATE_PREFIXES = (
    b"started/",
    b"pending/",
    b"queue/",
    b"due/",
    b"quarantined/",
    b"reconciling/",
    b"recent/",
)
_TMPFS_DIRECTORY = next((directory for directory in ["/dev/shm"] if Path(directory).is_dir()), None)


@dataclass
class SimulationResult:
    violations: list
    counts: Counter
    """Faults injected, and journal events by kind."""
    trace_digest: str
    """A digest of when and where each record was committed."""


@dataclass(frozen=True)
class FaultPlan:
    """The faults that only some seeds have. Together they would make every seed slow."""

    worker_count: int
    fault_rate: float
    """The probability that a request fails or stalls, or that its process is killed or frozen."""
    lagging_topic: str | None
    """A topic whose records arrive late and in large batches."""
    duplicate_rate: float
    has_hostile_toolset: bool
    outage_kind: str | None
    stage_error_rate: float
    poison_rate: float
    """The fraction of orders on which a stage raises an exception or dies."""
    has_transfers: bool = False
    """Adds calls of the tool that has a reconciler and an `idempotency_key_ttl`."""
    has_account_workload: bool = False
    """Calls with loaders and locks. True for every fourth seed."""
    has_deciding_workload: bool = False
    """True for every fourth seed."""

    @classmethod
    def choose_faults(cls, rng):
        return cls(
            worker_count=rng.choice([1, 2, 4, 256]),
            fault_rate=rng.choice([0, 0.005, 0.01, 0.02, 0.04]),
            lagging_topic=rng.choice(_LAGGING_TOPICS) if rng.random() < 0.3 else None,
            duplicate_rate=rng.choice([0, 0.03, 0.03, 0.15]),
            has_hostile_toolset=rng.random() < 0.3,
            outage_kind=rng.choice(OUTAGE_KINDS) if rng.random() < 0.25 else None,
            stage_error_rate=rng.choice([0.1, 0.3]) if rng.random() < 0.25 else 0,
            poison_rate=0.15 if rng.random() < 0.2 else 0,
        )


class SimulatedPolicyEngine:
    """Implements project/policy/policy.rego in Python. The production `PolicyEngines` calls it."""

    def __init__(self, bundle):
        self._version = bundle.version

    async def load_bundle(self):
        """There are no rules to compile."""

    def close(self):
        """There are no resources to release."""

    async def decide(self, inputs, decisions, timeout):
        for index, policy_input in enumerate(inputs):
            region, amount = policy_input["context"]["region"], policy_input["action"]["arguments"]["amount"]
            if region == "broken":
                raise ConnectionError("the engine is down")
            if region == "slow":
                await asyncio.sleep(2 * timeout)
            approver_count = (amount >= 80) + (amount >= 90)
            effect = "DENY" if amount >= 100 else "REQUIRE_APPROVAL" if approver_count else "ALLOW"
            results_by_region = {
                "eu": {
                    "effect": effect,
                    "approvers": approver_count,
                    "labels": [format_decision_label(amount)],
                },
                "nonsense": {"effect": "PERHAPS"},
            }
            if (
                "decision" in policy_input["context"]
            ):  # From `DecidingWorkload`, which only the simulator runs.
                del results_by_region["eu"]["approvers"]
                results_by_region["eu"] |= policy_input["context"]["decision"]
            decisions[index] = to_decision(results_by_region.get(region), self._version)


class Simulation(InProcessDeployment):
    def __init__(self, rng, plan, temp_directory):
        self.rng, self.broker, self.fault_rate, self._plan = rng, SimulatedBroker(), 0, plan
        self.interrupted_calls = Counter()
        """By call id, how often an injected kill interrupted a batch with that call."""
        self._background_tasks = []
        self._duplicator = RecordDuplicator(self, plan.duplicate_rate)
        self._outage = Outage(self, plan.outage_kind)
        self.ledger, self.freeze_intervals, self.counts = [], [], Counter()
        self._temp_directory, self._directory_count = temp_directory, 0
        self._max_skew = rng.choice([0, 0, 50, 1500])
        self.workers, self._is_stopping = {}, False
        settings = build_project_settings(LIMITS, _APPROVAL_TTL)
        settings["tools"]["desk"]["workers"] = plan.worker_count
        if plan.has_hostile_toolset:
            settings["tools"][HOSTILE_TOOLSET] = {"source": "hostile_executor:hostile_registry"}
        config = replace(parse_config(settings, PROJECT_DIRECTORY), partitions=rng.choice([1, 1, 1, 2]))
        self._registry = create_registry(LIMITS, self._append_to_ledger, rng, self.get_true_time)
        self._registry.add(
            create_transfer_tool(LIMITS, self._append_to_ledger, lambda: self.ledger, self.get_true_time, rng)
        )
        registries = {"desk": self._registry, HOSTILE_TOOLSET: hostile_registry}
        toolsets = {name: RegistryToolset(registries[name]) for name in config.tools}
        super().__init__(config, toolsets, temp_directory / "home")

    def create_operator(self):
        kafka = KafkaSettings("memory", "PLAINTEXT")
        return Operator.load_or_create(
            self.data_directory, kafka, log=self.create_log(None), admin=self.broker
        )

    def create_log(self, credential):
        permissions = credential and load_topology().get_role_permissions(credential.role, credential.tenant)
        return SimulatedConnection(self.broker, SimulatedClient(self), permissions)

    def create_toolsets(self, worker):
        return {"desk": RegistryToolset(self._registry)}

    def get_true_time(self):
        return self.broker.get_true_time()

    def choose_clock_skew(self):
        return self.rng.randint(-self._max_skew, self._max_skew)

    def increment_count(self, name):
        self.counts[name] += 1

    def spawn_task(self, coroutine):
        """Run `coroutine` outside of any simulated process."""
        self._background_tasks.append(asyncio.create_task(coroutine, context=contextvars.Context()))

    def delay_fetches(self, topic, seconds):
        resume_times = self.broker.fetch_resume_times
        resume_times[topic] = max(resume_times.get(topic, 0), asyncio.get_running_loop().time() + seconds)

    def allocate_directory(self):
        self._directory_count += 1
        return self._temp_directory / str(self._directory_count)

    def has_taken_effect(self, call):
        return any(entry["call"] == call and entry["event"] == "effect" for entry in self.ledger)

    def is_zombie_possible(self):
        return any(self.get_true_time() <= until for _, until in self.freeze_intervals)

    def record_freeze(self, worker, seconds):
        if "executor.desk" in worker.stage_instances:
            self.freeze_intervals.append(
                (self.get_true_time(), self.get_true_time() + (seconds + 3 * LIMITS.tool_timeout + 1) * 1000)
            )

    def _append_to_ledger(self, entry):
        self.ledger.append(entry | {"time": self.get_true_time() + entry.get("delay", 0)})

    async def run_scenario(self):
        rng, plan = self.rng, self._plan
        self.broker.observers += [self._duplicator, self._outage]
        workload = Workload(self, self, rng, budget=350, anomaly_rate=0.3, poison_rate=plan.poison_rate)
        await workload.initialize_tenants()
        if deciding := plan.has_deciding_workload and DecidingWorkload(self, workload, rng):
            await deciding.initialize_tenant()
        groups = self._choose_worker_stages()
        supervisors = [
            asyncio.create_task(self._run_with_restarts(*indexed_group))
            for indexed_group in enumerate(groups)
        ]
        await asyncio.sleep(0.2)
        self.fault_rate = plan.fault_rate
        burst_times = [rng.uniform(0, _FAULT_PHASE_SECONDS) for _ in range(6)]
        tools = ("send_payment", "send_payment", "send_payment", "create_draft", "get_quote", "get_quote")
        schedule = [(rng.choice(burst_times), workload.submit_order(8, tools)) for _ in range(_ORDER_COUNT)]
        if plan.has_transfers:
            schedule += [
                (rng.choice(burst_times), workload.submit_order(8, [TRANSFER_TOOL])) for _ in range(4)
            ]
            schedule.append((0, workload.repeat_transfer(LIMITS.transfer_key_ttl, 4)))
        if plan.has_hostile_toolset:
            permissions = get_stage_permissions(f"executor.{HOSTILE_TOOLSET}")
            hostile_log = SimulatedConnection(self.broker, SimulatedClient(self), permissions)
            self.broker.observers.append(HostileExecutor(self, hostile_log))
            schedule += [
                (rng.choice(burst_times), workload.submit_order(2, [HOSTILE_TOOL])) for _ in range(4)
            ]
        if deciding:
            schedule += [(rng.choice(burst_times), deciding.submit_order()) for _ in range(6)]
            schedule += [(rng.uniform(0, _FAULT_PHASE_SECONDS), deciding.change_roles()) for _ in range(2)]
        if plan.has_account_workload:
            schedule += [
                (rng.choice(burst_times[:3]), workload.submit_order(8, ACCOUNT_TOOLS)) for _ in range(12)
            ]
        if plan.lagging_topic:
            schedule += [(start, self._delay_lagging_topic(6)) for start in (0, 6.1)]
        if plan.outage_kind:
            schedule += [(rng.uniform(35, 65), workload.process_open_requests(t)) for t in [*APPROVERS] * 2]
        schedule += [
            (rng.uniform(0, _FAULT_PHASE_SECONDS), workload.replace_grant(5)) for _ in range(rng.randrange(3))
        ]
        schedule += [
            (rng.uniform(0, _FAULT_PHASE_SECONDS), self._inject_disruption()) for _ in range(rng.randrange(4))
        ]
        schedule += [
            (rng.uniform(2, _FAULT_PHASE_SECONDS + 8), workload.process_open_requests(t))
            for t in APPROVERS
            for _ in range(8)
        ]
        actions = asyncio.gather(*(_run_after_delay(delay, action) for delay, action in schedule))
        await asyncio.sleep(_FAULT_PHASE_SECONDS)
        self.fault_rate = 0
        await actions
        await self._wait_until_idle()
        self._is_stopping = True
        for worker in self.workers.values():
            worker.stop_process()
        await asyncio.gather(*supervisors, *self._background_tasks)
        topics = {topic: self.broker.read_committed(topic) for topic in self.broker.topics}
        history_options = {
            "max_skew_ms": 2 * self._max_skew,
            "freeze_intervals": self.freeze_intervals,
            "interrupted_calls": self.interrupted_calls,
            "acl_violations": self.broker.acl_violations,
            "settlement_recovery_time": self._compute_recovery_time(),
            **collect_keys(self, APPROVERS),
        }
        return RunHistory(topics, self.ledger, workload.log, LIMITS, **history_options)

    def _choose_worker_stages(self):
        """Return each process's stage instances. The stage that has an outage runs alone."""
        rng, isolated_stage = self.rng, self._outage.stage_instance
        stage_instances = list(load_topology().get_stage_instances(["desk"]))
        rng.shuffle(stage_instances)
        groups = [stage_instances[index::4] for index in range(4)]
        groups.append(rng.choice([["executor.desk"], ["executor.desk", "budget", "idempotency"], groups[0]]))
        if isolated_stage:
            groups = [[name for name in group if name != isolated_stage] for group in groups]
            groups.append([isolated_stage])
        return list(filter(None, groups))

    def _compute_recovery_time(self):
        """Return the time from which no injected fault delays the settlement stage."""
        plan = self._plan
        if plan.stage_error_rate or plan.poison_rate or plan.outage_kind not in (None, "executor down"):
            return math.inf
        return self.get_true_time() + (_RECOVERY_SECONDS - asyncio.get_running_loop().time()) * 1000

    async def _run_with_restarts(self, worker_index, stage_instances):
        """Restart a worker whenever it exits, with a warm, stale, foreign or missing cache."""
        rng, instance = self.rng, self.rng.choice([None, f"slot-{worker_index}"])
        caches = (
            [self.allocate_directory()]
            if rng.random() < (0.6 if self._plan.poison_rate else 0.25)
            else [None]
        )
        while not self._is_stopping:
            cache = caches[-1]
            if cache:
                kind = rng.choice(["warm", "warm", "stale", "deleted", "mixed up"]) if caches[1:] else "new"
                cache = self._prepare_cache(kind, caches)
                self.increment_count(f"{kind} cache")
            worker = self.workers[worker_index] = SimulatedWorker(self, stage_instances, cache, instance)
            await asyncio.wait([worker.task])
            if not worker.task.cancelled():
                worker.task.result()
            caches.append(worker.cache_directory)
            await asyncio.sleep(rng.random() ** 2 * 8)
            await self._outage.wait_until_ended(stage_instances)

    def _prepare_cache(self, kind, previous_caches):
        directory = self.allocate_directory()
        if kind in ("new", "deleted"):
            directory.mkdir()
            return directory
        shutil.copytree(
            self.rng.choice(previous_caches[1:]) if kind == "stale" else previous_caches[-1], directory
        )
        if kind == "mixed up" and len(files := sorted(directory.glob("*.db"))) > 1:
            source, target = self.rng.sample(files, 2)
            for file in directory.glob(f"{source.name}*"):
                file.replace(directory / file.name.replace(source.name, target.name))
        return directory

    async def _delay_lagging_topic(self, seconds):
        self.delay_fetches(self._plan.lagging_topic, seconds)

    async def _inject_disruption(self):
        kind = self.rng.choice(["kill", "freeze", "restart", "restart", "skew", "skew", "grow", "tenant"])
        worker = self.rng.choice(list(self.workers.values()))
        self.increment_count(kind)
        with suppress(UnavailableError):
            if kind == "skew":
                partitions = [
                    (t, n)
                    for t, partition_logs in self.broker.topics.items()
                    for n in range(len(partition_logs))
                ]
                self.broker.clock_skews = {
                    Partition(*partition): self.choose_clock_skew() for partition in partitions
                }
            elif kind == "grow":
                self.config = replace(self.config, partitions=self.config.partitions + 1)
                await self.apply_config()
            elif kind == "tenant":
                await self.operator.create_tenant(f"new{self.counts[kind]}")
            elif not worker.task.done():
                {
                    "kill": worker.kill_process,
                    "freeze": worker.freeze_process,
                    "restart": worker.stop_process,
                }[kind]()

    async def _wait_until_idle(self):
        """Wait up to `_MAX_DRAIN_SECONDS` for the stages to drain. The checker reports unfinished calls."""
        await asyncio.sleep(MAX_STALL_SECONDS)  # A caller that timed out may have a write in flight.
        for _ in range(_MAX_DRAIN_SECONDS):
            stage_instances = load_topology().get_stage_instances(["desk"]).values()
            if not self._duplicator.pending_count and not any(map(self._has_work, stage_instances)):
                return
            await asyncio.sleep(1)

    def _has_work(self, stage_instance):
        inputs = [stage_instance.input]
        if stage_instance.toolset_input:
            inputs += [stage_instance.toolset_input.format(toolset=name) for name in self.config.tools]
        for index, changelog in enumerate(self.broker.topics[stage_instance.state_topic]):
            records, stable_offset = changelog.read_committed(0)
            state = {record.key: record.value for record in records}
            if stable_offset < len(changelog.records) or any(
                value and key.startswith(_PENDING_STATE_PREFIXES) for key, value in state.items()
            ):
                return True
            position = json.loads(state.get(b"position", '{"offset": 0}'))
            offsets = {topic: offset for topic, (offset, _) in position.get("other_inputs", {}).items()}
            offsets[stage_instance.input] = position["offset"]
            for topic in inputs:
                input_log = self.broker.topics[topic][index]
                unprocessed, next_offset = input_log.read_committed(offsets.get(topic, 0), 1)
                has_open_transaction = next_offset < len(input_log.records) and topic != OUTCOMES_TOPIC
                if unprocessed or has_open_transaction:
                    return True
        return False


async def _run_after_delay(delay, action):
    await asyncio.sleep(delay)
    await action


class _ExceptionCollector(logging.Handler):
    """Collects logged tracebacks as violations. Injected faults raise `GatelineError`, which logs none."""

    def __init__(self):
        super().__init__()
        self.violations = []

    @override
    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], InjectedError):
            self.violations.append(PromiseViolation(6, self.format(record)))


async def _run_simulation(rng, plan, temp_directory):
    async with Simulation(rng, plan, temp_directory) as simulation:
        injector = StageErrorInjector(simulation, plan.stage_error_rate, end_time=rng.uniform(4, 30))
        with patch("gateline.pipeline._open_stage", injector.open_stage):
            return await simulation.run_scenario(), simulation.counts


def simulate_seed(seed, *, verbose=False, **faults):
    """`faults` overrides fields of the `FaultPlan` that `seed` selects."""
    rng, collector = random.Random(seed), _ExceptionCollector()
    workloads = {
        "has_account_workload": seed % 4 == 1,
        "has_deciding_workload": seed % 4 == 0,
        "has_transfers": seed % 4 == 2,
    }
    plan = replace(FaultPlan.choose_faults(rng), **workloads | faults)
    with ExitStack() as stack:
        temp_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gateline-", dir=_TMPFS_DIRECTORY))
        )
        logger = logging.getLogger("gateline")
        stack.enter_context(patch.multiple(logger, handlers=[collector], propagate=verbose))
        stack.enter_context(
            patch.object(PolicyEngines, "_create_evaluator", lambda _, bundle: SimulatedPolicyEngine(bundle))
        )
        stack.enter_context(patch("gateline.client.operator.session.random", rng))
        # Some seeds lower the limits that such a short run would otherwise never reach.
        for name, choices in {
            "gateline.stream.processor.Processor.max_batch_size": [1000, 1000, 2],
            "gateline.stream.processor._MAX_TRANSACTION_BYTES": [4 * 2**20, 4 * 2**20, 3000],
            "gateline.stream.task._CLEANUP_INTERVAL_MS": [5_000 if plan.stage_error_rate else 60_000] * 2
            + [2_000],
            "gateline.stream.task._POSITION_INTERVAL_MS": [1_000, 1_000, 1],
            "gateline.stages.common.admission.SHARED_WINDOW_BYTES": [2**19, 2**19, 2**13],
            "gateline.stages.executor.output_limits.LARGE_OUTPUT_BYTES": [2**16, 2**16, 10],
            "gateline.stages.executor.output_limits.SHARED_WINDOW_BYTES": [100],
            "gateline.stream.state._MIN_GROUPED_ENTRIES": [8, 8, 1],
            "gateline.stream.state._MAX_UNSAVED_ENTRIES": [20_000, 3],
            "gateline.stream.memory._FETCH_RECORDS": [500, 500, 2],
        }.items():
            stack.enter_context(patch(name, rng.choice(choices)))
        runner = stack.enter_context(asyncio.Runner(loop_factory=VirtualTimeLoop))
        history, counts = runner.run(_run_simulation(rng, plan, temp_directory))
    counts += history.count_events()
    counts["proposals"] = len(history.proposals)
    trace = [(topic, [row[:3] for row in rows]) for topic, rows in sorted(history.topics.items())]
    return SimulationResult(
        check_promises(history) + collector.violations[:3],
        counts,
        hashlib.sha256(repr(trace).encode()).hexdigest(),
    )
