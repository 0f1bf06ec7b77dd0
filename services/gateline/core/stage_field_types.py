"""The types of `field_types.py` for records that only stages write.

Their constraints appear in `schemas/`, but msgspec does not check them, so decoding costs nothing extra.
"""

from typing import Annotated, Any, get_args

from msgspec import Meta

from gateline.core import field_types


def _describe_constraints(checked_type: Any) -> Meta:
    meta = get_args(checked_type.__value__)[1]
    keywords = {"pattern": meta.pattern, "minimum": meta.ge, "description": meta.description}
    return Meta(extra_json_schema={name: value for name, value in keywords.items() if value is not None})


type Id = Annotated[str, _describe_constraints(field_types.Id)]
type Ref = Annotated[str, _describe_constraints(field_types.Ref)]
type Sha256 = Annotated[str, _describe_constraints(field_types.Sha256)]
type KeyedDigest = Annotated[str, _describe_constraints(field_types.KeyedDigest)]
type NonNegativeInt = Annotated[int, _describe_constraints(field_types.NonNegativeInt)]
type Time = Annotated[int, _describe_constraints(field_types.Time)]
type Tenant = Annotated[str, _describe_constraints(field_types.Tenant)]
type IdentityName = Annotated[str, _describe_constraints(field_types.IdentityName)]
type Pseudonym = Annotated[str, _describe_constraints(field_types.Pseudonym)]
type Person = Annotated[str, _describe_constraints(field_types.Person)]
type DecimalText = Annotated[str, _describe_constraints(field_types.DecimalText)]
type KeyId = Annotated[str, _describe_constraints(field_types.KeyId)]
type Token = Annotated[str, Meta(extra_json_schema={"pattern": r"^v4\.public\."})]
type TraceParent = Annotated[
    str, Meta(extra_json_schema={"pattern": "^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$"})
]
type TraceId = Annotated[str, Meta(extra_json_schema={"pattern": "^[0-9a-f]{32}$"})]
type SpanId = Annotated[str, Meta(extra_json_schema={"pattern": "^[0-9a-f]{16}$"})]
type EffectName = Annotated[str, Meta(extra_json_schema={"enum": ["ALLOW", "DENY", "REQUIRE_APPROVAL"]})]
