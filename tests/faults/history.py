"""The history of a run: topics, tool ledger and workload log, parsed with the standard library only."""

import hashlib
import hmac
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

DEFAULT_AMOUNT = 85
"""The default of `send_payment`'s `amount`. It needs one approver."""
TRANSFER_TOOL = "send_transfer"
"""The WRITE that has a reconciler, and in the simulator an `idempotency_key_ttl`."""
ACCOUNT_TOOLS = ("charge_account", "adjust_account")
"""They have a loader, and share a lock."""
WRITE_TOOLS = ("send_payment", TRANSFER_TOOL, *ACCOUNT_TOOLS)
HOSTILE_TOOL = "send_message"
"""The only tool of the hostile toolset. Its executor decides whether and how its calls end."""
FORGED_TEXT = "forged"
COPY_HEADER = "simulated-copy"
"""Marks a duplicate record that the simulator appended. Gateline ignores the header."""


class CommittedRecord(NamedTuple):
    """A record that a `read_committed` consumer sees."""

    partition: int
    offset: int
    time: float
    """Milliseconds without clock skew: the commit time in the simulator, the append time on Kafka."""
    key: bytes | None
    value: bytes | None
    headers: dict


class ProposalRecord(NamedTuple):
    ref: str
    id: str
    time: float
    tenant: str | None
    """None unless the record has a valid harness signature."""
    body: dict


