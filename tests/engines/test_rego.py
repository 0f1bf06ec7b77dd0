import asyncio
import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from gateline import programs
from gateline.core.errors import UnavailableError
from gateline.embedded.opa import OpaServer
from gateline.engines import PolicyEngines, PolicyError
from gateline.engines.rego.remote import RemoteOpaServer
from tests.engines.helpers import ALLOW, ECHO_BUNDLE, build_input, build_rego_bundle, list_outcomes

ALLOW_RULE = 'decision := {"effect": "ALLOW"}'


def build_expression_bundle(expression, files=None, preamble=""):
    return build_rego_bundle(
        f'{preamble}\ndecision := {{"effect": "DENY", "reasons": [json.marshal({expression})]}}', files
    )


async def get_reasons(engines, bundle, input=None):
    (decision,) = await engines.decide(bundle, [input or build_input()], 30)
    return decision.reasons


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("x := time.now_ns()", "the clock"),
        ('x := time["now_ns"]()', "the clock"),
        ("x := time[`now_ns`]()", "the clock"),
        ('x := time["now\\u005fns"]()', "the clock"),
        ("x := (time).now_ns()", "the clock"),
        ('x := $"at {time.now_ns()}"', "the clock"),
        ('x if { count("") with count as uuid.rfc4122 }', "randomness"),
        ('x := [n | every i in [1] { rand.intn("a", i) }; n := 1]', "randomness"),
        ("x := 1 if { false } else := http.send(input)", "the network"),
        ("x := {net.lookup_ip_addr(input.a): 1}", "the network"),
        ("x := json.match_schema(input, input)", "the network"),
        ("x := input[opa.runtime().env]", "environment"),
        ("x := nothing(1)", "undefined function nothing"),
        ("x := y", "var y is unsafe"),
        ("x { true }", "`if` keyword"),
        ("x := lower(1)", "invalid argument"),
    ],
)
async def test_bad_rule_is_refused_with_file_and_line(remote_engines, rule, cause):
    bundle = build_rego_bundle(ALLOW_RULE, {"lib/my rules.rego": f"package lib\n# time.now_ns()\n\n{rule}\n"})
    with pytest.raises(PolicyError, match=rf"^lib/my rules\.rego:4: .*{cause}"):
        await remote_engines.check_bundle(bundle)
    assert list_outcomes(await remote_engines.decide(bundle, [build_input()], 30)) == ["failed"]


async def test_every_builtin_that_opa_calls_nondeterministic_is_refused(remote_engines):
    capabilities = json.loads(subprocess.check_output([programs.ensure_opa(), "capabilities", "--current"]))
    names = [builtin["name"] for builtin in capabilities["builtins"] if builtin.get("nondeterministic")]
    assert "http.send" in names
    for name in names:
        with pytest.raises(PolicyError, match="its input alone"):
            await remote_engines.check_bundle(build_rego_bundle(f"decision := {name}()"))


async def test_comments_strings_and_field_names_are_not_rewritten(remote_engines):
    bundle = build_expression_bundle(
        '["time.now_ns() data.x", `http.send\ndata`, $"data \\{data} {data.n} {{"data": 1}.data}", '
        "$`data {data.n}`, input.action.arguments.data]",
        {"data.json": '{"n": 7}'},
        preamble='# rand.intn("data',
    )
    assert await get_reasons(remote_engines, bundle, build_input(data=3)) == [
        '["time.now_ns() data.x","http.send\\ndata","data {data} 7 1","data 7",3]'
    ]


@pytest.mark.parametrize("rules", ["allow := true", "decision(x) := x"])
async def test_policy_without_a_decision_is_refused(remote_engines, rules):
    with pytest.raises(PolicyError, match=r"policy\.rego:1: .*defines no decision"):
        await remote_engines.check_bundle(build_rego_bundle(rules))


