"""Anchors: signed chain heads that are stored where the operator cannot modify them."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from gateline.config.files import read_text
from gateline.core import tokens
from gateline.core.chain import ChainHead
from gateline.core.contracts import FORMAT_VERSION, find_violation
from gateline.core.errors import ConfigError
from gateline.core.field_types import FormatVersion, Sha256
from gateline.core.head_claims import HeadClaims
from gateline.core.tokens import TokenError

_MAX_FILE_MIB = 256
_NON_WHITESPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Anchor:
    """A chain's signed head, stored where the operator cannot modify it."""

    v: FormatVersion = field(default=FORMAT_VERSION, kw_only=True, repr=False)
    tenant: str
    seq: Annotated[int, msgspec.Meta(ge=1)]
    hash: Sha256
    time: str
    """When the head was signed, in RFC 3339."""
    key: Annotated[str, msgspec.Meta(pattern=r"^k4\.public\.")]
    """The public key that verifies `token`, as a PASERK."""
    token: Annotated[str, msgspec.Meta(pattern=r"^v4\.public\.")]
    """The signed head. The other members repeat its claims."""

    @classmethod
    def from_token(cls, token: str, keys: Iterable[str]) -> Self:
        """Raises `TokenError` unless `token` is a chain head signed by one of `keys`."""
        signer = tokens.read_signer_id(token)
        key = next((key for key in keys if tokens.compute_key_id(key) == signer), None)
        if key is None:
            raise TokenError(
                "the head is signed by an unknown key; if it was rotated, get the new one from the operator"
            )
        try:
            claims = msgspec.convert(tokens.verify_token(token, key), HeadClaims)
        except msgspec.ValidationError:
            raise TokenError("the token is not a chain's head") from None
        return cls(claims["tenant"], claims["seq"], claims["hash"], claims["iat"], key, token)

    @property
    def head(self) -> ChainHead:
        return ChainHead(self.seq, self.hash)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


AnchorSource = Anchor | Path | str
"""An anchor, a file of one or more anchors, or a directory of such files."""


def read_anchors(sources: AnchorSource | Iterable[AnchorSource]) -> list[Anchor]:
    anchors = []
    for source in [sources] if isinstance(sources, AnchorSource) else sources:
        if isinstance(source, Anchor):
            anchors.append(source)
            continue
        path = Path(source)
        files = sorted(path.glob("[!.]*.json*")) if path.is_dir() else [path]
        file_anchors = [
            _parse_anchor(document, file) for file in files for document in _iterate_json_values(file)
        ]
        if not file_anchors:
            raise ConfigError(f"{path} holds no anchor: make one with `gateline audit anchor`")
        anchors += file_anchors
    return anchors


def _iterate_json_values(file: Path) -> Iterator[Any]:
    text, position = read_text(file, max_size_mib=_MAX_FILE_MIB), 0
    try:
        while start := _NON_WHITESPACE.search(text, position):
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            yield value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not an anchor, since it is not JSON: {error}") from None


def _parse_anchor(document: Any, file: Path) -> Anchor:
    if problem := find_violation("anchor", document):
        raise ConfigError(f"{file} is not an anchor: {problem}")
    try:
        anchor = Anchor.from_token(document["token"], [document["key"]])
    except TokenError:
        raise ConfigError(f"an anchor in {file} has been changed: its signature is invalid") from None
    if anchor.to_json() != document:
        raise ConfigError(f"an anchor in {file} has been changed: it differs from what was signed")
    return anchor
