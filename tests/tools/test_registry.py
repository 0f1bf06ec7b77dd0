import dataclasses
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from gateline.tools import (
    CALLER,
    HookError,
    HookRegistry,
    RegistryToolset,
    ToolAnnotations,
    ToolCrashed,
    ToolDefinition,
    ToolDefinitionError,
    ToolExecutionError,
    ToolFailed,
    ToolHandler,
    ToolRateLimit,
    ToolRefusal,
    ToolRegistry,
    ToolValidationError,
)

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "default": 1}}}


def build_registry(handler=dict, schema=SCHEMA, name="echo", **options):
    registry = ToolRegistry()
    registry.register(name, "Echoes.", schema, {"type": "string"}, handler, **options)
    return registry


def attach_hooks(registry, pre=(), post=()):
    hooks = HookRegistry()
    registry.attach_hooks(hooks)
    for hook in pre:
        hooks.register_pre_hook(hook)
    for hook in post:
        hooks.register_post_hook(hook)
    return registry


def build_raising_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


def list_parameters(function):
    return [
        (parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()
    ]


def build_required_parameters(names):
    return [(name, inspect.Parameter.empty) for name in names.split()]


def test_fields_signatures_and_defaults_are_the_documented_ones():
    flags = [(flag, False) for flag in ("read_only", "destructive", "idempotent", "stateful")]
    optional = [("rate_limit", None), ("capability_manifest", None)]
    first = build_required_parameters("name description input_schema output_schema")
    assert list_parameters(ToolAnnotations) == [*flags, ("security_tier", "Medium")]
    assert list_parameters(ToolRateLimit) == [
        *build_required_parameters("max_calls"),
        ("window_seconds", 60.0),
        ("by", None),
    ]
    assert list_parameters(ToolDefinition) == [
        *first,
        *build_required_parameters("annotations handler"),
        *optional,
    ]
    register = ToolRegistry().register
    assert list_parameters(register) == [
        *first,
        *build_required_parameters("handler"),
        ("annotations", ToolAnnotations()),
        *optional,
    ]
    assert inspect.getfullargspec(register).kwonlyargs == ["annotations", "rate_limit", "capability_manifest"]
    assert list_parameters(ToolRegistry().call) == build_required_parameters("name arguments")
    assert list_parameters(ToolRegistry().attach_hooks) == build_required_parameters("hook_registry")
    assert ToolHandler == Callable[[dict[str, Any]], dict[str, Any]]


@pytest.mark.parametrize("value", [ToolAnnotations(), ToolRateLimit(1), build_registry().get("echo")])
def test_descriptions_are_frozen(value):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, 2)


@pytest.mark.parametrize(
    ("hints", "manifest_tier", "tier"),
    [
        ({}, None, "Medium"),
        ({"read_only": True}, None, "Low"),
        ({"destructive": True}, None, "High"),
        ({"destructive": True, "read_only": True}, None, "Critical"),
        ({"read_only": True, "security_tier": "High"}, None, "High"),
        ({"destructive": True, "security_tier": "Low"}, None, "High"),
        ({"destructive": True, "security_tier": "Critical"}, "Low", "Low"),
        ({"destructive": True}, "low", "High"),
        ({}, ["High"], "Medium"),
    ],
)
def test_tier_comes_from_a_valid_manifest_else_the_annotations(hints, manifest_tier, tier):
    registry = build_registry(
        annotations=ToolAnnotations(**hints), capability_manifest={"security_tier": manifest_tier}
    )
    assert registry.get("echo").get_security_tier() == tier


def test_registered_tool_runs_with_no_defaults_added_and_no_output_check():
    registry = build_registry()
    assert registry.call("echo", {"n": 2}) == {"n": 2}
    assert registry.call("echo", {}) == {}


def test_get_and_list_give_the_definitions():
    registry = build_registry()
    assert registry.register("second", "", {}, {}, dict) is None
    echo = ToolDefinition("echo", "Echoes.", SCHEMA, {"type": "string"}, ToolAnnotations(), dict)
    assert registry.get("echo") == echo
    assert registry.get("other") is None
    assert registry.list_tools() == [echo, registry.get("second")]


