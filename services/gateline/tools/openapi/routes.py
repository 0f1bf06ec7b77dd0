"""Lists a description's operations, names them, and finds those whose paths overlap."""

import hashlib
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Final

from gateline.tools.openapi.document import OpenApiDocument, UnsupportedOperationError
from gateline.tools.openapi.template import PATH_VARIABLE, compile_path_pattern

_METHODS: Final = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
_MAX_NAME_LENGTH: Final = 128


@dataclass
class Route:
    method: str
    path: str
    """As the description writes it. Some add a `?query` or a `#fragment` to tell operations apart."""
    path_item: dict[str, Any] = field(default_factory=dict)
    operation: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    excluded_paths: list[str] = field(default_factory=list)


def list_routes(document: OpenApiDocument) -> dict[str, Route]:
    """By tool name. A name never depends on the order of the operations."""
    routes = []
    for path, source in document.resolve_object(document.root.get("paths") or {}, "`paths`").items():
        if path.startswith("x-"):
            continue
        try:
            path_item = document.resolve_object(source or {}, "the path item")
        except UnsupportedOperationError as error:
            routes.append(Route("", path, problem=str(error)))
            continue
        for method in filter(path_item.__contains__, _METHODS):
            routes.append(route := Route(method.upper(), path, path_item))
            try:
                route.operation = document.resolve_object(path_item[method], "the operation")
            except UnsupportedOperationError as error:
                route.problem = str(error)
    _find_overlaps(routes)
    return _assign_names(routes)


def _assign_names(routes: list[Route]) -> dict[str, Route]:
    """No operation keeps a name that collides, or a rule for one could come to apply to another."""
    identifiers = [_sanitize_name(str(route.operation.get("operationId") or "")) for route in routes]
    derived_names = [re.sub(r"[^A-Za-z0-9]+", "_", f"{r.method.lower()} {r.path}").strip("_") for r in routes]
    identifier_counts = Counter(identifiers)
    names = [
        identifier if identifier and identifier_counts[identifier] == 1 else f"{identifier}_{derived}"
        for identifier, derived in zip(identifiers, derived_names, strict=True)
    ]
    names = [name if identifier else name[1:] for name, identifier in zip(names, identifiers, strict=True)]
    name_counts, routes_by_name = Counter(names), {}
    for name, identifier, route in zip(names, identifiers, routes, strict=True):
        if (name_counts[name] > 1 and name != identifier) or not 0 < len(name) <= _MAX_NAME_LENGTH:
            suffix = hashlib.sha256(f"{route.method} {route.path}".encode()).hexdigest()[:8]
            name = f"{name[: _MAX_NAME_LENGTH - len(suffix) - 1]}_{suffix}"
        routes_by_name[name] = route
    return routes_by_name


def _sanitize_name(identifier: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.:/-]+", "_", identifier.strip())


def _find_overlaps(routes: list[Route]) -> None:
    """`DELETE /orders/{id}` with the id `all` would reach `DELETE /orders/all`, which is another tool."""
    groups = defaultdict(list)
    for route in routes:
        path = re.split(r"[?#]", route.path)[0].rstrip("/")
        segments = PATH_VARIABLE.sub("{_}", path).split("/")
        # Many servers answer HEAD with the handler for GET.
        groups[route.method.replace("HEAD", "GET"), len(segments)].append((route, segments))
    for group in groups.values():
        for route, segments in group:
            if "{" in route.path:
                overlaps = {"/".join(other) for _, other in group if _is_matched_first(other, segments)}
                route.excluded_paths = sorted(overlaps)


def _is_matched_first(other_segments: list[str], segments: list[str]) -> bool:
    """Whether some path fits both, and `other_segments` is more specific where they first differ."""
    is_more_specific = False
    for other, segment in zip(other_segments, segments, strict=True):
        if other == segment:
            continue
        if "{_}" in segment:
            if "{_}" not in other and not compile_path_pattern(segment).fullmatch(other):
                return False
        elif not (is_more_specific and "{_}" in other and compile_path_pattern(other).fullmatch(segment)):
            return False
        if not is_more_specific and len(other.replace("{_}", "")) <= len(segment.replace("{_}", "")):
            return False
        is_more_specific = True
    return is_more_specific
