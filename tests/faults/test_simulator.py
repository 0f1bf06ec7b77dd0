import pytest

from tests.faults.planted import BUGS
from tests.faults.simulator.simulation import simulate_seed


@pytest.mark.parametrize("seed", [*range(30), 290, 451, 767, 1685, 1761, 2317, 2902, 3325, 4615, 7082])
def test_the_promises_hold(seed):
    result = simulate_seed(seed)
    assert result.violations == []
    assert result.counts["proposals"] > 0


def test_a_seed_always_gives_the_same_run():
    traces = [simulate_seed(seed).trace_digest for seed in (1, 2, 3, 1, 2, 3)]
    assert traces[:3] == traces[3:]
    assert len(set(traces)) == 3


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_still_matches_the_source(name):
    bug = BUGS[name]
    original = getattr(bug.owner, bug.function_name)
    with bug.patch_function():
        assert getattr(bug.owner, bug.function_name).__code__ != original.__code__


@pytest.mark.long
@pytest.mark.parametrize("name", BUGS)
def test_the_checker_catches_a_planted_bug(name):
    bug = BUGS[name]
    with bug.patch_function():
        violations = (
            violation
            for seed in range(bug.first_seed, bug.first_seed + 300)
            for violation in simulate_seed(seed, **bug.faults).violations
        )
        assert any(violation.promise == bug.promise for violation in violations)
