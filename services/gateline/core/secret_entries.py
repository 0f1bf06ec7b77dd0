"""The records on `secrets.STAGE`. Each has the key `secrets/NAME`, and a null value removes the entry."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from gateline.core.field_types import TenantScope
from gateline.core.oncall_protocol import OnCallSecret

ISSUER_SECRET_PREFIX = "issuer/"
TOKEN_SECRET_NAME = "tokens"

type _HexKey = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class HarnessSecret(TypedDict):
    """On `secrets.grant`, by credential id: the key that verifies a harness's signature."""

    tenant: TenantScope
    key: _HexKey


class DigestSecret(TypedDict):
    """On `secrets.schema`, by tenant: the key of its idempotency digests."""

    key: _HexKey


class HeadSecret(TypedDict):
    """On `secrets.audit`, under `head`: the key that signs chain heads."""

    key: Annotated[str, Meta(pattern=r"^k4\.secret\.")]


class TokenSecret(TypedDict):
    """On `secrets.oauth`, under `tokens` or `tokens-ID`. The newest key encrypts people's upstream tokens."""

    key: _HexKey


class IssuerSecret(TypedDict):
    """On `secrets.issuer`, under `issuer/` and the credential's id."""

    tenant: TenantScope
    profiles: list[str]
    key: _HexKey
    """Verifies the issuer's signature."""
    grant_key: Annotated[str, Meta(pattern=r"^k4\.secret\.")]
    """Signs the issuer's grants. The issuer itself never has it."""
    sign_in: NotRequired[Literal[True]]
    """The credential is a server's, for signed-in people. The access rows take the place of `profiles`."""


SecretEntry = OnCallSecret | HarnessSecret | IssuerSecret | DigestSecret | HeadSecret | TokenSecret
