"""Carries out one issuer's requests."""

from msgspec.structs import replace

from gateline.core import ids, signing, times
from gateline.core.access_rules import list_profiles
from gateline.core.actor import Actor
from gateline.core.codes import Refusal
from gateline.core.errors import ConfigError, GrantScopeError
from gateline.core.grant_issuance import join_session, sign_grant
from gateline.core.grant_narrowing import GrantTerms, delegate_claims, narrow_profile
from gateline.core.grants import (
    GrantClaims,
    GrantTokenClaims,
    check_grant_active,
    check_grant_generation,
    get_final_expiry,
    is_person_revoked,
    read_grant,
)
from gateline.core.issuer_protocol import (
    CloseRequest,
    ConnectionRequest,
    DelegateRequest,
    IssuerAnswer,
    IssueRequest,
    IssuerRequest,
    ListSessionsRequest,
    PersonRequest,
    ResetSessionRequest,
    RevokeRequest,
    SignInRequest,
)
from gateline.core.messages import LabelUpdate
from gateline.core.names import check_name
from gateline.core.oauth_protocol import ConnectionCommand
from gateline.core.operator_events import (
    GrantClosedEvent,
    GrantRevokedEvent,
    OperatorEvent,
    SessionResetEvent,
)
from gateline.core.pseudonyms import compute_pseudonym, serialize_name
from gateline.core.secret_entries import IssuerSecret
from gateline.core.sessions import check_session_name, compute_session_expiry, compute_session_id
from gateline.core.tenant_scopes import covers_tenant
from gateline.stages.common.context import StageContext
from gateline.stages.issuer import revocations, sign_in_sessions
from gateline.stages.issuer.sign_in_sessions import SignInSession
from gateline.stream.clock import MAX_SKEW
from gateline.stream.topology import load_topology

_MAX_RENEWAL_INTERVAL_MS = 30 * 60_000
"""This stage sees only a session's grants, so a session is idle for up to this much longer than it knows."""


