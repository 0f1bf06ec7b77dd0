"""Bounds each tenant's large outputs, in the executor's memory and on their way to the settlement stage."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gateline.core.messages import OutputProbe
from gateline.stream.flow_window import FlowWindow

LARGE_OUTPUT_BYTES = 64 * 2**10
"""Smaller outputs are not counted and never wait."""
MAX_HELD_BYTES = 32 * 2**20
SHARED_WINDOW_BYTES = 2 * 2**20
EXCLUSIVE_WINDOW_BYTES = 24 * 2**20
"""The window while no other tenant is active."""
RAMP_INTERVAL_MS = 50
_INITIAL_CONCURRENCY = 4
_MAX_DOUBLINGS = 16


@dataclass(slots=True)
class OutputWindow:
    """One tenant's large outputs on their way to the settlement stage. Times are monotonic."""

    _window: FlowWindow = field(default_factory=FlowWindow)
    _is_tenant_alone: bool = False

    @property
    def resume_time(self) -> int:
        return self._window.resume_time

    def has_capacity(self, now: int) -> bool:
        limit = EXCLUSIVE_WINDOW_BYTES if self._is_tenant_alone else SHARED_WINDOW_BYTES
        return self._window.has_capacity(limit, now)

    def record_send(self, size: int, now: int) -> int | None:
        """Return the position of a probe to send after the output, if one is due."""
        self._window.sent += size
        return self._window.start_probe(SHARED_WINDOW_BYTES, now)

    def acknowledge_probe(self, probe: OutputProbe, now: int) -> None:
        self._window.acknowledge_probe(probe.position)
        self._is_tenant_alone = probe.is_tenant_alone
        if not probe.is_tenant_alone:
            self._window.pause_sending(now)


class OutputLimits:
    """An output's size is unknown until its tool returns, so it is estimated from recent ones."""

    def __init__(self, get_monotonic_ms: Callable[[], int]) -> None:
        self.windows: defaultdict[str, OutputWindow] = defaultdict(OutputWindow)
        """By tenant."""
        self._get_monotonic_ms = get_monotonic_ms
        self._estimates: dict[tuple[str, str], int] = {}
        self._first_launch_times: dict[tuple[str, str], int] = {}
        self._held_bytes: defaultdict[str, dict[Hashable, int]] = defaultdict(dict)
        """By tenant and execution, the estimated or actual size of each uncommitted large output."""

    def has_capacity(self, tenant: str, tool: str, running_count: int) -> bool:
        estimate = self._estimates.get((tenant, tool))
        if estimate is None:
            # Slow start: until the first output, concurrency doubles at each interval.
            now = self._get_monotonic_ms()
            doubling_count = (now - self._first_launch_times.get((tenant, tool), now)) // RAMP_INTERVAL_MS
            return running_count < _INITIAL_CONCURRENCY << min(doubling_count, _MAX_DOUBLINGS)
        return estimate < LARGE_OUTPUT_BYTES or sum(self._held_bytes[tenant].values()) < MAX_HELD_BYTES

    def is_in_slow_start(self, tenant: str, tool: str) -> bool:
        now = self._get_monotonic_ms()
        elapsed_ms = now - self._first_launch_times.get((tenant, tool), now)
        return (tenant, tool) not in self._estimates and elapsed_ms < RAMP_INTERVAL_MS * _MAX_DOUBLINGS

    def record_launch(self, tenant: str, tool: str) -> None:
        if (tenant, tool) not in self._first_launch_times:
            self._first_launch_times[tenant, tool] = self._get_monotonic_ms()

    def record_output(self, tenant: str, tool: str, size: int) -> None:
        self._estimates[tenant, tool] = max(size, self._estimates.get((tenant, tool), 0) * 3 // 4)

    def get_estimate(self, tenant: str, tool: str) -> int:
        return self._estimates.get((tenant, tool), 0)

    def set_held_bytes(self, tenant: str, execution: Hashable, size: int) -> None:
        if size >= LARGE_OUTPUT_BYTES:
            self._held_bytes[tenant][execution] = size
        else:
            self._held_bytes[tenant].pop(execution, None)
