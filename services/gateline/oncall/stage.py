"""Authenticates on-call requests, and carries each out as the operator would, in the requester's name.

A request starts only once it has been consumed, so a crash never repeats it after an operator has undone it.
Requests run concurrently, so a slow list does not delay a revocation.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple, assert_never

import msgspec
import orjson

from gateline.client.credentials import Credential
from gateline.client.operator import Operator
from gateline.client.operator.actor import delegating_actor
from gateline.core import oncall_protocol as protocol
from gateline.core import signing, tokens
from gateline.core.actor import Actor
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, GatelineError, NotFoundError
from gateline.core.oncall_protocol import OnCallAnswer, OnCallRequest, OnCallResponse, OnCallSecret
from gateline.core.settings import KafkaSettings
from gateline.oncall.dead_letters import list_dead_letters
from gateline.stages.common.authentication import authenticate_record
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.log import Record
from gateline.stream.processor import Processor, ProcessorContext

logger = logging.getLogger("gateline.oncall")

_MAX_RUNNING_LISTS = 8
_MAX_RESULT_BYTES = 8 * 2**20
_MAX_KEY_BYTES = 64
_MAX_ERROR_LENGTH = 1000

_decoder: msgspec.json.Decoder[OnCallRequest] = msgspec.json.Decoder(OnCallRequest)


class _SignedRequest(NamedTuple):
    record: Record
    signer: OnCallSecret
    age_ms: int


class _StageOperator(Operator):
    async def _initialize_session(self) -> None:
        """It reads nothing yet, since a stage must be able to start while Kafka is unavailable."""
        self._exit_stack.push_async_callback(self._tables.aclose)
        self._exit_stack.push_async_callback(self._close_writer)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    # `resources.log` has the login, and this credential has no key with which to sign a grant.
    credential = Credential("stage", resources.spec.name, None, "", "", KafkaSettings("", "PLAINTEXT"))
    operator = await resources.exit_stack.enter_async_context(_StageOperator(credential, None, resources.log))
    return lambda _: OnCallStage(operator)


class OnCallStage(Processor[Record]):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self._operator = operator
        self._consumed_requests: list[_SignedRequest] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._responses: list[tuple[bytes, bytes]] = []
        self._published_count = self._running_list_count = 0

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._consumed_requests, self._published_count = [], 0
        self.next_wakeup_time = 0 if self._responses else None

    def decode_message(self, content: Record, context: ProcessorContext) -> Record:
        return content

    async def process_batch(self, messages: Iterable[Record], context: ProcessorContext) -> None:
        for record in messages:
            if signer := authenticate_record(record, context):
                self._consumed_requests.append(
                    _SignedRequest(record, signer[1], context.now - record.timestamp)
                )
        for key, value in self._responses[self._published_count :]:
            context.publish_shared_record(protocol.RESPONSE_TOPIC, key, value)
        self._published_count = len(self._responses)

    def on_commit(self) -> None:
        del self._responses[: self._published_count]
        requests, self._consumed_requests, self._published_count = self._consumed_requests, [], 0
        for request in requests:
            self._tasks.add(task := asyncio.create_task(self._respond_to_request(request)))
            task.add_done_callback(self._tasks.discard)
        self.next_wakeup_time = 0 if self._responses else None

    def on_partition_revoked(self) -> None:
        for task in self._tasks:
            task.cancel()

    @property
    def has_running_work(self) -> bool:
        return bool(self._tasks or self._responses)

    @property
    def has_unreported_work(self) -> bool:
        return self.has_running_work

    async def _respond_to_request(self, request: _SignedRequest) -> None:
        delegating_actor.set(Actor(credential="oncall", user=request.signer["name"]))
        try:
            answer = OnCallAnswer(result=await self._run_request(request))
        except NotFoundError as error:
            answer = OnCallAnswer(error=str(error)[:_MAX_ERROR_LENGTH], kind="not_found")
        except ConfigError as error:
            answer = OnCallAnswer(error=str(error)[:_MAX_ERROR_LENGTH], kind="invalid")
        except GatelineError as error:
            answer = OnCallAnswer(error=str(error)[:_MAX_ERROR_LENGTH], kind="unavailable")
        except Exception:
            logger.exception("the oncall stage failed on a request")
            answer = OnCallAnswer(error="the oncall stage failed: see its log", kind="unavailable")
        key = signing.derive_response_key(bytes.fromhex(request.signer["key"]))
        response = OnCallResponse(v=FORMAT_VERSION, answer=tokens.encrypt_claims(answer, key))
        self._responses.append(((request.record.key or b"")[:_MAX_KEY_BYTES], orjson.dumps(response)))
        self.next_wakeup_time = 0
        self.wakeup_event.set()

    async def _run_request(self, signed: _SignedRequest) -> Any:
        if signed.age_ms > protocol.REQUEST_LIFETIME * 1000:
            raise GatelineError(f"the request waited {signed.age_ms // 1000} s, so it was not carried out")
        try:
            request = _decoder.decode(signed.record.value or b"")
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"an on-call credential cannot make this request: {error}") from None
        is_list = isinstance(request, protocol.LIST_REQUEST_TYPES)
        if is_list and self._running_list_count >= _MAX_RUNNING_LISTS:
            raise GatelineError(f"{_MAX_RUNNING_LISTS} list requests are running already: try again")
        self._running_list_count += is_list
        try:
            result = await _call_operator(request, self._operator)
        finally:
            self._running_list_count -= is_list
        if (size := len(orjson.dumps(result))) > _MAX_RESULT_BYTES:
            raise ConfigError(
                f"the answer is {size:,} bytes; the limit is {_MAX_RESULT_BYTES:,}: add a filter"
            )
        return result


async def _call_operator(request: OnCallRequest, operator: Operator) -> Any:
    match request:
        case protocol.ReadStatus():
            from gateline.oncall.status import read_status  # It imports aiokafka, which a sandbox does not.

            return await read_status(operator)
        case protocol.ListDeadLetters():
            return await list_dead_letters(operator)
        case protocol.ListTenants():
            return [
                {key: value for key, value in tenant.items() if key != "policy_data"}
                for tenant in await operator.list_tenants()
            ]
        case protocol.ListGrants():
            return await operator.list_grants(
                request.tenant, agent=request.agent, on_behalf_of=request.on_behalf_of
            )
        case protocol.DisableTool():
            await operator.disable_tool(request.tool, tenant=request.tenant)
        case protocol.SuspendTenant():
            await operator.suspend_tenant(request.tenant)
        case protocol.RevokeGrant():
            return await operator.revoke_grant(request.grant, tenant=request.tenant)
        case protocol.RevokeAgent():
            await operator.revoke_agent(request.agent, tenant=request.tenant)
        case protocol.RevokePerson():
            await operator.revoke_person(request.on_behalf_of, tenant=request.tenant)
        case _:
            assert_never(request)
    return None
