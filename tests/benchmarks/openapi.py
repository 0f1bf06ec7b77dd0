"""Measures a large OpenAPI toolset, from import to call: python -m tests.benchmarks.openapi [NAME...]

NAME is `generated` (the default, 1,000 operations) or one of tests/tools/openapi/public_descriptions.py.
Every call goes to a local server.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from mcp import Client, StdioServerParameters

from gateline import Gateway
from gateline.config import load_config
from gateline.evals.examples import generate_example
from gateline.tools.toolset import load_toolset
from tests.benchmarks.bench_project import create_operator
from tests.project import GATELINE_COMMAND, Project
from tests.tools.openapi import support
from tests.tools.openapi.public_descriptions import find_description

CONFIG = """
[tools.api.openapi]
spec = {spec}
base_url = "{url}"

[[tools.api.rules]]
match = "*"
capability = "api"

[policy]
path = "policy"

[tenants.acme]
"""
CALL_COUNT = 100


def generate_description(resource_count=200):
    """Five operations for each resource, whose schema has 20 properties and is recursive."""
    paths, schemas, identifier = {}, {}, support.build_parameter("id", "path")
    for name in (f"resource{index}" for index in range(resource_count)):
        body = support.build_reference(name)
        properties = {f"field{index}": support.STRING | {"description": "A field."} for index in range(19)}
        schemas[name] = support.build_object("field0", parent=body, **properties)
        paths[f"/{name}"] = {
            "get": support.build_operation(name=f"list_{name}"),
            "post": support.build_operation(name=f"create_{name}", body=body),
        }
        paths[f"/{name}/{{id}}"] = {
            "get": support.build_operation(identifier, name=f"get_{name}"),
            "put": support.build_operation(identifier, name=f"replace_{name}", body=body),
            "delete": support.build_operation(identifier, name=f"delete_{name}"),
        }
    return support.build_description(paths, schemas=schemas)


async def measure_description(name, directory, server):
    row = {"description": name}

    @contextmanager
    def measure_seconds(label):
        start_time = time.perf_counter()
        yield
        row[label] = round(time.perf_counter() - start_time, 2)

    if name == "generated":
        (spec := directory / "generated.json").write_text(json.dumps(generate_description()))
    elif not (spec := find_description(name)):
        sys.exit(f"{name} is absent: see tests/tools/openapi/public_descriptions.py")
    files = {
        "gateline.toml": CONFIG.format(spec=json.dumps(str(spec)), url=server.url),
        "policy/policy.rego": 'package gateline\n\ndecision := {"effect": "ALLOW"}\n',
    }
    project = Project.create_from_template(directory, files=files)
    with measure_seconds("import_s"):
        project.run_command("tools", "import", check=False)
    catalog = await load_toolset(
        load_config(directory / "gateline.toml").tools["api"], directory
    ).load_catalog()
    row |= {"served": len(catalog.tools), "withheld": len(catalog.withheld)}
    row["lock_mb"] = round((directory / "gateline.lock").stat().st_size / 1e6, 1)
    with measure_seconds("up_s"):
        deployment = project.start_deployment()
    with deployment:
        with measure_seconds("apply_s"):
            project.run_command("apply")
        async with create_operator(project) as operator:
            grant = await operator.issue_grant("acme", "bench", ["api"], ceiling="WRITE")
        async with Gateway.connect(credential=project.load_credential("harness")) as gateway:
            with measure_seconds("tools_s"):
                offers = await gateway.tools(grant)
            assert len(offers) == len(catalog.tools)
            row["call_ms"] = await measure_calls(gateway, grant, catalog.tools)
        with measure_seconds("mcp_start_and_list_s"):
            assert await count_mcp_tools(project, grant) == len(offers)
    print(json.dumps(row), flush=True)


async def measure_calls(gateway, grant, tools):
    """The median duration of each tool's first call, which includes compiling its schema."""
    durations = []
    for tool in tools[:: len(tools) // CALL_COUNT]:
        arguments, start_time = generate_example(tool, {}), time.perf_counter()
        if (await gateway.call(tool.name, arguments, grant=grant, idempotency_key=tool.name)).ok:
            durations.append(time.perf_counter() - start_time)
    assert len(durations) > 0.9 * CALL_COUNT
    return round(statistics.median(durations) * 1000)


async def count_mcp_tools(project, grant):
    command, *arguments = [*GATELINE_COMMAND, "mcp", "--grant", grant]
    parameters = StdioServerParameters(command=command, args=arguments, cwd=project.root, env=project.env)
    async with Client(parameters) as client:
        page = await client.list_tools()
        count = len(page.tools)
        while page.next_cursor:
            count += len((page := await client.list_tools(cursor=page.next_cursor)).tools)
        return count


async def main():
    async with support.run_server() as server:
        for name in sys.argv[1:] or ["generated"]:
            with tempfile.TemporaryDirectory(prefix="gateline-bench-") as directory:
                await measure_description(name, Path(directory), server)


if __name__ == "__main__":
    asyncio.run(main())