async def test_broken_data_is_refused_with_its_line(remote_engines):
    with pytest.raises(PolicyError, match=r"^data\.json:2: not JSON"):
        await remote_engines.check_bundle(build_rego_bundle(ALLOW_RULE, {"data.json": '{"a":\n,}'}))


async def test_mutually_dependent_files_load_with_nested_data(remote_engines):
    files = {
        "a.rego": "package gateline\nimport data.z.lib\nown := lib.twice(base)\n"
        "seen contains 1\nby[k].n := 1 if k := `k`",
        "z.rego": "package z.lib\ntwice(x) := data.gateline.add(x, x)",
        "sizes/data.json": '{"base": 4}',
    }
    bundle = build_expression_bundle(
        "[own, seen, by]", files, "base := data.sizes.base\nadd(a, b) := a + b\nseen contains 2"
    )
    assert await get_reasons(remote_engines, bundle) == ['[8,[1,2],{"k":{"n":1}}]']


async def test_bundles_on_one_server_are_isolated(remote_engines):
    first = build_expression_bundle(
        "data.lib.n", {"lib.rego": "package lib\nn := 1", "data.json": '{"secret": 5}'}
    )
    second = build_expression_bundle('data["lib"].n', {"lib.rego": "package lib\nn := 2"})
    assert [await get_reasons(remote_engines, bundle) for bundle in (first, second, first)] == [
        ["1"],
        ["2"],
        ["1"],
    ]

    other = f"gateline_{first.version}"
    reader = build_expression_bundle(
        f"[[x | x := data.{other}.secret], [x | x := data.system.authz.allow], [x | x := data.lib]]"
    )
    assert await get_reasons(remote_engines, reader) == ["[[],[],[]]"]
    await remote_engines.check_bundle(
        build_rego_bundle(ALLOW_RULE, {"lib.rego": f"package {other}.lib\nn := 3"})
    )
    assert await get_reasons(remote_engines, first) == ["1"]


@pytest.mark.parametrize(
    ("preamble", "expression"),
    [
        ("", "input.action.arguments.a.b"),
        ("", 'object.get(input, ["action", "arguments", "a", "b"], 0)'),
        ('matches := [x | x := input[_]["arguments"][_].b]', "matches[0]"),
        ("import input.action as act", "act.arguments.a.b"),
        ("import input as whole", "whole.action.arguments.a.b"),
        ("p := input.action.arguments.a.c\nq := input.action.arguments", "q.a.b"),
        ("q := input.action.arguments\np := input.action.arguments.a.c", "q.a.b"),
        ("", 'to_number($"{input.action.arguments.a.b}")'),
        ("p := input.x\nq := y if y := p with input.x as input.action.arguments.a.b", "q"),
        ("p := 0 if { false } else := input.action.arguments.a.b", "p"),
    ],
)
async def test_rules_see_a_value_however_they_reach_it(remote_engines, preamble, expression):
    assert await get_reasons(
        remote_engines, build_expression_bundle(expression, preamble=preamble), build_input(a={"b": 9})
    ) == ["9"]


async def test_builtin_error_in_a_deny_rule_does_not_allow(private_engines):
    bundle = build_rego_bundle(
        f'default {ALLOW_RULE}\ndecision := {{"effect": "DENY"}} if to_number(input.action.arguments.n) > 5'
    )
    decisions = await private_engines.decide(
        bundle, [build_input(n="12abc"), build_input(n="1"), build_input(n="12")], 30
    )
    assert list_outcomes(decisions) == ["failed", "ALLOW", "DENY"]
    assert decisions[0].reasons[0].startswith("policy.rego:3: to_number")


async def test_numbers_and_escapes_arrive_exactly(private_engines):
    bundle = build_expression_bundle(
        '[a.n > 9007199254740992, count(a.s), a.s == "\\u00e9\\n"]', preamble="a := input.action.arguments"
    )
    assert await get_reasons(private_engines, bundle, build_input(n=2**53 + 1, s="é\n")) == ["[true,2,true]"]


