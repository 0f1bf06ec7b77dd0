"""Bitemporal memory: each fact has a validity period and a time from which it is known."""

from gateline.agent.memory.fact import Fact
from gateline.agent.memory.memory import Memory
from gateline.agent.memory.tools import memory_tools

__all__ = ["Fact", "Memory", "memory_tools"]
