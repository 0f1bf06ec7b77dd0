"""A JSON Schema as a graph of subschemas, with references resolved. It validates nothing."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Final
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

type JsonPath = tuple[str | int, ...]

SCHEMA_URI: Final = "https://gateline.invalid/schema"
"""The base URI of a schema that has no `$id`. It is never fetched."""
UNION_KEYWORDS: Final = ("anyOf", "oneOf")

_DATA_KEYWORDS: Final = ("const", "default", "enum", "examples")
SCHEMA_MAP_KEYWORDS: Final = (
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
)
_TYPE_NAMES: Final[dict[type, tuple[str, ...]]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    type(None): ("null",),
}


def format_pointer(path: Sequence[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class SchemaNode:
    """One subschema. A boolean schema has no `keywords`."""

    def __init__(self, graph: SchemaGraph, path: JsonPath, schema: Any, base_uri: str) -> None:
        self.path = path
        self.keywords: dict[str, Any] = schema if isinstance(schema, dict) else {}
        self._graph, self._base_uri = graph, base_uri

    def get_child(self, *steps: str | int) -> SchemaNode | None:
        return self._graph.nodes.get(format_pointer((*self.path, *steps)))

    def list_children(self, keyword: str) -> list[SchemaNode]:
        """The subschemas of a keyword whose value is an array."""
        schemas = self.keywords.get(keyword)
        indexes = range(len(schemas) if isinstance(schemas, list) else 0)
        return [child for index in indexes if (child := self.get_child(keyword, index))]

    def map_children(self, keyword: str) -> dict[str, SchemaNode]:
        """The subschemas of a keyword whose value is an object."""
        schemas = self.keywords.get(keyword)
        names = schemas if isinstance(schemas, dict) else ()
        return {name: child for name in names if (child := self.get_child(keyword, name))}

    @cached_property
    def references(self) -> list[SchemaNode]:
        uris = (self.keywords.get(keyword) for keyword in ("$ref", "$dynamicRef", "$recursiveRef"))
        targets = (self._graph.find_node(self._base_uri, uri) for uri in uris if isinstance(uri, str))
        return [target for target in targets if target]

    @cached_property
    def conjuncts(self) -> list[SchemaNode]:
        """This node, and those that `$ref` and `allOf` apply to the same value."""
        nodes = [self]
        for node in nodes:
            nodes += [other for other in node.references + node.list_children("allOf") if other not in nodes]
        return nodes

    @cached_property
    def unions(self) -> dict[str, list[SchemaNode]]:
        return {keyword: branches for keyword in UNION_KEYWORDS if (branches := self.list_children(keyword))}

    @cached_property
    def properties(self) -> dict[str, SchemaNode]:
        return self.map_children("properties")

    @cached_property
    def dependent_schemas(self) -> dict[str, SchemaNode]:
        return self.map_children("dependencies") | self.map_children("dependentSchemas")

    @cached_property
    def prefix_items(self) -> list[SchemaNode]:
        return self.list_children("prefixItems") or self.list_children("items")

    @cached_property
    def _remaining_items(self) -> SchemaNode | None:
        is_tuple = isinstance(self.keywords.get("items"), list)
        return self.get_child("additionalItems" if is_tuple else "items")

    @cached_property
    def _additional_properties(self) -> SchemaNode | None:
        return self.get_child("additionalProperties")

    @cached_property
    def _pattern_properties(self) -> list[tuple[jsonschema_rs.Validator, SchemaNode]]:
        options = jsonschema_rs.RegexOptions()
        return [
            (jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options), child)
            for pattern, child in self.map_children("patternProperties").items()
        ]

    def find_member_schemas(self, step: str | int) -> list[SchemaNode]:
        """The subschemas that this node applies to a property name or an array index."""
        if isinstance(step, int):
            item = self.prefix_items[step] if step < len(self.prefix_items) else self._remaining_items
            return [item] if item else []
        nodes = [child for pattern, child in self._pattern_properties if pattern.is_valid(step)]
        if step in self.properties:
            return [self.properties[step], *nodes]
        return nodes or ([self._additional_properties] if self._additional_properties else [])

    def accepts_type(self, value_type: type) -> bool:
        """False if the `type` keyword alone excludes every value of `value_type`."""
        for node in self.conjuncts:
            if (declared := node.keywords.get("type")) is not None:
                names = declared if isinstance(declared, list) else [declared]
                if not any(name in names for name in _TYPE_NAMES.get(value_type, ())):
                    return False
        return True


class SchemaGraph:
    def __init__(self, schema: dict[str, Any] | bool) -> None:
        self.nodes: dict[str, SchemaNode] = {}
        """By JSON pointer."""
        self._pointers = {SCHEMA_URI: ""}
        """By the URI of a resource or an anchor."""
        self._add_nodes(schema, (), SCHEMA_URI)
        self.root = self.nodes[""]

    def find_node(self, base_uri: str, reference: str) -> SchemaNode | None:
        resource, fragment = _join_uri(base_uri, reference)
        if fragment and not fragment.startswith("/"):
            resource, fragment = f"{resource}#{fragment}", ""
        pointer = self._pointers.get(resource)
        return None if pointer is None else self.nodes.get(pointer + fragment)

    def _add_nodes(self, schema: Any, path: JsonPath, base_uri: str) -> None:
        if isinstance(schema, list):
            for index, item in enumerate(schema):
                self._add_nodes(item, (*path, index), base_uri)
        if not isinstance(schema, dict | bool):
            return
        pointer = format_pointer(path)
        keywords = schema if isinstance(schema, dict) else {}
        anchors = [keywords.get("$anchor"), keywords.get("$dynamicAnchor")]
        if isinstance(identifier := keywords.get("$id"), str):
            base_uri, fragment = _join_uri(base_uri, identifier)
            self._pointers.setdefault(base_uri, pointer)
            anchors.append(fragment)
        self._pointers |= {f"{base_uri}#{anchor}": pointer for anchor in anchors if anchor}
        self.nodes[pointer] = SchemaNode(self, path, schema, base_uri)
        # Unknown keywords too: a reference may point into one, such as OpenAPI's `components`.
        for keyword, value in keywords.items():
            if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                for name, child in value.items():
                    self._add_nodes(child, (*path, keyword, name), base_uri)
            elif keyword not in _DATA_KEYWORDS:
                self._add_nodes(value, (*path, keyword), base_uri)


def iterate_members(value: Any) -> Iterator[tuple[str | int, Any]]:
    """The properties of an object or the items of an array. A scalar has none."""
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list) else ())


def _join_uri(base_uri: str, reference: str) -> tuple[str, str]:
    """The resource and the decoded fragment. `urljoin` alone drops a base such as `urn:x`."""
    resource, fragment = urldefrag(reference)
    return urljoin(base_uri, resource) if resource else base_uri, unquote(fragment)
