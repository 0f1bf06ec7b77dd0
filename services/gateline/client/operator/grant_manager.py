"""The operator's actions on grants."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from gateline.client.operator.access import ensure_pseudonym_key
from gateline.client.operator.change import ControlChange
from gateline.client.operator.digest_secrets import DigestSecretCache
from gateline.client.operator.grants import (
    GrantInfo,
    get_person,
    is_grant_recorded,
    list_active_grants,
    list_person_names,
)
from gateline.client.operator.journal_search import has_issued_grant
from gateline.client.operator.keys import KeyManager
from gateline.client.operator.meter_names import check_meter_names, get_charged_meters
from gateline.client.operator.oauth import recheck_connections
from gateline.client.operator.tenants import require_tenant
from gateline.core import ids, tokens
from gateline.core.codes import Refusal
from gateline.core.control import BLOCKED_EPOCH, Control
from gateline.core.errors import ConfigError, GrantScopeError, NotFoundError
from gateline.core.grant_issuance import Amount, Duration, build_grant_claims, join_session, sign_grant
from gateline.core.grant_narrowing import GrantTerms, delegate_claims
from gateline.core.grants import GrantTokenClaims, check_grant_active, check_grant_generation, read_grant
from gateline.core.names import check_name, is_name
from gateline.core.operator_events import (
    AgentRevokedEvent,
    GrantClosedEvent,
    GrantRevokedEvent,
    PersonEvent,
    PersonReinstatedEvent,
    PersonRevokedEvent,
)
from gateline.core.pseudonyms import compute_pseudonym, serialize_name
from gateline.core.roles import is_person_blocked


class GrantManager(KeyManager):
    @cached_property
    def _digest_secrets(self) -> DigestSecretCache:
        return DigestSecretCache(self.log)

    async def issue_grant(
        self,
        tenant: str,
        agent: str,
        capabilities: Iterable[str] = (),
        *,
        profile: str | None = None,
        ceiling: str | None = None,
        budget: Mapping[str, Amount] | None = None,
        ttl: Duration | None = None,
        on_behalf_of: str | None = None,
        approval_ttl: Duration | None = None,
        session: str | None = None,
    ) -> str:
        """Issue a grant and return its token. `ceiling` defaults to READ, and `ttl` to one hour.

        Grants with the same `session` and `on_behalf_of` share their labels. Otherwise each has its own.
        """
        secret = b""
        if session is not None:
            await self.read_control()  # For its error if the cluster is not set up.
            secret = await self._digest_secrets.fetch_secret(tenant)

        def populate_change(change: ControlChange) -> str:
            require_tenant(change, tenant)
            profiles = change.control.deployment["profiles"]
            if profile is not None and profile not in profiles:
                raise ConfigError(
                    f"there is no profile {profile!r}. Applied: {', '.join(profiles) or 'none'}"
                )
            grant_arguments = tenant, agent, on_behalf_of, capabilities, ceiling, budget or {}, ttl
            claims = build_grant_claims(
                *grant_arguments,
                profiles.get(profile or "", {}),
                now=change.now,
                epoch=self._get_epoch(),
                approval_ttl=approval_ttl,
            )
            # Only `calls` is unlimited when a budget omits it. Misspelling any other meter causes refusals.
            if "calls" not in claims["budget"]:
                check_meter_names("budget", claims["budget"].keys() - get_charged_meters(change), {"calls"})
            if session is not None:
                change.send_to_stage("idempotency", tenant, join_session(claims, session, secret))
            return self._sign_grant(claims, change)

        await self._advance_epoch()
        return await self.commit_change(populate_change)

    async def delegate_grant(
        self,
        token: str,
        agent: str,
        *,
        capabilities: Iterable[str] | None = None,
        ceiling: str | None = None,
        budget: Mapping[str, Amount] | None = None,
        ttl: Duration | None = None,
        approval_ttl: Duration | None = None,
    ) -> str:
        """Return a token for the sub-agent `agent`. It spends the budget of `token` too, and ends with it.

        Raises `GrantScopeError` if the arguments ask for more than `token` has.
        """
        terms = GrantTerms.from_arguments(agent, capabilities, ceiling, budget, ttl, approval_ttl)

        def populate_change(change: ControlChange) -> str:
            try:
                parent = read_grant(token, change.control.grant_keys)
                check_grant_generation(parent, change.control)
                check_grant_active(parent, change.control, change.now)
            except Refusal as refusal:
                raise GrantScopeError(f"the parent grant is refused with {refusal.code}") from None
            return self._sign_grant(
                delegate_claims(parent, terms, now=change.now, epoch=self._get_epoch()), change
            )

        await self._advance_epoch()
        return await self.commit_change(populate_change)

    def _sign_grant(self, claims: GrantTokenClaims, change: ControlChange) -> str:
        key = self._resolve_grant_key(change.control)
        if tokens.compute_key_id(tokens.derive_public_key(key)) not in change.control.grant_keys:
            raise ConfigError("this operator's grant key is not active: run `gateline keys rotate`")
        token, event, name_content = sign_grant(claims, key, change.control)
        if name_content:
            change.store_payload(claims["tenant"], claims["jti"], name_content)
        change.journal_event([claims["tenant"]], event)
        return token

    async def list_grants(
        self, tenant: str, *, agent: str | None = None, on_behalf_of: str | None = None
    ) -> list[GrantInfo]:
        """Return the tenant's active grants, oldest first. It reads the tenant's whole journal."""
        control = await self.read_control()
        require_tenant(self._begin_change(), tenant)
        return await list_active_grants(self.log, control, tenant, agent=agent, person=on_behalf_of)

    async def revoke_grant(self, token_or_id: str, *, tenant: str) -> str:
        """Revoke a grant and return its id. Every later proposal with that grant is refused.

        Raises `NotFoundError` if the tenant's audit log has no such grant.
        """

        def put_revocation(change: ControlChange, grant_id: str) -> None:
            change.put_entry("revoked_grants", f"{tenant}/{grant_id}", True, force=True)
            change.journal_event([tenant], GrantRevokedEvent(grant=grant_id))

        return await self._end_grant(token_or_id, tenant, put_revocation, "revoked")

    async def close_grant(self, token_or_id: str, *, tenant: str) -> str:
        """Make a grant expire now, and return its id. Its parked calls stay open for its `approval_ttl`.

        Raises `NotFoundError` if the tenant's audit log has no such grant.
        """

        def put_closing_time(change: ControlChange, grant_id: str) -> None:
            # A repetition keeps the first time, so that it cannot extend the parked calls.
            closed_at = change.get_entry("closed_grants", name := f"{tenant}/{grant_id}")
            change.put_entry(
                "closed_grants", name, change.now if closed_at is None else closed_at, force=True
            )
            if closed_at is None:
                change.journal_event([tenant], GrantClosedEvent(grant=grant_id))

        return await self._end_grant(token_or_id, tenant, put_closing_time, "closed")

    async def _end_grant(
        self, token_or_id: str, tenant: str, put_entry: Callable[[ControlChange, str], None], action: str
    ) -> str:
        def populate_change(change: ControlChange) -> str:
            require_tenant(change, tenant)
            grant_id = (
                token_or_id if ids.is_id(token_or_id) else _extract_grant_id(token_or_id, tenant, change)
            )
            put_entry(change, grant_id)
            return grant_id

        # Commit before searching, so that a slow or failed search cannot delay the change.
        grant_id = await self.commit_change(populate_change)
        if grant_id == token_or_id:
            partition = self._tables.control.tenants[tenant]["partition"]
            if not await is_grant_recorded(self.log, partition, tenant, grant_id):
                raise NotFoundError(
                    f"tenant {tenant!r} has no record of a grant {grant_id}: check the id and the tenant."
                    f" The id was {action} nevertheless"
                )
        return grant_id

    async def revoke_agent(self, agent: str, *, tenant: str) -> None:
        """Revoke every grant issued to the agent so far. Later ones are valid.

        Raises `NotFoundError` if the tenant's audit log has no grant for `agent`.
        """

        def put_revocation(change: ControlChange) -> None:
            change.put_entry("revoked_agents", f"{tenant}/{check_name('agent', agent)}", self._get_epoch())

        def populate_change(change: ControlChange) -> None:
            require_tenant(change, tenant)
            put_revocation(change)
            change.journal_event([tenant], AgentRevokedEvent(agent=agent))

        # Exclusive, so that a slower operator cannot overwrite the epoch with a lower one.
        # As in `revoke_grant`, the revocation does not wait for the search.
        await self.read_control()
        await self._commit_exclusive_change(populate_change)
        # A grant that was issued during that commit can have a higher epoch, yet precede it in the chain.
        await self._commit_exclusive_change(put_revocation)
        partition = self._tables.control.tenants[tenant]["partition"]
        if not await has_issued_grant(self.log, partition, tenant, lambda event: event.get("agent") == agent):
            raise NotFoundError(
                f"no grant was ever issued to agent {agent!r} of tenant {tenant!r}, so none was revoked:"
                " check the name, which is case-sensitive, and the tenant"
            )

    async def revoke_person(self, person: str, *, tenant: str) -> None:
        """Revoke every grant on behalf of `person`, and refuse new ones until `reinstate_person`.

        Raises `NotFoundError`, having blocked the name, if no grant was ever issued on its behalf.
        """

        def populate_change(change: ControlChange) -> int:
            partition = require_tenant(change, tenant)["partition"]
            for name in names:
                if change.put_entry("revoked_people", _get_person_key(change, tenant, name), BLOCKED_EPOCH):
                    _journal_person_event(change, tenant, name, PersonRevokedEvent)
                    recheck_connections(change, [tenant])
            return partition

        names = _list_valid_names(person, await self.read_control())
        partition = await self._commit_exclusive_change(populate_change)
        control = await self.read_control()
        pseudonyms = {get_person(control, tenant, name) for name in names}
        if not await has_issued_grant(
            self.log,
            partition,
            tenant,
            lambda event: get_person(control, tenant, event.get("on_behalf_of")) in pseudonyms,
        ):
            raise NotFoundError(
                f"no grant was ever issued on behalf of {person!r} in tenant {tenant!r}: check the name and"
                " the tenant. The name is blocked nevertheless, until `gateline grant reinstate`"
            )

    async def reinstate_person(self, person: str, *, tenant: str) -> None:
        """Allow new grants on behalf of a revoked person. Their earlier grants stay revoked."""

        def populate_change(change: ControlChange) -> None:
            require_tenant(change, tenant)
            names = _list_valid_names(person, change.control)
            if not (names := [name for name in names if is_person_blocked(tenant, name, change.control)]):
                raise NotFoundError(f"{person!r} is not revoked in tenant {tenant!r}")
            for name in names:
                change.put_entry("revoked_people", _get_person_key(change, tenant, name), self._get_epoch())
                _journal_person_event(change, tenant, name, PersonReinstatedEvent)

        await self.read_control()
        await self._commit_exclusive_change(populate_change)


def _list_valid_names(person: str, control: Control) -> list[str]:
    """Raises `ConfigError` if `person` is neither a valid name nor a provider's id."""
    names = [name for name in list_person_names(person, control) if is_name("person", name)]
    return names or [check_name("person", person)]


def _get_person_key(change: ControlChange, tenant: str, person: str) -> str:
    return f"{tenant}/{compute_pseudonym(ensure_pseudonym_key(change, tenant), check_name('person', person))}"


def _journal_person_event(
    change: ControlChange, tenant: str, person: str, event_type: type[PersonEvent]
) -> None:
    key, content = serialize_name(owner_id := ids.generate_id(change.now), person)
    change.store_payload(tenant, owner_id, content)
    pseudonym = compute_pseudonym(ensure_pseudonym_key(change, tenant), person)
    change.journal_event([tenant], event_type(on_behalf_of=pseudonym, name_payload=key))


def _extract_grant_id(token: str, tenant: str, change: ControlChange) -> str:
    try:
        grant = read_grant(token, change.control.grant_keys)
        if grant["tenant"] == tenant:
            return grant["id"]
    except Refusal:
        pass
    raise NotFoundError(f"that is neither a grant of tenant {tenant!r} nor a grant's id")
