"""Simulates retries from other sessions, which the random workload rarely makes with the same owner."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from gateline.core.errors import UnavailableError
from gateline.stages.idempotency import sessions
from tests.faults.planted import PlantedBug
from tests.faults.simulator import simulation
from tests.faults.workload import Workload

BUGS = {
    "a retry does not label its session": PlantedBug(
        7, sessions, "add_retry_labels", "apply_update(update, context)", "pass", first_seed=17
    ),
    "labels miss the sessions that joined the call": PlantedBug(
        7, sessions, "apply_update", "(entry.joined_sessions or {})", "{}", first_seed=4
    ),
    "only a session's first labels are stored": PlantedBug(
        7, sessions, "_update_session", "session != stored", "until > stored.until"
    ),
}


class SessionRetryWorkload(Workload):
    """Repeats each payment under a new grant of its owner, and then makes that grant's session be decided."""

    async def _call_with_retries(self, tenant, tool, arguments, options):
        calls = [super()._call_with_retries(tenant, tool, arguments, options)]
        if tool == "send_payment" and (grant := self.log.grants.get(options["grant"])):
            calls.append(self._retry_in_new_session(tenant, grant, arguments, options))
        await asyncio.gather(*calls)

    async def _retry_in_new_session(self, tenant, grant, arguments, options):
        grant_options = {"ceiling": grant.ceiling, "budget": {"usd": grant.budget}, "ttl": 86_400}
        with suppress(UnavailableError):
            token = await self._deployment.operator.issue_grant(
                grant.tenant,
                grant.agent,
                grant.capabilities,
                on_behalf_of=grant.on_behalf_of,
                **grant_options,
            )
            expires_at = self._oracle.get_true_time() + 86_400_000
            self.log.grants[token] = replace(grant, session=None, expires_at=expires_at, revoked_at=None)
            await asyncio.sleep(self._rng.choice([0, 0, 2]))
            options = options | {"grant": token}
            await self._call_tool(tenant, "send_payment", arguments, **options)
            await self._call_tool(tenant, "send_payment", {"order": token[-20:], "amount": 100}, **options)


@pytest.fixture(autouse=True)
def use_session_retries(monkeypatch):
    monkeypatch.setattr(simulation, "Workload", SessionRetryWorkload)


@pytest.mark.parametrize("seed", range(4))
def test_the_promises_hold(seed):
    assert simulation.simulate_seed(seed).violations == []


@pytest.mark.long
@pytest.mark.parametrize("name", BUGS)
def test_the_checker_catches_a_planted_bug(name):
    bug = BUGS[name]
    with bug.patch_function():
        assert any(
            "without the labels" in violation.message
            for seed in range(bug.first_seed, bug.first_seed + 100)
            for violation in simulation.simulate_seed(seed).violations
        )
