"""Console sessions that single sign-on starts. Each uses one of the tenant's sign-in credentials."""

import time
from typing import Annotated, override

from fastapi import Depends, HTTPException, Request

from gateline.core.errors import CredentialError, GrantScopeError
from gateline.core.people import SIGN_IN_NAME
from gateline.integrations.account.single_sign_on import START_PATH
from gateline.integrations.console.identity import User
from gateline.integrations.console.sessions import SessionManager

MAX_GROUPS_AGE_SECONDS = 15 * 60
"""After this time, an approver or auditor returns to the provider, which may have changed their groups."""
RENEWAL_HEADER = "x-gateline-renewal"
"""In a 401, the address at which the page renews its session, relative to the console's URL."""


class ConsoleSessionManager(SessionManager):
    """For approvers and auditors. It also serves the sessions that sign-in links start."""

    @override
    async def authenticate_user(self, request: Request) -> User:
        user = await super().authenticate_user(request)
        if user.caller.credential.name == SIGN_IN_NAME:
            try:
                await request.app.state.sign_in.check_not_revoked(user.caller.tenant, user.identity.name)
            except GrantScopeError as error:
                raise CredentialError(str(error)) from None
            _check_groups_age(user)
            request.scope["signed_in_approver"] = user.identity.name, user.identity.roles
        return user


class AccountSessionManager(ConsoleSessionManager):
    """For a person's own page. Its sessions are valid on no other page, and no other session is on it."""

    credential_roles = ("issuer",)

    @override
    async def authenticate_user(self, request: Request) -> User:
        user = await super().authenticate_user(request)
        if user.caller.credential.name != SIGN_IN_NAME:  # An application's issuer could name anybody.
            raise CredentialError("you are not signed in")
        return user


def _check_groups_age(user: User) -> None:
    """A person's own page depends on no group, so its session is exempt."""
    role = user.caller.credential.role
    if role != "issuer" and time.time() - user.identity.verified_at > MAX_GROUPS_AGE_SECONDS:
        address = f"{START_PATH.lstrip('/')}?tenant={user.caller.tenant}&role={role}"
        raise HTTPException(401, "your groups must be checked again: sign in", {RENEWAL_HEADER: address})


async def _authenticate_account(request: Request) -> User:
    sessions: AccountSessionManager = request.app.state.account_sessions
    sessions.check_origin(request)
    return await sessions.authenticate_user(request)


AccountUser = Annotated[User, Depends(_authenticate_account)]
"""A person who signed in with the provider: `identity.name` in the tenant `caller.tenant`."""
