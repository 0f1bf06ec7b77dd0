"""Payloads are salted and stored outside the chain, so they can be erased while their digests remain."""

import hashlib
import os
from typing import Any

import orjson

# Erasure uses these headers to find a subject's or a call's records on the runs and memory topics.
SUBJECT_HEADER, CALL_HEADER = "gateline-subject", "gateline-call"


def generate_salt() -> str:
    """A random salt prevents guessing erased content from its digest."""
    return os.urandom(16).hex()


def serialize_with_salt(content: dict[str, Any]) -> bytes:
    return orjson.dumps({"salt": generate_salt(), **content})


def compute_digest(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()


def format_payload_key(owner: str, payload_digest: str) -> bytes:
    """`owner` is the call's id, or `policy` for a policy bundle."""
    return f"{owner}/{payload_digest}".encode()