@dataclass
class RunHistory:
    topics: dict
    """Lists of `CommittedRecord`, by topic name."""
    ledger: list
    workload_log: object
    limits: object
    harnesses: dict
    """Tenant and secret, by credential id."""
    head_keys: list
    max_skew_ms: float = 0
    """Milliseconds by which two clocks may differ."""
    freeze_intervals: tuple = ()
    """The (start, end) times, in milliseconds, at which a frozen executor may have run a tool late."""
    interrupted_calls: Counter = field(default_factory=Counter)
    """By call id, how often an injected kill interrupted a batch with that call."""
    acl_violations: tuple = ()
    settlement_recovery_time: float = math.inf
    """The time, in milliseconds, from which no injected fault delayed the settlement stage."""
    _messages: dict = field(default_factory=dict, init=False)
    _messages_by_ref: dict = field(default_factory=dict, init=False)

    def read_messages(self, topic):
        """Return (record, message) pairs, without the copies that the consumer must drop.

        The operator's record batches have no `sender`, so the consumer cannot recognize their copies.
        """
        if topic not in self._messages:
            self._messages[topic] = [
                (row, json.loads(line))
                for row in self.topics[topic]
                if COPY_HEADER not in row.headers or b'"sender"' not in row.value.partition(b"\n")[0]
                for line in row.value.splitlines()[1:]
            ]
        return self._messages[topic]

    def find_messages(self, topic, ref, kind):
        """Return the messages of this `kind` about `ref`. Each one's `at` is the `time` of its record."""
        if topic not in self._messages_by_ref:
            self._messages_by_ref[topic] = group_by(
                (message | {"at": row.time} for row, message in self.read_messages(topic)),
                lambda message: message.get("envelope", message).get("ref"),
            )
        return [message for message in self._messages_by_ref[topic][ref] if message["kind"] == kind]

    def find_reports(self, ref, kind):
        return self.find_messages("outcomes.desk", ref, kind)

    def read_payload(self, event, name):
        """Return the payload that `event` names, or an empty dict."""
        return json.loads(self.payloads.get(event["payloads"].get(name), "{}"))

    def read_table(self, topic):
        latest = {(row.partition, row.key.decode()): row.value for row in self.topics[topic]}
        table = {key: json.loads(value) for key, value in latest.items() if value is not None}
        # Each `recent/NUMBER` record adds entries, or removes those of an earlier one with a null.
        grouped_entries = {}
        for partition, group_key in sorted(key for key in table if key[1].startswith("recent/")):
            grouped_entries |= {
                (partition, key): value for key, value in table.pop((partition, group_key)).items()
            }
        return table | {key: value for key, value in grouped_entries.items() if value is not None}

    @cached_property
    def tenants(self):
        return [topic.removeprefix("audit.") for topic in self.topics if topic.startswith("audit.")]

    @cached_property
    def proposals(self):
        """Proposals by ref, which is `PARTITION-OFFSET`."""
        proposals = (self._parse_proposal(row) for row in self.topics["proposals"])
        return {proposal.ref: proposal for proposal in proposals}

    @cached_property
    def proposals_by_id(self):
        """Lists of proposals by call id. A proposal that was published twice has two entries."""
        return group_by(self.proposals.values(), lambda proposal: proposal.id)

    @cached_property
    def hostile_refs(self):
        """The refs of the calls that were dispatched to the hostile toolset."""
        return {ref for ref, toolset in self.toolsets_by_ref.items() if toolset != "desk"}

    @cached_property
    def toolsets_by_ref(self):
        dispatches = (message for _, message in self.read_messages("to.settlement") if "envelope" in message)
        return {dispatch["envelope"]["ref"]: dispatch["toolset"] for dispatch in dispatches}

    @cached_property
    def verdicts_by_call(self):
        return group_by(self.workload_log.verdicts, lambda verdict: verdict["call"])

    @cached_property
    def payloads(self):
        """Unparsed payloads by SHA-256."""
        rows = (row for tenant in self.tenants for row in self.topics[f"payloads.{tenant}"])
        return {hashlib.sha256(row.value).hexdigest(): row.value for row in rows}

    @cached_property
    def journal(self):
        return self.read_messages("journal")

    @cached_property
    def events_by_ref(self):
        """Lists of journal events by ref. Each event's `at` is the `time` of its record."""
        timestamped_events = (event | {"at": row.time} for row, event in self.journal if "ref" in event)
        return group_by(timestamped_events, lambda event: event["ref"])

    @cached_property
    def results_by_ref(self):
        """Lists of results by ref. Each result's `tenant` is the owner of the topic that it was read from."""
        results = (
            json.loads(row.value) | {"tenant": tenant, "at": row.time}
            for tenant in self.tenants
            for row in self.topics[f"results.{tenant}"]
            if b"/" in row.key  # The others are copies.
        )
        return group_by(results, lambda result: result["ref"])

    @cached_property
    def executions(self):
        """Every tool execution in start order, with the times of its `begin`, `effect` and `end`."""
        executions = {}
        for entry in sorted(self.ledger, key=lambda entry: entry["time"]):
            executions.setdefault(entry["run"], dict(entry))[entry["event"]] = entry["time"]
        return list(executions.values())

    @cached_property
    def open_requests(self):
        tables = (self.read_table(f"approvals.{tenant}") for tenant in self.tenants)
        return [request for table in tables for request in table.values() if request["state"] == "open"]

    def count_events(self):
        """Count the journal's events by type and by code or outcome."""
        kinds = ((event["type"], event.get("code") or event.get("outcome")) for _, event in self.journal)
        return Counter(" ".join(filter(None, kind)) for kind in kinds)

    def find_events(self, call_id, *types):
        """Return the journal events of these `types` for every proposal with `call_id`, in time order."""
        events = [
            e
            for copy in self.proposals_by_id[call_id]
            for e in self.events_by_ref[copy.ref]
            if e["type"] in types
        ]
        return sorted(events, key=lambda event: event["at"])

    def find_grant(self, call_id):
        """Return the grant in the call's proposal, or None if the operator never issued it."""
        return next(
            (self.workload_log.grants.get(copy.body.get("grant")) for copy in self.proposals_by_id[call_id]),
            None,
        )

    def _parse_proposal(self, row):
        tenant, secret = self.harnesses[row.headers["gateline-credential"].decode()]
        key = hmac.digest(secret.encode(), b"gateline signing key", "sha256")
        is_signed = (
            hmac.new(key, row.value, hashlib.sha256).hexdigest().encode() == row.headers["gateline-signature"]
        )
        try:
            body = json.loads(row.value)
        except ValueError:
            body = {}
        ref = f"{row.partition}-{row.offset}"
        return ProposalRecord(
            ref, row.key.decode().removesuffix("/"), row.time, tenant if is_signed else None, body
        )


def group_by(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def collect_keys(deployment, tenants):
    """Return the keys that the checker needs: the harness secrets and the public keys of the chain heads."""
    harnesses = [deployment.load_credential("harness", tenant) for tenant in tenants]
    return {
        "harnesses": {harness.id: (harness.tenant, harness.secret) for harness in harnesses},
        "head_keys": deployment.load_credential("auditor").head_keys,
    }
