"""The auditor's client. It has read access to one tenant's chain and payloads."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, closing
from datetime import timedelta
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self

from gateline.auditor import erasure
from gateline.auditor.anchor_upload import upload_anchor
from gateline.auditor.anchors import Anchor, AnchorSource, read_anchors
from gateline.auditor.call_history import read_call_history
from gateline.auditor.call_index import queries
from gateline.auditor.call_index.index import CallIndex
from gateline.auditor.csv_export import generate_csv_lines
from gateline.auditor.exports import ProgressCallback, to_line
from gateline.auditor.feed import follow_events
from gateline.auditor.journal import compare_with_journal
from gateline.auditor.replay import ReplayReport, replay_entries
from gateline.auditor.report import CorruptRecordError, Report
from gateline.auditor.selection import RecordMatcher, Selection, TimeBound
from gateline.auditor.shadow import ShadowRun
from gateline.auditor.topics import TenantTopics, match_records, parse_intact_record
from gateline.auditor.verifier import AuditVerifier
from gateline.client.credentials import CredentialSource, find_credential
from gateline.client.operator.session import OperatorSession
from gateline.client.session import TenantSession
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError, NotFoundError, UnavailableError
from gateline.core.tokens import TokenError
from gateline.stream.log import read_to_end

logger = logging.getLogger("gateline.auditor")

_MAX_RESULTS = 1000
_MAX_SCANNED_RECORDS = 200_000
_SEARCH_WINDOW = 20_000
_ERASURE_RETRY_DELAYS = (0.0, 0.5, 2.0)


class Auditor(TenantSession):
    index_path: Path | None = None
    """Where `call_index` is stored. By default it is in an anonymous temporary file."""

    @classmethod
    def connect(cls, tenant: str | None = None, *, credential: CredentialSource = None) -> Self:
        """Create an auditor for `tenant`. Use the result as an async context manager."""
        return cls(find_credential("auditor", tenant, source=credential))

    @cached_property
    def _topics(self) -> TenantTopics:
        return TenantTopics(self.log, self.tenant)

    @cached_property
    def call_index(self) -> CallIndex:
        index = CallIndex(self._topics, self.index_path)
        self._exit_stack.push_async_callback(index.aclose)
        return index

    async def verify(
        self,
        anchors: AnchorSource | Iterable[AnchorSource] = (),
        *,
        operator: OperatorSession | None = None,
        head_keys: Iterable[str] = (),
        hashes_only: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Report:
        """Verify hashes, signature, conduct and payloads. With `operator`, also compare with the journal."""
        keys, topics = [*head_keys] or self.credential.head_keys, self._topics
        with closing(
            AuditVerifier(self.tenant, read_anchors(anchors), keys, hashes_only=hashes_only)
        ) as verifier:
            chain_offset = payload_offset = 0
            # An erasure deletes payloads shortly before its record reaches the chain, so retry before
            # reporting a payload as missing.
            for delay in _ERASURE_RETRY_DELAYS:
                await asyncio.sleep(delay)
                tail = await topics.read_tail()
                verifier.add_head(tail.token)
                async for batch in topics.read_chain(chain_offset, tail.end_offset):
                    for record in batch:
                        verifier.add_record(record.value or b"")
                    if progress:
                        progress(batch[-1].offset + 1, tail.end_offset)
                chain_offset = tail.end_offset
                if not hashes_only:
                    async for batch in read_to_end(self.log, topics.payloads, payload_offset):
                        for record in batch:
                            verifier.payload_checker.add_payload(record.key or b"", record.value)
                        payload_offset = batch[-1].offset + 1
                if (payload_result := verifier.check_payloads()).report.ok:
                    break
            report = verifier.build_report(payload_result)
        if operator is None:
            report.not_ruled_out.append("a difference from the journal, which only an operator can read")
        else:
            report.checked.append("journal")
            if finding := await compare_with_journal(operator, self.tenant, report.head):
                report.add_finding(finding)
        return report

    async def anchor(self, to: Path | str | None = None) -> Anchor:
        """Return the chain's signed head, and upload it to `to` (a directory or an HTTPS URL) if given."""
        tail = await self._topics.read_tail()
        if not tail.end_offset:
            raise NotFoundError("the chain has no record yet: is the audit stage running?")
        try:
            anchor = Anchor.from_token(tail.token or "", self.credential.head_keys)
        except TokenError as error:
            raise CorruptRecordError(f"the chain's last record is not validly signed: {error}") from None
        if (anchor.tenant, anchor.hash) != (self.tenant, parse_intact_record(tail.line)["hash"]):
            raise CorruptRecordError("the signed head does not match the chain's last record")
        if to is not None:
            await upload_anchor(anchor, to)
        return anchor

    async def anchor_every(
        self, interval: timedelta | float | str, to: Path | str | None = None
    ) -> AsyncGenerator[Anchor]:
        """Yield each new head after uploading it. After the first, an outage is logged and retried."""
        interval_seconds = parse_duration(interval)
        yield (previous_anchor := await self.anchor(to))
        while True:
            await asyncio.sleep(interval_seconds)
            try:
                anchor = await self.anchor()
                if anchor.head == previous_anchor.head:
                    continue
                if anchor.seq <= previous_anchor.seq:
                    raise CorruptRecordError(
                        f"the chain no longer reaches the head anchored at record {previous_anchor.seq}"
                    )
                if to is not None:
                    await upload_anchor(anchor, to)
            except UnavailableError as error:
                logger.warning("anchoring failed and will be retried: %s", error)
            else:
                yield (previous_anchor := anchor)

    async def status(self) -> dict[str, Any]:
        """Return the chain's signed head, or why it is invalid. Only the head is verified."""
        try:
            anchor = await self.anchor()
        except (CorruptRecordError, NotFoundError) as error:
            return {"tenant": self.tenant, "signed": False, "problem": str(error), "head": None}
        return {"tenant": self.tenant, "signed": True, "problem": None, "head": anchor.to_json()}

    async def show(self, call: str, *, content: bool = True) -> dict[str, Any]:
        """Return one call's records and its path through the gates. The content is untrusted text."""
        return await read_call_history(self._topics, call, content=content)

    async def search(
        self, selection: Selection | None = None, *, limit: int = 50, before: int | None = None
    ) -> dict[str, Any]:
        """Return the latest matching `records`, newest first, scanning at most `_MAX_SCANNED_RECORDS`.

        If `next` is not None, unscanned records remain: pass it as `before` to continue.
        """
        _check_limit(limit)
        if selection and selection.needs_index:
            return await self.search_index(selection, limit=limit, before=before)
        topics, matcher = self._topics, RecordMatcher(selection, self.log.get_time_ms())
        (end,) = await self.log.fetch_end_offsets([topics.chain])
        ranges = await topics.find_chain_ranges(matcher, end if before is None else min(before, end))
        first_offset, remaining_count, window_size = (
            ranges[0].start if ranges else 0,
            _MAX_SCANNED_RECORDS,
            4 * limit,
        )
        matches: list[tuple[int, dict[str, Any]]] = []
        names = topics.create_name_resolver()
        while ranges and remaining_count and len(matches) < limit:
            last_range = ranges.pop()
            offsets = last_range[-min(window_size, remaining_count) :]
            if offsets.start > last_range.start:
                ranges.append(range(last_range.start, offsets.start))
            window_matches: list[tuple[int, dict[str, Any]]] = []
            async for batch in topics.read_chain(offsets.start, offsets.stop):
                records = [parse_intact_record(stored.value) for stored in batch]
                window_matches += compress(
                    zip((stored.offset for stored in batch), records, strict=True),
                    await match_records(records, matcher, names),
                )
            matches += reversed(window_matches[len(matches) - limit :])
            remaining_count, window_size = (
                remaining_count - len(offsets),
                min(8 * window_size, _SEARCH_WINDOW),
            )
        next_offset = matches[-1][0] if len(matches) == limit else ranges[-1].stop if ranges else first_offset
        return {
            "records": await names.resolve_records([record for _, record in matches]),
            "next": next_offset if next_offset > first_offset else None,
        }

    async def search_index(
        self,
        selection: Selection | None = None,
        *,
        limit: int = 50,
        before: int | None = None,
        index_timeout: float | None = None,
    ) -> dict[str, Any]:
        """Like `search`, from `call_index`. `erased` lists the erased calls among those of the `records`."""
        ids, page = await self._find_page("records", selection, limit, before, index_timeout)
        records, erased = await self.call_index.run_query(lambda db: queries.read_records(db, ids))
        return {"records": records, "erased": erased, **page}

    async def list_calls(
        self,
        selection: Selection | None = None,
        *,
        limit: int = 50,
        before: int | None = None,
        index_timeout: float | None = None,
    ) -> dict[str, Any]:
        """Return the latest matching `calls`, one entry each. Times apply to a call's first record."""
        ids, page = await self._find_page("calls", selection, limit, before, index_timeout)
        return {"calls": await self.call_index.run_query(lambda db: queries.read_calls(db, ids)), **page}

    async def find_names(
        self, pseudonyms: Iterable[str], *, index_timeout: float | None = None
    ) -> dict[str, str]:
        """Return the name for each of `pseudonyms` whose name has not been erased, from `call_index`."""
        await self.call_index.update_index(index_timeout)
        return await self.call_index.run_query(lambda db: queries.find_names(db, pseudonyms))

    async def _find_page(
        self,
        table: queries.Table,
        selection: Selection | None,
        limit: int,
        before: int | None,
        index_timeout: float | None,
    ) -> tuple[list[int], dict[str, Any]]:
        _check_limit(limit)
        matcher = RecordMatcher(selection, self.log.get_time_ms())
        status = await self.call_index.update_index(index_timeout)
        ids = await self.call_index.run_query(
            lambda db: queries.find_ids(db, table, matcher, before, limit + 1)
        )
        return ids[:limit], {"next": ids[limit - 1] if len(ids) > limit else None, "index": status}

    async def export(
        self,
        selection: Selection | None = None,
        *,
        format: Literal["jsonl", "csv"] = "jsonl",
        payloads: bool = False,
        progress: ProgressCallback | None = None,
    ) -> AsyncGenerator[bytes]:
        """Yield the lines of an export. Only an unfiltered JSON Lines export can be verified."""
        if format not in ("jsonl", "csv"):
            raise ConfigError(f"`format` is {format!r}; it must be jsonl or csv")
        matcher = RecordMatcher(selection, self.log.get_time_ms())
        if matcher.selection.needs_index:
            await self.call_index.update_index()
            matcher.seqs = await self.call_index.run_query(lambda db: queries.find_seqs(db, matcher))
        async with aclosing(
            self._topics.read_export_entries(
                matcher, payloads=payloads, progress=progress, repeat_requests=format == "csv"
            )
        ) as entries:
            if format == "csv":
                erasure_seqs = await self._topics.read_erasure_seqs(matcher)
                async for line in generate_csv_lines(
                    entries, self._topics.create_name_resolver(), erasure_seqs, payloads=payloads
                ):
                    yield line
            else:
                async for entry in entries:
                    yield to_line(entry)

    def follow(
        self, cursor: Path | str, selection: Selection | None = None, *, payloads: bool = False
    ) -> AsyncGenerator[list[dict[str, Any]]]:
        """Yield batches of self-contained events for ever, resuming from the file `cursor`.

        The cursor moves past a batch when the next is requested. `selection.since` applies only to a new one.
        """
        return follow_events(self._topics, Path(cursor), selection or Selection(), payloads=payloads)

    async def read_changes(self, since: TimeBound | None = None) -> AsyncGenerator[dict[str, Any]]:
        """Yield the records of operators' actions, oldest first, except those that only issue a grant."""
        topics, matcher = self._topics, RecordMatcher(Selection(since), self.log.get_time_ms())
        (end,) = await self.log.fetch_end_offsets([topics.chain])
        async with aclosing(
            topics.chain_index.read_ranges(await topics.find_chain_ranges(matcher, end))
        ) as batches:
            async for batch in batches:
                # Only a call's record has a `ref`, and a canonical record escapes the quotes in its values.
                for line in (stored.value for stored in batch if b'"ref":"' not in (stored.value or b"")):
                    if matcher(record := parse_intact_record(line)) and record["type"] != "grant_issued":
                        yield (await topics.create_name_resolver().resolve_records([record]))[0]

    async def replay(
        self,
        policy: Path | str | None = None,
        *,
        engine: str | None = None,
        since: TimeBound | None = None,
        policy_data: dict[str, Any] | None = None,
        progress: ProgressCallback | None = None,
    ) -> ReplayReport:
        """Re-evaluate every recorded decision, under its recorded policy or under the candidate `policy`.

        A recorded policy that is Python code is imported only if `engine` is its `module:object`.
        `policy_data` overrides keys of the recorded `input.tenant`.
        """
        matcher = RecordMatcher(None, self.log.get_time_ms())
        since_ms = RecordMatcher(Selection(since), self.log.get_time_ms()).since
        async with aclosing(
            self._topics.read_export_entries(matcher, payloads=True, progress=progress)
        ) as entries:
            return await replay_entries(entries, self.tenant, policy, engine, since_ms, policy_data)

    def shadow_policy(
        self, policy: Path | str, *, since: TimeBound | None = None, engine: str | None = None
    ) -> ShadowRun:
        """Evaluate the candidate `policy` on each call as it is recorded, from `since` or else from now."""
        return ShadowRun(
            self._topics, RecordMatcher(Selection(since), self.log.get_time_ms()), policy, engine
        )

    async def erase(
        self,
        operator: OperatorSession,
        *,
        calls: Iterable[str] | str = (),
        subject: Sequence[str] | str | None = None,
        on_behalf_of: Sequence[str] | str | None = None,
        session: Sequence[str] | str | None = None,
        wait: bool = False,
    ) -> dict[str, Any]:
        """Erase the content of calls. It needs `operator` because an auditor's credential is read-only."""
        return await erasure.erase(
            operator,
            self.tenant,
            calls=calls,
            subject=subject,
            on_behalf_of=on_behalf_of,
            session=session,
            wait=wait,
        )


def _check_limit(limit: int) -> None:
    if not 1 <= limit <= _MAX_RESULTS:
        raise ConfigError(f"`limit` is {limit}; it must be from 1 to {_MAX_RESULTS}")
