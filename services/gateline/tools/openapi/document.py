"""Reads an OpenAPI description, and resolves references within it and to the files beside it."""

import os
import re
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote, unquote

import orjson
import yamlrocks
from pydantic import BaseModel, ValidationError

from gateline.core.errors import ConfigError

_YAML_OPTIONS: Final = yamlrocks.OPT_DUPLICATE_KEYS_ERROR | yamlrocks.OPT_REJECT_COMPLEX_KEYS
_IGNORED_FIELDS: Final = frozenset({"schema", "content", "examples", "headers", "flows", "variables"})


class UnsupportedOperationError(Exception):
    """One operation cannot be served. The message is the reason for withholding it."""


class OpenApiDocument:
    """Every `$ref` that this class returns is relative to the main file, whichever file contains it."""

    def __init__(self, path: Path) -> None:
        self._path = path.parent.resolve() / path.name
        self._files: dict[Path, Any] = {}
        self._targets: dict[str, Any] = {}
        try:
            self.root: dict[str, Any] = self._load_file(self._path)
        except UnsupportedOperationError as error:
            raise ConfigError(str(error)) from None
        fields = self.root if isinstance(self.root, dict) else {}
        version = str(fields.get("openapi", fields.get("swagger", "")))
        if not re.match(r"3\.[01](\.|$)", version):
            actual = f"has version {version[:20]!r}" if version else "has no `openapi` field"
            raise ConfigError(f"{path.name} {actual}: expected an OpenAPI 3.0 or 3.1 description")
        self.is_version_30 = version.startswith("3.0")

    def get_target(self, reference: str) -> Any:
        if reference not in self._targets:
            self._targets[reference] = self._find_target(reference)
        return self._targets[reference]

    def resolve_object(self, value: Any, label: str) -> dict[str, Any]:
        """Follows a chain of Reference Objects. Fields beside a `$ref` override the target's."""
        visited = set()
        while isinstance(value, dict) and isinstance(reference := value.get("$ref"), str):
            if reference in visited:
                raise UnsupportedOperationError(f"the reference {reference!r} refers to itself")
            visited.add(reference)
            siblings = {name: field for name, field in value.items() if name != "$ref"}
            target = self.get_target(reference)
            value = target | siblings if isinstance(target, dict) else target
        if not isinstance(value, dict):
            raise UnsupportedOperationError(f"{label} is not an object")
        return value

    def _find_target(self, reference: str) -> Any:
        location, _, fragment = reference.partition("#")
        value = self._load_file(self._check_location(location) if location else self._path)
        if fragment and not fragment.startswith(("/", "%2F")):
            if (anchored := _find_anchor(value, fragment)) is None:
                raise UnsupportedOperationError(f"the reference {reference!r} has no target")
            return anchored
        try:
            for token in unquote(fragment).split("/")[1:]:
                step = token.replace("~1", "/").replace("~0", "~")
                value = value[int(step) if isinstance(value, list) else step]
        except LookupError, TypeError, ValueError:
            raise UnsupportedOperationError(f"the reference {reference!r} has no target") from None
        return value

    def _check_location(self, location: str) -> Path:
        """A description is third-party text, and what it refers to is shown to a model."""
        if _is_remote(location):
            raise UnsupportedOperationError(f"it refers to {location!r}, and remote files are never fetched")
        directory = self._path.parent
        path = Path(os.path.realpath(directory / unquote(location).replace("\0", "")))
        if path == self._path.resolve():
            return self._path
        if not path.is_relative_to(directory) or any(
            part.startswith(".") for part in path.relative_to(directory).parts
        ):
            raise UnsupportedOperationError(
                f"it refers to {location!r}, which is hidden or outside the description's directory"
            )
        return path

    def _load_file(self, path: Path) -> Any:
        if path not in self._files:
            name = path.relative_to(self._path.parent).as_posix()
            try:
                content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
                is_json = path.suffix.lower() == ".json"
                value = orjson.loads(content) if is_json else yamlrocks.loads(content, option=_YAML_OPTIONS)
                is_main = path == self._path
                self._files[path] = (
                    value if is_json and is_main else _normalize_value(value, "" if is_main else name)
                )
            except OSError as error:
                raise UnsupportedOperationError(f"cannot read {name}: {error.strerror}") from None
            except (ValueError, RecursionError, yamlrocks.YAMLRocksError) as error:
                raise UnsupportedOperationError(f"cannot parse {name}: {error}") from None
        return self._files[path]


def parse_object[Model: BaseModel](model: type[Model], fields: dict[str, Any], label: str) -> Model:
    """Validates one object without its children, so that a defect withholds only what depends on it."""
    try:
        return model.model_validate(
            {
                name: value
                for name, value in fields.items()
                if name not in _IGNORED_FIELDS and value is not None
            }
        )
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise UnsupportedOperationError(f"{label} has an invalid `{location}`: {first['msg']}") from None


def _is_remote(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*:|//", location))


def _normalize_value(value: Any, file_name: str) -> Any:
    """Converts YAML's keys, such as the status 200, to strings, and rebases the references of `file_name`."""
    if isinstance(value, list):
        return [_normalize_value(item, file_name) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {
        key if isinstance(key, str) else orjson.dumps(key).decode(): _normalize_value(item, file_name)
        for key, item in value.items()
    }
    if file_name and isinstance(reference := fields.get("$ref"), str) and not _is_remote(reference):
        location, _, fragment = reference.partition("#")
        target = os.path.normpath(Path(file_name).parent / unquote(location)) if location else file_name
        fields["$ref"] = f"{quote(target)}#{fragment}"
    return fields


def _find_anchor(root: Any, anchor: str) -> Any:
    pending = [root]
    for value in pending:
        if isinstance(value, dict) and value.get("$anchor") == anchor:
            return value
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return None
