"""Only the calls on which a rule is slow are refused."""

import asyncio
import sys
import threading
import uuid
from dataclasses import replace

import pytest

from gateline.core.settings import PolicySettings
from gateline.engines import read_bundle
from gateline.engines.rego.private import PrivateOpaServer
from tests.deployment import wait_until
from tests.engines.helpers import (
    build_cedar_bundle,
    build_input,
    build_rego_bundle,
    list_outcomes,
    write_engine,
)

SLOW_REGO = replace(
    build_rego_bundle("""
default decision := {"effect": "ALLOW"}
decision := {"effect": "DENY"} if {
    input.action.arguments.slow
    some i in numbers.range(1, 9999)
    some j in numbers.range(1, 9999)
    i * j < 0
}"""),
    engine="rego",
)
PYTHON = """
import asyncio, threading

release = threading.Event()
threads = set()

class Engine:
    async def decide(self, input):
        if input["action"]["arguments"].get("slow"):
            threads.add(threading.current_thread())
            {statement}
        return {{"effect": "ALLOW"}}
"""


def create_call(tenant, **arguments):
    return build_input(**arguments) | {"actor": {"agent": "bot", "tenant": tenant, "on_behalf_of": None}}


def load_python_engine(root, statement):
    bundle = read_bundle(PolicySettings(write_engine(root, PYTHON.format(statement=statement))), root)
    return bundle, sys.modules[bundle.engine.partition(":")[0]]


async def assert_only_slow_calls_fail(engines, bundle, timeout):
    slow_calls = [create_call("acme", slow=True)] * 100
    decisions = await engines.decide(
        bundle, [*slow_calls, create_call("acme"), create_call("globex")], timeout
    )
    assert list_outcomes(decisions) == ["failed"] * 100 + ["ALLOW"] * 2
    assert decisions[0].reasons == [f"the policy gave no answer within {timeout:g} s"]


async def test_slow_rego_calls_fail_no_other_call(private_engines):
    await assert_only_slow_calls_fail(private_engines, SLOW_REGO, 1)


@pytest.mark.parametrize("statement", ["await asyncio.sleep(60)", "release.wait(60)"])
async def test_slow_python_calls_fail_no_other_call(private_engines, tmp_path, statement):
    bundle, module = load_python_engine(tmp_path, statement)
    try:
        await assert_only_slow_calls_fail(private_engines, bundle, 0.5)
        assert (
            list_outcomes(
                await private_engines.decide(bundle, [create_call("globex"), create_call("acme")], 5)
            )
            == ["ALLOW"] * 2
        )
    finally:
        module.release.set()


async def test_tenant_with_too_many_blocked_calls_gets_no_more_threads(
    private_engines, tmp_path, monkeypatch
):
    monkeypatch.setattr("gateline.engines.threaded._MAX_OVERDUE_THREADS_PER_TENANT", 2)
    bundle, module = load_python_engine(tmp_path, "release.wait(60)")
    try:
        await private_engines.decide(bundle, [create_call("acme", slow=True)] * 2, 0.3)
        refused, allowed = await private_engines.decide(
            bundle, [create_call("acme", slow=True), create_call("globex")], 5
        )
        assert refused.reasons == ["the engine is still blocked on 2 earlier calls of this tenant"]
        assert list_outcomes([allowed]) == ["ALLOW"]
    finally:
        module.release.set()


async def test_python_rule_in_an_endless_loop_is_stopped(private_engines, tmp_path):
    bundle, module = load_python_engine(tmp_path, "while not release.is_set(): pass")
    try:
        decisions = await private_engines.decide(
            bundle, [create_call("acme", slow=True), create_call("globex")], 0.5
        )
        assert list_outcomes(decisions) == ["failed", "ALLOW"]
        await wait_until(lambda: not any(map(is_in_engine, module.threads)), timeout=20)
    finally:
        module.release.set()


def is_in_engine(thread: threading.Thread):
    frame = sys._current_frames().get(thread.ident)
    while frame and frame.f_code.co_qualname != "Engine.decide":
        frame = frame.f_back
    return frame is not None


async def test_cedar_calls_that_exceed_the_timeout_only_in_total_fail_no_other_call(private_engines):
    bundle = build_cedar_bundle("permit (principal, action, resource);")
    large_calls = [create_call("acme", items=list(range(2500)))] * 100
    decisions = await private_engines.decide(bundle, [*large_calls, create_call("globex")], 0.5)
    assert list_outcomes(decisions)[-1] == "ALLOW"


async def test_first_call_under_a_new_policy_is_decided_while_a_slow_call_runs(private_engines, monkeypatch):
    """The upload waits for the slow query, and meanwhile blocks the queries of policies that are loaded."""
    new_bundle, loaded_bundle = (
        replace(build_rego_bundle(f'# {uuid.uuid4()}\ndecision := {{"effect": "ALLOW"}}'), engine="rego")
        for _ in range(2)
    )
    await private_engines.check_bundle(SLOW_REGO)
    await private_engines.check_bundle(loaded_bundle)
    send_request, request_sent = (
        PrivateOpaServer.send_request,
        {"POST": asyncio.Event(), "PUT": asyncio.Event()},
    )

    async def record_request(self, method, path, body=b""):
        request_sent.get(method, asyncio.Event()).set()
        return await send_request(self, method, path, body)

    monkeypatch.setattr(PrivateOpaServer, "send_request", record_request)
    async with asyncio.TaskGroup() as tasks:
        slow = tasks.create_task(private_engines.decide(SLOW_REGO, [create_call("acme", slow=True)], 2))
        await request_sent["POST"].wait()
        first = tasks.create_task(private_engines.decide(new_bundle, [create_call("globex")], 1))
        await request_sent["PUT"].wait()
        others = tasks.create_task(private_engines.decide(loaded_bundle, [create_call("initech")] * 2, 1))
    assert list_outcomes([*slow.result(), *first.result(), *others.result()]) == ["failed"] + ["ALLOW"] * 3
