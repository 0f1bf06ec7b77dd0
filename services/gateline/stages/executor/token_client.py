"""Asks the oauth stage for each call's access token. Nothing is cached, so a disconnect is immediate."""

import asyncio
import logging
import secrets
from contextlib import aclosing, suppress

import orjson
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from gateline.core.call_envelope import ToolCall
from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.oauth_protocol import (
    TOKEN_REQUEST_TOPIC,
    TOKEN_RESPONSE_TOPIC,
    TokenAnswer,
    TokenRequest,
    compute_token_digest,
    decrypt_answer,
)
from gateline.stream import record_batch
from gateline.stream.log import Log, LogWriter, Partition
from gateline.tools.call import AccessToken
from gateline.tools.errors import AuthorizationRequired

logger = logging.getLogger("gateline.executor")

_RESEND_INTERVAL = 2.0
"""The oauth stage keeps waiting requests only in memory."""


class TokenClient:
    """It connects on first use. Its private key is never stored, so the answers on Kafka stay secret."""

    def __init__(self, log: Log, toolset: str) -> None:
        self._log, self._topic = log, TOKEN_REQUEST_TOPIC.format(toolset=toolset)
        self._private_key = X25519PrivateKey.generate()
        self._public_key = self._private_key.public_key().public_bytes_raw().hex()
        self._waiters: dict[bytes | None, asyncio.Future[TokenAnswer]] = {}
        self._unsent_lines: dict[int, bytearray] = {}
        """By partition."""
        self._has_unsent_lines, self._is_receiving = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def fetch_token(self, call: ToolCall, rejected_token: str | None) -> AccessToken:
        """It waits until it is cancelled. Raises `AuthorizationRequired` or `UnavailableError`."""
        self._tasks = self._tasks or [
            asyncio.create_task(loop()) for loop in (self._send_requests, self._receive_answers)
        ]
        digest = rejected_token and compute_token_digest(rejected_token)
        request = TokenRequest(secrets.token_hex(32), call.ref, call.tenant, self._public_key, digest)
        waiter = self._waiters[request.id.encode()] = asyncio.get_running_loop().create_future()
        try:
            await self._is_receiving.wait()
            while not waiter.done():
                record_batch.append_message(
                    self._unsent_lines.setdefault(call.partition, bytearray()), request
                )
                self._has_unsent_lines.set()
                await asyncio.wait([waiter], timeout=_RESEND_INTERVAL)
        finally:
            del self._waiters[request.id.encode()]
        if "error" in (answer := waiter.result()):
            raise UnavailableError(answer["error"])
        if "access_token" not in answer:
            raise AuthorizationRequired
        return AccessToken(answer["access_token"], answer["connection_id"])

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _send_requests(self) -> None:
        while True:
            try:
                async with aclosing(await self._log.open_writer()) as writer:
                    while await self._has_unsent_lines.wait():
                        await self._write_unsent_lines(writer)
            except GatelineError as error:
                logger.warning("writing %s failed; retrying: %s", self._topic, error)
                self._unsent_lines = {}
                await asyncio.sleep(1)

    async def _write_unsent_lines(self, writer: LogWriter) -> None:
        lines_by_partition, self._unsent_lines = self._unsent_lines, {}
        self._has_unsent_lines.clear()
        header = record_batch.BatchHeader(record_batch.BATCH_VERSION, 0)
        await writer.write_records(
            {
                Partition(self._topic, number): list(record_batch.pack_messages(lines, header))
                for number, lines in lines_by_partition.items()
            }
        )

    async def _receive_answers(self) -> None:
        partition = Partition(TOKEN_RESPONSE_TOPIC)
        while True:
            try:
                (end_offset,) = await self._log.fetch_end_offsets([partition])
                async with aclosing(await self._log.open_reader(partition, end_offset)) as reader:
                    self._is_receiving.set()
                    while True:
                        for record in await reader.poll_records(5):
                            self._deliver_answer(record.key, record.value)
            except GatelineError as error:
                logger.warning("reading %s failed; retrying: %s", partition.topic, error)
                await asyncio.sleep(1)

    def _deliver_answer(self, request_id: bytes | None, value: bytes | None) -> None:
        if (waiter := self._waiters.get(request_id)) and not waiter.done():
            with suppress(ValueError, LookupError, TypeError):
                answer = decrypt_answer(orjson.loads(value or b"")["answer"], self._private_key)
                if answer is not None:
                    waiter.set_result(answer)
