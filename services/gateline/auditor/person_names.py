"""Resolves the pseudonyms in chain records to names, for as long as those have not been erased.

A grant's record references the name, and each of its calls' records references the grant.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import LRUCache

from gateline.auditor.exports import Payload
from gateline.auditor.payload_store import parse_payload
from gateline.core.chain import read_record
from gateline.core.pseudonyms import get_name_owner, is_pseudonym
from gateline.stream.index import Interval, OffsetIndex, get_key_time, merge_intervals

_MAX_CACHED_NAMES = 100_000
_MAX_INTERVAL_COUNT = 64


class _Name(NamedTuple):
    text: str | None = None
    payload: Payload | None = None
    """None if the name is in the record of a grant from an earlier release."""


def get_name_source(record: dict[str, Any]) -> str | None:
    """Return the id of the grant or revocation that has the name for the pseudonym in `record`."""
    if not is_pseudonym(record.get("on_behalf_of")):
        return None
    return get_name_owner(record) or f"{record.get('grant')}"


def insert_name(record: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Return a copy of `record` that has `name` in `on_behalf_of`, and the recorded value in `pseudonym`."""
    if not is_pseudonym(pseudonym := record.get("on_behalf_of")):
        return record
    return record | {"on_behalf_of": name or pseudonym, "pseudonym": pseudonym}


def parse_name(key: bytes, content: bytes | None) -> str | None:
    name = (parse_payload(key, content) or {}).get("name")
    return name if isinstance(name, str) else None


class NameResolver:
    """It caches names, so use a new one for each request, or report erasures with `clear_cache`."""

    def __init__(self, chain_index: OffsetIndex, payload_index: OffsetIndex) -> None:
        self._chain_index, self._payload_index = chain_index, payload_index
        self._names: LRUCache[str, _Name] = LRUCache(_MAX_CACHED_NAMES)

    async def resolve_records(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return `records` with `insert_name` applied. Those that change no longer match their hashes."""
        names = await self._load_names(records)
        return [insert_name(record, name.text) for record, name in zip(records, names, strict=True)]

    async def find_payloads(self, records: Sequence[dict[str, Any]]) -> list[Payload | None]:
        """Return the payload with the name for each of `records`."""
        return [name.payload for name in await self._load_names(records)]

    def clear_cache(self) -> None:
        self._names.clear()

    async def _load_names(self, records: Sequence[dict[str, Any]]) -> list[_Name]:
        sources = [get_name_source(record) for record in records]
        names = {source: self._names.get(source) for source in sources if source}
        if missing_ids := {source for source, name in names.items() if name is None}:
            loaded = await self._read_names(missing_ids, records)
            names.update(loaded)
            self._names.update(loaded)
        return [names.get(source or "") or _Name() for source in sources]

    async def _read_names(self, source_ids: set[str], records: Sequence[dict[str, Any]]) -> dict[str, _Name]:
        names = dict.fromkeys(source_ids, _Name())
        keys = {
            owner: f"{record['name_payload']}".encode()
            for record in records
            if (owner := get_name_owner(record)) and owner in source_ids
        }
        for grant in await self._read_grants(source_ids - keys.keys()):
            if "name_payload" in grant:
                keys[grant["grant"]] = f"{grant['name_payload']}".encode()
            else:
                names[grant["grant"]] = _Name(grant.get("on_behalf_of"))
        if owners := {key: owner for owner, key in keys.items()}:
            async for batch in self._payload_index.read_records(_get_intervals(owners)):
                for stored in batch:
                    if stored.key and stored.key in owners:
                        text = parse_name(stored.key, stored.value)
                        payload = Payload(stored.key, stored.value or b"") if text else None
                        names[owners[stored.key]] = _Name(text, payload)
        return names

    async def _read_grants(self, grant_ids: set[str]) -> list[dict[str, Any]]:
        grants: list[dict[str, Any]] = []
        if not grant_ids:
            return grants
        async for batch in self._chain_index.read_records(_get_intervals(map(str.encode, grant_ids))):
            for stored in batch:
                if stored.value and b'"type":"grant_issued"' in stored.value:
                    with suppress(ValueError, TypeError):
                        record, is_intact = read_record(stored.value, hashes_only=True)
                        if is_intact and record.get("grant") in grant_ids:
                            grants.append(record)
        return grants


def _get_intervals(keys: Iterable[bytes]) -> list[Interval]:
    return merge_intervals(((time, time) for time in map(get_key_time, keys)), _MAX_INTERVAL_COUNT)
