"""The part of an imported definition that maps arguments to a request. It is pinned with the rest."""

import re
from functools import lru_cache
from typing import Final, Literal, NotRequired, TypedDict

type Location = Literal["path", "query", "header", "cookie"]

PATH_VARIABLE: Final = re.compile(r"\{([^{}]+)\}")
SAFE_METHODS: Final = ("GET", "HEAD")


class Serialization(TypedDict):
    style: str
    """An OpenAPI style, or `json`."""
    explode: bool


class ParameterBinding(Serialization):
    name: str
    location: Location


class BodyBinding(TypedDict):
    media_type: str
    format: Literal["json", "form", "multipart", "text", "binary"]
    is_required: bool
    argument: NotRequired[str]
    """Holds the whole body. Without it, the body is an object of every argument that is no parameter."""
    fields: NotRequired[list[str]]
    """The declared fields of a form."""
    serializations: NotRequired[dict[str, Serialization]]
    """For the fields of a URL-encoded form that have an Encoding Object."""
    files: NotRequired[dict[str, str]]
    """The media type of each multipart field whose argument is base64."""


class TokenBinding(TypedDict):
    scheme: Literal["bearer", "basic", "header", "query", "cookie"]
    name: NotRequired[str]
    """The name of an API key's header, query parameter or cookie."""


class RequestTemplate(TypedDict):
    method: str
    path: str
    parameters: dict[str, ParameterBinding]
    """By argument name."""
    token: TokenBinding
    body: NotRequired[BodyBinding]
    accept: NotRequired[str]
    excluded_paths: NotRequired[list[str]]
    """Other operations' paths that `path` could expand to, and that a server would match first."""
    response_headers: NotRequired[list[str]]
    """The headers that the output includes."""


@lru_cache(4096)
def compile_path_pattern(path: str) -> re.Pattern[str]:
    """Matches each decoded path that the template `path` expands to."""
    literals = PATH_VARIABLE.split(path)[::2]
    # Atomic groups, since backtracking over several variables in one segment would take polynomial time.
    middle = "".join(f"(?>[^/]+?{re.escape(literal)})" for literal in literals[1:-1])
    end = f"[^/]+{re.escape(literals[-1])}" if len(literals) > 1 else ""
    return re.compile(re.escape(literals[0]) + middle + end, re.IGNORECASE)


def is_json_media_type(media_type: str) -> bool:
    return bool(re.fullmatch(r"[\w.+-]+/([\w.+-]+[+.-])?json", get_essence(media_type)))


def get_essence(media_type: str) -> str:
    """The type and subtype, without parameters."""
    return media_type.partition(";")[0].strip().lower()
