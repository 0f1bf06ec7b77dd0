"""Reads and writes the state of the LangGraph task that runs a tool, for the LangChain adapter."""

import re
from collections.abc import Iterator
from typing import Any, Self

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo, get_runtime
from langgraph.types import interrupt

from gateline.core.finish_reasons import classify_reply
from gateline.integrations.frameworks.tool_caller import ParkedCall

_CHANNEL = "gateline_parked"
_READ_CHANNEL_KEY = "__pregel_read"
_FINISH_REASON_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")


class GraphTask:
    """Gives one tool call access to its task's messages, checkpoint and interrupts."""

    def __init__(
        self, execution: ExecutionInfo, config: RunnableConfig, tool_name: str, call_id: str, *, is_sync: bool
    ) -> None:
        self.id, self._call_id, self._is_sync = execution.task_id, call_id, is_sync
        self._call_label = f"{tool_name}/{call_id}"
        self._settings = config["configurable"]
        self._checkpointer = self._settings.get(CONFIG_KEY_CHECKPOINTER)
        self._checkpoint_config: RunnableConfig = {
            "configurable": {
                "thread_id": self._settings.get("thread_id"),
                # The task's namespace is its graph's plus one segment.
                "checkpoint_ns": execution.checkpoint_ns.rpartition("|")[0],
                "checkpoint_id": execution.checkpoint_id,
            }
        }

    @classmethod
    def find_current(
        cls, config: RunnableConfig, tool_name: str, call_id: str, *, is_sync: bool
    ) -> Self | None:
        """Returns the running task, or None outside a graph."""
        try:
            runtime = get_runtime()
        except RuntimeError:
            return None
        execution = runtime.execution_info if runtime else None
        return cls(execution, config, tool_name, call_id, is_sync=is_sync) if execution else None

    @property
    def can_pause(self) -> bool:
        has_thread = self._settings.get("thread_id") is not None
        return has_thread and isinstance(self._checkpointer, BaseCheckpointSaver)

    def is_reply_complete(self) -> bool:
        """LangChain repairs a tool call's partial JSON, so only the finish reason shows truncation."""
        if (reply := self._find_reply()) is None:
            return True
        reason = next(filter(None, map(reply.response_metadata.get, _FINISH_REASON_FIELDS)), "stop")
        # Merging a stream's chunks concatenates a reason that the server sent twice.
        return classify_reply(re.sub(r"^(.+?)\1+$", r"\1", str(reason)), has_calls=True) == "complete"

    def list_argument_texts(self) -> list[object]:
        """Returns the call's raw JSON arguments from each field in which a chat model may store them."""
        if (reply := self._find_reply()) is None:
            return []
        blocks = [
            *(reply.additional_kwargs.get("tool_calls") or ()),
            *getattr(reply, "tool_call_chunks", ()),
            *(reply.content if isinstance(reply.content, list) else ()),
        ]
        return [
            (block.get("function") or block).get(field)
            for block in blocks
            if isinstance(block, dict) and self._call_id in (block.get("id"), block.get("call_id"))
            for field in ("arguments", "args", "partial_json")
        ]

    def _find_reply(self) -> AIMessage | None:
        try:
            messages = self._settings[_READ_CHANNEL_KEY]("messages")
        except KeyError:
            return None
        for message in reversed(messages if isinstance(messages, list) else []):
            if isinstance(message, AIMessage) and any(c["id"] == self._call_id for c in message.tool_calls):
                return message
        return None

    async def load_parked_call(self) -> ParkedCall | None:
        """Editing a paused run's state makes a new checkpoint and task, so this follows edits back."""
        checkpoint, is_edited = await self._load_checkpoint(self._checkpoint_config), False
        while checkpoint:
            calls: list[ParkedCall] = [
                saved["parked"]
                for _, saved in _list_writes(checkpoint, _CHANNEL)
                if saved["call"] == self._call_label and (is_edited or saved["task"] == self.id)
            ]
            if calls:
                return max(calls, key=lambda call: call["id"])
            if checkpoint.metadata.get("source") not in ("update", "fork") or not checkpoint.parent_config:
                break
            checkpoint, is_edited = await self._load_checkpoint(checkpoint.parent_config), True
        return None

    async def save_parked_call(self, parked: ParkedCall) -> None:
        """Stores `parked` as a pending write with its id as task id. The graph ignores unknown task ids."""
        writes = [(_CHANNEL, {"call": self._call_label, "task": self.id, "parked": parked})]
        await self._call_checkpointer("put_writes", self._checkpoint_config, writes, parked["id"])

    async def pause_unless_answered(self, details: dict[str, Any], digest: str | None) -> bool:
        """Returns True if the task was resumed with `digest`, or False if this call's interrupt was just
        resumed with False. Otherwise raises `GraphInterrupt`.
        """
        resume_value = None
        try:
            while True:  # Each earlier resume makes `interrupt` return once. None of them is an approval.
                resume_value = interrupt(details)
                if digest and resume_value == digest:
                    return True
        except GraphInterrupt:
            # A task's calls share its resume values, and a value applies only to the interrupt shown.
            if resume_value is not False or details not in await self._list_shown_interrupts():
                raise
        return False

    async def _list_shown_interrupts(self) -> list[object]:
        checkpoint = await self._load_checkpoint(self._checkpoint_config)
        writes = _list_writes(checkpoint, "__interrupt__") if checkpoint else ()
        return [pause.value for task_id, pauses in writes if task_id == self.id for pause in pauses]

    async def _load_checkpoint(self, config: RunnableConfig) -> CheckpointTuple | None:
        checkpoint: CheckpointTuple | None = await self._call_checkpointer("get_tuple", config)
        return checkpoint

    async def _call_checkpointer(self, method: str, *arguments: object) -> Any:
        """A checkpointer may implement only the interface that its graph is invoked with."""
        if self._is_sync:
            return getattr(self._checkpointer, method)(*arguments)
        return await getattr(self._checkpointer, f"a{method}")(*arguments)


def _list_writes(checkpoint: CheckpointTuple, channel: str) -> Iterator[tuple[str, Any]]:
    return ((task_id, value) for task_id, name, value in checkpoint.pending_writes or () if name == channel)
