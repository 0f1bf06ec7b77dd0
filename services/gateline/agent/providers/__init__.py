"""Model adapters for the official SDKs. Each SDK is an extra, imported when its model is constructed."""

from gateline.agent.providers.anthropic import AnthropicModel
from gateline.agent.providers.openai import OpenAIModel

__all__ = ["AnthropicModel", "OpenAIModel"]
