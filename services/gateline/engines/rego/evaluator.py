"""Evaluates batches on OPA. A request that fails or is slow is split by tenant, then into single inputs."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.policy import PolicyBundle
from gateline.engines.contract import (
    LOAD_TIMEOUT,
    DecisionList,
    PolicyError,
    build_failure_decision,
    describe_timeout,
    to_decision,
)
from gateline.engines.rego.install import BundleInstallation
from gateline.engines.rego.server import OpaTransport
from gateline.engines.scheduling import group_undecided_by_tenant, run_concurrently

_MAX_REQUEST_INPUTS = 256
_MAX_REQUEST_BYTES = 2**19
_LARGE_INPUT_BYTES = 2**15
_SPLIT_REQUEST_INPUTS = 16
_MAX_MIXED_REQUESTS = 4
_MAX_REQUESTS_PER_TENANT = 32
_MAX_REQUESTS_PER_SERVER = 48


@dataclass(frozen=True)
class SharedOpaServer:
    """An OPA server, and the limits that all of this process's bundles on it share."""

    server: OpaTransport
    request_semaphore: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_REQUESTS_PER_SERVER)
    )
    upload_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class RegoEvaluator:
    def __init__(self, bundle: PolicyBundle, shared: SharedOpaServer) -> None:
        self._version = bundle.version
        self._shared = shared
        self._installation = BundleInstallation(bundle, shared.server, shared.upload_lock)
        self._install_task: asyncio.Task[None] | None = None
        self._install_count = 0

    async def load_bundle(self) -> None:
        if not self._install_count:
            await self._wait_for_install()

    async def decide(self, inputs: list[dict[str, Any]], decisions: DecisionList, timeout: float) -> None:
        await _BatchEvaluation(
            self._query_decisions,
            self._installation.encode_input,
            self._shared,
            inputs,
            decisions,
            self._version,
            timeout,
        ).evaluate_inputs()

    def close(self) -> None:
        if self._install_task:
            self._install_task.cancel()

    async def _wait_for_install(self) -> None:
        if self._install_task is None or self._install_task.done():
            self._install_task = asyncio.create_task(self._install_bundle())
            self._install_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        # Shielded, so that the install continues for later batches if this batch times out.
        await asyncio.shield(self._install_task)

    async def _install_bundle(self) -> None:
        try:
            async with asyncio.timeout(LOAD_TIMEOUT):
                await self._installation.install_bundle()
        except TimeoutError:
            raise UnavailableError(f"OPA did not take the policy within {LOAD_TIMEOUT:g} s") from None
        self._install_count += 1

    async def _query_decisions(self, inputs: list[bytes]) -> list[list[Any]]:
        install_count = self._install_count
        results = await self._installation.query_decisions(inputs)
        if results is None:  # OPA has restarted
            if install_count == self._install_count:
                await self._wait_for_install()
            results = await self._installation.query_decisions(inputs)
        if results is None:
            raise UnavailableError("OPA does not keep the policy")
        return results


@dataclass
class _BatchEvaluation:
    query: Callable[[list[bytes]], Awaitable[list[list[Any]]]]
    encode: Callable[[dict[str, Any]], bytes]
    shared: SharedOpaServer
    inputs: list[dict[str, Any]]
    decisions: DecisionList
    version: str
    timeout: float
    large_indices: set[int] = field(default_factory=set)

    async def evaluate_inputs(self) -> None:
        if len(self.inputs) > 1:
            groups = self._encode_groups(range(len(self.inputs)), _MAX_REQUEST_INPUTS)
            await run_concurrently(self._evaluate_group, groups, asyncio.Semaphore(_MAX_MIXED_REQUESTS))
        undecided = group_undecided_by_tenant(self.inputs, self.decisions)
        await run_concurrently(self._evaluate_tenant, undecided.values())

    async def _evaluate_tenant(self, indices: list[int]) -> None:
        semaphores = asyncio.Semaphore(_MAX_REQUESTS_PER_TENANT), self.shared.request_semaphore
        if len(indices) > _SPLIT_REQUEST_INPUTS:
            groups = self._encode_groups(indices, _SPLIT_REQUEST_INPUTS)
            await run_concurrently(self._evaluate_group, groups, *semaphores)
        while undecided := [index for index in indices if self.decisions[index] is None]:
            await run_concurrently(self._evaluate_input, undecided, *semaphores)

    def _encode_groups(self, indices: Sequence[int], max_inputs: int) -> Iterator[dict[int, bytes]]:
        """Lazy, so inputs are encoded only as fast as OPA responds. Large inputs are sent singly, later."""
        group: dict[int, bytes] = {}
        byte_count = 0
        for index in itertools.filterfalse(self.large_indices.__contains__, indices):
            if (encoded := self._encode_input(index)) is None:
                continue
            if len(encoded) > _LARGE_INPUT_BYTES:
                self.large_indices.add(index)
                continue
            group[index] = encoded
            byte_count += len(encoded)
            if len(group) == max_inputs or byte_count >= _MAX_REQUEST_BYTES:
                yield group
                group, byte_count = {}, 0
        if group:
            yield group

    def _encode_input(self, index: int) -> bytes | None:
        try:
            return self.encode(self.inputs[index])
        except TypeError as error:
            self.decisions[index] = build_failure_decision(f"the input is not JSON: {error}", self.version)
            return None

    async def _evaluate_group(self, group: dict[int, bytes]) -> None:
        """Leaves the whole group undecided if any of its inputs fails or is slow."""
        with suppress(PolicyError, TimeoutError):
            await self._send_request(group, self.timeout / 4)

    async def _evaluate_input(self, index: int) -> None:
        """Leaves the input undecided if it timed out because the server was stalled.

        A policy upload waits for every running query and blocks every new one, so one slow input can stall
        the server. An empty query tells that apart from this input being the slow one.
        """
        if (encoded := self._encode_input(index)) is None:
            return
        # Otherwise each write of an upload would wait for a new set of slow queries.
        async with self.shared.upload_lock:
            pass
        latency = asyncio.create_task(self._measure_latency(delay=self.timeout / 8))
        try:
            await self._send_request({index: encoded}, self.timeout)
        except PolicyError as error:
            self.decisions[index] = build_failure_decision(str(error), self.version)
        except TimeoutError:
            if await latency < self.timeout * 2 / 3:
                self.decisions[index] = build_failure_decision(describe_timeout(self.timeout), self.version)
        finally:
            latency.cancel()

    async def _measure_latency(self, delay: float) -> float:
        await asyncio.sleep(delay)
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        with suppress(GatelineError):  # the input's own request reports the error
            await self.query([])
        return loop.time() - start_time

    async def _send_request(self, group: dict[int, bytes], timeout: float) -> None:
        async with asyncio.timeout(timeout):
            results = await self.query(list(group.values()))
        for index, result in zip(group, results, strict=True):
            self.decisions[index] = to_decision(result[0] if result else None, self.version)
