"""Decides how long to linger for a batch. A transaction costs as much as a gate's work on 100 calls."""

from gateline.stream.stage_input import StageInput

# Times are in milliseconds.
_MIN_LINGER_BATCH_SIZE = 32
"""While recent batches are smaller than this, only congestion delays urgent records."""
_IDLE_RESET_MS = 2000
_LINGER_MS_PER_CALL = 0.04
_MAX_URGENT_LINGER_MS = 20
_BACKGROUND_LINGER_FACTOR = 40
_MAX_BACKGROUND_LINGER_MS = 400
_REQUESTS_PER_BATCH = 32
"""About how many broker requests a batch needs in a row, from the first gate to its results."""
_MAX_BATCH_INTERVAL_MS = 60
_CLOCK_RESOLUTION_MS = 1
_SMOOTHING_FACTOR = 1 / 8
_BASE_DRIFT_MS_PER_COMMIT = 0.01
"""Lets the shortest known commit duration rise, for example after a partition's leader has moved."""


class BatchingPolicy:
    def __init__(self, *, is_first_stage: bool, is_background: bool, is_gate: bool) -> None:
        self._is_first_stage, self._is_background, self._is_gate = is_first_stage, is_background, is_gate
        self._recent_batch_size = self._commit_duration_ms = self._commit_time = 0
        self._base_duration_ms, self._queueing_delay_ms = float("inf"), 0.0
        """The shortest commit duration, and the moving average of what commits take beyond it."""

    def record_commit(self, message_count: int, start_time: int, end_time: int) -> None:
        self._commit_duration_ms, self._commit_time = (duration := end_time - start_time), end_time
        if message_count:
            self._recent_batch_size = max(message_count, self._recent_batch_size // 2)
        # A large batch takes long even if nothing queues. Stages other than gates have few hops to relieve.
        if self._is_gate and 0 < message_count < _MIN_LINGER_BATCH_SIZE:
            self._base_duration_ms = min(self._base_duration_ms + _BASE_DRIFT_MS_PER_COMMIT, duration)
            delay = duration - self._base_duration_ms
            self._queueing_delay_ms += (delay - self._queueing_delay_ms) * _SMOOTHING_FACTOR

    def compute_due_time(self, stage_input: StageInput, max_batch_size: int) -> float:
        """Return the monotonic time at which to process the buffered messages of `stage_input`."""
        start_time = stage_input.first_fetch_time
        if stage_input.buffered_count >= max_batch_size or stage_input.is_full:
            return start_time
        if self._is_background or not stage_input.is_urgent:
            return start_time + min(
                self._commit_duration_ms * _BACKGROUND_LINGER_FACTOR, _MAX_BACKGROUND_LINGER_MS
            )
        # Later stages receive the batches that the first stage formed, so they do not linger.
        if not self._is_first_stage or start_time - self._commit_time > _IDLE_RESET_MS:
            return start_time
        if self._recent_batch_size < _MIN_LINGER_BATCH_SIZE:
            return max(start_time, self._commit_time - self._commit_duration_ms + self._batch_interval_ms)
        return start_time + min(self._recent_batch_size * _LINGER_MS_PER_CALL, _MAX_URGENT_LINGER_MS)

    @property
    def _batch_interval_ms(self) -> float:
        """The least time between two small batches. It is zero unless requests queue at the broker.

        Calls that arrive apart each cost a transaction at every stage. Once those saturate the machine, a
        short wait that merges them is less than the queueing that it prevents.
        """
        excess_delay = max(self._queueing_delay_ms - _CLOCK_RESOLUTION_MS, 0)
        return min(excess_delay * _REQUESTS_PER_BATCH, _MAX_BATCH_INTERVAL_MS)
