"""Maps an identity provider's ids to the names that grants and verdicts record."""

import hashlib
import re

SIGN_IN_NAME = "gateline:sign-in"
"""The name of the issuer's and approver's credentials with which a server acts for signed-in people."""

_MAX_PREFIX_LENGTH = 95
_PLAIN_ID = re.compile(r"[a-z0-9][a-z0-9_.@+-]{0,127}")
_DERIVED_NAME = re.compile(r"(?P<prefix>.+):[0-9a-f]{32}")


def derive_name(provider_id: str) -> str:
    """Return a valid name that no other id has, even if case is ignored.

    An id is its own name if it is valid, in lower case and has no colon. Any other gets a digest as a suffix.
    """
    if _PLAIN_ID.fullmatch(provider_id):
        return provider_id
    digest = hashlib.sha256(provider_id.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{_derive_prefix(provider_id)}:{digest}"


def is_derived_name(name: str) -> bool:
    return _DERIVED_NAME.fullmatch(name) is not None


def may_be_same_person(name: str, other: str) -> bool:
    """Whether `name` equals `other` or was derived from it, ignoring case."""
    if name.lower() == other.lower():
        return True
    derived = _DERIVED_NAME.fullmatch(name)
    return derived is not None and derived["prefix"] == _derive_prefix(other)


def _derive_prefix(provider_id: str) -> str:
    prefix = re.sub(r"[^a-z0-9_.@+:-]", "-", provider_id.lower()).lstrip("_.@+:-")
    return prefix[:_MAX_PREFIX_LENGTH] or "id"
