"""The dataclasses with which a tool's author defines it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from gateline.core.caps import ACCOUNT_FIELDS, AccountField
from gateline.core.catalog import SideEffect
from gateline.tools.errors import ToolDefinitionError

ToolHandler = Callable[[dict[str, Any]], dict[str, Any]]

TIERS: Final = ("Low", "Medium", "High", "Critical")


def is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


@dataclass(frozen=True)
class ToolAnnotations:
    read_only: bool = False
    destructive: bool = False
    idempotent: bool = False
    stateful: bool = False
    security_tier: str = "Medium"

    def __post_init__(self) -> None:
        if self.security_tier not in TIERS:
            raise ToolDefinitionError(f"security tier {self.security_tier!r} is none of {', '.join(TIERS)}")


@dataclass(frozen=True)
class ToolRateLimit:
    """At most `max_calls` in any `window_seconds`, for the tenant or for each value of `by`."""

    max_calls: int
    window_seconds: float = 60.0
    by: AccountField | None = None

    def __post_init__(self) -> None:
        if type(self.max_calls) is not int or self.max_calls < 0:
            raise ToolDefinitionError(f"max_calls must be an integer >= 0, not {self.max_calls!r}")
        if not is_duration(self.window_seconds):
            raise ToolDefinitionError(f"window_seconds must be above 0, not {self.window_seconds!r}")
        if self.by not in (None, *ACCOUNT_FIELDS):
            raise ToolDefinitionError(f"by must be one of {', '.join(ACCOUNT_FIELDS)}, not {self.by!r}")


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    """Describes the output. It is not enforced."""
    annotations: ToolAnnotations
    handler: ToolHandler
    rate_limit: ToolRateLimit | None = None
    capability_manifest: dict[str, Any] | None = None
    """The options of `@tool` that no other field holds, with `security_tier` for `tier`."""

    def get_security_tier(self) -> str:
        """Returns the manifest's `security_tier` if it is valid, else a tier derived from `annotations`."""
        manifest_tier = (self.capability_manifest or {}).get("security_tier")
        if manifest_tier in TIERS:
            return str(manifest_tier)
        annotations = self.annotations
        if annotations.destructive:
            derived_tier = "Critical" if annotations.read_only else "High"
        else:
            derived_tier = "Low" if annotations.read_only else "Medium"
        if annotations.security_tier == ToolAnnotations.security_tier:
            return derived_tier
        return max(derived_tier, annotations.security_tier, key=TIERS.index)

    def get_side_effect(self) -> SideEffect:
        is_read_only = self.annotations.read_only and not self.annotations.destructive
        return SideEffect.READ if is_read_only else SideEffect.WRITE
