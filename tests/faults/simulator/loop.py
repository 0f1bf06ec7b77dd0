"""An event loop whose time jumps to the next timer, and on which a simulated process can be frozen."""

import asyncio
import contextvars
import heapq
from typing import override

CURRENT_PROCESS = contextvars.ContextVar("process", default=None)
"""The simulated process. Every task and timer that it creates inherits this value."""

_MAX_ITERATIONS = 2_000_000


class SimulationStalledError(Exception):
    pass


class VirtualTimeLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._iteration_count = 0

    @override
    def time(self):
        return self._now

    def resume_handles(self, handles):
        self._ready.extend(handles)

    @override
    def run_in_executor(self, executor, function, *arguments):
        """Run `function` inline, because a thread would finish at a nondeterministic virtual time."""
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    @override
    def _write_to_self(self):
        """Do nothing, because no other thread needs to wake the loop."""

    @override
    def _run_once(self):
        ready, timers = self._ready, self._scheduled
        self._iteration_count += 1
        if self._iteration_count == _MAX_ITERATIONS or not (ready or timers):
            raise SimulationStalledError(
                f"{'livelock' if ready or timers else 'deadlock'} at virtual time {self._now:.3f} s"
            )
        if not ready:
            self._now = max(self._now, timers[0].when())
            while timers and timers[0].when() <= self._now:
                ready.append(heapq.heappop(timers))
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle._cancelled:
                continue
            process = handle._context.get(CURRENT_PROCESS)
            if process is not None and process.is_frozen:
                process.deferred_handles.append(handle)
            else:
                handle._run()
