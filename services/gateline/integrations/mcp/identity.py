"""The grant holder that an MCP server acts for, and the bearer token file for that holder."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from gateline.config.files import write_private
from gateline.core.errors import ConfigError
from gateline.core.tokens import read_unverified_claims


@lru_cache(maxsize=16)
def get_grant_holder(grant: str) -> tuple[str, str | None] | None:
    """Returns the `sub` and `on_behalf_of` claims, which renewal preserves. The gates verify the grant."""
    try:
        claims = read_unverified_claims(grant)
        return claims["sub"], claims.get("on_behalf_of")
    except LookupError, TypeError, ValueError:
        return None


def pin_grant_holder(get_grant: Callable[[], str]) -> Callable[[], str]:
    """Wraps `get_grant`, so that a bearer token for one holder never acts under another holder's grant."""
    holder = get_grant_holder(get_grant())

    def get_checked_grant() -> str:
        if get_grant_holder(grant := get_grant()) not in (holder, None):
            raise ConfigError("the grant is now for another agent or person: restart `gateline mcp`")
        return grant

    return get_checked_grant


def ensure_token_file(directory: Path, tenant: str, grant: str, context: Mapping[str, Any]) -> Path:
    """Returns the token file for this tenant, grant holder and `context`, creating it if it is missing.

    `context` is part of the identity because it may name a person.
    """
    identity = json.dumps([tenant, get_grant_holder(grant), context], sort_keys=True)
    file = directory / f"token-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if not file.exists():
        write_private(file, secrets.token_urlsafe(32) + "\n")
    return file
