"""Reads `unanswered.sqlite`, where the first release kept the keys of calls whose result was not delivered.

The idempotency gate has no resend record for those calls, so only the stored key stops a second run. The file
holds digests of the calls, which cannot be converted, so each entry is used when its call is sent again.
"""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from gateline.client.result import Result
from gateline.core.codes import Status
from gateline.core.errors import ConfigError

_STALE_AFTER = timedelta(hours=1)


@dataclass(frozen=True)
class LegacyKey:
    file: Path
    call_digest: bytes
    value: str

    def delete_row(self) -> None:
        _execute_sql(self.file, "DELETE FROM owed WHERE call = ? AND key = ?", self.call_digest, self.value)

    def restore_row(self) -> None:
        _execute_sql(self.file, "INSERT OR IGNORE INTO owed VALUES (?, ?, 1)", self.call_digest, self.value)


class LegacyKeyStore:
    def __init__(self, file: Path) -> None:
        self._file = file
        rows = _execute_sql(file, "SELECT call FROM owed") if file.exists() else []
        self._call_digests = {call_digest for (call_digest,) in rows}

    def find_key(self, call: Sequence[object]) -> LegacyKey | None:
        """`call` is the tenant, the grant's holder, the context, the tool's name and the arguments."""
        if not self._call_digests or (call_digest := _compute_digest(call)) not in self._call_digests:
            return None
        # Another process may have delivered the result since this one started.
        rows = _execute_sql(self._file, "SELECT key FROM owed WHERE call = ?", call_digest)
        return LegacyKey(self._file, call_digest, rows[0][0]) if rows else None


def mark_if_stale(result: Result) -> Result:
    """Sets `is_stale` on a replay that is older than `_STALE_AFTER` or has no `finished_at`.

    The gate treats a resend with a legacy key as a plain retry, and the first release stored no end time.
    """
    is_recent = result.finished_at and datetime.now(UTC) - result.finished_at <= _STALE_AFTER
    is_stale = result.replayed and result.status in (Status.OK, Status.ERROR) and not is_recent
    return replace(result, is_stale=True) if is_stale else result


def _execute_sql(file: Path, statement: str, *parameters: object) -> list[Any]:
    try:
        with closing(sqlite3.connect(file, autocommit=True)) as database:
            return database.execute(statement, parameters).fetchall()
    except sqlite3.Error as error:
        raise ConfigError(f"cannot use the keys of unanswered calls in {file}: {error}") from None


def _compute_digest(call: Sequence[object]) -> bytes:
    def parse_float(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    normalized = json.loads(json.dumps(call, default=str), parse_float=parse_float)
    return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).digest()
