"""A deployment whose stages are real `gateline worker` processes, on a real cluster."""

import asyncio
import json
import runpy
import secrets
import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from gateline import Operator
from gateline.config import parse_config
from gateline.core.errors import UnavailableError
from gateline.embedded.supervisor import ChildProcess
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.topology import load_topology
from gateline.testing.deployment import InProcessDeployment
from gateline.tools import RegistryToolset
from tests.faults.checker import GATE_TOPICS, check_promises
from tests.faults.history import WRITE_TOOLS, CommittedRecord, RunHistory, collect_keys
from tests.faults.workload import APPROVERS, build_project_settings

_FAULTS_DIRECTORY = Path(__file__).parent
_CHECKED_TOPICS = [
    *("proposals", *GATE_TOPICS, "to.settlement", "outcomes.desk", "journal", "dead-letters"),
    *("state.budget", "state.idempotency", "state.settlement", "state.resource", "state.approval"),
]


class WorkerDeployment(InProcessDeployment):
    def __init__(self, root, kafka, opa, limits, *, partitions=2, approval_ttl=10, with_faulty_toolset=False):
        """`with_faulty_toolset` adds a second toolset, whose tools hang or kill their process."""
        shutil.copytree(_FAULTS_DIRECTORY / "project", root, dirs_exist_ok=True)
        (root / "limits.json").write_text(json.dumps(asdict(limits)))
        settings = build_project_settings(limits, approval_ttl)
        if with_faulty_toolset:
            settings["tools"]["faulty"] = {"source": "tools:faulty_registry", "workers": 4}
        (root / "gateline.toml").write_text(_render_worker_config(settings))
        tools = runpy.run_path(str(root / "tools.py"))
        toolsets = {
            name: RegistryToolset(tools[toolset["source"].removeprefix("tools:")])
            for name, toolset in settings["tools"].items()
        }
        replication = len(kafka.bootstrap.split(","))
        config = replace(parse_config(settings, root), partitions=partitions, replication=replication)
        super().__init__(config, toolsets, config.data_directory)
        self.root, self.limits, self.workers, self.freeze_intervals = root, limits, {}, []
        self._kafka, self._opa = replace(kafka, prefix=f"t{secrets.token_hex(4)}."), opa
        self._ledger, self._paid_call_ids = [], set()
        self._ledger_file = self._exit_stack.enter_context((root / "ledger.jsonl").open("rb"))

    def create_operator(self):
        return Operator.load_or_create(self.data_directory, self._kafka, self._opa)

    def create_log(self, credential):
        return KafkaLog(credential.connection_settings)

    async def start_workers(self, module="gateline", /, **stages_by_name):
        """Start one worker process per name and wait until all are ready. One that exits is restarted."""
        env = {"PYTHONPATH": str(_FAULTS_DIRECTORY.parents[1]), "GATELINE_HOME": str(self.data_directory)}
        for name, stages in stages_by_name.items():
            command = [sys.executable, "-P", "-m", module, "worker", *stages.split(), "--name", name]
            self.workers[name] = ChildProcess(
                name, command, self.root / f"{name}.log", env=env, cwd=self.root, grace_period=60
            )
            self.workers[name].start_process()
        await asyncio.gather(*(self.workers[name].wait_until_ready(180) for name in stages_by_name))

    async def stop_replicas(self):
        await asyncio.gather(*(worker.kill_process() for worker in self.workers.values()))

    def get_cache_directory(self, name):
        return next(self.data_directory.glob(f"cache/*/named-{name}"))

    def get_true_time(self):
        return time.time() * 1000

    def read_ledger(self):
        while (line := self._ledger_file.readline()).endswith(b"\n"):
            self._ledger.append(entry := json.loads(line))
            if entry["event"] == "effect" and entry["tool"] in WRITE_TOOLS:
                self._paid_call_ids.add(entry["call"])
        self._ledger_file.seek(-len(line), 1)
        return self._ledger

    def read_paid_call_ids(self):
        """Return the ids of the WRITEs that took effect."""
        self.read_ledger()
        return self._paid_call_ids

    def has_taken_effect(self, call):
        return call in self.read_paid_call_ids()

    def is_zombie_possible(self):
        return any(self.get_true_time() <= until for _, until in self.freeze_intervals)

    async def check_history(self, workload_log, timeout):
        """Return the history and its violations as soon as there are none, or after `timeout` seconds.

        Calls in flight cause transient violations, so the check is repeated. Real violations persist.
        """
        deadline = time.monotonic() + timeout
        while True:
            try:
                violations = check_promises(history := await self._read_history(workload_log))
                if not violations or time.monotonic() > deadline:
                    return history, violations
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(2)

    async def _read_history(self, workload_log):
        tenant_topics = [
            topic.name for tenant in APPROVERS for topic in load_topology().get_tenant_topics(tenant)
        ]
        # Read in reverse pipeline order, so that the snapshot contains the cause of every record in it.
        ledger, topics = list(self.read_ledger()), {}
        for name in [*tenant_topics, *reversed(_CHECKED_TOPICS)]:
            topics[name] = [
                CommittedRecord(r.partition, r.offset, r.timestamp, r.key, r.value, dict(r.headers))
                for r in await self.read_records(name)
            ]
        return RunHistory(
            topics,
            ledger,
            workload_log,
            self.limits,
            freeze_intervals=self.freeze_intervals,
            **collect_keys(self, APPROVERS),
        )


def _render_worker_config(settings):
    tables = {f"tools.{name}": toolset for name, toolset in settings["tools"].items()}
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in (tables | {"limits": settings["limits"]}).items()
    )
