"""A backup's directory: `topics/TOPIC.PARTITION.zst`, `credentials/`, `manifest.json` and `SHA256SUMS`.

`SHA256SUMS` is written last, so a directory without it is incomplete.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from gateline.auditor.temporary_storage import open_temporary_database
from gateline.config.files import make_private_parents, write_private
from gateline.core.control import STORED_FORMAT
from gateline.core.errors import ConfigError
from gateline.stream.log import Headers, Partition

BACKUP_FORMAT = 1
_CHECKSUM_FILE, _MANIFEST_FILE = "SHA256SUMS", "manifest.json"
_LENGTH_BYTES = 4

type StoredRecord = tuple[bytes | None, bytes | None, Headers, int]
"""A record's key, value, headers and append time."""

_encode_batch = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(
    list[tuple[bytes | None, bytes | None, list[tuple[str, bytes]], int]]
).decode


class Manifest(msgspec.Struct):
    backup_format: int
    stored_format: int
    time: int
    """The backup holds everything that the stages had committed by this time."""
    partitions: list[Partition]
    """Those that have a file."""


class BackupDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def get_partition_path(self, partition: Partition) -> Path:
        return self.path / "topics" / f"{partition.topic}.{partition.number}.zst"

    def append_records(self, partition: Partition, records: Sequence[StoredRecord]) -> None:
        _append_batch(self.get_partition_path(partition), records)

    def read_batches(self, partition: Partition) -> Iterator[Sequence[StoredRecord]]:
        if (path := self.get_partition_path(partition)).exists():
            with zstd.open(path) as file:
                while length := int.from_bytes(file.read(_LENGTH_BYTES)):
                    yield _decode_batch(file.read(length))

    def compact_partition(self, partition: Partition) -> None:
        """Keep only each key's latest value. Kafka may not yet have removed content that was erased."""
        path = self.get_partition_path(partition)
        compacted_path = path.with_suffix(".compacted")
        with closing(open_temporary_database()) as database:
            indexes = self._iterate_latest_indexes(partition, database)
            next_index, start_index = next(indexes, None), 0
            for records in self.read_batches(partition):
                latest_records = []
                while next_index is not None and next_index < start_index + len(records):
                    latest_records.append(records[next_index - start_index])
                    next_index = next(indexes, None)
                _append_batch(compacted_path, latest_records)
                start_index += len(records)
        if compacted_path.exists():
            compacted_path.replace(path)
        else:
            path.unlink(missing_ok=True)

    def _iterate_latest_indexes(self, partition: Partition, database: sqlite3.Connection) -> Iterator[int]:
        records = (record for batch in self.read_batches(partition) for record in batch)
        database.execute("CREATE TABLE latest (key BLOB PRIMARY KEY, position INTEGER) WITHOUT ROWID")
        database.executemany(
            "REPLACE INTO latest VALUES (?, ?)",
            (
                (key or b"", None if value is None else index)
                for index, (key, value, *_) in enumerate(records)
            ),
        )
        query = "SELECT position FROM latest WHERE position IS NOT NULL ORDER BY position"
        return (index for (index,) in database.execute(query))

    def write_manifest(self, time: int, stored_format: int, partitions: Sequence[Partition]) -> str:
        """Complete the backup, and return its digest, which is the SHA-256 of `SHA256SUMS`."""
        stored = [partition for partition in partitions if self.get_partition_path(partition).exists()]
        manifest = Manifest(BACKUP_FORMAT, stored_format, time, stored)
        write_private(self.path / _MANIFEST_FILE, msgspec.json.encode(manifest).decode())
        for path in self.path.rglob("*"):
            _sync_path(path)
        checksums = "".join(f"{digest}  {name}\n" for name, digest in self._compute_digests().items())
        write_private(self.path / _CHECKSUM_FILE, checksums)
        _sync_path(self.path)
        return hashlib.sha256(checksums.encode()).hexdigest()

    def verify_files(self, expected_digest: str | None = None) -> Manifest:
        """Raises `ConfigError` unless the directory holds a whole backup that this version can restore."""
        if not self.path.is_dir():
            raise ConfigError(f"{self.path} is not a directory: pass the one that `gateline backup` wrote")
        if not (self.path / _CHECKSUM_FILE).is_file():
            raise ConfigError(f"{self.path} is not a complete backup: it has no {_CHECKSUM_FILE}")
        with translate_file_errors():
            checksums, digests = (self.path / _CHECKSUM_FILE).read_bytes(), self._compute_digests()
        if expected_digest not in (None, digest := hashlib.sha256(checksums).hexdigest()):
            raise ConfigError(f"the backup in {self.path} has the digest {digest}, not {expected_digest}")
        lines = (line.partition("  ") for line in checksums.decode(errors="replace").splitlines())
        expected_digests = {name: digest for digest, _, name in lines}
        for name in dict.fromkeys([_MANIFEST_FILE, *expected_digests, *digests]):
            if name not in digests:
                raise ConfigError(f"the backup in {self.path} is damaged: {name} is missing")
            if digests[name] != expected_digests.get(name):
                raise ConfigError(
                    f"the backup in {self.path} is damaged: {name} does not match {_CHECKSUM_FILE}"
                )
        return self._read_manifest()

    def _read_manifest(self) -> Manifest:
        try:
            manifest = msgspec.json.decode((self.path / _MANIFEST_FILE).read_bytes(), type=Manifest)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{self.path / _MANIFEST_FILE} is not a backup's manifest: {error}") from None
        if manifest.backup_format > BACKUP_FORMAT or manifest.stored_format > STORED_FORMAT:
            raise ConfigError(f"the backup in {self.path} is from a later version: upgrade Gateline")
        for path in map(self.get_partition_path, manifest.partitions):
            if not path.is_file():
                raise ConfigError(f"the backup in {self.path} is damaged: topics/{path.name} is missing")
        return manifest

    def _compute_digests(self) -> dict[str, str]:
        """Other files, such as a note or `lost+found`, are ignored."""
        paths = [self.path / _MANIFEST_FILE, *self.path.glob("topics/*"), *self.path.glob("credentials/**/*")]
        digests = {}
        for path in sorted(filter(Path.is_file, paths)):
            with path.open("rb") as file:
                digests[str(path.relative_to(self.path))] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests


@contextmanager
def translate_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot access {error.filename or 'the backup'}: {error.strerror}") from None


def _append_batch(path: Path, records: Sequence[StoredRecord]) -> None:
    """Each batch is one zstd frame of its length and its MessagePack encoding."""
    if records:
        make_private_parents(path)
        content = _encode_batch(records)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(zstd.compress(len(content).to_bytes(_LENGTH_BYTES) + content, level=1))


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
