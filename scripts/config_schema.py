"""Derives the type of `gateline.toml` as it is written from the settings into which it is loaded."""

import operator
from functools import cache, reduce
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gateline.core.setting_keys import Key, Setting, is_table_type, list_settings, resolve_type


def derive_file_type(annotation: Any, default_example: object = None) -> Any:
    base, _, options = resolve_type(annotation)
    keywords = {name: value for name, value in options.items() if name not in ("file_type", "paths")}
    if (example := keywords.pop("example", default_example)) is not None:
        keywords["examples"] = [example]
    file_type = options.get("file_type", base)
    origin, arguments = get_origin(file_type), get_args(file_type)
    if is_table_type(file_type):
        file_type = _derive_class_struct(file_type, keywords.pop("description", None))
    elif origin is Literal:  # msgspec would sort the values, and error messages list them.
        file_type, keywords["enum"] = Any, list(arguments)
    elif origin is dict:
        file_type = dict[str, derive_file_type(arguments[1])]
    elif origin is list:
        file_type = list[derive_file_type(arguments[0], example[0] if isinstance(example, list) else None)]
    elif origin is Union and is_table_type(arguments[0]):
        # A table or a list of them. `anyOf` would hide which key of the table is wrong.
        item_type = derive_file_type(Annotated[arguments[0], Key("a table", type="object")])
        file_type = (
            Annotated[
                _derive_class_struct(arguments[0], None), msgspec.Meta(extra_json_schema={"type": "object"})
            ]
            | list[item_type]
        )
    elif origin is Union:
        members = [derive_file_type(m, example if isinstance(example, list) else None) for m in arguments]
        file_type = reduce(operator.or_, members)
    return Annotated[file_type, msgspec.Meta(extra_json_schema=keywords)] if keywords else file_type


@cache
def _derive_class_struct(table_type: type, description: str | None) -> type:
    return _derive_struct(table_type.__name__, list_settings(table_type), description)


def _derive_struct(name: str, settings: list[Setting], description: str | None = None) -> type:
    fields = []
    for key in dict.fromkeys(setting.path[0] for setting in settings):
        matches = [setting for setting in settings if setting.path[0] == key]
        if len(matches[-1].path) == 1:
            field_type = derive_file_type(matches[0].annotation)
        else:  # Dotted paths form a table, or extend the table of an earlier field.
            nested_settings = []
            for setting in matches:
                if len(setting.path) == 1:
                    nested_settings += list_settings(resolve_type(setting.annotation).base)
                else:
                    nested_settings.append(setting._replace(path=setting.path[1:]))
            field_type = _derive_struct(f"{key.title()}Settings", nested_settings)
        fields.append((key, field_type, msgspec.NODEFAULT if matches[0].is_required else msgspec.UNSET))
    return msgspec.defstruct(name, fields, kw_only=True, namespace={"__doc__": description})
