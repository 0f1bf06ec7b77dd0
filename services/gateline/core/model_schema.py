"""Rewrites a tool's input schema into a form that model providers accept.

They reject a whole request if one schema lacks `"type": "object"` or has a combinator at its top level.
The gates validate against the original schema.
"""

from typing import Any

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_REJECTED_KEYWORDS = (*_COMBINATORS, "not", "enum", "const", "$ref")
_CONDITIONAL_KEYWORDS = ("if", "then", "else")


def to_model_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Move the rejected keywords under an `if` that always holds, and list their properties at the top."""
    properties = schema.get("properties", {})
    if schema.keys() & _REJECTED_KEYWORDS:
        moved_keywords = schema.keys() & (*_REJECTED_KEYWORDS, *_CONDITIONAL_KEYWORDS)
        # Listing more properties would widen what `additionalProperties` applies to.
        if "additionalProperties" not in schema:
            properties = _collect_properties(schema) | properties
        schema = _redirect_references(schema | {"properties": properties}, moved_keywords)
        moved = {keyword: value for keyword, value in schema.items() if keyword in moved_keywords}
        schema = {keyword: value for keyword, value in schema.items() if keyword not in moved_keywords}
        schema, properties = schema | {"if": {"type": "object"}, "then": moved}, schema["properties"]
    # Some providers and MCP clients reject a boolean schema.
    properties = {
        name: {} if subschema is True else {"not": {}} if subschema is False else subschema
        for name, subschema in properties.items()
    }
    return schema | {"type": "object", "properties": properties}


def _collect_properties(root: dict[str, Any]) -> dict[str, Any]:
    """Return each property that a branch of `root` declares, with the union of its schemas."""
    variants: dict[str, list[Any]] = {}
    nodes = [root]
    for node in nodes:
        for name, subschema in node.get("properties", {}).items():
            if subschema not in variants.setdefault(name, []):
                variants[name].append(subschema)
        branches = [branch for keyword in _COMBINATORS for branch in node.get(keyword, ())]
        for branch in (*branches, _resolve_reference(root, node.get("$ref"))):
            if isinstance(branch, dict) and all(branch is not visited for visited in nodes):
                nodes.append(branch)
    return {
        name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in variants.items()
    }


def _resolve_reference(root: dict[str, Any], reference: object) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    node: Any = root
    for step in reference[2:].split("/"):
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _redirect_references(node: Any, moved_keywords: set[str]) -> Any:
    if isinstance(node, list):
        return [_redirect_references(item, moved_keywords) for item in node]
    if not isinstance(node, dict):
        return node
    redirected = {key: _redirect_references(value, moved_keywords) for key, value in node.items()}
    reference = node.get("$ref")
    if (
        isinstance(reference, str)
        and reference.startswith("#/")
        and reference.split("/")[1] in moved_keywords
    ):
        redirected["$ref"] = f"#/then{reference[1:]}"
    return redirected
