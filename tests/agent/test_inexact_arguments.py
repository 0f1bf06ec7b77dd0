import pytest
from aiohttp import web

from tests.agent.test_providers import server  # noqa: F401


@pytest.mark.parametrize("is_embedded", [False, True])
async def test_model_call_with_a_duplicate_key_is_not_made(sandbox, billing_tools, server, is_embedded):  # noqa: F811
    """A server sends the arguments as text, or as an object inside its response."""
    text = '{"text": "first", "text": "second"}'
    if is_embedded or server.provider == "anthropic":
        server.queue_reply(arguments='{"text": 0}')
        body = server.replies.pop().text.replace('"{\\"text\\": 0}"', text).replace('{"text": 0}', text)
        server.replies.append(web.json_response(text=body))
    else:
        server.queue_reply(arguments=text)
    server.queue_reply("Done.")
    run = await sandbox.run(server.agent)
    assert billing_tools.executed == []
    assert [action.malformed for action in run.steps[0].actions] == [True]
