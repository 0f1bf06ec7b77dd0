import json

import pytest
from langchain_core.messages import AIMessage

from tests.integrations.frameworks import conversations


@pytest.mark.parametrize(
    "text", ['{"text": "A", "text": "B"}', '{"text": "A", "config": 1.00000000000000000001}']
)
async def test_call_that_the_framework_would_change_in_parsing_is_not_made(
    create_conversation, file_tools, monkeypatch, text
):
    def build_message(content, tool_calls=()):
        """Builds a message as chat models do, with both the parsed and the raw tool calls."""
        raw_calls = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": text}} for call in tool_calls
        ]
        parsed_calls = [call | {"args": json.loads(text)} for call in tool_calls]
        return AIMessage(content, tool_calls=parsed_calls, additional_kwargs={"tool_calls": raw_calls})

    monkeypatch.setattr(conversations, "AIMessage", build_message)
    conversation = await create_conversation()
    await conversation.start_run(("write_file", text))
    assert conversation.tool_outputs[0].startswith("The call was not made")
    assert file_tools.written == []
