"""The readiness check of an MCP server that has one grant."""

import asyncio
from collections.abc import Callable

from gateline.client.gateway import Gateway
from gateline.client.session import DIRECTORY_PARTITION
from gateline.core import times
from gateline.core.errors import CredentialError, UnavailableError
from gateline.core.tokens import read_unverified_claims


async def wait_for_pipeline(
    connect: Callable[[], Gateway], read_grant: Callable[[], str], on_error: Callable[[str], None]
) -> None:
    """Return once the gates answer a request for the grant's tools."""
    while True:
        try:
            async with connect() as gateway:
                await gateway.tools(read_grant())
            return
        except UnavailableError as error:
            on_error(str(error))
        await asyncio.sleep(1)


async def check_readiness(gateway: Gateway, read_grant: Callable[[], str]) -> None:
    """Raise a `GatelineError` unless Kafka accepts the credential and the grant has not expired.

    It sends no proposal, so a probe leaves no record, and a revoked grant goes unnoticed.
    """
    await gateway.log.fetch_end_offsets([DIRECTORY_PARTITION])
    try:
        expiry_time = times.from_text(read_unverified_claims(read_grant())["exp"])
    except LookupError, TypeError, ValueError:
        raise CredentialError("the grant is not a valid token") from None
    if expiry_time <= gateway.log.get_time_ms():
        raise CredentialError(f"the grant expired at {times.to_text(expiry_time)}")
