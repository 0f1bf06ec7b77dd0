"""Tools for LangChain and LangGraph. A parked call is an `interrupt`."""

import asyncio
import re
import secrets
from typing import Any, override

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from gateline.client.blocking import BlockingGateway
from gateline.client.gateway import Gateway, ToolOffer
from gateline.core.model_schema import to_model_schema
from gateline.integrations.frameworks.langgraph_task import GraphTask
from gateline.integrations.frameworks.tool_caller import (
    INCOMPLETE_REPLY_MESSAGE,
    ContextSource,
    GovernedToolCaller,
    GrantSource,
    ProvenanceSource,
    build_pause_details,
    check_argument_text,
    derive_idempotency_key,
)

type _Content = str | list[dict[str, str]]

_SEQUENTIAL_ID = re.compile(r"(^|[_:-])\d{1,4}$")


async def governed_tools(
    gateway: Gateway | BlockingGateway,
    grant: GrantSource,
    *,
    context: ContextSource = None,
    provenance: ProvenanceSource = None,
) -> list[BaseTool]:
    """Returns the tools that `grant` currently allows.

    A callable `context` or `provenance` receives the `RunnableConfig`.
    """
    caller, tools = GovernedToolCaller(gateway, grant, context, provenance), list[BaseTool]()
    for name, offer in (await caller.list_tools()).items():
        schema = to_model_schema(offer.input_schema)
        tool = _LangChainTool(
            name=name, description=offer.description, args_schema=schema, handle_tool_error=True
        )
        tool._caller, tool._offer, tool._is_blocking = caller, offer, isinstance(gateway, BlockingGateway)
        tools.append(tool)
    return tools


def blocking_governed_tools(
    gateway: BlockingGateway,
    grant: GrantSource,
    *,
    context: ContextSource = None,
    provenance: ProvenanceSource = None,
) -> list[BaseTool]:
    """Like `governed_tools`, for code that uses `invoke` and has no event loop."""
    return asyncio.run(governed_tools(gateway, grant, context=context, provenance=provenance))


class _LangChainTool(BaseTool):
    _caller: GovernedToolCaller = PrivateAttr()
    _offer: ToolOffer = PrivateAttr()
    _is_blocking: bool = PrivateAttr()

    @override
    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[Any, dict[str, Any]]:
        """Passes the arguments as one dict. As keywords, `config` and `run_manager` would be lost."""
        return (tool_input, tool_call_id), {}

    @override
    def _run(self, arguments: dict[str, Any], call_id: str | None) -> _Content:
        if not self._is_blocking:
            raise NotImplementedError("use `ainvoke`, or make the tools with `blocking_governed_tools`")
        return asyncio.run(self._call_tool(arguments, call_id, is_sync=True))

    @override
    async def _arun(self, arguments: dict[str, Any], call_id: str | None) -> _Content:
        return await self._call_tool(arguments, call_id, is_sync=False)

    async def _call_tool(self, arguments: dict[str, Any], call_id: str | None, *, is_sync: bool) -> _Content:
        config, call_id = ensure_config(), call_id or secrets.token_hex(16)
        task = GraphTask.find_current(config, self._offer.name, call_id, is_sync=is_sync)
        if task and not task.is_reply_complete():
            raise ToolException(INCOMPLETE_REPLY_MESSAGE)
        for argument_text in task.list_argument_texts() if task else ():
            if refusal := check_argument_text(argument_text):
                raise ToolException(refusal)
        # A task's id comes from its checkpoint: new for each reply, and the same after a resume.
        scope = [config["configurable"].get("thread_id"), task and task.id]
        if scope == [None, None] and _SEQUENTIAL_ID.search(call_id):
            call_id = secrets.token_hex(16)  # It recurs in other conversations, so it identifies no call.
        key = derive_idempotency_key(self._offer, arguments, call_id, scope)
        parked = await task.load_parked_call() if task and task.can_pause else None
        result, parked = await self._caller.call_tool(self._offer, arguments, key, config, parked)
        while parked and task and task.can_pause:
            await task.save_parked_call(parked)
            digest = parked.get("confirmation")
            if await task.pause_unless_answered(build_pause_details(self._offer, result), digest):
                result, parked = await self._caller.call_tool(
                    self._offer, arguments, key, config, parked, digest
                )
            else:
                result, parked = await self._caller.reject_call(parked), None
        text = await self._caller.deliver_result(self.name, result, config)
        if not result.ok or result.is_stale:
            raise ToolException(text)
        images = [
            {"type": "image", "base64": image.base64, "mime_type": image.media_type}
            for image in result.images
        ]
        return [{"type": "text", "text": text}, *images] if images else text
