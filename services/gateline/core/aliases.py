"""Tool names for clients that accept only letters, digits, `_` and `-`, up to 64 of them."""

import hashlib
import re
from collections.abc import Iterable

from gateline.core.errors import ConfigError

_MAX_ALIAS_LENGTH = 64
_DIGEST_LENGTH = 10
_FORBIDDEN_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


def build_aliases(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its alias. A name that such clients accept is its own alias.

    An alias depends only on its name, so adding or removing other tools does not change it.
    """
    name_by_alias: dict[str, str] = {}
    for name in names:
        alias = _compute_alias(name)
        if name_by_alias.setdefault(alias, name) != name:
            raise ConfigError(
                f"the tools {name_by_alias[alias]!r} and {name!r} would both be offered as {alias!r}: "
                "rename one of them"
            )
    return {name: alias for alias, name in name_by_alias.items()}


def _compute_alias(name: str) -> str:
    sanitized = _FORBIDDEN_CHARACTER.sub("_", name)
    if sanitized == name and 0 < len(name) <= _MAX_ALIAS_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{sanitized[: _MAX_ALIAS_LENGTH - _DIGEST_LENGTH - 1]}_{digest}"
