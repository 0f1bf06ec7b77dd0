"""The author of an operator's action."""

from typing import NotRequired, TypedDict


class Actor(TypedDict):
    credential: str
    """The name of the credential that made the change."""
    user: NotRequired[str]
    """For the administrator: `GATELINE_ACTOR`, or else the operating system's user. It is not verified."""


def format_actor(actor: Actor) -> str:
    return f"{actor['user']} ({actor['credential']})" if "user" in actor else actor["credential"]