async def test_deployments_may_install_one_bundle_at_the_same_moment(opa, tmp_path):
    bundle = build_expression_bundle("data.lib.f(20)", {"lib.rego": "package lib\nf(x) := x + 1"})
    replicas = [PolicyEngines(opa=opa, root=tmp_path) for _ in range(4)]
    try:
        assert await asyncio.gather(*(get_reasons(engines, bundle) for engines in replicas)) == [["21"]] * 4
    finally:
        await asyncio.gather(*(engines.aclose() for engines in replicas))


async def test_bundle_that_lost_its_data_is_not_evaluated_without_it(remote_engines, opa):
    bundle = build_rego_bundle(
        f'default {ALLOW_RULE}\ndecision := {{"effect": "DENY"}} if data.shut',
        {"data.json": '{"shut": true}'},
    )
    await remote_engines.check_bundle(bundle)
    async with contextlib.aclosing(RemoteOpaServer(opa)) as server:
        assert (await server.send_request("DELETE", f"data/gateline_{bundle.version}"))[0] == 204
    assert list_outcomes(await remote_engines.decide(bundle, [build_input()], 30)) == ["DENY"]


async def test_wrong_token_denies_and_is_not_echoed(opa, tmp_path):
    async with contextlib.aclosing(
        PolicyEngines(opa=replace(opa, token="hunter2"), root=tmp_path)
    ) as engines:
        (cause,) = await get_reasons(engines, ECHO_BUNDLE)
        assert "does not accept the token" in cause
        assert "hunter2" not in cause
        with pytest.raises(UnavailableError):
            await engines.check_bundle(ECHO_BUNDLE)


async def test_stalled_or_stopped_opa_denies_and_the_bundle_is_reinstalled(tmp_path):
    server = OpaServer(tmp_path)
    engines = PolicyEngines(opa=await server.start_server(), root=tmp_path)

    async def decide_batch(timeout=30):
        async with asyncio.timeout(timeout + 10):
            return set(
                list_outcomes(await engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)] * 600, timeout))
            )

    try:
        assert await decide_batch() == {"ALLOW"}
        root_process = psutil.Process(server.pid)
        process = next(
            process for process in [root_process, *root_process.children(True)] if process.name() == "opa"
        )
        process.suspend()
        try:
            assert await decide_batch(timeout=0.3) == {"failed"}
        finally:
            process.resume()
        assert await decide_batch() == {"ALLOW"}
        await server.stop_server()
        assert await decide_batch() == {"failed"}
        await server.start_server()
        assert await decide_batch() == {"ALLOW"}
    finally:
        await engines.aclose()
        await server.stop_server()


def find_opa_processes(parent):
    return {child for child in parent.children(recursive=True) if child.name() == "opa"}


async def wait_for_exit(process):
    async with asyncio.timeout(10):
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.01)
    return True


async def test_private_opa_restarts_after_a_crash_and_exits_on_close(private_engines):
    existing_processes = find_opa_processes(psutil.Process())
    await private_engines.check_bundle(ECHO_BUNDLE)
    (first,) = find_opa_processes(psutil.Process()) - existing_processes
    first.kill()
    await wait_for_exit(first)
    assert list_outcomes(await private_engines.decide(ECHO_BUNDLE, [build_input(answer=ALLOW)], 30)) == [
        "ALLOW"
    ]
    (second,) = find_opa_processes(psutil.Process()) - existing_processes
    await private_engines.aclose()
    assert not second.is_running()


async def test_private_opa_ends_when_its_owner_is_killed():
    program = f"""
import asyncio, pathlib, time
from gateline.core.policy import PolicyBundle
import gateline.engines
engines = gateline.engines.PolicyEngines(opa=None, root=pathlib.Path())
asyncio.run(engines.check_bundle({ECHO_BUNDLE!r}))
print("ready", flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() == b"ready\n"
            (process,) = find_opa_processes(psutil.Process(owner.pid))
        finally:
            owner.kill()
    assert await wait_for_exit(process)
