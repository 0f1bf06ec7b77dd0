"""Simulates agents, approvers and an operator with the real clients, and logs their actions for checking."""

import asyncio
import json
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from gateline.client.approver import VerdictError
from gateline.core import ids, signing
from gateline.core.errors import NotFoundError, UnavailableError
from gateline.stream.log import Partition
from tests.faults.history import ACCOUNT_TOOLS, DEFAULT_AMOUNT, HOSTILE_TOOL, TRANSFER_TOOL

APPROVERS = {"acme": ["alice", "bob", "carol"], "globex": ["gina", "greg", "gus"]}
ALL_TOOLS = ("send_payment", "create_draft", "get_quote")
_POISONED_STAGES = ("tenant", "schema", "budget", "idempotency", "policy", "approval", "executor")


def build_project_settings(limits, approval_ttl):
    """Return the tables of gateline.toml."""
    return {
        "tools": {"desk": {"source": "tools:registry", "workers": 256}},
        "policy": {"path": "policy"},
        "approvals": {"expires": approval_ttl},
        "limits": {"max_tool_timeout": 3 * limits.tool_timeout},
        "tenant_defaults": {"caps": {"usd": {"max": limits.spending_cap, "per": limits.window}}},
        "tenants": {tenant: {"approvers": names} for tenant, names in APPROVERS.items()},
    }


@dataclass
class IssuedGrantInfo:
    """The parameters with which the operator issued a grant. Times are milliseconds without clock skew."""

    tenant: str
    agent: str
    on_behalf_of: str
    capabilities: tuple
    ceiling: str
    budget: int
    expires_at: float
    session: str | None
    revoked_at: float | None = None
    """When `revoke_grant` or `revoke_agent` returned."""


@dataclass
class WorkloadLog:
    grants: dict = field(default_factory=dict)
    """`IssuedGrantInfo`, by token."""
    results: list = field(default_factory=list)
    """A (tenant, tool, mode, arguments, result) tuple for each result that a caller received."""
    verdicts: list = field(default_factory=list)
    """Every verdict that was sent, accepted or not."""
    deciding: object = None
    """The `DecidingLog`, if the run has a `DecidingWorkload`."""
    isolation_violations: list = field(default_factory=list)
    """Operations on another tenant's call that did not raise `NotFoundError`."""


