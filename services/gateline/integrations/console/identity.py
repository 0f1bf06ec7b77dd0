"""Who is signed in. Each sign-in method produces an `Identity`, and the pages' routes see only `User`."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from gateline.integrations.http.callers import Caller


@dataclass(frozen=True)
class Identity:
    """What a sign-in method has established. It is stored in the session's token."""

    credential_id: str
    """The credential that the server uses for this person. It determines the tenant and the permissions."""
    name: str
    """The person's name, as verdicts record it."""
    roles: tuple[str, ...] = ()
    """Approver roles that the sign-in method asserts."""
    display_name: str | None = None
    """What to show to the person, if not `name`."""
    verified_at: float = 0
    """When the identity provider vouched for the person's groups, in seconds since the epoch."""


@dataclass(frozen=True)
class User:
    identity: Identity
    caller: Caller

    @property
    def is_approver(self) -> bool:
        return self.caller.credential.role == "approver"


async def _authenticate_user(request: Request) -> User:
    user: User = await request.app.state.sessions.authenticate_user(request)
    return user


SignedInUser = Annotated[User, Depends(_authenticate_user)]
