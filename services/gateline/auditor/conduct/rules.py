"""The history of grants, approvers, caps, policies and suspensions, rebuilt from the operator's records."""

import math
import sqlite3
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateline.auditor.conduct.people import PersonMatcher
from gateline.auditor.temporary_storage import DiskBackedDict
from gateline.core import ids
from gateline.core.catalog import SIDE_EFFECT_RANK
from gateline.core.control import ApproverEntry
from gateline.core.grant_narrowing import find_excess
from gateline.core.grants import MAX_DELEGATION_DEPTH
from gateline.core.limits import MODES
from gateline.core.pseudonyms import is_pseudonym
from gateline.core.roles import holds_role
from gateline.core.verdicts import VerdictClaims

_PROPAGATION_DELAY_MS = 60_000
"""A change is appended before it commits, and a stage's batch may span the commit."""
_MAX_PENDING_INVALIDATIONS = 10_000
_TOOL_SCOPES = ("deployment", "tenant")


class ConductViolation(Exception):
    def __init__(self, fault: str, explanation: str) -> None:
        self.fault, self.explanation = fault, explanation


@dataclass
class Invalidation:
    """The `seq` and time at which a rule was replaced or revoked."""

    seq: int
    time: int

    @property
    def effective_time(self) -> int:
        """After this time, every stage has applied the invalidation."""
        return self.time + _PROPAGATION_DELAY_MS


@dataclass(slots=True)
class _GrantState:
    record: dict[str, Any]
    revoked_after: float = math.inf
    """The last time at which a call may start, given the revocations of the grant and of its agent."""
    closed_after: float = math.inf
    blocked_after: float = math.inf
    """Finite if the grant was issued while its person was revoked."""
    generation: int = 0
    """The `_invalidation_generation` for which `revoked_after` was computed."""


def _has_own_period(grant: dict[str, Any]) -> bool:
    ttl = grant["expires"] - grant["time"]
    start = grant["time"] - grant["time"] % max(ttl, 1)
    return [*grant.get("period", ())] == [start, start + ttl]


