"""Maps the fields of the settings classes to the keys of `gateline.toml`."""

import dataclasses
from collections.abc import Iterator
from functools import cache
from types import NoneType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    Required,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    is_typeddict,
)


class Key:
    """Annotates a setting with how `gateline.toml` spells it.

    `description` and `example` complete the error message "must be DESCRIPTION, such as EXAMPLE".
    `paths` are the dotted keys of the setting, if they differ from the field's name. `file_type` is its type
    in the file, if parsing changes the type. All other arguments are JSON Schema keywords.
    """

    def __init__(self, description: str | None = None, example: object = None, **options: Any) -> None:
        options |= {"description": description, "example": example}
        self.options = {name: value for name, value in options.items() if value is not None}


class SettingType(NamedTuple):
    base: Any
    """The annotation without aliases, `Annotated`, `Required` and `| None`."""
    alias: TypeAliasType | None
    """The outermost alias, which selects the parser."""
    options: dict[str, Any]
    """The merged arguments of every `Key`. An outer one overrides an inner one."""


class Setting(NamedTuple):
    field_name: str
    path: list[str]
    annotation: Any
    is_required: bool


def resolve_type(annotation: Any) -> SettingType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return resolve_type(annotation.__value__)._replace(alias=annotation)
    if origin is Annotated:
        inner = resolve_type(arguments[0])
        return inner._replace(options=inner.options | arguments[1].options)
    if origin is Required or (origin is Union and arguments[1:] == (NoneType,)):
        return resolve_type(arguments[0])
    return SettingType(annotation, None, {})


def is_table_type(base: Any) -> bool:
    return dataclasses.is_dataclass(base) or is_typeddict(base)


@cache
def list_settings(table_type: Any) -> list[Setting]:
    return [
        Setting(name, path.split("."), annotation, is_required)
        for name, annotation, is_required in _iter_fields(table_type)
        for path in resolve_type(annotation).options.get("paths", [name])
    ]


def _iter_fields(table_type: Any) -> Iterator[tuple[str, Any, bool]]:
    if is_typeddict(table_type):
        for name, annotation in table_type.__annotations__.items():
            yield name, annotation, name in table_type.__required_keys__
    else:
        for field in dataclasses.fields(table_type):
            yield field.name, field.type, field.default is field.default_factory is dataclasses.MISSING
