"""The claims with which the audit stage signs a chain's head."""

from typing import Literal, TypedDict

from gateline.core.field_types import NonNegativeInt, Sha256, Tenant


class HeadClaims(TypedDict):
    """The claims of the token in a chain record's `gateline-head` header."""

    aud: Literal["gateline.head"]
    tenant: Tenant
    seq: NonNegativeInt
    hash: Sha256
    iat: str
    """RFC 3339."""
