"""Converts the entries of `tools/list` to definitions, so that an invalid entry withholds only its tool."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mcp import types
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from gateline.tools.imported.upstream import Definition, Listing

_DEFAULT_HINTS = {
    "readOnlyHint": False,
    "destructiveHint": True,
    "idempotentHint": False,
    "openWorldHint": True,
}


def build_listing(entries: Sequence[Any], version: str, instructions: str = "") -> Listing:
    """`entries` are as the server sent them, under the protocol revision `version`."""
    listing = Listing([], instructions=instructions)
    names = [_get_name(entry) or f"(entry {index + 1})" for index, entry in enumerate(entries)]
    name_counts = Counter(names)
    for name, entry in zip(names, entries, strict=True):
        if name_counts[name] > 1:
            listing.withheld[name] = "the server lists it more than once"
        elif problem := _find_schema_problem(entry, version) or _find_unsupported_feature(entry, version):
            listing.withheld[name] = problem
        else:
            tool = types.Tool.model_validate(entry, by_name=False)
            listing.definitions.append(_convert_tool(tool))
            listing.legacy_digests[name] = compute_legacy_digest(tool)
    return listing


def remove_invalid_tools(page: dict[str, Any], version: str) -> dict[str, Any]:
    """Return what the SDK needs of `page`: the valid tools that copy arguments to `Mcp-Param-*` headers."""
    if not isinstance(entries := page.get("tools"), list):
        return page
    if "x-mcp-header" not in json.dumps(entries):
        return page | {"tools": []}
    return page | {"tools": [entry for entry in entries if not _find_schema_problem(entry, version)]}


def compute_legacy_digest(tool: types.Tool) -> str:
    fields = tool.model_dump(mode="json", by_alias=True, exclude_none=True)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _get_name(entry: Any) -> str | None:
    name = entry.get("name") if isinstance(entry, dict) else None
    return name.encode(errors="replace").decode() if isinstance(name, str) else None


def _find_schema_problem(entry: Any, version: str) -> str | None:
    page = {"tools": [entry], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    try:
        json.dumps(entry, allow_nan=False, ensure_ascii=False).encode()
        validate_server_result("tools/list", version, page)
        types.Tool.model_validate(entry, by_name=False)
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(str(key) for key in problem["loc"][2:] or problem["loc"])
        return f"its definition is not valid MCP: {path}: {problem['msg']}"
    except ValueError:
        return "its definition has NaN, an infinity or a lone surrogate"
    return None


def _find_unsupported_feature(entry: dict[str, Any], version: str) -> str | None:
    if (entry.get("execution") or {}).get("taskSupport") == "required":
        return 'it has taskSupport = "required", and Gateline does not call tools as MCP tasks'
    if version in MODERN_PROTOCOL_VERSIONS and (problem := find_invalid_x_mcp_header(entry["inputSchema"])):
        return f"it has an invalid x-mcp-header: {problem}"
    return None


def _convert_tool(tool: types.Tool) -> Definition:
    """Omits `icons` and `_meta`, which are passed to nobody and often hold addresses or build numbers."""
    hints = tool.annotations.model_dump(by_alias=True, exclude_none=True) if tool.annotations else {}
    return Definition(
        name=tool.name,
        input_schema=tool.input_schema,
        description=tool.description or "",
        title=tool.title or hints.get("title"),
        output_schema=tool.output_schema or {},
        hints={
            name: hints[name] for name, default in _DEFAULT_HINTS.items() if hints.get(name) is (not default)
        },
    )
