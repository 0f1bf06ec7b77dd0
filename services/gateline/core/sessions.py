"""A session's identity and lifetime, and the rules for labels.

A session is the calls of one grant, or of all grants with one tenant, person and session name.
"""

from collections.abc import Iterable

import orjson

from gateline.core import signing
from gateline.core.errors import ConfigError
from gateline.core.names import check_name

UNCLASSIFIED_LABELS = ("private", "untrusted")
"""For text whose source nobody has classified."""
MAX_CALL_LABELS = 16
"""For a tool, and for a decision."""
MAX_SESSION_LABELS = 256
MAX_SESSION_NAME_LENGTH = 256

_DAY_MS = 86_400_000
_NAMED_RETENTION_MS = 90 * _DAY_MS
"""How long after its last grant's expiry a named session can be continued under a new grant."""


def compute_session_id(secret: bytes, on_behalf_of: str | None, name: str) -> str:
    """Keyed with the tenant's `secret`, so that the id, which is permanent, cannot confirm a guessed name."""
    return signing.compute_signature(secret, orjson.dumps(["session", on_behalf_of, name]))[:32].decode()


def compute_session_expiry(grant_expiry: int, *, is_named: bool) -> int:
    """The time until which a grant keeps its session's labels. It covers calls still in flight at expiry."""
    expiry = grant_expiry + (_NAMED_RETENTION_MS if is_named else _DAY_MS)
    return expiry + -expiry % _DAY_MS  # Rounded up, so that most renewals change no state.


def check_session_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_SESSION_NAME_LENGTH and name.isprintable()):
        raise ConfigError(
            f"`session` must be 1 to {MAX_SESSION_NAME_LENGTH} printable characters, not {name!r:.300}"
        )
    return name


def parse_labels(labels: object) -> list[str]:
    """Return `labels` sorted and without duplicates. Raises `ConfigError` if they are invalid."""
    if not isinstance(labels, list | tuple | set | frozenset):
        raise ConfigError(f"labels must be a list of names, such as ['private'], not {labels!r:.100}")
    names = sorted({check_name("label", label) for label in labels})
    if len(names) > MAX_CALL_LABELS:
        raise ConfigError(f"labels has {len(names)} names; the limit is {MAX_CALL_LABELS}")
    return names


def merge_labels(*label_lists: Iterable[str] | None) -> list[str]:
    return sorted({label for labels in label_lists for label in labels or ()})
