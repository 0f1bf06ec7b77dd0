"""The only holder of people's upstream tokens. An executor gets an access token for its own calls."""

from collections.abc import Iterable

import msgspec

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.core.grants import get_pseudonym
from gateline.core.issuer_protocol import IssuerAnswer
from gateline.core.messages import Recheck
from gateline.core.oauth_protocol import (
    ConnectionCommand,
    ConnectionErasure,
    TokenPermit,
    TokenRequest,
    describe_consent_link,
)
from gateline.stages.common.context import StageContext, check_route
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.oauth import consent
from gateline.stages.oauth.access_tokens import AccessTokenService
from gateline.stages.oauth.operations import OperationRunner
from gateline.stages.oauth.revocations import start_due_revocations
from gateline.stages.oauth.store import CONNECTION, REVOCATION_PREFIX, ConnectionKey, TokenStore
from gateline.stream.processor import Processor, ProcessorContext

_SWEEP_INTERVAL_MS = 60_000

type _TrustedMessage = CallEnvelope | TokenPermit | ConnectionCommand | ConnectionErasure | Recheck
type OAuthMessage = _TrustedMessage | TokenRequest

_trusted_decoder: msgspec.json.Decoder[_TrustedMessage] = msgspec.json.Decoder(_TrustedMessage)
_request_decoder = msgspec.json.Decoder(TokenRequest)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: OAuthStage()


class OAuthStage(Processor[OAuthMessage]):
    def __init__(self) -> None:
        super().__init__()
        self._operations = OperationRunner(self._request_batch)
        self._access_tokens = AccessTokenService(self._operations)
        self._revocation_time: int | None = None
        self._sweep_time: int | None = None
        """Set while there are connections."""
        self._swept_version: tuple[int, str] | None = None
        """The epoch and the newest secret's name at the last sweep."""

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._operations.roll_back_batch()
        self._revocation_time = 0 if context.state.list_keys(REVOCATION_PREFIX, 1) else None
        self._sweep_time = 0 if context.state.list_keys(f"{CONNECTION}/", 1) else None
        self._swept_version = None
        self._update_wakeup_time()

    def decode_message(self, content: bytes, context: ProcessorContext) -> OAuthMessage:
        if context.input_topic != context.spec.input:
            return _request_decoder.decode(content)
        if isinstance(message := _trusted_decoder.decode(content), CallEnvelope):
            check_route(message, context)
        return message

    async def process_batch(
        self, messages: Iterable[OAuthMessage], processor_context: ProcessorContext
    ) -> None:
        context = StageContext(processor_context)
        if self._operations.has_results:
            self._operations.apply_results(context)
            self._sweep_time = (
                context.now + _SWEEP_INTERVAL_MS if self._sweep_time is None else self._sweep_time
            )
        for message in messages:
            self._handle_message(message, context)
        if self._sweep_time is not None and self._sweep_time <= context.now:
            self._sweep_connections(context)
        is_revocation_due = self._revocation_time is not None and self._revocation_time <= context.now
        if (context.memo.pop(REVOCATION_PREFIX, False) or is_revocation_due) and not self.is_stopping:
            self._revocation_time = start_due_revocations(self._operations, context)
        self._update_wakeup_time()

    def refuse_failed_message(self, message: OAuthMessage, processor_context: ProcessorContext) -> bool:
        context = StageContext(processor_context)
        if isinstance(message, CallEnvelope):
            context.refuse_call(message, Code.INTERNAL_ERROR)
        elif isinstance(message, ConnectionCommand):
            answer = IssuerAnswer(error="the oauth stage failed on this request: see `gateline status`")
            consent.publish_answer(message, answer, context)
        return not isinstance(message, ConnectionErasure | Recheck)

    def on_commit(self) -> None:
        self._operations.start_operations()

    def on_partition_revoked(self) -> None:
        self._operations.cancel_operations()

    @property
    def has_backlog(self) -> bool:
        return True  # A token request or a response must see every earlier revocation.

    @property
    def has_running_work(self) -> bool:
        return bool(self._operations)

    @property
    def has_unreported_work(self) -> bool:
        return bool(self._operations)

    def _handle_message(self, message: OAuthMessage, context: StageContext) -> None:
        match message:
            case TokenPermit():
                self._access_tokens.store_permit(message, context)
            case TokenRequest():
                # Kafka's ACLs let only that toolset's executor write the topic.
                toolset = context.processor_context.input_topic.partition(".")[2]
                self._access_tokens.handle_request(message, toolset, context)
            case ConnectionCommand():
                consent.handle_command(message, self._operations, context)
            case ConnectionErasure():
                TokenStore(context).erase_person(message.tenant, message.pseudonym)
            case Recheck():
                self._sweep_time = 0
            case CallEnvelope():
                _park_if_connected(message, context)

    def _sweep_connections(self, context: StageContext) -> None:
        """Remove what `control` no longer allows. A `Recheck` only makes that happen sooner."""
        store = TokenStore(context)
        if self._swept_version != (version := (context.control.epoch, store.get_newest_secret_name())):
            self._swept_version = version
            store.remove_invalid_entries()
            store.reencrypt_entries()
        has_connections = context.state.list_keys(f"{CONNECTION}/", 1)
        self._sweep_time = context.now + _SWEEP_INTERVAL_MS if has_connections else None

    def _update_wakeup_time(self) -> None:
        times = () if self.is_stopping else (self._sweep_time, self._revocation_time)
        next_time = min((time for time in times if time is not None), default=None)
        self.next_wakeup_time = 0 if self._operations.has_results else next_time

    def _request_batch(self) -> None:
        self.next_wakeup_time = 0
        self.wakeup_event.set()


def _park_if_connected(envelope: CallEnvelope, context: StageContext) -> None:
    """Otherwise people would approve a call that then cannot run, and would have to approve it again."""
    if detail := describe_consent_link(envelope, control := context.control):
        pseudonym = get_pseudonym(envelope.claims, control) or ""
        key = ConnectionKey(envelope.tenant, pseudonym, control.tools[envelope.tool].toolset)
        if TokenStore(context).load_connection(key) is None:
            return context.refuse_call(envelope, Code.UPSTREAM_AUTHORIZATION_REQUIRED, detail)
    return context.forward_call(envelope, "approval")