def test_duplicate_name_raises_and_keeps_the_first():
    registry = build_registry()
    with pytest.raises(ValueError, match="already registered"):
        registry.register("echo", "", {}, {}, build_raising_function(AssertionError()))
    assert registry.call("echo", {}) == {}


def test_unknown_tool_raises():
    with pytest.raises(ToolExecutionError, match="unknown tool"):
        build_registry().call("other", {})


@pytest.mark.parametrize(("schema", "arguments"), [(SCHEMA, {"n": "1"}), ({}, [1])])
def test_invalid_arguments_never_reach_the_handler(schema, arguments):
    with pytest.raises(ToolValidationError):
        build_registry(build_raising_function(AssertionError()), schema).call("echo", arguments)


def test_rate_limit_window_slides_and_refused_calls_do_not_count(monkeypatch):
    registry = build_registry(rate_limit=ToolRateLimit(2, 10))
    for now, allowed in [(0, True), (6, True), (9, False), (10, True), (15, False), (16, True)]:
        monkeypatch.setattr("gateline.tools.rate_limiter.monotonic", lambda now=now: now)
        if allowed:
            registry.call("echo", {})
        else:
            with pytest.raises(ToolExecutionError, match="rate limit"):
                registry.call("echo", {})


def test_only_a_call_whose_handler_ran_counts_on_the_rate_limit():
    def handle_call(arguments):
        if arguments["n"] == 2:
            raise ToolRefusal("no")
        return arguments

    registry = attach_hooks(
        build_registry(handle_call, rate_limit=ToolRateLimit(1)),
        pre=[lambda _, arguments: arguments["n"] != 1],
    )
    for n, error in [("x", ToolValidationError), (1, HookError), (2, ToolRefusal)]:
        with pytest.raises(error):
            registry.call("echo", {"n": n})
    with pytest.raises(ToolExecutionError, match="rate limit"):
        registry.call("echo", {"n": 3})


def test_rate_limit_holds_across_threads():
    registry = build_registry(rate_limit=ToolRateLimit(50, 3600))
    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(registry.call, "echo", {}) for _ in range(500)]
    assert sum(future.exception() is None for future in futures) == 50


def test_hooks_apply_once_attached_in_order_and_none_keeps_the_result():
    hook_calls = []
    registry = build_registry()
    assert registry.call("echo", {"n": 1}) == {"n": 1}
    attach_hooks(
        registry,
        pre=[
            lambda name, arguments: arguments.clear(),
            lambda name, arguments: hook_calls.append((name, arguments)),
            lambda name, arguments: {"n": 9},
        ],
        post=[
            lambda name, arguments, result: {"first": result},
            lambda name, arguments, result: None,
            lambda name, arguments, result: {"last": result},
        ],
    )
    assert registry.call("echo", {"n": 1}) == {"last": {"first": {"n": 1}}}
    assert hook_calls == [("echo", {"n": 1})]


@pytest.mark.parametrize(
    "veto",
    [
        build_raising_function(HookError("no")),
        build_raising_function(KeyError()),
        lambda name, arguments: False,
    ],
)
def test_pre_hook_veto_stops_the_call(veto):
    with pytest.raises(HookError):
        attach_hooks(build_registry(build_raising_function(AssertionError())), pre=[veto]).call("echo", {})


def test_async_hook_is_rejected_or_vetoes_the_call():
    async def reject_call(name, arguments):
        raise HookError("no")

    with pytest.raises(ToolDefinitionError, match="not async"):
        HookRegistry().register_pre_hook(reject_call)
    with pytest.raises(HookError):
        attach_hooks(build_registry(), pre=[lambda *arguments: reject_call(*arguments)]).call("echo", {})


