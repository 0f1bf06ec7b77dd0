"""A durable agent loop over `Gateway`, with point-in-time context, memory and replay."""

from gateline.agent.agent import Agent
from gateline.agent.context import Context, Document, estimate_tokens
from gateline.agent.limits import Limits, Price, Stop, Usage
from gateline.agent.memory import Fact, Memory, memory_tools
from gateline.agent.model import Message, Model, ModelError, Reply, Request, ScriptedModel, ToolCall
from gateline.agent.providers import AnthropicModel, OpenAIModel
from gateline.agent.replay import Difference, Replay, replay_run
from gateline.agent.run import Action, Run, Step
from gateline.agent.store import RunInterrupted, RunSummary, list_runs, load_run
from gateline.client.provenance import Provenance

__all__ = [
    "Action",
    "Agent",
    "AnthropicModel",
    "Context",
    "Difference",
    "Document",
    "Fact",
    "Limits",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "OpenAIModel",
    "Price",
    "Provenance",
    "Replay",
    "Reply",
    "Request",
    "Run",
    "RunInterrupted",
    "RunSummary",
    "ScriptedModel",
    "Step",
    "Stop",
    "ToolCall",
    "Usage",
    "estimate_tokens",
    "list_runs",
    "load_run",
    "memory_tools",
    "replay_run",
]