class Workload:
    def __init__(self, deployment, oracle, rng, *, budget, anomaly_rate, active_grant_count=1, poison_rate=0):
        """`anomaly_rate` is the probability of each kind of invalid, duplicate or conflicting call.

        Each tenant uses its newest `active_grant_count` grants. `oracle` provides the time without clock
        skew, and the ground truth with which an approver resolves unknown outcomes. `poison_rate` is the
        probability that a call's context names a stage in which the simulator makes it fail.
        """
        self.log = WorkloadLog()
        self._deployment, self._oracle, self._rng = deployment, oracle, rng
        self._budget, self._anomaly_rate, self._active_grant_count = budget, anomaly_rate, active_grant_count
        self._tokens = {tenant: [] for tenant in APPROVERS}
        self._order_count, self._poison_rate = 0, poison_rate

    async def initialize_tenants(self):
        for tenant, names in APPROVERS.items():
            await self._deployment.gateway(tenant)
            for name in names:
                await self._deployment.approver(name, tenant)
            await self.issue_grant(tenant, capabilities=("get_quote",))
            await self.issue_grant(tenant, ceiling="PROPOSE")
            for _ in range(self._active_grant_count):
                await self.issue_grant(tenant)

    async def issue_grant(
        self,
        tenant,
        capabilities=(*ALL_TOOLS, *ACCOUNT_TOOLS, TRANSFER_TOOL, HOSTILE_TOOL),
        ceiling="WRITE",
        ttl=86_400,
    ):
        agent, person = f"bot{len(self._tokens[tenant]) // 2}", self._rng.choice(APPROVERS[tenant])
        options = {"ceiling": ceiling, "budget": {"usd": self._budget}, "ttl": ttl, "on_behalf_of": person}
        options["session"] = session = "chat" if len(self._tokens[tenant]) % 3 else None
        token = await self._deployment.operator.issue_grant(tenant, agent, capabilities, **options)
        expires_at = self._oracle.get_true_time() + ttl * 1000
        self.log.grants[token] = IssuedGrantInfo(
            tenant, agent, person, capabilities, ceiling, self._budget, expires_at, session
        )
        self._tokens[tenant].append(token)
        return token

    async def replace_grant(self, short_ttl):
        """Revoke an active grant or its agent, call with that grant immediately, and issue a new grant."""
        tenant = self._rng.choice(list(APPROVERS))
        token, existing_grants = (
            self._tokens[tenant][-self._active_grant_count],
            list(self.log.grants.values()),
        )
        revoked = [grant := self.log.grants[token]]
        with suppress(UnavailableError):
            if self._rng.random() < 0.3:
                await self._deployment.operator.revoke_agent(grant.agent, tenant=tenant)
                revoked = [t for t in existing_grants if (t.tenant, t.agent) == (tenant, grant.agent)]
            else:
                await self._deployment.operator.revoke_grant(token, tenant=tenant)
            for revoked_grant in revoked:
                revoked_grant.revoked_at = revoked_grant.revoked_at or self._oracle.get_true_time()
        await asyncio.sleep(0.002)
        await asyncio.gather(
            self._call_tool(
                tenant, "send_payment", {"order": "first", "amount": 1}, grant=token, context={"region": "eu"}
            ),
            self._issue_grant_with_retry(tenant, self._rng.choice([short_ttl, 86_400])),
        )

    async def _issue_grant_with_retry(self, tenant, ttl):
        while True:
            with suppress(UnavailableError):
                return await self.issue_grant(tenant, ttl=ttl)
            await asyncio.sleep(0.5)

    async def submit_order(self, timeout, tools=ALL_TOOLS):
        """Make one call, with its random retries, duplicates and withdrawals."""
        rng = self._rng
        tenant, tool = rng.choice(list(APPROVERS)), rng.choice(tools)
        # Consecutive orders sometimes share a name, so that a key is reused across tenants and arguments.
        self._order_count += 1
        is_shared = rng.random() < self._anomaly_rate
        name = f"order-{self._order_count // 2}" if is_shared else f"order-{self._order_count}."
        amount = rng.randrange(80, 105) if rng.random() < self._anomaly_rate else rng.randrange(1, 80)
        arguments = {"order": name, "amount": amount}
        if tool in ACCOUNT_TOOLS:
            arguments |= {"amount": amount if amount >= 80 else amount // 8, "account": rng.choice("aab")}
        if tool == "send_payment" and rng.random() < self._anomaly_rate / 4:
            del arguments["amount"]
        options = {
            "grant": rng.choice(self._tokens[tenant][-self._active_grant_count :]),
            "context": {"region": "eu"},
            "timeout": timeout,
        }
        options["idempotency_key"] = name if tool == "create_draft" else None
        if rng.random() < self._anomaly_rate:
            self._corrupt_call(tenant, arguments, options)
        if rng.random() < self._poison_rate:
            options["context"] |= {"poison": rng.choice(_POISONED_STAGES), "is_fatal": rng.random() < 0.5}
        if rng.random() < self._anomaly_rate / 2:
            return await self._publish_raw_proposal(tenant, tool, arguments, options)
        callers = [options] * (2 if rng.random() < self._anomaly_rate else 1)
        if rng.random() < self._anomaly_rate:
            callers.insert(rng.randrange(2), options | self._choose_conflicting_options(tenant))
        await asyncio.gather(
            *(self._call_with_retries(tenant, tool, arguments, caller) for caller in callers)
        )
        return None

    async def repeat_transfer(self, key_ttl, timeout):
        """Send one transfer several times, before and after its key expires, sometimes with `retry_of`."""
        rng, call_ids = self._rng, []
        tenant, self._order_count = rng.choice(list(APPROVERS)), self._order_count + 1
        arguments = {"order": f"repeated-{self._order_count}", "amount": rng.randrange(1, 10)}
        options = {"grant": self._tokens[tenant][-1], "context": {"region": "eu"}, "timeout": timeout}
        for _ in range(4):
            retry_of = [rng.choice(call_ids)] if call_ids and rng.random() < 0.4 else None
            if result := await self._call_tool(
                tenant, TRANSFER_TOOL, arguments, retry_of=retry_of, **options
            ):
                call_ids.append(result.id)
            await asyncio.sleep(rng.uniform(0, 1.5 * key_ttl))

    def _choose_conflicting_options(self, tenant):
        """Return another grant or another context, for a second call with the same idempotency key."""
        if self._rng.random() < 0.5:
            return {"grant": self._rng.choice(self._tokens[tenant])}
        return {"context": {"region": self._rng.choice(["eu", "silent"]), "conflicting": True}}

    def _corrupt_call(self, tenant, arguments, options):
        rng = self._rng
        match rng.randrange(8):
            case 0 | 1:
                options["grant"] = rng.choice(self._tokens[tenant])
            case 2:
                options["grant"] = self._tokens[_get_other_tenant(tenant)][-1]
            case 3:
                options["grant"] = options["grant"][:40] + options["grant"][44:]
            case 4:
                options["mode"] = rng.choice(["live", "simulation"])
            case 5:
                arguments.update(rng.choice([{"amount": -5}, {"amount": "5"}, {"order": 7}]))
            case 6:
                options["context"] = {"region": rng.choice(["nonsense", "silent", "broken", "slow"])}
            case 7:
                options["deadline"] = rng.uniform(0, 5)

    async def _call_with_retries(self, tenant, tool, arguments, options):
        for _ in range(3):
            result = await self._call_tool(tenant, tool, arguments, **options)
            if result and result.status == "APPROVAL_REQUIRED" and self._rng.random() < 0.25:
                await self._withdraw_call(tenant, result.id, options["timeout"])
            is_final = result and result.status in ("OK", "DENIED")
            if is_final and self._rng.random() > self._anomaly_rate:
                return
            await asyncio.sleep(self._rng.uniform(0, 3))

    async def _call_tool(self, tenant, tool, arguments, **options):
        with suppress(UnavailableError):
            result = await (await self._deployment.gateway(tenant)).call(tool, arguments, **options)
            effective_arguments = {"amount": DEFAULT_AMOUNT} | arguments
            self.log.results.append((tenant, tool, options.get("mode", "paper"), effective_arguments, result))
            return result
        return None

    async def _withdraw_call(self, owner, call_id, timeout):
        requesting_tenant = self._rng.choice(list(APPROVERS))
        with suppress(NotFoundError, UnavailableError):
            await (await self._deployment.gateway(requesting_tenant)).withdraw(call_id, timeout=timeout)
            if requesting_tenant != owner:
                self.log.isolation_violations.append(f"{requesting_tenant} withdrew {owner}'s call {call_id}")

    async def _publish_raw_proposal(self, tenant, tool, arguments, options):
        """Publish twice to random partitions as a plain Kafka client, sometimes truncated or mis-signed."""
        gateway, rng = await self._deployment.gateway(tenant), self._rng
        log, call_id = gateway.log, ids.generate_id(gateway.log.get_time_ms())
        proposal = {"v": 1, "id": call_id, "tool": tool, "arguments": arguments}
        value = json.dumps(
            proposal | {n: options[n] for n in ("grant", "context", "idempotency_key")}
        ).encode()
        value = value[:-9] if rng.random() < 0.15 else value
        secret = "invalid" if rng.random() < 0.15 else gateway.credential.secret
        headers = [
            (signing.CREDENTIAL_HEADER, gateway.credential.id.encode()),
            (signing.SIGNATURE_HEADER, signing.compute_signature(signing.derive_signing_key(secret), value)),
        ]
        with suppress(UnavailableError):
            for _ in range(2):
                partition = Partition(
                    "proposals", rng.randrange(await log.fetch_partition_count("proposals"))
                )
                async with aclosing(await log.open_writer()) as writer:
                    await writer.write_records({partition: [(call_id.encode(), value, headers)]})
                await asyncio.sleep(rng.random() ** 4 * 3)

    async def process_open_requests(self, tenant):
        """Send random verdicts for the tenant's open approval requests and unknown outcomes."""
        with suppress(UnavailableError):
            approver = await self._deployment.approver(None, tenant)
            requests = [*await approver.pending(), *await approver.outcomes()]
            await asyncio.gather(*(self._process_request(request) for request in requests))

    async def _process_request(self, request):
        rng, tenant = self._rng, request.tenant
        if request.kind == "approval":
            decision = "approve" if rng.random() < 0.85 else "reject"
        elif self._oracle.has_taken_effect(request.call):
            decision = "done"
        elif self._oracle.is_zombie_possible():
            return
        else:
            decision = "not_done"
        if rng.random() < 0.1:
            tenant = _get_other_tenant(tenant)
        names = [rng.choice(APPROVERS[tenant]) for _ in range(rng.randrange(3))]
        await asyncio.gather(*(self._send_verdict(request, tenant, name, decision) for name in names))

    async def _send_verdict(self, request, tenant, name, decision):
        approver = await self._deployment.approver(name, tenant)
        verdict = {
            "tenant": tenant,
            "approver": name,
            "decision": decision,
            "time": self._oracle.get_true_time(),
        }
        verdict |= {"call": request.call, "digest": request.digest, "arguments": request.effective_arguments}
        self.log.verdicts.append(verdict | {"resource": request.resource})
        try:
            if request.kind == "outcome":
                await approver.resolve(request, done=decision == "done")
            else:
                await (approver.approve if decision == "approve" else approver.reject)(request)
        except NotFoundError, UnavailableError:
            return
        except VerdictError:
            pass
        if tenant != request.tenant:
            self.log.isolation_violations.append(
                f"{name} of {tenant} found {request.tenant}'s request {request.id}"
            )


def _get_other_tenant(tenant):
    return next(name for name in APPROVERS if name != tenant)
