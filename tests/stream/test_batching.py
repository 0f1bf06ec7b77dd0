from types import SimpleNamespace

import pytest

from gateline.stream.batching import BatchingPolicy


def compute_delay(commit_durations, *, arrival_gap=1, is_first_stage=True, is_gate=True, batch_size=1):
    """Return how long one call waits that arrives `arrival_gap` ms after the commits."""
    policy, now = BatchingPolicy(is_first_stage=is_first_stage, is_background=False, is_gate=is_gate), 0
    for duration in commit_durations:
        policy.record_commit(batch_size if duration > 2 else 1, now, now := now + duration)
    arrival_time = now + arrival_gap
    stage_input = SimpleNamespace(
        first_fetch_time=arrival_time, buffered_count=1, is_full=False, is_urgent=True
    )
    return policy.compute_due_time(stage_input, 1000) - arrival_time


CONGESTED = [2] + [10] * 30


@pytest.mark.parametrize("durations", [[], [0, 1] * 20, [25] * 40, CONGESTED + [2] * 30])
def test_a_call_does_not_wait_while_commits_take_their_shortest_time(durations):
    assert compute_delay(durations) == 0


def test_small_batches_are_spaced_at_most_60_ms_apart_under_congestion():
    assert compute_delay(CONGESTED) == compute_delay([2] + [500] * 30 + [10]) == 49
    assert compute_delay(CONGESTED, arrival_gap=50) == 0


def test_only_the_first_gate_spaces_its_batches():
    assert compute_delay(CONGESTED, is_first_stage=False) == compute_delay(CONGESTED, is_gate=False) == 0


def test_slow_commits_of_large_batches_do_not_delay_later_calls():
    assert compute_delay(CONGESTED + [2] * 6, batch_size=1000) == 0 < compute_delay(CONGESTED + [2] * 6)
