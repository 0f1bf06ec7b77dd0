"""Keeps imported tools that differ upstream out of lists of tools, since their calls would be refused.

The capability gate builds a list from the catalog alone. The first stateful gate, which publishes the list,
stores what each executor has reported.
"""

import orjson
from msgspec.structs import replace

from gateline.core.messages import ChangedTools, ExecutionResult
from gateline.stages.common.decisions import GateContext


def store_report(report: ChangedTools, context: GateContext) -> None:
    if (context.state.get(key := f"changed-tools/{report.toolset}") or {}) != report.digests:
        context.state.put_value(key, report.digests or None)


def remove_changed_offers(tool_list: ExecutionResult, context: GateContext) -> ExecutionResult:
    """A report about a definition that `apply` has since replaced no longer counts."""
    tools = context.control.tools
    changed_names = {
        name
        for toolset in context.control.deployment["toolsets"]
        for name, digest in (context.state.get(f"changed-tools/{toolset}") or {}).items()
        if (tool := tools.get(name)) and tool.imported and tool.imported["digest"] == digest
    }
    if not changed_names or tool_list.output is None:
        return tool_list
    offers = []
    instructions_by_toolset: dict[str | None, str] = {}
    for offer in orjson.loads(tool_list.output):
        # A toolset's instructions are on its first offer, so they move to the first that remains.
        toolset = tools[offer["name"]].toolset if offer["name"] in tools else None
        if offer["name"] not in changed_names:
            if instructions := instructions_by_toolset.pop(toolset, None):
                offer["annotations"]["instructions"] = instructions
            offers.append(offer)
        elif instructions := offer["annotations"].get("instructions"):
            instructions_by_toolset[toolset] = instructions
    return replace(tool_list, output=orjson.dumps(offers).decode())