class RequestHandler:
    """Every check comes before the first effect, so a request that raises `ConfigError` changes nothing."""

    def __init__(self, credential_id: str, issuer: IssuerSecret, epoch: int, context: StageContext) -> None:
        self._issuer, self._epoch, self._context, self._control = issuer, epoch, context, context.control
        self._actor = Actor(credential=f"issuer {credential_id}")
        self._state = context.processor_context.state
        self.revoked_tenant: str | None = None
        """Set if the request has ended a grant, and so perhaps parked calls."""

    def handle_request(self, request: IssuerRequest, request_id: bytes) -> IssuerAnswer | None:
        """Return None if the oauth stage will answer."""
        if isinstance(request, PersonRequest) != ("sign_in" in self._issuer):
            raise GrantScopeError(
                "a sign-in credential is for signed-in people only, and no other is for them"
            )
        if isinstance(request, PersonRequest):
            self._check_person(request.person)
        if isinstance(request, ConnectionRequest):
            self._forward_request(request, request_id)
            return None
        match request:
            case SignInRequest():
                return self._issue_sign_in_grant(request)
            case ListSessionsRequest():
                sessions = self._load_sessions(request.person).values()
                return IssuerAnswer(sessions=[*map(sign_in_sessions.summarize_session, sessions)])
            case ResetSessionRequest():
                return self._reset_session(request)
            case IssueRequest():
                return self._issue_grant(request)
            case DelegateRequest():
                return self._delegate_grant(request)
            case RevokeRequest():
                return self._end_grant(request.grant, "revoked_grants", GrantRevokedEvent)
            case CloseRequest():
                return self._end_grant(request.grant, "closed_grants", GrantClosedEvent)

    def _forward_request(self, request: ConnectionRequest, request_id: bytes) -> None:
        response_key = signing.derive_response_key(bytes.fromhex(self._issuer["key"]))
        command = ConnectionCommand(
            tenant := self._issuer["tenant"],
            replace(request, person=self._get_pseudonym(request.person)),
            self._epoch,
            request_id.decode(),
            signing.derive_request_key(response_key, request_id).hex(),
        )
        self._context.send_message("oauth", self._get_partition(tenant), command)

    def _issue_grant(self, request: IssueRequest) -> IssuerAnswer:
        tenant, names = request.tenant, self._issuer["profiles"]
        if request.profile is None and len(names) > 1:
            raise ConfigError(f"`profile` is required: this issuer has {', '.join(names)}")
        self._check_scope(tenant, name := names[0] if request.profile is None else request.profile)
        if (profile := self._control.deployment["profiles"].get(name)) is None:
            raise ConfigError(f"the profile {name!r} has been removed from the deployment")
        claims = narrow_profile(
            tenant,
            request.terms,
            request.on_behalf_of,
            profile,
            f"the profile {name!r}",
            now=self._context.now,
            epoch=self._epoch,
        )
        if request.session is None:
            return self._sign_grant(claims, name)
        update = join_session(claims, request.session, bytes.fromhex(self._control.secrets[tenant]["key"]))
        answer = self._sign_grant(claims, name)
        self._context.send_message("idempotency", self._get_partition(tenant), update, is_background=True)
        return answer

    def _issue_sign_in_grant(self, request: SignInRequest) -> IssuerAnswer:
        tenant, now, deployment = self._issuer["tenant"], self._context.now, self._control.deployment
        if request.profile not in list_profiles(deployment.get("access", ()), tenant):
            raise GrantScopeError(
                f"no applied row of [[identity.access]] gives the profile {request.profile!r:.80} in {tenant}"
            )
        profile, terms = deployment["profiles"][request.profile], GrantTerms(request.agent)
        person = request.person
        claims = narrow_profile(tenant, terms, person, profile, "the profile", now=now, epoch=self._epoch)
        expires = times.from_text(claims["exp"])
        ttl = max(expires - now, 1)
        claims["signed_in"], claims["period"] = True, (now - now % ttl, now - now % ttl + ttl)
        # At most half of `ttl`, so that a call that is parked has at least the other half.
        renewal_time = min(claims["period"][1], now + min(ttl // 2, _MAX_RENEWAL_INTERVAL_MS))

        secret, pseudonym = bytes.fromhex(self._control.secrets[tenant]["key"]), self._get_pseudonym(person)
        name = check_session_name(request.session)
        key = sign_in_sessions.format_session_key(tenant, pseudonym, name, secret)
        if (session := self._state.load_unexpired(key, SignInSession, now)) is None:
            sign_in_sessions.check_session_limit(tenant, pseudonym, self._state, now)
            session_id = compute_session_id(secret, person, f"\0{claims['jti']}")
            session = SignInSession(0, session_id, name, now, now, {})
        claims["session"], claims["session_id"] = name, session.id
        answer = self._sign_grant(claims, request.profile)
        grants = {grant_id: entry for grant_id, entry in session.grants.items() if entry[0] > now - MAX_SKEW}
        grants[claims["jti"]] = renewal_time, expires + claims.get("approval_ttl", 0)
        until = max(session.until, renewal_time + sign_in_sessions.IDLE_TIMEOUT_MS)
        self._state.put_expiring(key, replace(session, until=until, renewed=now, grants=grants))
        update = LabelUpdate(tenant, session.id, compute_session_expiry(expires, is_named=True), [])
        self._context.send_message("idempotency", self._get_partition(tenant), update, is_background=True)
        return answer | {"renew_after": renewal_time - now}

    def _reset_session(self, request: ResetSessionRequest) -> IssuerAnswer:
        """Closing the session's grants makes every server ask for a new one, which starts a new session."""
        tenant = self._issuer["tenant"]
        for key, session in self._load_sessions(request.person).items():
            if session.id == request.session_id:
                self._state.delete_value(key)
                name_key, content = serialize_name(ids.generate_id(self._context.now), request.person)
                self._store_name(tenant, name_key, content)
                pseudonym = self._get_pseudonym(request.person)
                self._journal_event(
                    tenant,
                    SessionResetEvent(on_behalf_of=pseudonym, name_payload=name_key, session=session.id),
                )
                for grant_id, (_, expiry) in session.grants.items():
                    self._publish_ending(tenant, grant_id, expiry, "closed_grants", GrantClosedEvent)
        return IssuerAnswer()

    def _load_sessions(self, person: str) -> dict[str, SignInSession]:
        return sign_in_sessions.load_sessions(
            self._issuer["tenant"], self._get_pseudonym(person), self._state, self._context.now
        )

    def _get_pseudonym(self, person: str) -> str:
        return compute_pseudonym(self._control.pseudonym_keys[self._issuer["tenant"]], person)

    def _store_name(self, tenant: str, key: str, content: bytes) -> None:
        self._context.processor_context.publish_tenant_record(f"payloads.{tenant}", key.encode(), content)

    def _check_person(self, person: str) -> None:
        if is_person_revoked(
            self._issuer["tenant"],
            self._get_pseudonym(check_name("person", person)),
            self._epoch,
            self._control,
        ):
            raise GrantScopeError(
                f"{person} is revoked: an operator can lift that with `gateline grant reinstate`"
            )

    def _delegate_grant(self, request: DelegateRequest) -> IssuerAnswer:
        parent, profile = self._read_own_grant(request.grant)
        try:
            check_grant_generation(parent, self._control)
            check_grant_active(parent, self._control, self._context.get_latest_time(parent["id"]))
        except Refusal as refusal:
            raise GrantScopeError(f"the parent grant is refused with {refusal.code}") from None
        claims = delegate_claims(parent, request.terms, now=self._context.now, epoch=self._epoch)
        return self._sign_grant(claims, profile)

    def _end_grant(
        self, token: str, kind: str, event_type: type[GrantRevokedEvent | GrantClosedEvent]
    ) -> IssuerAnswer:
        grant, _ = self._read_own_grant(token)
        self._publish_ending(grant["tenant"], grant["id"], get_final_expiry(grant), kind, event_type)
        return IssuerAnswer(id=grant["id"])

    def _publish_ending(
        self,
        tenant: str,
        grant_id: str,
        final_expiry: int,
        kind: str,
        event_type: type[GrantRevokedEvent | GrantClosedEvent],
    ) -> None:
        memo_key = kind, name = kind, f"{tenant}/{grant_id}"
        is_repeated = name in getattr(self._control, kind) or memo_key in self._context.memo
        if not is_repeated and self._context.now < final_expiry:
            self._context.memo[memo_key], self.revoked_tenant = True, tenant
            revocations.publish_entry(
                f"{kind}/{name}", final_expiry, self._context.now, self._context.processor_context
            )
            self._journal_event(tenant, event_type(grant=grant_id))

    def _read_own_grant(self, token: str) -> tuple[GrantClaims, str]:
        """Return the claims and profile of a grant that this issuer could have issued."""
        try:
            grant = read_grant(token, self._control.grant_keys)
        except Refusal:
            raise ConfigError(
                "`grant` is not a grant's token, or the key that signed it is retired"
            ) from None
        if "profile" not in grant:
            raise GrantScopeError("an operator issued that grant, so only an operator can change it")
        self._check_scope(grant["tenant"], grant["profile"])
        return grant, grant["profile"]

    def _check_scope(self, tenant: str, profile: str) -> None:
        scope, profiles = self._issuer["tenant"], self._issuer["profiles"]
        if not covers_tenant(scope, tenant):
            raise GrantScopeError(f"this issuer's credential covers {scope!r}, not {tenant!r:.80}")
        if profile not in profiles:
            raise GrantScopeError(f"this issuer's profiles are {', '.join(profiles)}, not {profile!r:.80}")
        if tenant not in self._control.tenants:
            raise ConfigError(f"there is no tenant {tenant!r:.80}")

    def _sign_grant(self, claims: GrantTokenClaims, profile: str) -> IssuerAnswer:
        claims["profile"] = profile
        token, event, name_content = sign_grant(claims, self._issuer["grant_key"], self._control)
        if name_content:
            self._store_name(claims["tenant"], f"{event.name_payload}", name_content)
        self._journal_event(claims["tenant"], event)
        return IssuerAnswer(id=claims["jti"], token=token)

    def _journal_event(self, tenant: str, event: OperatorEvent) -> None:
        self._context.processor_context.send_message(
            load_topology().stages["audit"].input,
            self._get_partition(tenant),
            replace(event, time=self._context.now, tenant=tenant, actor=self._actor),
        )

    def _get_partition(self, tenant: str) -> int:
        return self._control.tenants[tenant]["partition"]
