"""Detects that the log has lost its tail, as it does when a disk snapshot is put back.

A process stores the end offsets that it has seen in a file outside the log. Within one generation of one
deployment, an end offset never decreases.
"""

import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

import msgspec

from gateline.core.control import Control
from gateline.core.recovery import INTAKE_TOPIC, REPORT_KEY_PREFIX, RestoreReport
from gateline.stream.log import Log, Partition, read_to_end

logger = logging.getLogger("gateline.stream")

INTAKE_PARTITION = Partition(INTAKE_TOPIC)


class _SeenOffsets(msgspec.Struct):
    head_keys: set[str] = set()
    """The ids of the head keys identify the deployment, since each is generated for it."""
    generation: int = 0
    offsets: dict[str, int] = {}
    """By `TOPIC/PARTITION`."""
    local_report: RestoreReport | None = None
    """A loss that an untrusted process has detected. It is kept until the next generation."""


class TruncationDetector:
    def __init__(self, log: Log, path: Path | None, *, is_trusted: bool = True) -> None:
        """Without `path`, the offsets are kept only in memory.

        A report on `intake` stops every toolset, so unless `is_trusted` it applies only to this process.
        """
        self._log, self._path, self._is_trusted = log, path, is_trusted
        self._seen, self._saved_content = _SeenOffsets(), b""
        if path:
            with suppress(OSError, ValueError):
                self._seen = msgspec.json.decode(path.read_bytes(), type=_SeenOffsets)

    def record_offsets(self, control: Control, end_offsets: Mapping[Partition, int]) -> None:
        seen = self._select_seen_offsets(control)
        for (topic, number), offset in end_offsets.items():
            if offset > seen.offsets.get(name := f"{topic}/{number}", 0):
                seen.offsets[name] = offset

    async def check_offsets(
        self, control: Control, partitions: Sequence[Partition], reporter: str, since: int | None = None
    ) -> list[int]:
        """Report a loss if one of `partitions` has shrunk. Return their end offsets."""
        seen = self._select_seen_offsets(control)
        # Before the fetch, since a concurrent task may record later offsets.
        seen_offsets = [seen.offsets.get(f"{topic}/{number}", 0) for topic, number in partitions]
        end_offsets = await self._log.fetch_end_offsets(partitions)
        losses = [
            f"partition {number} of {topic} ends at offset {end_offset}, and had reached {seen_offset}"
            for (topic, number), end_offset, seen_offset in zip(
                partitions, end_offsets, seen_offsets, strict=True
            )
            if end_offset < seen_offset
        ]
        if seen.generation > control.generation:
            losses.append(f"it has generation {control.generation}, and had {seen.generation}")
        if losses:
            report = RestoreReport(generation=seen.generation, time=self._log.get_time_ms(), since=since)
            if self._is_trusted:
                await publish_report(self._log, reporter, report)
                self._seen = _SeenOffsets()
            else:
                seen.local_report = report
                self.save_offsets()
            logger.error(
                "the log has lost records: %s. Calls are refused until `gateline recover` has run", losses[0]
            )
        if seen.local_report:
            control.restores[reporter] = seen.local_report
        return end_offsets

    def save_offsets(self) -> None:
        """The file is not synced: losing it only loses evidence. A read-only directory is no error."""
        if self._path and (content := msgspec.json.encode(self._seen)) != self._saved_content:
            with suppress(OSError):
                temporary_path = self._path.with_name(f".{secrets.token_hex(8)}.tmp")
                temporary_path.write_bytes(content)
                temporary_path.replace(self._path)
                self._saved_content = content

    def _select_seen_offsets(self, control: Control) -> _SeenOffsets:
        """Discard the offsets of another deployment, or of an earlier generation."""
        if self._seen.head_keys.isdisjoint(control.head_keys) or self._seen.generation < control.generation:
            self._seen = _SeenOffsets(generation=control.generation)
        self._seen.head_keys.update(control.head_keys)
        return self._seen


async def publish_report(log: Log, reporter: str, report: RestoreReport) -> None:
    record = (REPORT_KEY_PREFIX + reporter).encode(), msgspec.json.encode(report), ()
    async with aclosing(await log.open_writer()) as writer:
        await writer.write_records({INTAKE_PARTITION: [record]})


async def read_pending_reports(log: Log, generation: int) -> dict[str, RestoreReport]:
    """Return, by reporter, the reports that require a deployment in `generation` to be recovered."""
    reports: dict[str, RestoreReport] = {}
    if await log.fetch_partition_count(INTAKE_TOPIC):
        async for records in read_to_end(log, INTAKE_PARTITION):
            for record in records:
                if record.value and (key := (record.key or b"").decode()).startswith(REPORT_KEY_PREFIX):
                    report = msgspec.json.decode(record.value, type=RestoreReport)
                    reports[key.removeprefix(REPORT_KEY_PREFIX)] = report
    return {reporter: report for reporter, report in reports.items() if report["generation"] >= generation}
