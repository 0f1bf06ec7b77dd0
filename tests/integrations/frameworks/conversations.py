"""Drives one scripted conversation through each real framework. Tool-call ids start at `call_0`."""

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai.models.function import FunctionModel

from gateline.core.aliases import build_aliases
from gateline.integrations.frameworks import langchain, openai_agents
from gateline.integrations.frameworks import pydantic_ai as pydantic_adapter

agents.set_tracing_disabled(True)

READ_TOOL_ALIAS = build_aliases(["files.read"])["files.read"]
WRITE_CALL = ("write_file", {"text": "A", "config": 1})


class FakeChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


class FrameworkConversation:
    """`start` and `resume` set `pause_details` (None unless paused) and the model's `tool_outputs`."""

    def __init__(self, gateway, grant, context, provenance=None):
        self.connection, self.context, self.provenance = (gateway, grant), context, provenance

    async def load_tools(self):
        """Creates the tools again without in-memory state, as a new process would."""
        self.tools = await self.adapter.governed_tools(
            *self.connection, context=self.context, provenance=self.provenance
        )
        return self


class LangChainConversation(FrameworkConversation):
    adapter = langchain

    async def start_run(self, *calls):
        self.checkpointer, self.config = InMemorySaver(), {"configurable": {"thread_id": "always the same"}}
        replies = [AIMessage("", tool_calls=[{"name": n, "args": a, "id": "call_0"}]) for n, a in calls]
        self.model = FakeChatModel(messages=iter([*replies, AIMessage("done")]))
        await self.run({"messages": [("user", "go")]})

    async def resume(self):
        await self.run(Command(resume=True))

    async def reject(self):
        await self.run(Command(resume=False))

    async def run(self, run_input):
        state = await create_agent(self.model, self.tools, checkpointer=self.checkpointer).ainvoke(
            run_input, self.config
        )
        self.pause_details = state["__interrupt__"][0].value if "__interrupt__" in state else None
        self.tool_outputs = [
            message.content for message in state["messages"] if isinstance(message, ToolMessage)
        ]


class OpenAiAgentsConversation(FrameworkConversation):
    adapter = openai_agents

    async def load_tools(self):
        self.parked_notifications = []
        self.tools = await openai_agents.governed_tools(
            *self.connection,
            context=self.context,
            provenance=self.provenance,
            on_parked=self.parked_notifications.append,
        )
        return self

    async def start_run(self, *calls):
        replies = [[function_call(*call, call_id=f"call_{n}")] for n, call in enumerate(calls)]
        self.model = ScriptedModel([*replies, [assistant_message("done")]])
        await self.run(self.build_agent(), "go")

    def build_agent(self):
        return agents.Agent(name="bot", model=self.model, tools=self.tools)

    async def resume(self):
        agent = self.build_agent()
        state = await agents.RunState.from_string(agent, self.result.to_state().to_string())
        if (await self.connection[0].wait(self.pause_details["id"], timeout=0)).status != "APPROVAL_REQUIRED":
            state.approve(*state.get_interruptions())
        await self.run(agent, state)

    async def reject(self):
        agent = self.build_agent()
        state = await agents.RunState.from_string(agent, self.result.to_state().to_string())
        state.reject(*state.get_interruptions())
        await self.run(agent, state)

    async def run(self, agent, run_input):
        self.result = await agents.Runner.run(agent, run_input)
        # The SDK does not call the tool again for an interruption that is still unresolved.
        self.pause_details = (
            (self.parked_notifications[-1] if self.parked_notifications else self.pause_details)
            if self.result.interruptions
            else None
        )
        self.tool_outputs = [
            item.output for item in self.result.new_items if item.type == "tool_call_output_item"
        ]


class PydanticAiConversation(FrameworkConversation):
    adapter = pydantic_adapter

    async def start_run(self, *calls):
        parts = iter(
            [*(pydantic_ai.ToolCallPart(*call, "call_0") for call in calls), pydantic_ai.TextPart("done")]
        )
        self.model = FunctionModel(lambda messages, info: pydantic_ai.ModelResponse([next(parts)]))
        await self.run("go")

    async def reject(self):
        await self.resume({"call_0": False})

    async def resume(self, approvals=None):
        history = pydantic_ai.ModelMessagesTypeAdapter.validate_json(self.result.all_messages_json())
        results = pydantic_ai.DeferredToolResults(approvals=approvals or {"call_0": True})
        await self.run(message_history=history, deferred_tool_results=results)

    async def run(self, *prompt, **options):
        agent = pydantic_ai.Agent(
            self.model, tools=self.tools, output_type=[str, pydantic_ai.DeferredToolRequests]
        )
        self.result = await agent.run(*prompt, **options)
        self.pause_details = (
            None if self.result.output == "done" else next(iter(self.result.output.metadata.values()))
        )
        parts = [part for message in self.result.all_messages() for part in message.parts]
        self.tool_outputs = [part.content for part in parts if part.part_kind == "tool-return"]


async def decide_paused_call(sandbox, conversation, verdict):
    await getattr(await sandbox.approver(), verdict)(conversation.pause_details["approval_id"])
    await (await sandbox.gateway()).wait(conversation.pause_details["id"])
