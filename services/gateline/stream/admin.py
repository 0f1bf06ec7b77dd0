"""The cluster operations that provisioning needs. Names here carry no deployment prefix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    config: Mapping[str, str]


@dataclass(frozen=True, order=True)
class Permission:
    resource: Literal["topic", "group", "transactional_id"]
    name: str
    """A literal name or, if it ends in `*`, a prefix."""
    operation: Literal[
        "read", "write", "describe", "delete", "create", "alter", "describe_configs", "alter_configs"
    ]


@dataclass(frozen=True)
class Principal:
    name: str
    permissions: frozenset[Permission]
    password: str | None = field(default=None, repr=False)
    """None leaves the existing login unchanged."""
    quota: int | None = None
    """The produce quota, in bytes per second."""


class ClusterAdmin(Protocol):
    """A method that changes the cluster returns one description per change, once every broker has it."""

    async def ensure_topics(self, topics: Sequence[TopicSpec], *, dry_run: bool = False) -> list[str]:
        """Create topics, add partitions and update topic configs. Never removes anything."""

    async def ensure_principals(self, principals: Sequence[Principal], *, dry_run: bool = False) -> list[str]:
        """Set each principal's ACLs to exactly its `permissions`, and set its login and quota.

        With external logins this and `remove_principals` do nothing.
        """

    async def remove_principals(self, names: Sequence[str]) -> list[str]: ...

    async def fetch_cleanup_delays(self) -> dict[str, int]:
        """Return, by broker setting, the longest delay in milliseconds before obsolete data is deleted.

        Raises `ConfigError` if a broker does not compact at all.
        """

    async def delete_topics(self, names: Sequence[str]) -> None:
        """Delete those of the topics that exist."""

    async def list_topics(self) -> list[str]: ...

    async def find_active_groups(self, groups: Sequence[str]) -> list[str]:
        """Return the subset of the consumer `groups` that have members."""

    async def aclose(self) -> None: ...
