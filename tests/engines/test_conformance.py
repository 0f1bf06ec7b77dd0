"""One policy, written for each engine, must behave the same on all."""

import asyncio
import copy
import functools
from dataclasses import replace

import pytest

from gateline.core.policy import Decision, Effect, PolicyBundle
from gateline.core.settings import PolicySettings
from gateline.engines import PolicyError, read_bundle
from gateline.engines.contract import MAX_REASON_LENGTH, MAX_REASONS
from tests.engines.helpers import (
    ALLOW,
    build_cedar_bundle,
    build_input,
    build_rego_bundle,
    list_outcomes,
    write_engine,
)

REGO = build_rego_bundle("""
arguments := input.action.arguments
size := abs(arguments.size)
decision := arguments.answer if { "answer" in object.keys(arguments) }
else := {"effect": "ALLOW"} if {
    arguments.stall
    some i in numbers.range(1, 9999)
    some j in numbers.range(1, 9999)
    i * j < 0
}
else := {"effect": "DENY", "reasons": ["too large"]} if size > 100
else := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"], "approvers": 2} if size > 10
else := {"effect": "ALLOW"} if { not arguments.stall; size >= 0 }
""")
CEDAR = build_cedar_bundle("""
permit (principal, action, resource);
@require_approval("2") @reason("large")
permit (principal, action, resource) when { context.action.arguments.size > 10 };
@reason("too large")
forbid (principal, action, resource) when { context.action.arguments.size > 100 };
""")
PYTHON_SOURCE = """
import asyncio

class Engine:
    async def decide(self, input):
        arguments = input["action"].pop("arguments")
        if "answer" in arguments:
            return arguments["answer"]
        if "stall" in arguments:
            await asyncio.sleep(60)
        if arguments["size"] > 100:
            return {"effect": "DENY", "reasons": ["too large"]}
        if arguments["size"] > 10:
            return {"effect": "REQUIRE_APPROVAL", "reasons": ["large"], "approvers": 2}
        return {"effect": "ALLOW"}
"""
BATCHING_SOURCE = (
    PYTHON_SOURCE
    + """
    async def decide_batch(self, inputs):
        return [await self.decide(input) for input in inputs]
"""
)
ENGINES = ["opa", "rego", "python", "batching", "cedar"]
# Cedar can neither loop nor return an arbitrary value as its decision.
scriptable_engines = pytest.mark.parametrize("bundle", ENGINES[:-1], indirect=True)


@pytest.fixture(params=ENGINES)
def bundle(request, tmp_path):
    if request.param in ("opa", "rego"):
        return replace(REGO, engine=request.param)
    if request.param == "cedar":
        return CEDAR
    reference = write_engine(tmp_path, PYTHON_SOURCE if request.param == "python" else BATCHING_SOURCE)
    return read_bundle(PolicySettings(reference), tmp_path)


@pytest.fixture
def decide_inputs(remote_engines, bundle):
    return functools.partial(remote_engines.decide, bundle, timeout=30)


async def test_three_effects_come_in_order_with_the_hash_and_inputs_stay_as_they_were(decide_inputs, bundle):
    inputs = [build_input(size=1), build_input(size=50), build_input(size=500)]
    before = copy.deepcopy(inputs)
    assert await decide_inputs(inputs) == [
        Decision(Effect.ALLOW, [], 1, bundle.version),
        Decision(Effect.REQUIRE_APPROVAL, ["large"], 2, bundle.version),
        Decision(Effect.DENY, ["too large"], 1, bundle.version),
    ]
    assert inputs == before
    assert await decide_inputs([]) == []


async def test_error_or_undefined_denies_only_its_own_input(decide_inputs, bundle):
    decisions = await decide_inputs(
        [
            build_input(size="big"),
            build_input(size=1),
            build_input(),
            build_input(size=object()),
            build_input(size=50),
        ]
    )
    assert list_outcomes(decisions) == ["failed", "ALLOW", "failed", "failed", "REQUIRE_APPROVAL"]
    assert {decision.version for decision in decisions} == {bundle.version}


async def test_full_batch_with_many_failures_preserves_decision_order(decide_inputs):
    sizes = [("big", 1, 500)[index % 3] if index < 600 else 50 for index in range(2048)]
    expected = {"big": "failed", 1: "ALLOW", 500: "DENY", 50: "REQUIRE_APPROVAL"}
    assert list_outcomes(await decide_inputs([build_input(size=size) for size in sizes])) == [
        expected[size] for size in sizes
    ]


async def test_large_inputs_are_decided_among_small_ones(decide_inputs):
    inputs = [build_input(size=size, note="x" * length) for size in (1, 500) for length in (2**20, 1, 30_000)]
    assert list_outcomes(await decide_inputs(inputs)) == ["ALLOW"] * 3 + ["DENY"] * 3


async def test_concurrent_batches_do_not_mix_decisions(decide_inputs):
    batches = await asyncio.gather(*(decide_inputs([build_input(size=size)] * 3) for size in (1, 500) * 4))
    assert [list_outcomes(batch) for batch in batches] == [["ALLOW"] * 3, ["DENY"] * 3] * 4


@scriptable_engines
async def test_input_that_stalls_times_out_alone(decide_inputs, remote_engines, bundle):
    await remote_engines.check_bundle(bundle)
    async with asyncio.timeout(10):
        decisions = await decide_inputs(
            [build_input(size=1), build_input(size=1, stall=True), build_input(size=500)], timeout=1.5
        )
    assert list_outcomes(decisions) == ["ALLOW", "failed", "DENY"]
    assert decisions[1].reasons == ["the policy gave no answer within 1.5 s"]


@scriptable_engines
async def test_malformed_decisions_are_denials(decide_inputs):
    malformed_decisions = [None, True, "ALLOW", 1, [ALLOW], {}, {"effect": "allow"}, {"effect": "MAYBE"}]
    malformed_decisions += [{"effect": ["ALLOW"]}, {**ALLOW, "reasons": "fine"}, {**ALLOW, "reasons": [1]}]
    malformed_decisions += [
        {"effect": "REQUIRE_APPROVAL", "approvers": n} for n in (0, -1, 1.5, "2", True, None, 10**9)
    ]
    malformed_decisions += [{"effect": "REQUIRE_APPROVAL", "approver": 2}]
    decisions = await decide_inputs(
        [build_input(answer=raw_decision) for raw_decision in [*malformed_decisions, ALLOW]]
    )
    assert list_outcomes(decisions) == ["failed"] * len(malformed_decisions) + ["ALLOW"]


@scriptable_engines
async def test_reasons_are_bounded(decide_inputs):
    (decision,) = await decide_inputs([build_input(answer={"effect": "DENY", "reasons": ["x" * 5000] * 100})])
    assert not decision.failed
    assert [len(decision.reasons), len(decision.reasons[0])] == [MAX_REASONS, MAX_REASON_LENGTH]
    assert decision.reasons[-1] == "and 85 more reasons"


@pytest.mark.parametrize(
    "invalid_bundle",
    [
        build_rego_bundle("decision :="),
        PolicyBundle("rego"),
        build_cedar_bundle("permit"),
        PolicyBundle("absent_module:engine"),
        PolicyBundle("what"),
    ],
)
async def test_unusable_bundle_is_refused_and_denies_even_unchecked(remote_engines, invalid_bundle):
    assert list_outcomes(await remote_engines.decide(invalid_bundle, [build_input(), build_input()], 30)) == [
        "failed",
        "failed",
    ]
    with pytest.raises(PolicyError):
        await remote_engines.check_bundle(invalid_bundle)
