"""Authenticates issuers' requests, and commits each answer with the request's journal event."""

from collections.abc import Iterable

import msgspec
import orjson

from gateline.core import signing, tokens
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.control import REVOCATIONS_TOPIC
from gateline.core.errors import ConfigError, GrantScopeError
from gateline.core.issuer_protocol import (
    RESPONSE_TOPIC,
    IssuerAnswer,
    IssuerRequest,
    IssuerResponse,
    check_request_size,
)
from gateline.core.messages import Recheck
from gateline.core.secret_entries import ISSUER_SECRET_PREFIX, IssuerSecret
from gateline.stages.common.authentication import authenticate_record
from gateline.stages.common.context import StageContext
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.issuer import revocations
from gateline.stages.issuer.requests import RequestHandler
from gateline.stream.clock import is_epoch_recent
from gateline.stream.log import Log, Record
from gateline.stream.processor import Processor, ProcessorContext

_CLEANUP_INTERVAL_MS = 60_000
_MAX_KEY_BYTES = 64
_MAX_ERROR_LENGTH = 1000

_decoder: msgspec.json.Decoder[IssuerRequest] = msgspec.json.Decoder(IssuerRequest)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: IssuerStage(resources.log)


class IssuerStage(Processor[Record]):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log, self._cleanup_time = log, 0
        self._epoch_times: tuple[int, int] | None = None
        """The stage's time and the monotonic time of the last record that advanced the epoch."""

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._epoch_times, self._cleanup_time = None, 0
        self.next_wakeup_time = 0 if revocations.has_entries(context) else None

    def decode_message(self, content: Record, context: ProcessorContext) -> Record:
        return content

    async def process_batch(self, messages: Iterable[Record], processor_context: ProcessorContext) -> None:
        context, epoch, revoked_tenants = StageContext(processor_context), None, set()
        for record in messages:
            if signer := authenticate_record(record, processor_context, ISSUER_SECRET_PREFIX):
                epoch = epoch or self._advance_epoch(processor_context)
                handler = RequestHandler(*signer, epoch, context)
                if (answer := _answer_request(record, handler)) is not None:
                    _publish_answer(record, signer[1], answer, processor_context)
                revoked_tenants.add(handler.revoked_tenant)
        for tenant in sorted(filter(None, revoked_tenants)):
            context.send_message("approval", context.control.tenants[tenant]["partition"], Recheck(tenant))
        if not 0 < self._cleanup_time - context.now <= _CLEANUP_INTERVAL_MS:
            # Both clocks must agree, since deleting an entry early would revive its grant.
            now = min(context.now, self._log.get_time_ms())
            has_more = revocations.delete_expired_entries(now, processor_context)
            self._cleanup_time = context.now + (0 if has_more else _CLEANUP_INTERVAL_MS)
            self.next_wakeup_time = self._cleanup_time if revocations.has_entries(processor_context) else None
        elif any(revoked_tenants):
            self.next_wakeup_time = self._cleanup_time

    def refuse_failed_message(self, message: Record, context: ProcessorContext) -> bool:
        if signer := authenticate_record(message, context, ISSUER_SECRET_PREFIX):
            answer = IssuerAnswer(error="the issuer stage failed on this request: see `gateline status`")
            _publish_answer(message, signer[1], answer, context)
        return True

    def _advance_epoch(self, context: ProcessorContext) -> int:
        """Return the epoch for new grants. As the operator's, it must exceed that of any clock correction."""
        current_times = context.now, self._log.get_monotonic_ms()
        if is_epoch_recent(self._epoch_times, current_times):
            return context.control.epoch
        context.publish_shared_record(REVOCATIONS_TOPIC, b"epoch", None)
        self._epoch_times = current_times
        return context.control.epoch + 1


def _answer_request(record: Record, handler: RequestHandler) -> IssuerAnswer | None:
    value = record.value or b""
    try:
        check_request_size(value)
        return handler.handle_request(_decoder.decode(value), (record.key or b"")[:_MAX_KEY_BYTES])
    except GrantScopeError as error:
        return IssuerAnswer(error=str(error)[:_MAX_ERROR_LENGTH], is_out_of_scope=True)
    except (ConfigError, msgspec.DecodeError, UnicodeDecodeError) as error:
        return IssuerAnswer(error=str(error)[:_MAX_ERROR_LENGTH])


def _publish_answer(
    request: Record, issuer: IssuerSecret, answer: IssuerAnswer, context: ProcessorContext
) -> None:
    key = signing.derive_response_key(bytes.fromhex(issuer["key"]))
    value = orjson.dumps(IssuerResponse(v=FORMAT_VERSION, answer=tokens.encrypt_claims(answer, key)))
    context.publish_shared_record(RESPONSE_TOPIC, (request.key or b"")[:_MAX_KEY_BYTES], value)
    context.output_bytes += len(value)
