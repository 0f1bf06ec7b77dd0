"""The oauth stage's state. Tokens are stored only as PASETO v4.local, bound to their entry's key."""

import hashlib
from typing import Any, Literal, NamedTuple, Self

import msgspec
import orjson

from gateline.core import tokens
from gateline.core.actor import Actor
from gateline.core.control import OAuthEntry
from gateline.core.oauth_protocol import ENCRYPTED_STATE_PREFIXES, split_ciphertext
from gateline.core.operator_events import (
    DisconnectionCause,
    UpstreamConnectedEvent,
    UpstreamDisconnectedEvent,
)
from gateline.core.secret_entries import TOKEN_SECRET_NAME
from gateline.stages.common.context import StageContext
from gateline.stages.oauth.client import OAuthClient, Tokens
from gateline.stream.state import ExpiringEntry
from gateline.stream.topology import load_topology

CONNECTION, CONSENT, REVOCATION_PREFIX = "connection", "consent", "revoking/"

_MAX_REFRESH_MARGIN_MS = 60_000
_ACTOR = Actor(credential="oauth")


class ConnectionKey(NamedTuple):
    tenant: str
    pseudonym: str
    toolset: str

    @classmethod
    def from_state_key(cls, state_key: str) -> Self:
        return cls(*state_key.split("/", 3)[1:])

    def format_key(self, kind: str) -> str:
        return "/".join((kind, *self))


class Authorization(msgspec.Struct):
    """What is encrypted in a `Connection` or a `PendingRevocation`."""

    client: OAuthClient
    tokens: Tokens


