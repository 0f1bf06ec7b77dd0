"""Imports large public descriptions, and calls every operation on a local server."""

import pytest

from gateline.core.catalog import ToolSpec
from gateline.evals.examples import generate_example
from tests.tools.openapi.public_descriptions import find_description
from tests.tools.openapi.support import Service


@pytest.mark.parametrize(
    ("name", "served_count", "withheld_count"),
    [("github", 1233, 1), ("stripe", 467, 1), ("digitalocean", 644, 15), ("kubernetes", 845, 0)],
)
async def test_every_operation_on_the_main_server_is_served(server, name, served_count, withheld_count):
    if not (path := find_description(name)):
        pytest.skip("the description is absent: see tests/tools/openapi/public_descriptions.py")
    service = await Service(path.parent, None, server.url, spec=path.name).load_definitions()
    assert (len(service.definitions), len(service.withheld)) == (served_count, withheld_count)
    assert all("a server of its own" in reason for reason in service.withheld.values())
    for tool_name, definition in service.definitions.items():
        spec = ToolSpec(tool_name, "", definition.input_schema, "", "READ")
        await service.call(generate_example(spec, {}), tool_name)
        assert server.requests.pop().method == definition.binding["method"]
    await service.upstream.close()
