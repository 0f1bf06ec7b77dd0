"""JSON request and response bodies. A request body is rejected if parsing would change a value."""

from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError

from gateline.core.codes import Code
from gateline.core.errors import GatelineError
from gateline.core.strict_json import InexactJsonError, TooLargeJsonError, parse_json

DEFAULT_BODY_LIMIT = 64 * 2**10


class BodyTooLargeError(GatelineError):
    pass


class MediaTypeError(GatelineError):
    pass


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


def build_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(value), status, headers, "application/json")


def describe_request(model: type[StrictBody]) -> dict[str, Any]:
    """Returns the OpenAPI `requestBody` for a `model` that the route parses with `read_body`.

    A body parameter would make FastAPI read the whole body before the caller is authenticated.
    """
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body[Model: StrictBody](
    request: Request, model: type[Model], limit: int = DEFAULT_BODY_LIMIT
) -> Model:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise MediaTypeError("send the body with `Content-Type: application/json`")
    body, content_length = bytearray(), int(request.headers.get("content-length", 0))
    if content_length <= limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
    if max(content_length, len(body)) > limit:
        size = f"{content_length:,}" if content_length > limit else f"at least {len(body):,}"
        raise BodyTooLargeError(f"{Code.TOO_LARGE}: the request body is {size} bytes; the limit is {limit:,}")
    try:
        return model.model_validate(parse_json(bytes(body)))
    except ValidationError as error:
        raise GatelineError(format_validation_errors(error.errors(include_input=False))) from None
    except TooLargeJsonError as error:
        raise BodyTooLargeError(str(error)) from None
    except InexactJsonError as error:
        raise GatelineError(f"the body cannot be read as written: {error}") from None
    except ValueError as error:
        raise GatelineError(f"the body is not JSON in UTF-8: {error}") from None


def format_validation_errors(errors: Any) -> str:
    """Formats pydantic errors with field names but without values, since a value may be a grant token."""
    return "; ".join(
        f"{ascii('.'.join(map(str, p['loc'])) or 'body')[1:-1][:80]}: {p['msg']}" for p in errors[:5]
    )
