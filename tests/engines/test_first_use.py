import asyncio
import threading
from contextvars import ContextVar

import pytest

from gateline import programs
from tests.engines.helpers import ALLOW, ECHO_BUNDLE, build_input, list_outcomes


@pytest.mark.parametrize("check_first", [True, False])
async def test_the_time_to_build_opa_does_not_count_against_a_timeout(
    private_engines, monkeypatch, check_first
):
    opa, built = programs.ensure_opa(), threading.Event()
    real_timeout, timeouts, timeouts_during_build = asyncio.timeout, [], []
    # Other tests' deployments run on the same event loop, and start timeouts too.
    is_test_task = ContextVar("is_test_task", default=False)
    is_test_task.set(True)

    def record_timeout(delay):
        if is_test_task.get():
            timeouts.append(delay)
        return real_timeout(delay)

    def build_opa():
        if not built.is_set():
            timeouts_during_build.extend(timeouts)
            built.set()
        return opa

    monkeypatch.setattr(asyncio, "timeout", record_timeout)
    monkeypatch.setattr(programs, "ensure_opa", build_opa)
    if check_first:
        await private_engines.check_bundle(ECHO_BUNDLE)
    assert list_outcomes(await private_engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 60)) == [
        "ALLOW"
    ]
    assert built.is_set() and timeouts and not timeouts_during_build
