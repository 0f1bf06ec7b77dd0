"""Re-evaluates recorded decisions under their recorded policy or a candidate policy. It runs no tool."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, closing
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from gateline.auditor.exports import ExportEntry, Payload, ProgressCallback, get_payload_keys, read_export
from gateline.auditor.payload_store import PayloadStore, parse_payload
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, CorruptRecordError
from gateline.auditor.selection import RecordMatcher, Selection, TimeBound
from gateline.auditor.temporary_storage import DiskBackedDict, open_temporary_database
from gateline.core import times
from gateline.core.chain import ChainVerifier
from gateline.core.codes import Code
from gateline.core.errors import ConfigError
from gateline.core.payloads import format_payload_key
from gateline.core.policy import Decision, Effect, PolicyBundle, build_policy_input, describe_requirements
from gateline.core.settings import PolicySettings
from gateline.engines import PolicyEngines, read_bundle
from gateline.engines.bundles import RULE_FILE_SUFFIXES, detect_engine

_MAX_BATCH_SIZE, _MAX_BATCH_BYTES = 500, 8 * 2**20
_ENGINE_TIMEOUT = 120.0
_MAX_EXAMPLES, _MAX_GROUPS = 3, 200

ERASED = "their content was erased"
NO_CONTENT = "their content is missing or changed (an export needs --payloads)"
NO_RULES = "their policy's rules are missing or changed"
NOT_EVALUATED = "they were denied without asking an engine"
ENGINE_FAILED = "the engine failed at the time, so they were denied"
_EXPECTED_SKIP_CAUSES = (ERASED, NOT_EVALUATED, ENGINE_FAILED)


@dataclass
class DecisionDifference:
    """The calls to one tool whose decision changes in the same way and for the same reasons."""

    tool: str
    recorded: str
    replayed: str
    direction: str
    """`looser`, `stricter`, or `same` if only the reasons differ."""
    reasons: list[str]
    count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class CallDifference:
    """One call whose decision changes. `arguments` and `reasons` are untrusted text."""

    call: str
    seq: int
    time: datetime
    agent: str
    tool: str
    arguments: dict[str, Any]
    recorded: str
    replayed: str
    direction: str
    reasons: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"time": self.time.isoformat()}


@dataclass
class ReplayReport:
    candidate: str | None = None
    """The candidate policy's version, if there is one."""
    decisions: int = 0
    differences: list[DecisionDifference] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    """The number of decisions that could not be re-evaluated, by cause."""

    @property
    def complete(self) -> bool:
        """True if every skipped decision has an expected cause, such as an erasure."""
        return all(cause in _EXPECTED_SKIP_CAUSES for cause in self.skipped)

    @property
    def ok(self) -> bool:
        return self.complete and not self.differences

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "complete": self.complete, **asdict(self)}


class _ReplayInput(NamedTuple):
    record: dict[str, Any]
    recorded: Decision
    input: dict[str, Any]