class Connection(msgspec.Struct, omit_defaults=True):
    """The state entry `connection/TENANT/PSEUDONYM/TOOLSET`."""

    id: str
    ciphertext: str
    settings_digest: str
    epoch: int
    """At the consent. A revocation of the person with at least this epoch ends the connection."""
    connected: int
    version: int = 0
    """The number of refreshes."""
    refresh_time: int | None = None
    expires: int | None = None
    """When the access token expires."""

    def is_expired(self, now: int) -> bool:
        return self.expires is not None and self.expires <= now

    def set_lifetime(self, issue_time: int, expires_in: float | None) -> None:
        self.refresh_time = self.expires = None
        if expires_in is not None:
            lifetime = round(expires_in * 1000)
            self.expires = issue_time + lifetime
            self.refresh_time = self.expires - min(_MAX_REFRESH_MARGIN_MS, lifetime // 2)


class PendingConsent(ExpiringEntry):
    """The state entry `consent/TENANT/PSEUDONYM/TOOLSET`. A later consent replaces it."""

    id: str
    """The digest of the OAuth `state`."""
    ciphertext: str
    settings_digest: str
    epoch: int


class PendingRevocation(msgspec.Struct):
    """The state entry `revoking/ID`. It names no person and no tenant, so it can outlive both."""

    ciphertext: str
    created: int
    due: int


type _EncryptedEntry = Connection | PendingConsent | PendingRevocation


class TokenStore:
    def __init__(self, context: StageContext) -> None:
        self._context, self._state = context, context.state

    def encrypt_value(self, state_key: str, value: msgspec.Struct | dict[str, Any]) -> str:
        """Return the name of the newest key's secret, a colon and the PASETO."""
        secret_name = self.get_newest_secret_name()
        paseto = tokens.encrypt_claims(
            msgspec.to_builtins(value), self._get_key(secret_name), state_key.encode()
        )
        return f"{secret_name}:{paseto}"

    def decrypt_value[T](self, state_key: str, ciphertext: str, value_type: type[T]) -> T | None:
        """Return None if `ciphertext` was written under a retired key or for another entry."""
        secret_name, paseto = split_ciphertext(ciphertext)
        if secret_name not in self._context.control.secrets:
            return None
        try:
            claims = tokens.decrypt_claims(paseto, self._get_key(secret_name), state_key.encode())
        except tokens.TokenError:
            return None
        return msgspec.convert(claims, value_type)

    def get_newest_secret_name(self) -> str:
        return next(reversed(self._context.control.secrets), TOKEN_SECRET_NAME)

    def reencrypt_entries(self) -> None:
        """Encrypt every entry with the newest key, so that the older keys can be retired."""
        entry_types: tuple[type[_EncryptedEntry], ...] = (Connection, PendingConsent, PendingRevocation)
        for prefix, entry_type in zip(ENCRYPTED_STATE_PREFIXES, entry_types, strict=True):
            for state_key in self._state.list_keys(prefix):
                entry = self._state.load_value(state_key, entry_type)
                assert entry is not None, "`state_key` comes from `list_keys`"
                if split_ciphertext(entry.ciphertext)[0] != self.get_newest_secret_name() and (
                    value := self.decrypt_value(state_key, entry.ciphertext, dict[str, Any])
                ):
                    entry.ciphertext = self.encrypt_value(state_key, value)
                    self._state.put_value(state_key, entry)

    def load_connection(self, key: ConnectionKey) -> tuple[Connection, Authorization] | None:
        """A connection that may no longer be used is removed here, so no caller can use it."""
        state_key = key.format_key(CONNECTION)
        if (connection := self._state.load_value(state_key, Connection)) is None:
            return None
        cause = self.find_removal_cause(key, connection)
        if cause or (authorization := self._decrypt_authorization(key, connection)) is None:
            self.remove_connection(key, cause or "reconfigured")
            return None
        if not authorization.tokens.refresh_token and connection.is_expired(self._context.now):
            self.remove_connection(key, "expired")
            return None
        return connection, authorization

    def find_removal_cause(
        self, key: ConnectionKey, entry: Connection | PendingConsent
    ) -> Literal["revoked", "tenant_deleted", "reconfigured"] | None:
        control = self._context.control
        if key.tenant in control.deleted_tenants:
            return "tenant_deleted"
        if entry.epoch <= control.revoked_people.get(f"{key.tenant}/{key.pseudonym}", -1):
            return "revoked"
        settings = control.deployment.get("oauth", {}).get(key.toolset)
        return (
            None
            if settings and compute_settings_digest(settings) == entry.settings_digest
            else "reconfigured"
        )

    def save_connection(
        self, key: ConnectionKey, connection: Connection, authorization: Authorization
    ) -> None:
        connection.ciphertext = self.encrypt_value(state_key := key.format_key(CONNECTION), authorization)
        self._state.put_value(state_key, connection)
        if not connection.version:
            self._journal_event(key, UpstreamConnectedEvent(on_behalf_of=key.pseudonym, toolset=key.toolset))

    def remove_connection(self, key: ConnectionKey, cause: DisconnectionCause) -> None:
        state_key = key.format_key(CONNECTION)
        if (connection := self._state.load_value(state_key, Connection)) is None:
            return
        self._state.delete_value(state_key)
        if authorization := self._decrypt_authorization(key, connection):
            self.schedule_revocation(authorization)
        event = UpstreamDisconnectedEvent(on_behalf_of=key.pseudonym, toolset=key.toolset, cause=cause)
        self._journal_event(key, event)

    def remove_invalid_entries(self) -> None:
        for kind, entry_type in ((CONSENT, PendingConsent), (CONNECTION, Connection)):
            for state_key in self._state.list_keys(f"{kind}/"):
                key, entry = (
                    ConnectionKey.from_state_key(state_key),
                    self._state.load_value(state_key, entry_type),
                )
                assert isinstance(entry, Connection | PendingConsent), "`state_key` comes from `list_keys`"
                if cause := self.find_removal_cause(key, entry):
                    if kind == CONNECTION:
                        self.remove_connection(key, cause)
                    else:
                        self._state.delete_value(state_key)

    def erase_person(self, tenant: str, pseudonym: str) -> None:
        for state_key in self._state.list_keys(f"{CONSENT}/{tenant}/{pseudonym}/"):
            self._state.delete_value(state_key)
        for state_key in self._state.list_keys(f"{CONNECTION}/{tenant}/{pseudonym}/"):
            self.remove_connection(ConnectionKey.from_state_key(state_key), "erased")

    def schedule_revocation(self, authorization: Authorization) -> None:
        if authorization.client.discovery.server.revocation_endpoint:
            digest = hashlib.sha256(msgspec.json.encode(authorization.tokens)).hexdigest()
            state_key, now = REVOCATION_PREFIX + digest[:32], self._context.now
            self._state.put_value(
                state_key, PendingRevocation(self.encrypt_value(state_key, authorization), now, now)
            )
            self._context.memo[REVOCATION_PREFIX] = True

    def _decrypt_authorization(self, key: ConnectionKey, connection: Connection) -> Authorization | None:
        """The client gets the current value of each setting that can change without a new consent."""
        authorization = self.decrypt_value(key.format_key(CONNECTION), connection.ciphertext, Authorization)
        entry = self._context.control.deployment.get("oauth", {}).get(key.toolset)
        if authorization and entry and compute_settings_digest(entry) == connection.settings_digest:
            client, settings = authorization.client, entry["settings"]
            client.client_secret_env = settings.get("client_secret_env")
            client.ca_certificates = entry.get("ca_certificates")
            server = client.discovery.server
            server.revocation_endpoint = settings.get("revocation_url", server.revocation_endpoint)
        return authorization

    def _journal_event(
        self, key: ConnectionKey, event: UpstreamConnectedEvent | UpstreamDisconnectedEvent
    ) -> None:
        context = self._context
        if key.tenant not in context.control.deleted_tenants:  # Its chain ends with the deletion.
            event.time, event.tenant, event.actor = context.now, key.tenant, _ACTOR
            journal, partition = load_topology().stages["audit"].input, context.processor_context.partition
            context.processor_context.send_message(journal, partition, event)

    def _get_key(self, secret_name: str) -> bytes:
        return bytes.fromhex(self._context.control.secrets[secret_name]["key"])


def compute_settings_digest(entry: OAuthEntry) -> str:
    """It covers what a person's consent was for. A new secret, certificate or console keeps connections."""
    settings = entry["settings"]
    values = [entry["resource"], sorted(settings.get("scopes", ()))]
    values += [str(settings.get(name)) for name in ("client_id", "issuer_url", "token_url")]
    return hashlib.sha256(orjson.dumps(values)).hexdigest()[:32]
