"""Isolates a `PolicyEngine` from its caller by running it on a separate thread, on copies of the inputs.

Inputs share one event loop thread. If the engine blocks that thread, each undecided input gets a new thread.
"""

import asyncio
import contextlib
import ctypes
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import orjson

from gateline.core.policy import Decision
from gateline.engines.contract import (
    DecisionList,
    PolicyEngine,
    build_failure_decision,
    describe_error,
    describe_timeout,
    encode_input,
    to_decision,
)
from gateline.engines.scheduling import get_tenant, group_undecided_by_tenant, run_concurrently

_MAX_RUNNING_THREADS_PER_TENANT = 16
_MAX_OVERDUE_THREADS_PER_TENANT = 128
"""A thread that is blocked outside Python cannot be stopped, so their number must be bounded."""


class _PolicyLoopThread:
    """An event loop on a daemon thread. It is long-lived, so an engine can keep connections open on it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        self.is_blocked = False
        self.thread = threading.Thread(target=self._run_loop, name="gateline-policy", daemon=True)
        self.thread.start()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop_event.wait())

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def wait_unless_blocked(self, future: asyncio.Future[Any], timeout: float) -> None:
        """Return when `future` is done, or when the loop has not run for a quarter of `timeout`."""
        heartbeat = threading.Event()
        while not (await asyncio.wait([future], timeout=timeout / 16))[0]:
            heartbeat.clear()
            self._loop.call_soon_threadsafe(heartbeat.set)
            if not (await asyncio.wait([future], timeout=timeout / 4))[0] and not heartbeat.is_set():
                self.is_blocked = True
                self._loop.call_soon_threadsafe(setattr, self, "is_blocked", False)
                blocking_task = asyncio.current_task(self._loop)
                asyncio.get_running_loop().call_later(timeout, self._interrupt_task, blocking_task)
                return

    def _interrupt_task(self, task: object) -> None:
        if task is not None and asyncio.current_task(self._loop) is task:
            _interrupt_thread(self.thread)

    def stop_loop(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is already closed
            self._loop.call_soon_threadsafe(self._stop_event.set)


class ThreadedEvaluator:
    def __init__(self, load_engine: Callable[[], PolicyEngine], version: str) -> None:
        self._load_engine = load_engine
        self._version = version
        self._engine: PolicyEngine | None = None
        self._loaded_version: object = None
        self._loop_threads = [_PolicyLoopThread()]
        self._overdue_threads: list[tuple[str, threading.Thread]] = []
        """Threads that are still running after their input timed out, each with its tenant."""

    async def load_bundle(self) -> None:
        await self._get_or_load_engine()

    async def decide(self, inputs: list[dict[str, Any]], decisions: DecisionList, timeout: float) -> None:
        engine = await self._get_or_load_engine()
        # A tenant whose earlier input is still blocked would probably block the shared thread too.
        blocked_tenants = set(self._list_overdue_tenants())
        shared_inputs = {
            index: input
            for index, input in enumerate(inputs)
            if not blocked_tenants or get_tenant(input) not in blocked_tenants
        }
        await self._evaluate_on_shared_thread(engine, shared_inputs, decisions, timeout)

        async def evaluate_input(index: int) -> None:
            decisions[index] = await self._evaluate_on_new_thread(engine, inputs[index], timeout)

        async def evaluate_tenant(indices: list[int]) -> None:
            await run_concurrently(
                evaluate_input, indices, asyncio.Semaphore(_MAX_RUNNING_THREADS_PER_TENANT)
            )

        await run_concurrently(evaluate_tenant, group_undecided_by_tenant(inputs, decisions).values())

    def close(self) -> None:
        for loop_thread in self._loop_threads:
            loop_thread.stop_loop()

    async def _get_or_load_engine(self) -> PolicyEngine:
        async def load_engine() -> PolicyEngine:
            if self._engine is None or not self._is_version_current():
                self._engine = self._load_engine()
                self._loaded_version = getattr(self._engine, "version", None)
            return self._engine

        if self._engine is not None and self._is_version_current():
            return self._engine
        return await asyncio.wrap_future(self._get_unblocked_thread().submit_coroutine(load_engine()))

    def _is_version_current(self) -> bool:
        """False if the engine's `version` changed. It is then reloaded and checked against the bundle."""
        return getattr(self._engine, "version", None) == self._loaded_version

    def _get_unblocked_thread(self) -> _PolicyLoopThread:
        self._loop_threads = [
            loop_thread for loop_thread in self._loop_threads if loop_thread.thread.is_alive()
        ]
        if all(loop_thread.is_blocked for loop_thread in self._loop_threads):
            self._loop_threads.append(_PolicyLoopThread())
        return next(loop_thread for loop_thread in self._loop_threads if not loop_thread.is_blocked)

    def _list_overdue_tenants(self) -> list[str]:
        """Returns the tenant of each overdue thread, including duplicates."""
        self._overdue_threads = [entry for entry in self._overdue_threads if entry[1].is_alive()]
        return [tenant for tenant, _ in self._overdue_threads]

    async def _evaluate_on_shared_thread(
        self, engine: PolicyEngine, inputs: dict[int, dict[str, Any]], decisions: DecisionList, timeout: float
    ) -> None:
        """Leaves inputs undecided only if the thread is blocked."""
        results: dict[int, Decision] = {}
        abandoned = threading.Event()

        async def evaluate_input(index: int) -> None:
            if not abandoned.is_set():
                results[index] = await self._evaluate_input(engine, inputs[index], timeout)

        async def evaluate_inputs() -> None:
            if hasattr(engine, "decide_batch") and not abandoned.is_set():
                raw_decisions = await self._evaluate_batch(engine, list(inputs.values()), timeout / 2)
                results.update(zip(inputs, raw_decisions, strict=False))
            undecided = [index for index in inputs if index not in results]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await asyncio.gather(*map(evaluate_input, undecided))
            for index in inputs.keys() - results.keys():
                if not abandoned.is_set():
                    results[index] = build_failure_decision(describe_timeout(timeout), self._version)

        if not inputs:
            return
        loop_thread = self._get_unblocked_thread()
        future = asyncio.wrap_future(loop_thread.submit_coroutine(evaluate_inputs()))
        try:
            await loop_thread.wait_unless_blocked(future, timeout)
        finally:
            abandoned.set()
            future.cancel()
            for index, decision in results.copy().items():
                decisions[index] = decision

    async def _evaluate_on_new_thread(
        self, engine: PolicyEngine, input: dict[str, Any], timeout: float
    ) -> Decision:
        tenant = get_tenant(input)
        if (overdue_count := self._list_overdue_tenants().count(tenant)) >= _MAX_OVERDUE_THREADS_PER_TENANT:
            cause = f"the engine is still blocked on {overdue_count} earlier calls of this tenant"
            return build_failure_decision(cause, self._version)
        loop, started, finished = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        result = build_failure_decision(describe_timeout(timeout), self._version)

        async def evaluate_and_notify() -> None:
            nonlocal result
            loop.call_soon_threadsafe(started.set)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    result = await self._evaluate_input(engine, input, timeout)
            with contextlib.suppress(RuntimeError):  # the caller's loop is closed
                loop.call_soon_threadsafe(finished.set)

        thread = threading.Thread(
            target=asyncio.run, args=[evaluate_and_notify()], name="gateline-policy", daemon=True
        )
        thread.start()
        try:
            await started.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(finished.wait(), timeout)
            return result
        finally:
            if not finished.is_set():
                _interrupt_thread(thread)
                self._overdue_threads.append((tenant, thread))

    async def _evaluate_input(self, engine: PolicyEngine, input: dict[str, Any], timeout: float) -> Decision:
        deadline = time.monotonic() + timeout
        try:
            decision = to_decision(await _await_if_needed(engine.decide(_copy_input(input))), self._version)
        except (Exception, SystemExit) as error:
            decision = build_failure_decision(describe_error(error), self._version)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            decision = build_failure_decision("the engine raised CancelledError", self._version)
        return (
            decision
            if time.monotonic() < deadline
            else build_failure_decision(describe_timeout(timeout), self._version)
        )

    async def _evaluate_batch(
        self, engine: Any, inputs: list[dict[str, Any]], timeout: float
    ) -> list[Decision]:
        """Returns [] on any error. Each input is then evaluated singly, which reports the cause."""
        with contextlib.suppress(Exception, SystemExit):
            async with asyncio.timeout(timeout):
                raw_decisions = await _await_if_needed(
                    engine.decide_batch([_copy_input(input) for input in inputs])
                )
            if isinstance(raw_decisions, list | tuple) and len(raw_decisions) == len(inputs):
                return [to_decision(raw_decision, self._version) for raw_decision in raw_decisions]
        return []


def _interrupt_thread(thread: threading.Thread) -> None:
    """Raise `SystemExit` in `thread`, so that a rule in an endless loop stops competing for the GIL."""
    if thread.ident is not None and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def _copy_input(input: dict[str, Any]) -> Any:
    return orjson.loads(encode_input(input))


async def _await_if_needed(value: object) -> object:
    return await value if inspect.isawaitable(value) else value