async def replay_export(
    file: Path | str,
    policy: Path | str | None = None,
    *,
    engine: str | None = None,
    tenant: str | None = None,
    since: TimeBound | None = None,
    policy_data: dict[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> ReplayReport:
    """`Auditor.replay` for a file that was exported with its payloads. It needs no broker."""

    async def iterate_entries() -> AsyncIterator[ExportEntry]:
        for entry in read_export(Path(file), progress):
            yield entry

    since_ms = RecordMatcher(Selection(since), time.time_ns() // 10**6).since
    return await replay_entries(iterate_entries(), tenant, policy, engine, since_ms, policy_data)


async def replay_entries(
    entries: AsyncIterator[ExportEntry],
    tenant: str | None,
    policy: Path | str | None,
    engine: str | None,
    since_ms: int | None = None,
    policy_data: dict[str, Any] | None = None,
) -> ReplayReport:
    candidate, chain = None if policy is None else load_candidate(policy, engine), ChainVerifier(tenant)
    async with aclosing(PolicyEngines(opa=None, root=Path.cwd())) as engines:
        if candidate:
            await engines.check_bundle(candidate)
        with closing(open_temporary_database()) as database:
            payload_store = PayloadStore(database)
            replayer = DecisionReplayer(
                engines,
                payload_store,
                DiskBackedDict(database, "state"),
                candidate,
                engine,
                since_ms=since_ms or 0,
                policy_data=policy_data,
            )
            async for entry in entries:
                if isinstance(entry, Payload):
                    payload_store.add_payloads([entry])
                elif isinstance(entry, bytes):
                    if (record := chain.add_line(entry)) is None:
                        break
                    await replayer.add_record(record)
            if not (chain_report := chain.build_report()).ok or not chain_report.head.seq:
                raise CorruptRecordError(
                    f"the chain breaks at record {chain_report.head.seq + 1}: verify it first"
                )
            await replayer.evaluate_pending()
            return replayer.build_report()


def load_candidate(policy: Path | str, engine: str | None) -> PolicyBundle:
    if ":" in str(policy) and not Path(policy).exists():
        return read_bundle(PolicySettings(engine=str(policy)), Path.cwd())
    path = Path(policy).absolute()
    if not path.exists():
        raise ConfigError(f"there is no policy at {policy}")
    if engine not in RULE_FILE_SUFFIXES:
        engine = detect_engine(path)
    return read_bundle(PolicySettings(engine=str(engine), path=path), Path.cwd())


class DecisionReplayer:
    def __init__(
        self,
        engines: PolicyEngines,
        payload_store: PayloadStore,
        state: DiskBackedDict[Any],
        candidate: PolicyBundle | None,
        engine: str | None,
        on_difference: Callable[[CallDifference], None] | None = None,
        since_ms: int = 0,
        policy_data: dict[str, Any] | None = None,
    ) -> None:
        self._policy_data = policy_data
        self._on_difference, self._since_ms = on_difference, since_ms
        self._engines, self._payload_store, self._state = engines, payload_store, state
        self._candidate, self._allowed_engine = candidate, engine
        self._pending: defaultdict[str, list[_ReplayInput]] = defaultdict(list)
        self._pending_count = self._pending_bytes = self._decision_count = 0
        self._differences: dict[tuple[str, ...], DecisionDifference] = {}
        self._skipped_counts: defaultdict[str, int] = defaultdict(int)

    async def add_record(self, record: dict[str, Any]) -> None:
        try:
            self._process_record(record)
        except MALFORMED_RECORD_ERRORS:
            raise CorruptRecordError(f"record {record['seq']} or its payload is malformed") from None
        if self._pending_count >= _MAX_BATCH_SIZE or self._pending_bytes > _MAX_BATCH_BYTES:
            await self.evaluate_pending()

    def build_report(self) -> ReplayReport:
        return ReplayReport(
            self._candidate.version if self._candidate else None,
            self._decision_count,
            sorted(
                deepcopy([*self._differences.values()]),
                key=lambda difference: (difference.tool, -difference.count),
            ),
            {cause: count for cause, count in self._skipped_counts.items() if count},
        )

    def _process_record(self, record: dict[str, Any]) -> None:
        keys = get_payload_keys(record)
        if record["type"] == "policy_changed" and record["policy"]:
            self._state.set_value(f"rules/{record['policy']}", keys["bundle"])
        elif record["type"] == "erased":
            for call in record["calls"]:
                missing_count = self._state[f"lacking/{call}"] or 0
                self._state.set_value(f"lacking/{call}", None)
                self._skipped_counts[NO_CONTENT] -= missing_count
                self._skipped_counts[ERASED] += missing_count
        elif record.get("decision"):
            self._enqueue_decision(record, keys)
        elif record.get("gate") == "policy" and record["code"] in (Code.POLICY_DENIED, Code.POLICY_ERROR):
            self._skipped_counts[NOT_EVALUATED] += record["time"] >= self._since_ms

    def _enqueue_decision(self, record: dict[str, Any], keys: dict[str, bytes]) -> None:
        call, parked_key = record["call"], f"parked/{record['ref']}"
        if record["type"] == "parked":
            self._state.set_value(parked_key, record["digest"])
        if record["time"] < self._since_ms:
            return
        request_key = keys.get("request") or format_payload_key(call, str(self._state[parked_key]))
        payload_records = [
            (key, self._payload_store.get_payload(key)) for key in (request_key, keys["decision"])
        ]
        request, decision_payload = (parse_payload(*payload_record) for payload_record in payload_records)
        if request is None or decision_payload is None:
            self._skipped_counts[NO_CONTENT] += 1
            self._state.set_value(f"lacking/{call}", (self._state[f"lacking/{call}"] or 0) + 1)
            return
        policy_decision = record["decision"]
        # The approval stage refuses a valid decision with this code if too few approvers hold its role.
        failed = record.get("code") == Code.POLICY_ERROR and policy_decision["effect"] == Effect.DENY
        recorded = Decision(
            Effect(policy_decision["effect"]),
            decision_payload["reasons"],
            int(policy_decision["approvers"]),
            "",
            failed,
            role=policy_decision.get("role"),
            confirmation=policy_decision.get("confirmation", False),
            labels=policy_decision.get("labels", []),
        )
        # Older decisions have no `decided_at`. Use the record's time, which is just after the decision.
        facts = {"decided_at": times.to_text(record["time"])} | decision_payload["facts"]
        if self._policy_data:
            facts["tenant"] = facts.get("tenant", {}) | self._policy_data
        replay_input = _ReplayInput(record, recorded, build_policy_input(facts, request))
        self._pending[self._candidate.version if self._candidate else str(policy_decision["policy"])].append(
            replay_input
        )
        self._pending_count += 1
        self._pending_bytes += sum(len(content or b"") for _, content in payload_records)

    async def evaluate_pending(self) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        self._pending_count = self._pending_bytes = 0
        for version, replay_inputs in pending.items():
            bundle = self._candidate or await self._load_recorded_bundle(version)
            if isinstance(bundle, str):
                self._skipped_counts[bundle] += len(replay_inputs)
                continue
            decisions = await self._engines.decide(
                bundle, [replay_input.input for replay_input in replay_inputs], _ENGINE_TIMEOUT
            )
            for replay_input, replayed in zip(replay_inputs, decisions, strict=True):
                self._compare_decisions(replay_input, replayed)

    async def _load_recorded_bundle(self, version: str) -> PolicyBundle | str:
        """Return the recorded bundle for `version`, or the cause for skipping its decisions."""
        key = self._state[f"rules/{version}"]
        match key and parse_payload(key, self._payload_store.get_payload(key)):
            case {"engine": str(engine), "files": dict(files)} if (
                PolicyBundle(engine, files).version == version
            ):
                # The operator controls stored bundles, so import only an engine that the auditor names.
                if engine not in RULE_FILE_SUFFIXES and engine != self._allowed_engine:
                    return f"their policy is Python code, which is run only if you name it: --engine {engine}"
                await self._engines.check_bundle(bundle := PolicyBundle(engine, files))
                return bundle
        return NO_RULES

    def _compare_decisions(self, replay_input: _ReplayInput, replayed: Decision) -> None:
        record, recorded, engine_input = replay_input
        if recorded.failed and not replayed.failed and not self._candidate:
            self._skipped_counts[ENGINE_FAILED] += 1
            return
        self._decision_count += 1
        recorded_label, replayed_label = _format_decision(recorded), _format_decision(replayed)
        if recorded_label == replayed_label and (
            self._candidate or replayed.failed or replayed.reasons == recorded.reasons
        ):
            return
        # An approved call has two decision records; count it once.
        if self._state[counted_key := f"counted/{record['ref']}/{recorded_label}/{replayed_label}"]:
            return
        self._state.set_value(counted_key, True)
        tool, reasons = str(record["tool"]), replayed.reasons or recorded.reasons
        direction = _find_direction(recorded, replayed)
        if self._on_difference:
            self._on_difference(
                CallDifference(
                    call=record["call"],
                    seq=record["seq"],
                    time=times.to_datetime(record["time"]),
                    agent=record["agent"],
                    tool=tool,
                    arguments=engine_input["action"]["arguments"],
                    recorded=recorded_label,
                    replayed=replayed_label,
                    direction=direction,
                    reasons=reasons,
                )
            )
        is_new_group = (tool, recorded_label, replayed_label, *reasons) not in self._differences
        if is_new_group and len(self._differences) >= _MAX_GROUPS:
            reasons = ["other reasons"]
        difference = self._differences.setdefault(
            (tool, recorded_label, replayed_label, *reasons),
            DecisionDifference(tool, recorded_label, replayed_label, direction, reasons),
        )
        difference.count += 1
        if len(difference.examples) < _MAX_EXAMPLES:
            example = {name: record[name] for name in ("call", "seq", "agent")}
            difference.examples.append(example | {"arguments": engine_input["action"]["arguments"]})


def _format_decision(decision: Decision) -> str:
    if decision.failed:
        return "ERROR"
    requires_approval = decision.effect == Effect.REQUIRE_APPROVAL
    requirements = describe_requirements(decision.approvers, decision.role, decision.confirmation)
    text = f"{decision.effect} ({requirements})" if requires_approval else decision.effect.value
    return f"{text} [labels: {', '.join(decision.labels)}]" if decision.labels else text


def _find_direction(recorded: Decision, replayed: Decision) -> str:
    """A change that drops one requirement and adds another is `looser`, so that it gets reviewed."""
    if not _is_at_least_as_strict(replayed, recorded):
        return "looser"
    return "same" if _is_at_least_as_strict(recorded, replayed) else "stricter"


def _is_at_least_as_strict(decision: Decision, other: Decision) -> bool:
    # Labels only forbid, so dropping one is looser, unless the call no longer runs.
    if not {*decision.labels} >= {*other.labels} and (
        decision.effect is not Effect.DENY or other.effect is Effect.DENY
    ):
        return False
    if decision.effect is Effect.DENY or other.effect is Effect.ALLOW:
        return True
    return (
        decision.effect is other.effect
        and decision.approvers >= other.approvers
        and decision.confirmation >= other.confirmation
        and other.role in (None, decision.role)
    )
