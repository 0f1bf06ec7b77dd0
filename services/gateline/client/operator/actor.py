"""Identifies who runs an operator's action."""

import getpass
import os
from contextvars import ContextVar

from gateline.client.credentials import Credential
from gateline.core.actor import Actor
from gateline.core.errors import ConfigError

ACTOR_VARIABLE = "GATELINE_ACTOR"
_MAX_USER_LENGTH = 200


delegating_actor: ContextVar[Actor | None] = ContextVar("delegating_actor", default=None)
"""The authenticated person for whom the current task acts."""


def identify_actor(credential: Credential) -> Actor:
    """The administrator's credential is shared, so its name alone would identify nobody."""
    if actor := delegating_actor.get():
        return actor
    if credential.role != "operator":
        return Actor(credential=credential.name)
    user = os.environ.get(ACTOR_VARIABLE, "").strip()
    if len(user) > _MAX_USER_LENGTH or not user.isprintable():
        raise ConfigError(
            f"{ACTOR_VARIABLE} is {user[:_MAX_USER_LENGTH]!r}; expected at most {_MAX_USER_LENGTH}"
            " printable characters"
        )
    return Actor(credential=credential.name, user=user or _get_system_user())


def _get_system_user() -> str:
    try:
        return getpass.getuser().encode(errors="replace").decode()[:_MAX_USER_LENGTH]
    except OSError:  # A container can run with a uid that has no passwd entry.
        return f"uid {os.getuid()}"