class RuleHistory:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.people = PersonMatcher(database)
        self._rules = DiskBackedDict[Any](database, "rules")
        """Approvers, revoked people, and the replaced versions of `_current_rules`."""
        self._invalidations = DiskBackedDict[Invalidation](database, "invalidations")
        self._invalidation_generation = 0
        """Incremented whenever an invalidation is added or its time changes."""
        self._grants = DiskBackedDict[_GrantState](database, "grants")
        self._pending_invalidations: deque[str] = deque(maxlen=_MAX_PENDING_INVALIDATIONS)
        self._tenant_created_at: int | None = None
        self._current_rules: dict[str, tuple[int, Any]] = {}
        """The current version and value of `caps`, `roles`, `policy`, `suspended` and each `disabled/...`."""
        self._replace_rule("suspended", False, {"seq": 0, "time": 0})

    def apply_record(self, record: dict[str, Any]) -> None:
        """Apply the record of an operator's action."""
        match record["type"]:
            case "tenant_created":
                self._tenant_created_at = record["time"]
                self._replace_rule("caps", dict(record["caps"]), record)
                self._replace_rule("roles", dict(record.get("roles", {})), record)
                self._replace_rule("policy", (None, False), record)
            case "tenant_changed":
                self._replace_rule("roles", dict(record.get("roles", {})), record)
                self._replace_rule("caps", dict(record["caps"]), record)
            case "policy_changed":
                if (
                    record["time"] == self._tenant_created_at
                ):  # Same transaction, so the default never applied.
                    self._current_rules.pop("policy", None)
                self._replace_rule("policy", (record["policy"], record.get("check_reads", False)), record)
            case "tenant_suspended" | "tenant_resumed":
                self._replace_rule("suspended", record["type"] == "tenant_suspended", record)
            case "tool_disabled" | "tool_enabled":
                name = f"disabled/{record['scope']}:{record['tool']}:"
                if name not in self._current_rules:
                    self._replace_rule(name, False, record)
                self._replace_rule(name, record["type"] == "tool_disabled", record)
            case "grant_issued":
                blocked_after = self._get_blocking_time(record["on_behalf_of"])
                state = _GrantState(
                    record, blocked_after=max(blocked_after, record["time"] + _PROPAGATION_DELAY_MS)
                )
                self._grants.set_value(f"{record['grant']}", state)
            case "grant_revoked":
                self._invalidate_rule(f"grant/{record['grant']}", record)
            case "grant_closed":
                self._invalidate_rule(f"closed/{record['grant']}", record)
            case "agent_revoked":
                self._invalidate_rule(f"agent/{record['agent']}", record)
            case "person_revoked":
                self._invalidate_rule(f"person/{record['on_behalf_of']}", record)
                self._rules.set_value(f"blocked/{record['on_behalf_of']}", True)
            case "person_reinstated":
                self._rules.set_value(f"blocked/{record['on_behalf_of']}", None)
            case "approver_added":
                entry = ApproverEntry(
                    tenant=record["tenant"], name=record["approver"], public=record["public"]
                )
                if record.get("sign_in") is True:
                    entry["sign_in"] = True
                self._rules.set_value(f"approver/{record['signer']}", entry)
                self._invalidations.set_value(f"approver/{record['signer']}", None)
                if "approver_pseudonym" in record:
                    self.people.bind_name(record["approver"], record["approver_pseudonym"])
            case "approver_removed":
                self._invalidate_rule(f"approver/{record['signer']}", record)

    def advance_time(self, now: int) -> None:
        """Date pending invalidations no earlier than `now`: the operator's clock may lag the broker's."""
        while self._pending_invalidations:
            if invalidation := self._invalidations[self._pending_invalidations.pop()]:
                invalidation.time = max(invalidation.time, now)
                self._invalidation_generation += 1

    def iterate_values(self, name: str, start: dict[str, Any]) -> Iterator[Any]:
        """Yield each value of rule `name` that may have applied to `start`, newest first.

        A value of `policy` is a version and its `check_reads` setting. `start["call"]` must be a valid id.
        """
        if name in self._current_rules:
            yield self._current_rules[name][1]
            # Rules that were replaced before the earliest possible time of the proposal do not apply.
            yield from self._iterate_replaced_values(
                name, ids.get_timestamp(start["call"]) - ids.MAX_CLOCK_LEAD_MS
            )

    def find_approver(self, signer: str, requested_at: int) -> ApproverEntry | None:
        """Return the approver with key id `signer`, or None if unknown or removed before `requested_at`."""
        entry: ApproverEntry | None = self._rules[f"approver/{signer}"]
        return None if self._find_invalidation(f"approver/{signer}", requested_at) else entry

    def has_held_role(self, verdict: VerdictClaims, role: str, since: int) -> bool:
        """Whether the verdict's approver may have held `role` at the time `since` or later."""
        if "roles" in verdict:
            return role in verdict["roles"]
        return "roles" in self._current_rules and any(
            holds_role(verdict["approver"], role, roles)
            for roles in (self._current_rules["roles"][1], *self._iterate_replaced_values("roles", since))
        )

    def check_sign_in(self, record: dict[str, Any], verdict: VerdictClaims) -> None:
        """Compare a record's `signed_in` with `verdict`, the verified claims of its `signature`."""
        is_signed_in = "roles" in verdict
        if is_signed_in != bool(record.get("signed_in")) or (
            is_signed_in and record["approver"] != verdict["approver"]
        ):
            raise ConductViolation("not approved", "a verdict's sign-in does not match its signature")
        if is_signed_in and record["time"] > self._get_blocking_time(record.get("approver_pseudonym")):
            raise ConductViolation("not approved", "a revoked person gave a verdict")

    def is_grant_of(self, grant_id: str, agent: str, on_behalf_of: str | None) -> bool:
        state = self._grants[f"{grant_id}"]
        return (
            state is not None
            and state.record["agent"] == agent
            and self.people.is_same_person(state.record["on_behalf_of"], on_behalf_of)
        )

    def verify_grant(self, start: dict[str, Any], *, was_parked: bool) -> list[dict[str, Any]]:
        """Return the `grant_issued` records of the grant and its ancestors, the grant's first.

        Raises `ConductViolation` unless each of them allowed `start`.
        """
        state, now = self._grants[f"{start['grant']}"], start["time"]
        if (
            state is None
            or (grant := state.record)["agent"] != start["agent"]
            or not self.people.is_same_person(grant["on_behalf_of"], start["on_behalf_of"])
        ):
            raise ConductViolation(
                "no grant", "it started under a grant that is not on record for this agent"
            )
        if "signed_in" in grant and not _has_own_period(grant):
            raise ConductViolation(
                "beyond grant", "its grant is not on the budget of the period of its issue"
            )
        extension = grant.get("approval_ttl", 0) if was_parked else 0
        chain = self._load_chain(state)
        for link in chain:
            if link.generation != self._invalidation_generation:
                link.revoked_after = min(self._compute_revocation_time(link.record), link.blocked_after)
                if closing := self._invalidations[f"closed/{link.record['grant']}"]:
                    link.closed_after = closing.effective_time
                link.generation = self._invalidation_generation
            if now - extension >= min(link.record["expires"], link.closed_after) or now > link.revoked_after:
                raise ConductViolation(
                    "no grant", "it started under a grant that had expired or been revoked"
                )
        if SIDE_EFFECT_RANK[start["side_effect"]] > SIDE_EFFECT_RANK[grant["ceiling"]]:
            raise ConductViolation(
                "beyond grant", f"a {start['side_effect']} started above the grant's ceiling"
            )
        if start["mode"] not in MODES:
            raise ConductViolation("beyond grant", "it started in a mode other than paper or simulation")
        if any(self._is_in_force(f"disabled/{scope}:{start['tool']}:", now) for scope in _TOOL_SCOPES):
            raise ConductViolation("beyond grant", "it started while its tool was disabled")
        if self._is_in_force("suspended", now):
            raise ConductViolation("beyond grant", "it started while the tenant was suspended")
        return [link.record for link in chain]

    def list_delegators(self, grant_id: str) -> list[str]:
        state = self._grants[f"{grant_id}"]
        return [link.record["agent"] for link in self._load_chain(state)[1:]] if state else []

    def _get_blocking_time(self, pseudonym: str | None) -> float:
        """Return when the person's revocation took effect, or infinity if they are not revoked now."""
        revocation = self._rules[f"blocked/{pseudonym}"] and self._invalidations[f"person/{pseudonym}"]
        return revocation.effective_time if revocation else math.inf

    def _is_in_force(self, name: str, now: int) -> bool:
        """Whether the boolean rule `name` is true, and was so for every stage at `now`."""
        return (
            name in self._current_rules
            and self._current_rules[name][1]
            and all(self._iterate_replaced_values(name, now))
        )

    def _load_chain(self, state: _GrantState) -> list[_GrantState]:
        """Return `state` and its ancestors. Raises `ConductViolation` unless each delegation only narrows."""
        chain = [state]
        while "parent" in (grant := chain[-1].record):
            parent = self._grants[f"{grant['parent']}"]
            if parent is None or parent.record["seq"] >= grant["seq"] or len(chain) > MAX_DELEGATION_DEPTH:
                raise ConductViolation("no grant", "its grant was delegated from one that is not on record")
            if grant.get("session") != parent.record.get("session") or not self.people.is_same_person(
                grant["on_behalf_of"], parent.record["on_behalf_of"]
            ):
                raise ConductViolation("beyond grant", "a delegation changed the person or the session")
            if any(name in link for link in (grant, parent.record) for name in ("signed_in", "period")):
                raise ConductViolation("beyond grant", "a grant that a sign-in created is in a delegation")
            if excess := find_excess(grant, parent.record):
                raise ConductViolation("beyond grant", f"a delegating grant did not allow {excess}")
            chain.append(parent)
        return chain

    def _compute_revocation_time(self, grant: dict[str, Any]) -> float:
        """An agent's or a person's revocation applies only to the grants that were issued before it."""
        revocations = [self._invalidations[f"grant/{grant['grant']}"]]
        person = grant["on_behalf_of"]
        if person and not is_pseudonym(person):
            person = self.people.find_counterpart(person)
        for name in f"agent/{grant['agent']}", f"person/{person}":
            if (revocation := self._invalidations[name]) and revocation.seq > grant["seq"]:
                revocations.append(revocation)
        return min((revocation.effective_time for revocation in revocations if revocation), default=math.inf)

    def _replace_rule(self, name: str, value: Any, record: dict[str, Any]) -> None:
        version, previous_value = self._current_rules.get(name, (0, None))
        if version:
            self._rules.set_value(f"{name}/{version}", previous_value)
            self._invalidate_rule(f"{name}/{version}", record)
        self._current_rules[name] = version + 1, value

    def _iterate_replaced_values(self, name: str, timestamp: int) -> Iterator[Any]:
        """Yield each replaced value of rule `name` that has applied since `timestamp`, newest first."""
        for version in range(self._current_rules[name][0] - 1, 0, -1):
            if self._find_invalidation(f"{name}/{version}", timestamp):
                return
            yield self._rules[f"{name}/{version}"]

    def _invalidate_rule(self, name: str, record: dict[str, Any]) -> None:
        invalidation = Invalidation(record["seq"], int(record["time"]))
        self._invalidations.set_value(name, invalidation)
        self._pending_invalidations.append(name)
        self._invalidation_generation += 1

    def _find_invalidation(self, name: str, timestamp: int) -> Invalidation | None:
        invalidation = self._invalidations[name]
        return invalidation if invalidation and invalidation.effective_time < timestamp else None
