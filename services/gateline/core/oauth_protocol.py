"""What the oauth stage exchanges with other stages and with executors."""

import base64
import hashlib
from typing import Annotated, NotRequired, TypedDict

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec import Meta

from gateline.core.call_envelope import Message, ToolCall
from gateline.core.control import Control
from gateline.core.field_types import FormatVersion
from gateline.core.grants import get_pseudonym
from gateline.core.issuer_protocol import ConnectionRequest
from gateline.core.pseudonyms import PSEUDONYM_PREFIX
from gateline.core.secret_entries import TOKEN_SECRET_NAME
from gateline.core.stage_field_types import NonNegativeInt, Ref, Sha256, Tenant, Time

TOKEN_REQUEST_TOPIC = "token-requests.{toolset}"
TOKEN_RESPONSE_TOPIC = "access-tokens"
CONSENT_CALLBACK_PATH = "/account/oauth/{toolset}/callback"
"""Each toolset has its own, so that one authorization server cannot answer for another."""
ENCRYPTED_STATE_PREFIXES = ("connection/", "consent/", "revoking/")
"""The entries of the oauth stage's state that have a `ciphertext`."""

_HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_HPKE_INFO = b"gateline access token"

type _HexKey = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class TokenPermit(Message, tag="token_permit"):
    """To oauth: a call of this signed-in person was sent to the executor of `toolset`."""

    ref: Ref
    tenant: Tenant
    toolset: str
    pseudonym: str
    until: Time


class TokenRequest(Message, tag="token_request"):
    """From an executor, which repeats it until it is answered."""

    id: _HexKey
    ref: Ref
    tenant: Tenant
    public_key: _HexKey
    """An X25519 key, to which the answer is encrypted."""
    rejected_digest: Sha256 | None = None
    """The digest of an access token to which the upstream has answered 401."""


class ConnectionCommand(Message, tag="connection_command"):
    """To oauth: a request that the issuer stage has authenticated. Its `person` is the pseudonym."""

    tenant: Tenant
    request: ConnectionRequest
    epoch: NonNegativeInt
    response_id: str
    response_key: _HexKey
    """Encrypts this one answer."""


class ConnectionErasure(Message, tag="connection_erasure"):
    """To oauth: delete and revoke the tokens of a person who is erased."""

    tenant: Tenant
    pseudonym: str


class TokenAnswer(TypedDict):
    """Empty if the person must give consent."""

    access_token: NotRequired[str]
    connection_id: NotRequired[str]
    """It differs for each person, and changes with each consent."""
    error: NotRequired[str]


class TokenResponse(TypedDict):
    """A record on `access-tokens`. Its key is the request's `id`."""

    v: FormatVersion
    answer: str
    """A `TokenAnswer`, in base64, encrypted by HPKE with X25519, HKDF-SHA-256 and ChaCha20-Poly1305."""


def encrypt_answer(answer: TokenAnswer, public_key: str) -> str:
    """Raises `ValueError` if `public_key` is not a usable key."""
    key = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return base64.b64encode(_HPKE_SUITE.encrypt(orjson.dumps(answer), key, _HPKE_INFO)).decode()


def decrypt_answer(ciphertext: str, private_key: X25519PrivateKey) -> TokenAnswer | None:
    """Return None if `ciphertext` is for another key."""
    try:
        answer: TokenAnswer = orjson.loads(
            _HPKE_SUITE.decrypt(base64.b64decode(ciphertext), private_key, _HPKE_INFO)
        )
    except InvalidTag, ValueError:
        return None
    return answer


def compute_token_digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def split_ciphertext(ciphertext: str) -> tuple[str, str]:
    """Return the name of the secret that encrypts a state entry, and the PASETO."""
    secret_name, _, paseto = ciphertext.rpartition(":")
    return secret_name or TOKEN_SECRET_NAME, paseto


def describe_consent_link(call: ToolCall, control: Control) -> str | None:
    """Return the detail of an `upstream_authorization_required` refusal. The link holds no secret."""
    toolset = tool.toolset if (tool := control.tools.get(call.tool)) else ""
    entry, pseudonym = control.deployment.get("oauth", {}).get(toolset), get_pseudonym(call.claims, control)
    if entry is None or pseudonym is None:
        return None
    fragment = f"connect={call.tenant}:{toolset}:{pseudonym.removeprefix(PSEUDONYM_PREFIX)}"
    return f"To connect {toolset}, open {entry['console_url']}/account#{fragment}"
