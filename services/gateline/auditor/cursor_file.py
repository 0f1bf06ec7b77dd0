"""Stores a position in a tenant's chain in a file, and checks it against the chain before it is used."""

from contextlib import aclosing
from pathlib import Path

import msgspec

from gateline.auditor.follower import ChainCursor
from gateline.auditor.topics import TenantTopics, parse_intact_record
from gateline.config.files import read_text, write_private
from gateline.core.chain import ChainHead
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError
from gateline.core.field_types import FormatVersion, NonNegativeInt, Sha256, Tenant


class _StoredCursor(msgspec.Struct, forbid_unknown_fields=True):
    v: FormatVersion
    tenant: Tenant
    offset: NonNegativeInt
    head: tuple[NonNegativeInt, Sha256] | None


def save_cursor(file: Path, tenant: str, cursor: ChainCursor) -> None:
    stored = _StoredCursor(FORMAT_VERSION, tenant, cursor.offset, cursor.head)
    try:
        write_private(file, msgspec.json.encode(stored).decode() + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write the cursor {file}: {error.strerror}") from None


async def load_cursor(file: Path, topics: TenantTopics) -> ChainCursor | None:
    """Return None if `file` does not exist. Raises `ConfigError` unless it is a position in this chain."""
    if not file.exists():
        return None
    try:
        stored = msgspec.json.decode(read_text(file), type=_StoredCursor)
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"the cursor {file} is corrupt ({error}): delete it to start again, optionally with --since"
        ) from None
    if stored.tenant != topics.tenant:
        raise ConfigError(f"the cursor {file} belongs to tenant {stored.tenant!r}, not {topics.tenant!r}")
    (end,) = await topics.log.fetch_end_offsets([topics.chain])
    if stored.head is None:
        if stored.offset <= end:
            return ChainCursor(stored.offset)
        raise ConfigError(f"the cursor {file} is past the chain's end: it is from another deployment")
    head = ChainHead(*stored.head)
    # A restored deployment has the same records at other offsets.
    for offsets in range(max(stored.offset - 1, 0), min(stored.offset, end)), range(end):
        if (offset := await _find_offset(topics, head, offsets)) is not None:
            return ChainCursor(offset + 1, head)
    raise ConfigError(
        f"the chain does not have record {head.seq} of the cursor {file}: either the cursor is from another"
        " deployment, or the chain was cut off or rewritten. Run `gateline audit verify`"
    )


async def _find_offset(topics: TenantTopics, head: ChainHead, offsets: range) -> int | None:
    marker = f'"hash":"{head.hash}"'.encode()
    async with aclosing(topics.chain_index.read_ranges([offsets] if offsets else [])) as batches:
        async for batch in batches:
            for stored in batch:
                if marker in (stored.value or b"") and parse_intact_record(stored.value)["seq"] == head.seq:
                    return stored.offset
    return None
