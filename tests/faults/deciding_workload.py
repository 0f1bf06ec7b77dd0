"""Calls that need a role or a confirmation, under grants that expire or are closed while they are parked."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, field

from gateline import ConfirmationError, NotFoundError, UnavailableError, VerdictError
from tests.faults.workload import ALL_TOOLS, APPROVERS, IssuedGrantInfo

_TENANT, _AGENT, _PERSON = "acme", "shop-bot", "dana"
_DECISIONS = (
    {"confirmation": True},
    {"role": "finance"},
    {"role": "finance", "approvers": 2},
    {"confirmation": True, "role": "finance"},
)
_TIMEOUT = 6


@dataclass
class RoleVersion:
    """Times are milliseconds without clock skew."""

    holders: list
    requested_at: float
    committed_at: float = math.inf
    """Stays infinite if the operator did not learn whether the change committed."""


@dataclass
class DecidingLog:
    answers: list = field(default_factory=list)
    """Every confirmation and refusal that was sent, accepted or not."""
    role_versions: list = field(default_factory=list)
    parked_deadlines: dict = field(default_factory=dict)
    """By token: the time, in milliseconds, at which the grant's `approval_ttl` ends."""


class DecidingWorkload:
    def __init__(self, deployment, workload, rng):
        self._deployment, self._rng, self._workload_log = deployment, rng, workload.log
        self._log = workload.log.deciding = DecidingLog()
        self._order_count = 0

    async def initialize_tenant(self):
        await self.change_roles()
        self._foreign_tokens = [
            await self._issue_grant(agent, person, 86_400, 1)
            for agent, person in ((_AGENT, "erin"), ("other-bot", _PERSON))
        ]

    async def change_roles(self):
        holders = self._rng.sample(APPROVERS[_TENANT], self._rng.choice([1, 2, 2]))
        self._log.role_versions.append(version := RoleVersion(holders, self._deployment.get_true_time()))
        with suppress(UnavailableError):
            await self._deployment.operator.update_tenant(_TENANT, roles={"finance": holders})
            version.committed_at = self._deployment.get_true_time()

    async def submit_order(self):
        rng = self._rng
        self._order_count += 1
        arguments = {"order": f"decided-{self._order_count}", "amount": rng.randrange(1, 10)}
        context = {"region": "eu", "decision": {"effect": "REQUIRE_APPROVAL", **rng.choice(_DECISIONS)}}
        with suppress(UnavailableError):
            approval_ttl, gateway = rng.uniform(1, 8), await self._deployment.gateway(_TENANT)
            token = await self._issue_grant(_AGENT, _PERSON, rng.choice([2, 86_400]), approval_ttl)
            result = await gateway.call(
                "send_payment", arguments, grant=token, context=context, timeout=_TIMEOUT
            )
            if rng.random() < 0.4:
                await self._deployment.operator.close_grant(token, tenant=_TENANT)
                deadline = self._deployment.get_true_time() + approval_ttl * 1000
                self._log.parked_deadlines[token] = min(self._log.parked_deadlines[token], deadline)
            for _ in range(4):
                await asyncio.sleep(rng.uniform(0, 2))
                result = await gateway.wait(result.id, timeout=0)
                if result.confirmation:
                    await self._send_answer(result, token)
                elif result.status == "APPROVAL_REQUIRED":
                    await self._send_approval(result)

    async def _issue_grant(self, agent, person, ttl, approval_ttl):
        options = {"ceiling": "WRITE", "budget": {"usd": 350}, "ttl": ttl, "approval_ttl": approval_ttl}
        token = await self._deployment.operator.issue_grant(
            _TENANT, agent, ALL_TOOLS, on_behalf_of=person, **options
        )
        expires_at = self._deployment.get_true_time() + ttl * 1000
        self._workload_log.grants[token] = IssuedGrantInfo(
            _TENANT, agent, person, ALL_TOOLS, "WRITE", 350, expires_at, session=None
        )
        self._log.parked_deadlines[token] = expires_at + approval_ttl * 1000
        return token

    async def _send_answer(self, parked, token):
        rng, gateway = self._rng, await self._deployment.gateway(_TENANT)
        answer = {
            "grant": rng.choice(self._foreign_tokens) if rng.random() < 0.3 else token,
            "digest": "0" * 64 if rng.random() < 0.15 else parked.confirmation.digest,
            "accept": rng.random() < 0.85,
        }
        self._log.answers.append(answer | {"call": parked.id, "time": self._deployment.get_true_time()})
        with suppress(ConfirmationError, NotFoundError, UnavailableError):
            await gateway.confirm_call(parked, timeout=_TIMEOUT, **answer)

    async def _send_approval(self, parked):
        name = self._rng.choice(APPROVERS[_TENANT])
        approver = await self._deployment.approver(name, _TENANT)
        with suppress(VerdictError, UnavailableError):
            request = await approver.show(parked.approval_id)
            self._workload_log.verdicts.append(
                {"tenant": _TENANT, "approver": name, "decision": "approve", "call": request.call}
                | {"digest": request.digest, "arguments": request.effective_arguments}
                | {"time": self._deployment.get_true_time()}
            )
            await approver.approve(request)
