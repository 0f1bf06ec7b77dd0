"""Shadow mode: evaluates a candidate policy on live calls, outside the pipeline and on its own engine."""

from collections import deque
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import Any, Self

from gateline.auditor.exports import get_payload_keys
from gateline.auditor.follower import ChainFollower
from gateline.auditor.replay import CallDifference, DecisionReplayer, ReplayReport, load_candidate
from gateline.auditor.selection import RecordMatcher
from gateline.auditor.temporary_storage import DiskBackedDict, open_temporary_database
from gateline.auditor.topics import TenantTopics, parse_intact_record
from gateline.core.policy import PolicyBundle
from gateline.engines import PolicyEngines
from gateline.stream.index import get_id_interval


class ShadowRun:
    """Enter it with `async with`, then iterate over it for each call that the candidate decides differently.

    The iteration never ends. `build_report` works during and after it.
    """

    def __init__(
        self, topics: TenantTopics, matcher: RecordMatcher, policy: Path | str, engine: str | None
    ) -> None:
        self._topics, self._follower = topics, ChainFollower(topics, matcher)
        self.candidate: PolicyBundle = load_candidate(policy, engine)
        self._unprocessed_records: deque[dict[str, Any]] = deque()
        self._differences: deque[CallDifference] = deque()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            # The follower first, so that no call is missed while the engine starts.
            await stack.enter_async_context(self._follower)
            engines = await stack.enter_async_context(aclosing(PolicyEngines(opa=None, root=Path.cwd())))
            await engines.check_bundle(self.candidate)
            state = DiskBackedDict[Any](stack.enter_context(closing(open_temporary_database())), "state")
            self._replayer = DecisionReplayer(
                engines, self._follower.payload_store, state, self.candidate, None, self._differences.append
            )
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._exit_stack.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> CallDifference:
        while not self._differences:
            if not self._unprocessed_records:
                await self._replayer.evaluate_pending()
                if not self._differences:
                    await self._read_records()
            else:
                await self._replayer.add_record(self._unprocessed_records.popleft())
        return self._differences.popleft()

    def build_report(self) -> ReplayReport:
        """Summarize the decisions that have been evaluated so far."""
        return self._replayer.build_report()

    async def _read_records(self) -> None:
        records = [entry.record for entry in await self._follower.read_batch()]
        decided_records = [record for record in records if record.get("decision")]
        for record in decided_records:
            # An approved call's request was stored when it was parked, which may precede this run.
            if "request" not in record["payloads"] and (digest := await self._find_request_digest(record)):
                record["payloads"]["request"] = digest
        if decided_records:
            await self._follower.load_payloads(
                key for record in decided_records for key in get_payload_keys(record).values()
            )
        self._unprocessed_records += records

    async def _find_request_digest(self, record: dict[str, Any]) -> str | None:
        if "digest" in record:
            return str(record["digest"])
        call_id, digest = record["call"], None
        async with aclosing(self._topics.chain_index.read_records([get_id_interval(call_id)])) as batches:
            async for batch in batches:
                for line in (stored.value for stored in batch if call_id.encode() in (stored.value or b"")):
                    earlier = parse_intact_record(line)
                    if earlier["seq"] >= record["seq"]:
                        return digest
                    # The last one, since a call whose resource has changed is parked with a new request.
                    if earlier["type"] == "parked" and earlier["ref"] == record["ref"]:
                        digest = str(earlier["digest"])
        return digest
