import sys

import pytest

from gateline.core.settings import PolicySettings
from gateline.engines import PolicyError, read_bundle
from tests.engines.helpers import build_input, list_outcomes, write_engine

SOURCE = """
import asyncio, sys, threading
from gateline.core.policy import Decision, Effect

release = threading.Event()
threads = []

class Engine:
    async def decide(self, input):
        act = input["action"]["arguments"].get("act")
        threads.append(threading.get_ident())
        if act == "block":
            release.wait(60)
        if act == "exit":
            sys.exit(1)
        if act == "cancel":
            raise asyncio.CancelledError
        return Decision(Effect.ALLOW, version="forged", failed=act == "fail")
"""


def load_engine_bundle(root, source):
    bundle = read_bundle(PolicySettings(write_engine(root, source)), root)
    return bundle, sys.modules[bundle.engine.partition(":")[0]]


async def test_engine_that_blocks_on_one_input_still_decides_the_others(private_engines, tmp_path):
    bundle, module = load_engine_bundle(tmp_path, SOURCE)
    try:
        decisions = await private_engines.decide(
            bundle, [build_input(), build_input(act="block"), build_input()], 1
        )
        assert list_outcomes(decisions) == ["ALLOW", "failed", "ALLOW"]
        assert list_outcomes(await private_engines.decide(bundle, [build_input()], 10)) == ["ALLOW"]
    finally:
        module.release.set()


async def test_engine_keeps_one_thread_while_it_does_not_block(private_engines, tmp_path):
    bundle, module = load_engine_bundle(tmp_path, SOURCE)
    for _ in range(3):
        await private_engines.decide(bundle, [build_input()], 30)
    assert module.threads == [module.threads[0]] * 3


async def test_engine_that_exits_cancels_or_reports_failure_denies_that_input(private_engines, tmp_path):
    bundle, _ = load_engine_bundle(tmp_path, SOURCE)
    decisions = await private_engines.decide(
        bundle, [build_input(act=behavior) for behavior in ("exit", "cancel", "fail", None)], 30
    )
    assert list_outcomes(decisions) == ["failed", "failed", "failed", "ALLOW"]
    assert decisions[-1].version == bundle.version


@pytest.mark.parametrize(("extra", "outcome"), [(0, "DENY"), (1, "ALLOW")])
async def test_batch_results_are_used_only_if_there_is_one_for_each_input(
    private_engines, tmp_path, extra, outcome
):
    method = f"    def decide_batch(self, inputs): return [{{'effect': 'DENY'}}] * (len(inputs) + {extra})"
    bundle, _ = load_engine_bundle(tmp_path, SOURCE + method)
    assert (
        list_outcomes(await private_engines.decide(bundle, [build_input(), build_input()], 30))
        == [outcome] * 2
    )


def test_version_is_the_engines_own_or_follows_its_source(tmp_path):
    sources = [SOURCE, SOURCE, SOURCE + "# changed", SOURCE + "    version = 'v7'"]
    original, identical, changed, versioned = (
        load_engine_bundle(tmp_path, source)[0].files for source in sources
    )
    assert original == identical != changed
    assert versioned == {"version": "v7"}


async def test_engine_whose_version_differs_from_the_bundle_does_not_decide(private_engines, tmp_path):
    bundle, module = load_engine_bundle(tmp_path, SOURCE + "    version = 'v1'")
    assert list_outcomes(await private_engines.decide(bundle, [build_input()], 30)) == ["ALLOW"]
    module.Engine.version = "v2"
    assert list_outcomes(await private_engines.decide(bundle, [build_input()], 30)) == ["failed"]
    newer = read_bundle(PolicySettings(bundle.engine), tmp_path)
    assert list_outcomes(await private_engines.decide(newer, [build_input()], 30)) == ["ALLOW"]


def test_object_that_is_no_engine_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="no `decide"):
        load_engine_bundle(tmp_path, "Engine = 3")