def test_hook_error_after_the_handler_started_is_no_veto():
    with pytest.raises(ToolFailed):
        attach_hooks(build_registry(), post=[build_raising_function(HookError("no"))]).call("echo", {})
    with pytest.raises(ToolCrashed):
        build_registry(build_raising_function(HookError("no"))).call("echo", {})


def test_handler_error_reaches_the_caller():
    with pytest.raises(KeyError):
        build_registry(build_raising_function(KeyError())).call("echo", {})


@pytest.mark.parametrize(
    ("hints", "manifest", "expected"),
    [
        ({}, None, ("tool:echo", "WRITE", CALLER, {})),
        ({"read_only": True}, None, ("tool:echo", "READ", None, {})),
        ({"read_only": True, "destructive": True}, None, ("tool:echo", "WRITE", CALLER, {})),
        (
            {},
            {"capability": "a:b", "idempotency_key": ["n"], "cost": {"usd": "n"}},
            ("a:b", "WRITE", ["n"], {"usd": {"constant": "1", "factors": ["n"]}}),
        ),
    ],
)
async def test_catalog_follows_annotations_and_manifest(hints, manifest, expected):
    registry = build_registry(annotations=ToolAnnotations(**hints), capability_manifest=manifest)
    [spec] = (await RegistryToolset(registry).load_catalog()).tools
    assert (spec.capability, spec.side_effect, spec.key, spec.cost) == expected


@pytest.mark.parametrize("schema", [{"type": "dict"}, {"type": "array"}, {"$ref": "#/x"}, None, True])
async def test_broken_schema_withholds_that_tool_alone(schema):
    registry = build_registry(schema=schema)
    registry.register("good", "", SCHEMA, {}, dict)
    toolset = RegistryToolset(registry)
    catalog = await toolset.load_catalog()
    assert [spec.name for spec in catalog.tools] == ["good"]
    assert "schema" in catalog.withheld["echo"].lower()
    assert toolset.get_digest("echo") is None
    with pytest.raises(ToolExecutionError, match="withheld"):
        registry.call("echo", {})


@pytest.mark.parametrize(
    ("name", "manifest", "cause"),
    [
        ("my tool", None, "tool name"),
        ("t", {"cost": "high"}, "cost"),
        ("t", {"idempotency_key": ["m"]}, "'m'"),
    ],
)
async def test_tool_that_fails_gateway_checks_is_withheld_but_runs_locally(name, manifest, cause):
    registry = build_registry(name=name, capability_manifest=manifest)
    assert cause in (await RegistryToolset(registry).load_catalog()).withheld[name]
    assert registry.call(name, {}) == {}


@pytest.mark.parametrize(
    "define_invalid_tool",
    [
        lambda: build_registry(capability_manifest={"capability": "files:*"}),
        lambda: build_registry(handler=None),
        lambda: build_registry(rate_limit=5),
        lambda: ToolRateLimit(-1),
        lambda: ToolRateLimit(1, float("nan")),
        lambda: ToolAnnotations(security_tier="high"),
        lambda: ToolRegistry([print]),
    ],
)
def test_invalid_definition_raises_immediately(define_invalid_tool):
    with pytest.raises(ToolDefinitionError):
        define_invalid_tool()


async def test_all_real_schemas_register_and_none_is_withheld(shared_data):
    registry = ToolRegistry()
    for file in (shared_data / "mcp-tools").glob("*.json"):
        for mcp in json.loads(file.read_bytes())["result"]["tools"]:
            output = mcp.get("outputSchema", {})
            registry.register(mcp["name"], mcp["description"], mcp["inputSchema"], output, dict)
    assert len(registry.list_tools()) == 51
    for index, line in enumerate((shared_data / "tool-calls/open.jsonl").read_bytes().splitlines()):
        definition = json.loads(line)["tool"]
        registry.register(
            f"{definition['name']}.{index}", definition["description"], definition["input_schema"], {}, dict
        )
    catalog = await RegistryToolset(registry).load_catalog()
    assert (len(catalog.tools), catalog.withheld) == (51 + 999, {})
