"""Links the journal into one hash chain per tenant, and signs each chain's head."""

from collections.abc import Iterable

import msgspec

from gateline.core import times, tokens
from gateline.core.chain import HEAD_AUDIENCE, HEAD_HEADER, ChainHead, link_event
from gateline.core.errors import UnavailableError
from gateline.core.head_claims import HeadClaims
from gateline.stages.common.chain_rebuild import ChainRebuilder
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.log import Headers, Log
from gateline.stream.processor import Processor, ProcessorContext


class JournalEntry(msgspec.Struct, gc=False):
    """The fields of an event that this stage reads. The chain gets all of `text`."""

    tenant: str
    trace: str | None = None
    span: str | None = None
    text: bytes = b""


_decoder = msgspec.json.Decoder(JournalEntry)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: AuditStage(resources.log)


class AuditStage(Processor[JournalEntry]):
    max_batch_size = 5000
    is_background = True

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._rebuilder = ChainRebuilder(log, lambda line: _decoder.decode(line).tenant, _build_head_headers)

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._rebuilder.restore_tenants(context)
        self.next_wakeup_time = 0 if self._rebuilder.cursors else None

    @property
    def incomplete_topics(self) -> list[str]:
        return [f"audit.{tenant}" for tenant in self._rebuilder.cursors]

    @property
    def has_unreported_work(self) -> bool:
        return self.next_wakeup_time == 0

    def decode_message(self, content: bytes, context: ProcessorContext) -> JournalEntry:
        entry = _decoder.decode(content)
        if (tenant := context.control.tenants.get(entry.tenant)) is None or tenant[
            "partition"
        ] != context.partition:
            raise ValueError(f"partition {context.partition} is not the tenant's, so its chain would fork")
        entry.text = content
        return entry

    async def process_batch(self, messages: Iterable[JournalEntry], context: ProcessorContext) -> None:
        await self._rebuilder.advance_rebuilds(context)
        incomplete_tenants = self._rebuilder.cursors.keys()
        heads: dict[str, ChainHead] = {}
        latest_records: dict[str, bytes] = {}
        for entry in messages:
            if (tenant := entry.tenant) not in heads:
                heads[tenant] = ChainHead(*context.state.get(f"head/{tenant}") or ())
                await self._rebuilder.check_topic(tenant, heads[tenant], context)
            elif tenant not in incomplete_tenants:
                context.publish_tenant_record(f"audit.{tenant}", None, latest_records[tenant])
            latest_records[tenant], heads[tenant] = link_event(entry.text, heads[tenant])
            if context.observer and entry.span:
                context.observer.start_span(
                    f"00-{entry.trace}-{entry.span}-01", {"gateline.seq": heads[tenant].seq}
                )
        for tenant, head in heads.items():
            context.state.put_value(f"head/{tenant}", list(head))
            if tenant not in incomplete_tenants:
                headers = _build_head_headers(tenant, head, context)
                context.publish_tenant_record(f"audit.{tenant}", None, latest_records[tenant], headers)
        self.next_wakeup_time = self._rebuilder.compute_wakeup_time(context.now)


def _build_head_headers(tenant: str, head: ChainHead, context: ProcessorContext) -> Headers:
    if "head" not in context.control.secrets:
        raise UnavailableError("the audit stage has no head key: run `gateline keys rotate head`")
    claims = HeadClaims(
        aud=HEAD_AUDIENCE, tenant=tenant, seq=head.seq, hash=head.hash, iat=times.to_text(context.now)
    )
    return [(HEAD_HEADER, tokens.sign_claims(claims, context.control.secrets["head"]["key"]).encode())]
