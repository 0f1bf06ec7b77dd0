"""Runs blocking functions off the event loop.

`ThreadPoolExecutor` is unsuitable: it has a fixed size, it joins its threads at exit, and cancelling one of
its futures hides whether the function is still running.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Final

from gateline.tools.errors import ToolCrashed, wrap_as_crash

_IDLE_TIMEOUT: Final = 60.0


class _ThreadJob:
    __slots__ = ("arguments", "context", "function", "loop", "outcome", "waiter")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments
        self.context = contextvars.copy_context()
        self.loop = asyncio.get_running_loop()
        self.waiter: asyncio.Future[None] = self.loop.create_future()
        self.outcome: tuple[Any, Exception | None] | None = None

    def call_function(self) -> tuple[Any, Exception | None]:
        try:
            return self.context.run(self.function, *self.arguments), None
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                return None, error
            return None, wrap_as_crash(error)

    def set_outcome(self, outcome: tuple[Any, Exception | None]) -> None:
        self.outcome = self.outcome or outcome
        if not self.waiter.done():
            self.waiter.set_result(None)


class DaemonThreadPool:
    """An unbounded pool of reusable daemon threads."""

    def __init__(self) -> None:
        self._idle_queues: list[SimpleQueue[_ThreadJob | None]] = []
        self._pending_jobs: set[_ThreadJob] = set()

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` on a thread and returns its result, ignoring cancellation of the awaiting task."""
        job = _ThreadJob(function, arguments)
        try:
            job_queue = self._idle_queues.pop()
        except IndexError:
            job_queue = SimpleQueue()
            threading.Thread(
                target=self._run_worker, args=(job_queue,), name="gateline-tool", daemon=True
            ).start()
        job_queue.put(job)
        self._pending_jobs.add(job)
        while job.outcome is None:
            try:
                await job.waiter
            except asyncio.CancelledError:
                job.waiter = job.loop.create_future()
        self._pending_jobs.discard(job)
        result, error = job.outcome
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Stop idle threads and stop waiting for busy ones, so that a hung tool cannot block shutdown."""
        for job in self._pending_jobs:
            job.set_outcome((None, ToolCrashed("the tool was still running when its toolset closed")))
        with suppress(IndexError):
            while True:
                self._idle_queues.pop().put(None)

    def _run_worker(self, job_queue: SimpleQueue[_ThreadJob | None]) -> None:
        while job := self._wait_for_job(job_queue):
            outcome = job.call_function()
            self._idle_queues.append(
                job_queue
            )  # Before notifying, so the caller's next job reuses this thread.
            with suppress(RuntimeError):  # The loop has closed.
                job.loop.call_soon_threadsafe(job.set_outcome, outcome)
            del job, outcome

    def _wait_for_job(self, job_queue: SimpleQueue[_ThreadJob | None]) -> _ThreadJob | None:
        while True:
            try:
                return job_queue.get(timeout=_IDLE_TIMEOUT)
            except Empty:
                with suppress(ValueError):  # `run` has just taken this queue and will put a job on it.
                    self._idle_queues.remove(job_queue)
                    return None
