"""Detects a broker's Kafka release from its highest supported metadata version, the only indicator."""

from io import BytesIO
from typing import Any, override

from aiokafka.protocol.abstract import AbstractType
from aiokafka.protocol.api import Request, RequestHeader_v2, RequestStruct, Response, ResponseHeader_v0
from aiokafka.protocol.types import CompactArray, CompactString, Int16, Int32, Schema, UnsignedVarInt32

COMMIT_LOSS_RELEASES = {30: "4.3", 33: "4.4"}
"""Releases, by metadata version, that skip the commit of a partition without a leader (KAFKA-20734)."""


class _TaggedFields(AbstractType[dict[int, bytes]]):  # type: ignore[misc]
    """The tagged fields that end a struct, each as undecoded bytes. Gateline sends none."""

    @classmethod
    @override
    def encode(cls, fields: dict[int, bytes]) -> bytes:
        return b"\0"

    @classmethod
    @override
    def decode(cls, buffer: BytesIO) -> dict[int, bytes]:
        read_integer = UnsignedVarInt32.decode
        return {read_integer(buffer): buffer.read(read_integer(buffer)) for _ in range(read_integer(buffer))}


_COMPACT_STRING = CompactString("utf-8")
_SUPPORTED_FEATURES_TAG = 0
_FEATURES = CompactArray(
    ("name", _COMPACT_STRING), ("oldest", Int16), ("newest", Int16), ("tags", _TaggedFields)
)


class _ApiVersionsResponse(Response):  # type: ignore[misc]
    API_KEY = 18
    API_VERSION = 3
    SCHEMA = Schema(
        ("error_code", Int16),
        ("apis", CompactArray(("key", Int16), ("oldest", Int16), ("newest", Int16), ("tags", _TaggedFields))),
        ("throttle_time_ms", Int32),
        ("tags", _TaggedFields),
    )

    @property
    def metadata_version(self) -> int | None:
        if _SUPPORTED_FEATURES_TAG not in self.tags:
            return None
        features = _FEATURES.decode(BytesIO(self.tags[_SUPPORTED_FEATURES_TAG]))
        return next((max_version for name, _, max_version, _ in features if name == "metadata.version"), None)


class _ApiVersionsRequestStruct(RequestStruct):  # type: ignore[misc]
    API_KEY = 18
    API_VERSION = 3
    RESPONSE_TYPE = _ApiVersionsResponse
    SCHEMA = Schema(("software", _COMPACT_STRING), ("version", _COMPACT_STRING), ("tags", _TaggedFields))

    @override
    def build_request_header(self, correlation_id: int, client_id: str) -> Any:
        return RequestHeader_v2(self, correlation_id=correlation_id, client_id=client_id)

    @override
    def parse_response_header(self, read_buffer: BytesIO) -> Any:
        """ApiVersions responses always use header version 0, so that any client can parse them."""
        return ResponseHeader_v0.decode(read_buffer)


class FeaturesRequest(Request[_ApiVersionsRequestStruct]):  # type: ignore[misc]
    """ApiVersions version 3, which neither client library implements."""

    API_KEY = 18

    @override
    def build(self, fields: type[_ApiVersionsRequestStruct]) -> _ApiVersionsRequestStruct:
        return fields("gateline", "1", {})
