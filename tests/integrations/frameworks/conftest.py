import pytest

from tests.integrations.frameworks.conversations import (
    LangChainConversation,
    OpenAiAgentsConversation,
    PydanticAiConversation,
)
from tests.integrations.mcp.conftest import file_tools, sandbox  # noqa: F401


@pytest.fixture(autouse=True)
def disable_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(params=[LangChainConversation, OpenAiAgentsConversation, PydanticAiConversation])
def create_conversation(request, sandbox):  # noqa: F811
    async def create_conversation(require_approval=False):
        return await request.param(
            await sandbox.gateway(), await sandbox.grant(), lambda run: {"careful": require_approval}
        ).load_tools()

    return create_conversation
