"""Images reach the model as images, and schemas in a form that providers accept."""

import base64

import pytest

from gateline.testing import Sandbox
from tests.agent.test_provider_state import IMAGE_TEXT, NOTE_ALIAS, create_image_registry
from tests.integrations.frameworks.conversations import (
    LangChainConversation,
    OpenAiAgentsConversation,
    PydanticAiConversation,
)


@pytest.mark.parametrize(
    ("conversation_type", "get_schema", "get_image_text"),
    [
        (LangChainConversation, lambda tool: tool.args_schema, lambda image: image["base64"]),
        (
            OpenAiAgentsConversation,
            lambda tool: tool.params_json_schema,
            lambda image: image.image_url.removeprefix("data:image/png;base64,"),
        ),
        (
            PydanticAiConversation,
            lambda tool: tool.function_schema.json_schema,
            lambda image: base64.b64encode(image.data).decode(),
        ),
    ],
)
async def test_image_is_passed_as_an_image(conversation_type, get_schema, get_image_text):
    async with Sandbox(create_image_registry()) as sandbox:
        conversation = await conversation_type(
            await sandbox.gateway(), await sandbox.grant(), None
        ).load_tools()
        await conversation.start_run((NOTE_ALIAS, {"text": "a"}))
    schema = get_schema(conversation.tools[0])
    assert (schema["type"], "oneOf" in schema) == ("object", False)
    ((text, image),) = conversation.tool_outputs
    assert get_image_text(image) == IMAGE_TEXT
    assert "30,008 bytes" in str(text)
    assert len(str(text)) < 600
