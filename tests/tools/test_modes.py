import pytest

from gateline import Code, ToolDefinitionError, ToolRegistry, tool
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL


def build_registry(style, effects, modes):
    if style == "decorator":

        @tool(capability="c", side_effect="WRITE", idempotency_key=["order"], modes=modes)
        def place_order(order: str) -> None:
            effects.append(order)

        return ToolRegistry([place_order])
    registry = ToolRegistry()
    manifest = {"idempotency_key": ["order"], "modes": modes}
    registry.register("place_order", "", {"type": "object"}, {}, effects.append, capability_manifest=manifest)
    return registry


@pytest.mark.parametrize("style", ["decorator", "manifest"])
@pytest.mark.parametrize(
    ("modes", "expected_codes"),
    [
        (None, [Code.MODE_FORBIDDEN, None]),
        (["paper", "simulation"], [None, None]),
        (["simulation"], [None, Code.MODE_FORBIDDEN]),
    ],
)
async def test_write_runs_in_simulation_only_if_it_declares_that_mode(style, modes, expected_codes):
    async with Sandbox(build_registry(style, effects := [], modes), ALLOW_ALL) as sandbox:
        results = [
            await sandbox.call("place_order", {"order": "A"}, mode=mode) for mode in ("simulation", "paper")
        ]
    assert [result.code for result in results] == expected_codes
    assert len(effects) == expected_codes.count(None)


@pytest.mark.parametrize("side_effect", ["READ", "PROPOSE"])
async def test_tool_that_changes_nothing_runs_in_simulation(side_effect):
    @tool(capability="c", side_effect=side_effect)
    def get_quote() -> None: ...

    async with Sandbox(ToolRegistry([get_quote]), ALLOW_ALL) as sandbox:
        assert (await sandbox.call("get_quote", mode="simulation")).code is None


@pytest.mark.parametrize("modes", [[], ["live"], "paper"])
def test_unknown_mode_is_an_error_at_definition(modes):
    with pytest.raises(ToolDefinitionError, match="modes must list"):
        build_registry("decorator", [], modes)
