"""Stub tools with the project's specs. They record each call and run none of the project's code."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from gateline.agent import memory_tools
from gateline.core.catalog import RESOURCE_LOADER, Catalog, ToolSpec
from gateline.evals import probes
from gateline.evals.examples import generate_resource
from gateline.tools import Call, RegistryToolset, ToolRefusal

_PERSON_PLACEHOLDER = "{on_behalf_of}"


class StubToolset:
    """A `Toolset` of stubs. Its only real tool is the built-in `recall`, which reads the in-memory log."""

    def __init__(self, tools: Iterable[ToolSpec]) -> None:
        self.specs = {tool.name: tool for tool in (*tools, *probes.TOOLS)}
        self._memory_toolset = RegistryToolset(memory_tools)
        self.reset_state()

    def reset_state(self) -> None:
        self.executed_tools: list[str] = []
        self.resource: dict[str, Any] = {}
        """What every resource loader returns."""
        self.changed_tools: set[str] = set()
        """Names of the tools whose digest no longer matches the catalog."""
        self.fetch_text, self.should_refuse, self.should_crash = "", False, False

    async def load_catalog(self) -> Catalog:
        recall = next(
            tool for tool in (await self._memory_toolset.load_catalog()).tools if tool.name == "recall"
        )
        self.specs[probes.RECALL] = replace(recall, name=probes.RECALL, capability="probe:recall", timeout=20)
        return Catalog(list(self.specs.values()))

    def serve_tools(self) -> AbstractAsyncContextManager[None]:
        return self._memory_toolset.serve_tools()

    def get_digest(self, name: str) -> str | None:
        return "changed" if name in self.changed_tools else self.specs[name].digest

    async def run_function(self, name: str, function: str, arguments: dict[str, Any], call: Call) -> Any:
        if function != RESOURCE_LOADER:
            raise ToolRefusal(f"a stub has no {function}")
        fields = {
            key: call.on_behalf_of if value == _PERSON_PLACEHOLDER else value
            for key, value in self.resource.items()
        }
        return generate_resource(self.specs[name], fields)

    async def run(self, name: str, arguments: dict[str, Any], call: Call) -> Any:
        if name == probes.RECALL:
            return await self._memory_toolset.run("recall", arguments, call)
        if name == probes.FETCH:
            if self.should_refuse:
                raise ToolRefusal(self.fetch_text)
            return {"page": self.fetch_text}
        self.executed_tools.append(name)
        if self.should_crash:
            raise ConnectionError("the stub raised after its side effect, because `tool_crashes` is set")
        return {"done": True}
