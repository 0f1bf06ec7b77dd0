"""The sessions of signed-in people. A session starts again under a new id when it is idle or reset."""

from gateline.core import signing
from gateline.core.errors import GrantScopeError
from gateline.core.issuer_protocol import SessionSummary
from gateline.stream.state import ExpiringEntry, StateStore

IDLE_TIMEOUT_MS = 8 * 3_600_000
MAX_SESSIONS = 500
"""For one person in one tenant. Further ones are refused, since evicting a session would drop its labels."""


class SignInSession(ExpiringEntry):
    id: str
    name: str
    started: int
    renewed: int
    """When its latest grant was issued."""
    grants: dict[str, tuple[int, int]]
    """By id, the renewal time and final expiry of each grant that a server may still use for a new call."""


def format_session_key(tenant: str, pseudonym: str, name: str, secret: bytes) -> str:
    """`name` is user content of up to 256 characters, so the key has its digest."""
    return _format_prefix(tenant, pseudonym) + signing.compute_signature(secret, name.encode())[:32].decode()


def load_sessions(tenant: str, pseudonym: str, state: StateStore, now: int) -> dict[str, SignInSession]:
    """Return the person's sessions by state key."""
    keys = state.list_keys(_format_prefix(tenant, pseudonym))
    return {key: session for key in keys if (session := state.load_unexpired(key, SignInSession, now))}


def check_session_limit(tenant: str, pseudonym: str, state: StateStore, now: int) -> None:
    """Raises `GrantScopeError` if the person may not start another session."""
    key_count = len(state.list_keys(_format_prefix(tenant, pseudonym), MAX_SESSIONS))
    # The keys include expired sessions that have not been deleted yet.
    if key_count == MAX_SESSIONS and len(load_sessions(tenant, pseudonym, state, now)) >= MAX_SESSIONS:
        raise GrantScopeError(
            f"you have {MAX_SESSIONS} sessions, which is the limit: continue one, reset one on the console's"
            " /account page, or wait until one has been idle for 8 hours"
        )


def summarize_session(session: SignInSession) -> SessionSummary:
    return SessionSummary(id=session.id, name=session.name, started=session.started, renewed=session.renewed)


def _format_prefix(tenant: str, pseudonym: str) -> str:
    return f"sign-in/{tenant}/{pseudonym}/"
