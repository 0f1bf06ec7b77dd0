"""Converts Python types to JSON Schema draft 7, the newest dialect that fastjsonschema implements."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from typing import Any

import msgspec
import msgspec.inspect

type Schema = dict[str, Any]

_REFERENCE_PREFIX = "#/definitions/"
_ANNOTATION_KEYWORDS = ("title", "description", "default", "examples")
_LEADING_KEYWORDS = ("$schema", "title", "description", "type", "required", "additionalProperties")


def build_schema(source: Any) -> Schema:
    """Build the schema of a pydantic model, of a type that msgspec supports, or of a keyed topic.

    A tuple of types gives the schema of any of them, for types that msgspec cannot put in one union.
    A keyed topic is given as `{key pattern: value type}`, and its schema describes `{key: value}`.
    Docstrings of classes and attributes become descriptions. An object with declared fields allows no
    others, unless `Meta(extra_json_schema={"additionalProperties": True})` annotates it. Tagged structs, and
    classes that are used more than once, go in `definitions`.
    """
    if hasattr(source, "model_json_schema"):
        return dict(source.model_json_schema())
    types = (
        list(source.values())
        if isinstance(source, dict)
        else list(source)
        if isinstance(source, tuple)
        else [source]
    )
    schemas, definitions = msgspec.json.schema_components(types, ref_template=_REFERENCE_PREFIX + "{name}")
    tagged_names = set()
    for node in _iter_class_nodes(types):
        # msgspec qualifies a name with its module only if two classes share it.
        name = f"{node.cls.__module__}.{node.cls.__qualname__}"
        name = name if name in definitions else node.cls.__name__
        _complete_definition(definitions.get(name, {}), node)
        if getattr(node, "tag", None) is not None:
            tagged_names.add(name)
    root = schemas[0]
    if isinstance(source, dict):
        patterns = dict(zip(source, schemas, strict=True))
        root = {"type": "object", "additionalProperties": False, "patternProperties": patterns}
    elif isinstance(source, tuple):
        root = {"anyOf": list(schemas)}
    reference_counts = Counter(_iter_references([root, definitions]))
    inlined = {name for name, count in reference_counts.items() if count == 1} - tagged_names
    root = _convert_schema(_inline_reference(root, definitions), definitions, inlined)
    referenced: Schema = {}
    pending_names = list(_iter_references(root))
    for name in pending_names:
        if name not in referenced:
            referenced[name] = _convert_schema(definitions[name], definitions, inlined)
            pending_names += _iter_references(referenced[name])
    root = {"$schema": "http://json-schema.org/draft-07/schema#"} | root
    return root | {"definitions": referenced} if referenced else root


def require_fields_by_kind(fields_by_kind: dict[str, list[str]]) -> msgspec.Meta:
    """Make the required fields depend on `kind`. An object without `kind` has the first kind."""
    *conditional_kinds, (_, last_fields) = fields_by_kind.items()
    schema: Schema = {"required": last_fields}
    for kind, fields in reversed(conditional_kinds):
        schema = {
            "if": {"properties": {"kind": {"const": kind}}},
            "then": {"required": fields},
            "else": schema,
        }
    return msgspec.Meta(extra_json_schema=schema)


def _iter_class_nodes(types: list[Any]) -> Iterator[Any]:
    """Yield the `msgspec.inspect` node of each class that `types` use."""
    pending_nodes: list[Any] = list(msgspec.inspect.multi_type_info(types))
    visited_classes = set()
    for node in pending_nodes:
        if isinstance(node, tuple):
            pending_nodes += node
        elif isinstance(node, msgspec.Struct) and getattr(node, "cls", None) not in visited_classes:
            pending_nodes += msgspec.structs.astuple(node)
            if cls := getattr(node, "cls", None):
                visited_classes.add(cls)
                yield node


def _complete_definition(definition: Schema, node: Any) -> None:
    """Add attribute docstrings, restore an enum's order, and drop the title, which repeats the name."""
    definition.pop("title", None)
    if issubclass(node.cls, Enum):
        definition["enum"] = [member.value for member in node.cls]
    if "properties" not in definition:
        return
    if msgspec.inspect.TypedDictType is type(node):  # msgspec sorts a TypedDict's keys.
        names = list(node.cls.__annotations__)
        definition["properties"] = {name: definition["properties"][name] for name in names}
        definition["required"].sort(key=names.index)
    docstrings = _read_attribute_docstrings(node.cls)
    for field in node.fields:
        if field.name in docstrings:
            definition["properties"][field.encode_name]["description"] = docstrings[field.name]
    # A default for the format version only spares the writer from passing it.
    if definition["properties"].get("v", {}).pop("default", None):
        definition["required"].insert(0, "v")


