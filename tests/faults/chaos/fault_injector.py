"""Injects faults into the chaos run's own processes. Faults overlap, but each target has one at a time."""

import asyncio
import logging
import os
import signal
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace

from gateline.core.errors import GatelineError

FAULT_KINDS = (
    "kill a broker",
    "freeze a stage",
    "kill an executor",
    "kill OPA",
    "delete a cache",
    "freeze an executor",
    "kill a stage",
    "add a partition",
)
# Broker kills are rare because brokers restart slowly. Partitions are not added at random, because each one
# adds Kafka clients to every stage.
_RANDOM_FAULT_KINDS = [*FAULT_KINDS[1:7], "kill a stage", "kill a stage", "kill an executor", "kill a broker"]
_SECONDS_PAST_SESSION_TIMEOUT = 8


class FaultInjector:
    def __init__(self, deployment, cluster, opa, rng):
        self.completed_counts = Counter()
        self._deployment, self._cluster, self._opa, self._rng = deployment, cluster, opa, rng
        self.active_targets = []

    async def inject_faults(self, count, pause):
        """Inject each kind of fault once, then random kinds. Returns when every target has recovered."""
        async with asyncio.TaskGroup() as task_group:
            for index in range(count):
                await asyncio.sleep(pause)
                kind = (
                    FAULT_KINDS[index] if index < len(FAULT_KINDS) else self._rng.choice(_RANDOM_FAULT_KINDS)
                )
                kind = "add a partition" if index == 50 else kind
                while not (
                    idle_targets := [
                        name for name in self._list_targets(kind) if name not in self.active_targets
                    ]
                ):
                    kind = kind if index < len(FAULT_KINDS) else self._rng.choice(_RANDOM_FAULT_KINDS)
                    await asyncio.sleep(0.2)
                self.active_targets.append(target := self._rng.choice(idle_targets))
                task_group.create_task(self._inject_fault(kind, target))

    def _list_targets(self, kind):
        executors = [name for name in self._deployment.workers if name.startswith("executor")]
        if kind.endswith("executor"):
            return executors
        if kind.endswith("stage"):
            return [name for name in self._deployment.workers if name not in executors]
        return list(self._deployment.workers) if kind.endswith("cache") else [kind]

    async def _inject_fault(self, kind, target):
        match kind:
            case "kill a broker":
                node = self._rng.choice(self._cluster.nodes)
                await node.kill_node()
                await asyncio.sleep(self._rng.uniform(0, 5))
                await node.start_node()
            case "kill OPA":
                os.kill(await _wait_for_pid(self._opa), signal.SIGKILL)
                await asyncio.sleep(2)
            case "add a partition":
                await self._add_partition()
            case "freeze a stage" | "freeze an executor":
                with self._freeze_process(target, await _wait_for_pid(self._deployment.workers[target])):
                    await asyncio.sleep(_SECONDS_PAST_SESSION_TIMEOUT + self._rng.uniform(0, 4))
            case _:
                await self._kill_worker(target, delete_cache=kind == "delete a cache")
        self.completed_counts[kind] += 1
        self.active_targets.remove(target)

    async def _kill_worker(self, name, *, delete_cache):
        await (worker := self._deployment.workers[name]).kill_process()
        for file in self._deployment.get_cache_directory(name).glob("*.db*") if delete_cache else ():
            file.unlink()
        # Sometimes delay the restart past the session timeout, so that the other replica takes over.
        await asyncio.sleep(self._rng.choice([0, 0, 1, _SECONDS_PAST_SESSION_TIMEOUT]))
        worker.start_process()
        await worker.wait_until_ready(300)

    @contextmanager
    def _freeze_process(self, name, pid):
        interval = [self._deployment.get_true_time(), float("inf")]
        if name.startswith("executor"):
            self._deployment.freeze_intervals.append(interval)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            interval[1] = (
                self._deployment.get_true_time() + (3 * self._deployment.limits.tool_timeout + 1) * 1000
            )

    async def _add_partition(self):
        deployment = self._deployment
        deployment.config = replace(deployment.config, partitions=deployment.config.partitions + 1)
        async with asyncio.timeout(300):
            while True:
                # `apply` may fail while a broker is down. Retry, as an operator would.
                try:
                    return await deployment.apply_config()
                except GatelineError as error:
                    logging.warning("apply failed: %s", error)
                await asyncio.sleep(2)


async def _wait_for_pid(service):
    while not (pid := service.pid):
        await asyncio.sleep(0.1)
    return pid
