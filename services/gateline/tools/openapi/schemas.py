"""Converts the Schema Objects of a request to self-contained JSON Schema 2020-12."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, Final

import orjson

from gateline.tools.openapi.document import OpenApiDocument, UnsupportedOperationError

type Schema = dict[str, Any]

MAX_SCHEMA_BYTES: Final = 512 * 1024
_MAX_INLINE_BYTES: Final = 8 * 1024
_DEFINITIONS: Final = "#/$defs/"

_COMPOSITION_KEYWORDS: Final = ("allOf", "anyOf", "oneOf")
_SCHEMA_LISTS: Final = frozenset({*_COMPOSITION_KEYWORDS, "prefixItems"})
_SCHEMA_MAPS: Final = frozenset({"properties", "patternProperties", "dependentSchemas"})
_SUBSCHEMAS: Final = frozenset(
    {"items", "contains", "unevaluatedItems", "not", "if", "then", "else"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)
_TEXT_KEYWORDS: Final = frozenset({"title", "description", "format", "contentMediaType", "contentEncoding"})
_VALUE_KEYWORDS: Final = frozenset(
    {"type", "enum", "pattern", "required", "dependentRequired", "deprecated", "uniqueItems"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {f"{bound}{unit}" for bound in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")}
)
ANNOTATIONS: Final = frozenset({"title", "description", "default", "deprecated"})


class SchemaConverter:
    """Converts each referenced schema once, for all the operations of a document.

    A small schema is inlined. One that is large or leads to a cycle goes to `$defs`, so that the result's
    size is linear in the description's.
    """

    def __init__(self, document: OpenApiDocument, *, keeps_defaults: bool) -> None:
        self._document, self._keeps_defaults = document, keeps_defaults
        self._references: dict[str, str] = {}
        """By name in `$defs`."""
        self._components: dict[str, Schema | bool] = {}
        self._inlined: dict[str, Schema | bool | None] = {}

    def convert_schema(self, source: Any, read_only_names: frozenset[str] = frozenset()) -> Any:
        """Returns a schema whose references name `$defs` entries. `bundle_schema` completes it.

        `read_only_names` are the properties that another schema of the same object marks `readOnly`.
        """
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            raise UnsupportedOperationError(f"a schema is {type(source).__name__}, not an object")
        if "$dynamicRef" in source:
            raise UnsupportedOperationError("a schema uses $dynamicRef, which is not supported")
        reference = source.get("$ref")
        if isinstance(reference, str) and self._document.is_version_30:
            # 3.0 ignores the siblings of `$ref`. Those that constrain nothing are commonly meant to apply.
            source = {name: source[name] for name in source if name in ANNOTATIONS or name == "nullable"}
        inherited_names = read_only_names
        if "properties" in source or "allOf" in source or "required" in source:
            read_only_names |= self._find_read_only_names(source)
        schema = self._convert_keywords(source, read_only_names)
        if isinstance(reference, str):
            target = self._convert_reference(reference, inherited_names | read_only_names)
            schema["allOf"] = [target, *schema.get("allOf", ())]
        _convert_exclusive_bounds(schema)
        if "discriminator" in source:
            _apply_discriminator(schema)
        schema = _unwrap_single_conjunct(schema)
        return _allow_null(schema) if source.get("nullable") is True else schema

    def list_conjuncts(self, schema: Any) -> list[Any]:
        """A converted schema, and those that `$ref` and `allOf` apply to the same value."""
        conjuncts, visited = [schema], set()
        for conjunct in conjuncts:
            if isinstance(conjunct, dict):
                if "$ref" in conjunct and conjunct["$ref"] not in visited:
                    visited.add(conjunct["$ref"])
                    conjuncts.append(self._get_component(conjunct["$ref"].removeprefix(_DEFINITIONS)))
                conjuncts += conjunct.get("allOf", ())
        return conjuncts

    def bundle_schema(self, schema: Schema) -> Schema:
        """Inlines the references of a converted schema, and adds `$defs` for those that remain."""
        names: list[str] = []
        bundled: Schema = self._inline_references(schema, names)
        definitions, size = {}, len(orjson.dumps(bundled))
        for name in names:
            if name not in definitions:
                definitions[name] = self._inline_references(self._get_component(name), names)
                size += len(orjson.dumps(definitions[name]))
            if size > MAX_SCHEMA_BYTES:
                break
        if size > MAX_SCHEMA_BYTES:
            raise UnsupportedOperationError(f"its input schema is over {MAX_SCHEMA_BYTES // 1024} KiB")
        return bundled | {"$defs": definitions} if definitions else bundled

    def _convert_keywords(self, source: Schema, read_only_names: frozenset[str]) -> Schema:
        """Keeps JSON Schema's keywords, and drops OpenAPI's own, examples and extensions."""
        schema: Schema = {}
        for keyword, value in source.items():
            if keyword == "const" or (keyword == "default" and self._keeps_defaults):
                schema[keyword] = value
            elif value is None or (keyword in _TEXT_KEYWORDS and not (value and isinstance(value, str))):
                continue
            elif keyword == "required":
                # Swagger 1 wrote `required: true` on the property. It has no meaning there in OpenAPI 3.
                names = [str(name) for name in value] if isinstance(value, list) else []
                if names := [name for name in dict.fromkeys(names) if name not in read_only_names]:
                    schema[keyword] = names
            elif keyword in _VALUE_KEYWORDS and type(value) is int and not -(2**63) <= value < 2**64:
                schema[keyword] = float(value)  # The catalog's integers have 64 bits.
            elif keyword in _TEXT_KEYWORDS or keyword in _VALUE_KEYWORDS:
                schema[keyword] = value
            elif keyword in _SUBSCHEMAS:
                schema[keyword] = self.convert_schema(value)
            elif keyword in _SCHEMA_LISTS:
                inherited_names = read_only_names if keyword in _COMPOSITION_KEYWORDS else frozenset()
                if items := _check_type(keyword, value, list):
                    schema[keyword] = [self.convert_schema(item, inherited_names) for item in items]
            # An empty `properties` describes a free-form object, but the schema gate would close it.
            elif keyword in _SCHEMA_MAPS and _check_type(keyword, value, dict):
                schema[keyword] = {
                    name: self.convert_schema(item)
                    for name, item in self._document.resolve_object(value, f"`{keyword}`").items()
                    if keyword != "properties" or name not in read_only_names
                }
        return schema

    def _convert_reference(self, reference: str, read_only_names: frozenset[str]) -> Any:
        target = self._document.get_target(reference)
        if read_only_names and any(
            name in conjunct[keyword]
            for name in read_only_names - self._find_read_only_names(target)
            for conjunct in self._iterate_source_conjuncts(target)
            for keyword in ("properties", "required")
            if isinstance(conjunct.get(keyword), dict | list)
        ):
            return self.convert_schema(target, read_only_names)
        if match := re.fullmatch(r"#/components/schemas/([\w.-]+)", reference, re.ASCII):
            name = match[1]
        else:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", reference.rstrip("#").rpartition("/")[2])[:40]
            name = f"{stem}-{hashlib.sha256(reference.encode()).hexdigest()[:8]}"
        self._references[name] = reference
        return {"$ref": _DEFINITIONS + name}

    def _iterate_source_conjuncts(self, source: Any) -> Iterator[Schema]:
        pending, visited = [source], set()
        for conjunct in pending:
            if isinstance(conjunct, dict) and id(conjunct) not in visited:
                visited.add(id(conjunct))
                yield conjunct
                if isinstance(reference := conjunct.get("$ref"), str):
                    pending.append(self._document.get_target(reference))
                if isinstance(members := conjunct.get("allOf"), list):
                    pending += members

    def _find_read_only_names(self, source: Any) -> frozenset[str]:
        return frozenset(
            name
            for conjunct in self._iterate_source_conjuncts(source)
            if isinstance(conjunct.get("properties"), dict)
            for name, member in self._document.resolve_object(conjunct["properties"], "`properties`").items()
            if any(part.get("readOnly") is True for part in self._iterate_source_conjuncts(member))
        )

    def _get_component(self, name: str) -> Any:
        if name not in self._components:
            self._components[name] = self.convert_schema(self._document.get_target(self._references[name]))
        return self._components[name]

    def _get_inlined_component(self, name: str) -> Schema | bool | None:
        """None if the component belongs in `$defs`."""
        if name not in self._inlined:
            component = self._get_component(name)
            self._inlined[name] = None  # A reference that is met meanwhile closes a cycle.
            try:
                remaining_names: list[str] = []
                inlined = self._inline_references(component, remaining_names, stops_at_definition=True)
            except BaseException:
                del self._inlined[name]
                raise
            if not remaining_names and len(orjson.dumps(inlined)) <= _MAX_INLINE_BYTES:
                self._inlined[name] = inlined
        return self._inlined[name]

    def _inline_references(self, schema: Any, names: list[str], *, stops_at_definition: bool = False) -> Any:
        """Appends to `names` the `$defs` entries that the result refers to."""
        if isinstance(schema, bool) or (stops_at_definition and names):
            return schema

        def inline_subschema(subschema: Any) -> Any:
            return self._inline_references(subschema, names, stops_at_definition=stops_at_definition)

        result = {}
        for keyword, value in schema.items():
            if keyword in _SUBSCHEMAS:
                value = inline_subschema(value)
            elif keyword in _SCHEMA_LISTS:
                value = list(map(inline_subschema, value))
            elif keyword in _SCHEMA_MAPS:
                value = {name: inline_subschema(item) for name, item in value.items()}
            result[keyword] = value
        if "$ref" in result:
            name = result["$ref"].removeprefix(_DEFINITIONS)
            if (target := self._get_inlined_component(name)) is None:
                names.append(name)
            else:
                del result["$ref"]
                return target | result if isinstance(target, dict) else target and result
        return result


def _check_type[Value](keyword: str, value: Any, expected_type: type[Value]) -> Value:
    if not isinstance(value, expected_type):
        raise UnsupportedOperationError(f"a schema's `{keyword}` is {type(value).__name__}")
    return value


def _convert_exclusive_bounds(schema: Schema) -> None:
    """In 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _apply_discriminator(schema: Schema) -> None:
    if "oneOf" in schema:
        if "anyOf" not in schema:  # The server selects a branch by name, so the branches may overlap.
            schema["anyOf"] = schema.pop("oneOf")
    elif "anyOf" not in schema:  # A base type: the value may have the properties of any subtype.
        schema.setdefault("additionalProperties", True)


def _unwrap_single_conjunct(schema: Schema) -> Schema:
    """Afterwards, only annotations stand beside a `$ref`."""
    conjuncts = schema.get("allOf", ())
    if len(conjuncts) == 1 and isinstance(conjuncts[0], dict) and schema.keys() <= {"allOf", *ANNOTATIONS}:
        return conjuncts[0] | {name: value for name, value in schema.items() if name != "allOf"}
    return schema


def _allow_null(schema: Schema) -> Schema:
    if schema.keys() & {"$ref", "not", "const", *_COMPOSITION_KEYWORDS}:
        annotations = {name: value for name, value in schema.items() if name in ANNOTATIONS}
        constraints = {name: value for name, value in schema.items() if name not in ANNOTATIONS}
        return annotations | {"anyOf": [constraints, {"type": "null"}]}
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
