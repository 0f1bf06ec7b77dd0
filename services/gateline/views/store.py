"""Stores the views' rows in Faust tables: a tumbling table per window size, and one for all other rows."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import faust
import orjson

from gateline.stream.topology import load_topology
from gateline.views.driver import add_table
from gateline.views.rows import RowKey
from gateline.views.tenant import ANNOUNCED_ROW, SUMMARY_ROW, WINDOWS, TenantView

POSITION_ROW: RowKey = ("position", "")
_KEPT_BY_REBUILD = ("alert", "notification", ANNOUNCED_ROW[0])

RowEntry = tuple[int, str, RowKey, Any]
"""Partition, tenant, row, and its value or None."""


class ViewStore:
    def __init__(self, app: faust.App, prefix: str) -> None:
        self._tables: dict[str, Any] = {}
        self._pending_sends: list[Any] = []
        for name, topic in load_topology().views.changelogs.items():
            window_seconds = WINDOWS[name][0] / 1000 if name in WINDOWS else None
            self._tables[name] = add_table(app, name, prefix + topic, window_seconds, self._pending_sends)

    def load_partition(self, partition: int) -> tuple[dict[str, TenantView], int]:
        """Return the views of `partition`, and the journal offset from which to resume."""
        views: dict[str, TenantView] = {}
        position = 0
        for _, tenant, row, value in self._iter_entries(partition):
            if row == POSITION_ROW:
                position = orjson.loads(value)["offset"]
            else:
                if tenant not in views:
                    views[tenant] = TenantView(tenant)
                views[tenant].restore_row(row, orjson.loads(value))
        return views, position

    async def save_entries(self, entries: list[RowEntry]) -> None:
        """Write the rows that hold journal offsets last, after the rows that they cover are durable."""
        # Notifications first: an alert whose row is saved is not announced again.
        await self._write_entries(entry for entry in entries if entry[2][0] == "notification")
        await self._write_entries(
            entry
            for entry in entries
            if entry[2] not in (SUMMARY_ROW, POSITION_ROW) and entry[2][0] != "notification"
        )
        await self._write_entries(entry for entry in entries if entry[2] == SUMMARY_ROW)
        await self._write_entries(entry for entry in entries if entry[2] == POSITION_ROW)

    async def erase_partition(self, partition: int) -> None:
        """Delete the offset rows first, so that after a crash midway the journal is reprocessed in full."""
        await self._write_entries(
            (partition, tenant, ANNOUNCED_ROW, max(view.time, view.rows["announced"].get("", 0)))
            for tenant, view in self.load_partition(partition)[0].items()
        )
        entries: list[RowEntry] = [
            (partition, tenant, row, None)
            for _, tenant, row, _ in self._iter_entries(partition)
            if row[0] not in _KEPT_BY_REBUILD
        ]
        await self._write_entries(entry for entry in entries if entry[2] == POSITION_ROW)
        await self._write_entries(entry for entry in entries if entry[2] == SUMMARY_ROW)
        await self._write_entries(entries)

    def list_deletions(self, partition: int, tenants: set[str]) -> list[RowEntry]:
        """Return the entries that delete every row of `tenants`."""
        return [
            (partition, tenant, row, None)
            for _, tenant, row, _ in self._iter_entries(partition)
            if tenant in tenants
        ]

    def _iter_entries(self, partition: int) -> Iterator[RowEntry]:
        for name, table in self._tables.items():
            for key, value in table.items():
                if value and table.partition_for_key(key) == partition:
                    if name in WINDOWS:
                        yield partition, key[0].partition("/")[2], (name, round(key[1][0] * 1000)), value
                    else:
                        _, tenant, kind, row_name = key.split("/", 3)
                        yield partition, tenant, (kind, row_name), value

    async def _write_entries(self, entries: Iterable[RowEntry]) -> None:
        for partition, tenant, (kind, name), value in entries:
            key: Any
            if kind in WINDOWS:
                table = self._tables[kind]
                key = f"{partition}/{tenant}", table.window.current(name / 1000)
            else:
                table, key = self._tables["standing"], f"{partition}/{tenant}/{kind}/{name}"
            if value is not None:
                table[key] = orjson.dumps(value)
            elif key in table:
                del table[key]
        pending_sends, self._pending_sends[:] = list(self._pending_sends), []
        await asyncio.gather(*pending_sends)
