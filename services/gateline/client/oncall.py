"""The client of a person on call. The oncall stage carries out its requests."""

from contextlib import aclosing
from typing import Any, Self

import msgspec

from gateline.client.credentials import CredentialSource, find_credential
from gateline.client.operator.grants import GrantInfo
from gateline.client.request_dispatcher import RequestDispatcher
from gateline.client.session import ClientSession
from gateline.client.signed_requests import encode_request, send_signed_request
from gateline.core import ids, signing, tokens
from gateline.core import oncall_protocol as protocol
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, NotFoundError, UnavailableError
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology

_ERROR_TYPES = {"invalid": ConfigError, "not_found": NotFoundError, "unavailable": UnavailableError}


class OnCall(ClientSession):
    """Lists, disables, suspends and revokes. A method that `Operator` also has behaves as it does there."""

    @classmethod
    def connect(cls, *, credential: CredentialSource = None) -> Self:
        """Create a client for `async with`."""
        return cls(find_credential("oncall", source=credential))

    async def read_status(self) -> dict[str, Any]:
        """Return what `gateline status --json` prints."""
        return dict(await self._send_request(protocol.ReadStatus(FORMAT_VERSION)))

    async def list_dead_letters(self) -> list[dict[str, Any]]:
        return list(await self._send_request(protocol.ListDeadLetters(FORMAT_VERSION)))

    async def list_tenants(self) -> list[dict[str, Any]]:
        """The entries have no `policy_data`."""
        return list(await self._send_request(protocol.ListTenants(FORMAT_VERSION)))

    async def list_grants(
        self, tenant: str, *, agent: str | None = None, on_behalf_of: str | None = None
    ) -> list[GrantInfo]:
        grants = await self._send_request(protocol.ListGrants(FORMAT_VERSION, tenant, agent, on_behalf_of))
        return msgspec.convert(grants, list[GrantInfo])

    async def disable_tool(self, tool: str, *, tenant: str | None = None) -> None:
        await self._send_request(protocol.DisableTool(FORMAT_VERSION, tool, tenant))

    async def suspend_tenant(self, tenant: str) -> None:
        await self._send_request(protocol.SuspendTenant(FORMAT_VERSION, tenant))

    async def revoke_grant(self, token_or_id: str, *, tenant: str) -> str:
        return str(await self._send_request(protocol.RevokeGrant(FORMAT_VERSION, tenant, token_or_id)))

    async def revoke_agent(self, agent: str, *, tenant: str) -> None:
        await self._send_request(protocol.RevokeAgent(FORMAT_VERSION, tenant, agent))

    async def revoke_person(self, person: str, *, tenant: str) -> None:
        await self._send_request(protocol.RevokePerson(FORMAT_VERSION, tenant, person))

    async def _initialize_session(self) -> None:
        self._signing_key = signing.derive_signing_key(self.credential.secret)
        self._dispatcher = RequestDispatcher(
            self.log, Partition(protocol.REQUEST_TOPIC), Partition(protocol.RESPONSE_TOPIC)
        )
        self._exit_stack.push_async_callback(self._dispatcher.aclose)
        await self._dispatcher.start_loops()

    async def _send_request(self, request: protocol.OnCallRequest) -> Any:
        value = encode_request(request)
        await self._require_running_stage()
        request_id = ids.generate_id(self.log.get_time_ms()).encode()
        response = await send_signed_request(
            self._dispatcher,
            request_id,
            value,
            credential_id=self.credential.id,
            key=self._signing_key,
            timeout=protocol.REQUEST_LIFETIME,
        )
        if response is None:
            raise UnavailableError(
                f"the oncall stage did not answer within {protocol.REQUEST_LIFETIME} s, and may have carried"
                " out the request. It is safe to repeat it. Check that this credential is not retired"
            )
        answer: protocol.OnCallAnswer = tokens.decrypt_claims(
            response["answer"], signing.derive_response_key(self._signing_key)
        )
        if "error" in answer:
            raise _ERROR_TYPES[answer["kind"]](answer["error"])
        return answer["result"]

    async def _require_running_stage(self) -> None:
        """Fail at once, and name every stopped stage, since `read_status` cannot."""
        from gateline.stream.kafka.groups import GroupInspector
        from gateline.stream.kafka.log import KafkaLog

        if not isinstance(self.log, KafkaLog):
            return
        async with aclosing(GroupInspector(self.log.settings)) as inspector:
            if await inspector.count_members(protocol.ONCALL_STAGE):
                return
            stages = load_topology().get_stage_instances([])
            stopped_stages = [name for name in stages if not await inspector.count_members(name)]
        raise UnavailableError(
            f"not running: {', '.join(stopped_stages)}. An on-call credential works only through the oncall"
            " stage: start it, or use the operator's credential"
        )
