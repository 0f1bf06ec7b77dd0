"""Keyed pseudonyms, which stand for people in everything that cannot be erased.

The name itself is in a payload of the grant or revocation that introduced it.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gateline.core import payloads, signing

PSEUDONYM_PREFIX = "person~"
"""No name contains `~`, so a pseudonym differs from every name in an earlier release's records."""
PSEUDONYM_PATTERN = re.compile(f"{PSEUDONYM_PREFIX}[0-9a-f]{{32}}")


@lru_cache(maxsize=4096)
def compute_pseudonym(key: str, name: str) -> str:
    """Return the truncated HMAC-SHA-256 of the case-folded `name` under `key`, which is in hex."""
    return (
        PSEUDONYM_PREFIX
        + signing.compute_signature(bytes.fromhex(key), name.casefold().encode())[:32].decode()
    )


def is_pseudonym(person: object) -> bool:
    return isinstance(person, str) and person.startswith(PSEUDONYM_PREFIX)


def serialize_name(owner_id: str, name: str) -> tuple[str, bytes]:
    """Return the key, for a record's `name_payload`, and the content of a payload that holds `name`."""
    content = payloads.serialize_with_salt({"name": name})
    return payloads.format_payload_key(owner_id, payloads.compute_digest(content)).decode(), content


def get_name_owner(record: Mapping[str, Any]) -> str | None:
    """Return the id by which an `erased` record lists the name payload of `record`, if it has one."""
    return f"{record['name_payload']}".partition("/")[0] if "name_payload" in record else None