def _read_attribute_docstrings(cls: type) -> dict[str, str]:
    docstrings: dict[str, str] = {}
    for base in getattr(cls, "__orig_bases__", cls.__bases__):
        if isinstance(base, type):
            docstrings |= _read_attribute_docstrings(base)
    try:
        class_node = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except OSError, TypeError:  # A built-in or dynamically created class has no source.
        return docstrings
    for statements in pairwise(getattr(class_node, "body", ())):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = text
    return docstrings


def _inline_reference(schema: Schema, definitions: Schema) -> Schema:
    schema = dict(schema)
    if "$ref" not in schema:
        return schema
    definition: Schema = definitions[schema.pop("$ref").removeprefix(_REFERENCE_PREFIX)]
    return definition | schema


def _iter_references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"].removeprefix(_REFERENCE_PREFIX)
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iter_references(child)


def _convert_schema(schema: Schema, definitions: Schema, inlined: set[str]) -> Schema:
    """Convert one of msgspec's draft 2020-12 schemas, and its subschemas, to draft 7."""
    # Draft 7 ignores the siblings of `$ref`.
    has_constraints = schema.keys() - {"$ref", *_ANNOTATION_KEYWORDS}
    is_inlined = has_constraints or schema.get("$ref", "").removeprefix(_REFERENCE_PREFIX) in inlined
    schema = _inline_reference(schema, definitions) if is_inlined else dict(schema)
    schema.pop("discriminator", None)
    if "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")
    for keyword in ("properties", "patternProperties"):
        if keyword in schema:
            schema[keyword] = {
                key: _convert_schema(sub, definitions, inlined) for key, sub in schema[keyword].items()
            }
    for keyword in ("items", "additionalProperties", "anyOf"):
        match schema.get(keyword):
            case dict(subschema):
                schema[keyword] = _convert_schema(subschema, definitions, inlined)
            case list(subschemas):
                schema[keyword] = [
                    _convert_schema(subschema, definitions, inlined) for subschema in subschemas
                ]
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    if schema.get("required") == []:
        del schema["required"]
    if len(schema.get("enum", ())) == 1:
        schema["const"] = schema.pop("enum")[0]
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    schema = _merge_alternatives(schema)
    return {keyword: schema[keyword] for keyword in _LEADING_KEYWORDS if keyword in schema} | schema


def _merge_alternatives(schema: Schema) -> Schema:
    """Replace an `anyOf` of distinct JSON types with a type list, so that errors name the constraint."""
    alternatives = schema.get("anyOf", [])
    type_names = [alternative.get("type") for alternative in alternatives]
    if (
        not alternatives
        or not all(isinstance(name, str) for name in type_names)
        or len({name.replace("integer", "number") for name in type_names}) < len(type_names)
        or any(alternative.keys() & {"enum", "const", "if"} for alternative in alternatives)
    ):
        return schema
    merged = {keyword: value for alternative in alternatives for keyword, value in alternative.items()}
    merged |= schema | {"type": type_names}
    del merged["anyOf"]
    return merged
