"""Tool metadata for the gates, which never import a tool's code."""

import hashlib
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Final, Literal, NotRequired, TypedDict

import orjson

from gateline.core.arguments import ArgumentResolver
from gateline.core.canonical_schema import canonicalize_schema
from gateline.core.caps import AccountField
from gateline.core.limits import MODES

CALLER: Final = "CALLER"
"""As an idempotency key: the caller supplies one with each call."""
RESOURCE_LOADER: Final = "resource_loader"
RESOURCE_PREFIX: Final = "resource."
RECONCILER: Final = "reconciler"


class SideEffect(StrEnum):
    READ = "READ"
    PROPOSE = "PROPOSE"
    WRITE = "WRITE"


SIDE_EFFECT_RANK: Final[dict[str, int]] = {effect: rank for rank, effect in enumerate(SideEffect)}


class Cost(TypedDict):
    """`constant`, an exact decimal, times each argument, `context.NAME` or `resource.FIELD` in `factors`."""

    constant: str
    factors: list[str]


class RateLimit(TypedDict):
    max_calls: int
    window_seconds: float
    by: NotRequired[AccountField]


class ImportedTool(TypedDict):
    """What an executor needs to call a tool of an upstream, and what was pinned beside its schemas."""

    protocol: str
    name: str
    """The upstream's name for the tool."""
    digest: str
    """Of the pinned definition."""
    binding: dict[str, Any]
    table: dict[str, Any]
    title: str | None
    hints: dict[str, Any]
    instructions: str


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    input_schema: dict[str, Any]
    capability: str
    side_effect: str
    key: list[str] | Literal["CALLER"] | None = None
    cost: dict[str, Cost] = field(default_factory=dict)
    tier: str = "Medium"
    annotations: dict[str, Any] = field(default_factory=dict)
    output_schema: dict[str, Any] = field(default_factory=dict)
    rate_limit: RateLimit | None = None
    timeout: float = 30.0
    toolset: str = ""
    legacy_digest: str | None = None
    """Set by `apply`: the `literal_digest` that the tool had before it was first reworded."""
    annotated_schema: dict[str, Any] | None = None
    """For a `@tool` function: `input_schema`, with its decimals and its default factories marked."""
    modes: list[str] | None = None
    """The modes that the tool declares, if it does."""
    labels: list[str] | None = None
    """Added to the session of each call that runs. They are not in `digest`, so they may change freely."""
    key_ttl_ms: int | None = None
    """How long after `done` an idempotency key may be used again. None for never."""
    max_delivery_delay_ms: int | None = None
    """How long after its start a call's request can still reach the system that the tool writes to."""
    functions: list[str] = field(default_factory=list)
    """The auxiliary functions that the tool declares, each by its option, such as `resource_loader`."""
    lock: dict[str, str] = field(default_factory=dict)
    """By lock name, the argument or the `resource.FIELD` that identifies the entity."""
    digest_excluded_fields: list[str] = field(default_factory=list)
    """Fields of the resource whose changes do not void an approval."""
    subject: str | None = None
    """The argument or the `resource.FIELD` that says whom a call is about. It is not in `digest`."""
    retention_ms: int | None = None
    """How long after a call ends its content is erased."""

    @cached_property
    def has_loader(self) -> bool:
        return RESOURCE_LOADER in self.functions

    @cached_property
    def has_field_lock(self) -> bool:
        return any(source.startswith(RESOURCE_PREFIX) for source in self.lock.values())

    @cached_property
    def has_field_cost(self) -> bool:
        return any(
            name.startswith(RESOURCE_PREFIX) for cost in self.cost.values() for name in cost["factors"]
        )

    @property
    def _resource_options(self) -> list[Any]:
        """Empty if they are unused, so that other tools keep their digests."""
        options = [self.has_loader, self.lock, self.digest_excluded_fields]
        return options if any(options) else []

    imported: ImportedTool | None = None

    @cached_property
    def digest(self) -> str:
        """A digest of every field that affects a decision. Descriptions and set order do not change it."""
        key = sorted({*self.key}) if isinstance(self.key, list) else self.key
        costs = {meter: {**cost, "factors": sorted(cost["factors"])} for meter, cost in self.cost.items()}
        schema = canonicalize_schema(self.annotated_schema or self.input_schema)
        bindings = [self.imported["binding"]] if self.imported and self.imported["binding"] else []
        return _compute_digest(
            [schema, self.capability, self.side_effect, key, costs, *bindings, *self._resource_options]
        )

    @cached_property
    def literal_digest(self) -> str:
        """The digest of the definition as written, which calls stored by the first release carry."""
        fields = [self.input_schema, self.capability, self.side_effect, self.key, self.cost]
        return _compute_digest([*fields, *self._resource_options])

    def matches_digest(self, recorded_digest: str | None) -> bool:
        """Whether a call that the gates checked against `recorded_digest` is valid under this definition."""
        if self.imported and self.imported["binding"]:  # The other two digests do not cover it.
            return recorded_digest == self.digest
        return recorded_digest in (self.digest, self.literal_digest, self.legacy_digest or self.digest)

    def supports_mode(self, mode: str) -> bool:
        """A WRITE that ignores the mode would act once in each, so it must declare `simulation`."""
        default_modes = ("paper",) if self.side_effect == SideEffect.WRITE else MODES
        return mode in MODES and mode in (self.modes or default_modes)

    @cached_property
    def resolver(self) -> ArgumentResolver:
        """`resolver.resolve_arguments(arguments).values` are a call's effective arguments."""
        schema = self.annotated_schema or self.input_schema
        return ArgumentResolver(schema, is_annotated=self.annotated_schema is not None)

    def to_offer(self) -> dict[str, Any]:
        """The fields that a harness receives for a tool that its grant may call."""
        field_names = ("name", "description", "input_schema", "output_schema", "capability", "side_effect")
        return {name: getattr(self, name) for name in (*field_names, "key", "tier", "annotations")}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Catalog:
    tools: list[ToolSpec]
    withheld: dict[str, str] = field(default_factory=dict)
    """Tools that cannot be offered, each with the cause for the operator."""
    unavailable_cause: str | None = None
    """Why the toolset's server could not list its tools. `apply` then keeps those already published."""
    warnings: list[str] = field(default_factory=list)


def _compute_digest(fields: list[Any]) -> str:
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
