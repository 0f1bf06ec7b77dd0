"""Constrained types that the fields of several messages share."""

from typing import Annotated, Literal

from msgspec import Meta

from gateline.core.ids import ID_PATTERN
from gateline.core.names import get_name_pattern
from gateline.core.pseudonyms import PSEUDONYM_PATTERN

type FormatVersion = Literal[1]
type Id = Annotated[str, Meta(pattern=f"^{ID_PATTERN}$", description="A UUIDv7.")]
type Ref = Annotated[
    str,
    Meta(
        pattern=r"^([0-9]+\.)?[0-9]+-[0-9]+$",
        description="PARTITION-OFFSET of the proposal, after GENERATION and a dot in a restored deployment.",
    ),
]
type Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
type KeyedDigest = Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
type NonNegativeInt = Annotated[int, Meta(ge=0)]
type Time = Annotated[int, Meta(ge=0, description="Milliseconds since the epoch.")]
type TimeText = Annotated[str, Meta(max_length=40, description="RFC 3339.")]
type Tenant = Annotated[str, Meta(pattern=get_name_pattern("tenant"))]
type TenantScope = Annotated[
    str,
    Meta(
        pattern=get_name_pattern("tenant").removesuffix("$") + r"\*?$",
        description="A tenant, or a prefix of tenants followed by `*`.",
    ),
]
type IdentityName = Annotated[str, Meta(pattern=get_name_pattern("agent"))]
type Pseudonym = Annotated[str, Meta(pattern=f"^{PSEUDONYM_PATTERN.pattern}$")]
type Person = Annotated[
    str,
    Meta(
        pattern=f"^{PSEUDONYM_PATTERN.pattern}$|{get_name_pattern('person')}",
        description="A pseudonym, or the name itself in the records of 0.1.0.",
    ),
]
type PayloadKey = Annotated[str, Meta(pattern=f"^{ID_PATTERN}/[0-9a-f]{{64}}$")]
type DecimalText = Annotated[str, Meta(pattern=r"^[0-9]+(\.[0-9]+)?$")]
type KeyId = Annotated[str, Meta(pattern=r"^k4\.pid\.")]
type PublicKey = Annotated[str, Meta(pattern=r"^k4\.public\.")]
