"""The records on `directory`, the one shared topic that every client may read."""

from typing import TypedDict

from gateline.core.field_types import NonNegativeInt


class CredentialLocation(TypedDict):
    """The key is a credential's fingerprint."""

    partition: NonNegativeInt


class MemoryImport(TypedDict):
    """The key is `memory.TENANT`. A restore wrote that topic's records below this offset."""

    imported_end_offset: NonNegativeInt
