"""Converts tool definitions and results to their MCP representation."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gateline.client.gateway import ToolOffer
from gateline.client.result import Result
from gateline.core.catalog import SideEffect
from gateline.core.codes import Status
from gateline.core.model_schema import to_model_schema
from gateline.core.untrusted import fence_text
from gateline.core.validation import SchemaError, Validator

RESULT_META = "gateline/result"
OUTPUT_META = "gateline/output"
REPLAY_PROPERTY = "gateline/replay"

_RETRY_NOTE_BY_STATUS = {
    Status.APPROVAL_REQUIRED: "Once it is decided, make the same call for its result. It runs only once.",
    Status.PENDING: "Make the same call for its result. It runs only once.",
}
_REPLAYED_NOTE = "It ran once, and is done. Another identical call would do it a second time."
_NO_OUTPUT_NOTE = (
    "The call is done, so do not repeat it. There is no output that fits the tool's output schema."
)


class ToolDescriptor:
    """A `tools/list` entry. If `fenced`, it omits `outputSchema`, which requires unfenced output."""

    def __init__(self, tool: ToolOffer, alias: str, *, fenced: bool) -> None:
        self.tool = tool
        self.listing: dict[str, Any] = {
            "name": alias,
            "description": tool.description,
            "inputSchema": to_model_schema(tool.input_schema),
            "annotations": _build_hints(tool),
        }
        if title := tool.annotations.get("title") or (alias != tool.name and tool.name):
            self.listing["title"] = title
        self._output_validator: Validator | None = None
        if not fenced and tool.output_schema.get("type") == "object":
            with suppress(SchemaError):
                schema = _add_replay_property(tool.output_schema)
                self._output_validator = Validator(schema)
                self.listing["outputSchema"] = to_model_schema(schema)

    def is_valid_output(self, structured: Any) -> bool:
        return self._output_validator is None or not self._output_validator.find_problem(structured)


def build_tool_result(
    result: Result, descriptor: ToolDescriptor | None, *, fenced: bool, repeatable: bool
) -> dict[str, Any]:
    """Builds a `CallToolResult`. `repeatable` means that another identical call would run the tool again."""
    notes = [_RETRY_NOTE_BY_STATUS[result.status]] if result.status in _RETRY_NOTE_BY_STATUS else []
    if result.replayed and repeatable and not result.is_stale:
        notes.append(_REPLAYED_NOTE)
    content, value = _convert_output(result, descriptor, fenced)
    # Some hosts show the model `structuredContent` and drop `content`, with its fence and its notes.
    # Clients of revisions before 2026-07-28 accept only an object.
    structured = value if not fenced and isinstance(value, dict) else None
    if structured is not None and result.replayed:
        structured = structured | {REPLAY_PROPERTY: _describe_result(result, notes)}
    # A stale replay most likely answers a new call, for which nothing ran.
    is_error = not result.ok or result.is_stale
    if not is_error and descriptor and not descriptor.is_valid_output(structured):
        # Clients raise on such a success, and the model would never learn that the call is done.
        is_error, structured, notes = True, None, [*notes, _NO_OUTPUT_NOTE]
    if is_error or result.replayed or result.output is None:
        content.insert(0, _build_text_block(_describe_result(result, notes)))
    result_fields = {
        name: getattr(result, name) for name in ("id", "status", "code", "replayed", "approval_id")
    }
    meta = {RESULT_META: result_fields} | ({} if value is None else {OUTPUT_META: value})
    response = {"resultType": "complete", "content": content, "isError": is_error, "_meta": meta}
    return response if structured is None else response | {"structuredContent": structured}


def _build_hints(tool: ToolOffer) -> dict[str, bool]:
    """The operator's classification overrides the hints that were pinned from an upstream."""
    pinned_hints = tool.annotations.get("hints", {})
    hints = {"readOnlyHint": tool.side_effect == SideEffect.READ}
    if tool.annotations.get("destructive"):
        hints["destructiveHint"] = pinned_hints.get("destructiveHint") is not False
    if tool.annotations.get("idempotent") and not hints["readOnlyHint"]:
        hints["idempotentHint"] = True
    if pinned_hints.get("openWorldHint") is False:
        hints["openWorldHint"] = False
    return hints


def _describe_result(result: Result, notes: list[str]) -> str:
    return "\n".join([replace(result, output=None).for_model(), *notes])


def _convert_output(
    result: Result, descriptor: ToolDescriptor | None, fenced: bool
) -> tuple[list[dict[str, Any]], Any]:
    if result.output is None:
        return [], None
    output = result.output.unwrap_untrusted()
    if descriptor and descriptor.tool.annotations.get("mcp"):
        content = [_fence_block(block) if fenced else block for block in output["content"]]
        value = output.get("structuredContent")
        if value is not None and not any(block["type"] == "text" for block in output["content"]):
            content.append(_render_value(value, fenced))
        return content, value
    return [_render_value(output, fenced)], output


def _render_value(value: Any, fenced: bool) -> dict[str, Any]:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _build_text_block(fence_text(text, "tool") if fenced else text)


def _fence_block(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "resource_link":  # Its name and description are untrusted text too.
        return _build_text_block(fence_text(block, "tool"))
    if block["type"] == "resource" and "text" in block["resource"]:
        return block | {
            "resource": block["resource"] | {"text": fence_text(block["resource"]["text"], "tool")}
        }
    return block | {"text": fence_text(block["text"], "tool")} if block["type"] == "text" else block


def _build_text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _add_replay_property(schema: dict[str, Any]) -> dict[str, Any]:
    if all(
        schema.get(keyword, True) is True for keyword in ("additionalProperties", "unevaluatedProperties")
    ):
        return schema
    return schema | {"properties": {**schema.get("properties", {}), REPLAY_PROPERTY: {"type": "string"}}}
