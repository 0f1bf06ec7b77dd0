import pytest

from gateline import Code, ErrorResult, ToolFailed, ToolRefusal, ToolRegistry
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL

OUTCOMES = [
    (ToolRefusal, Code.TOOL_REFUSED),
    (ToolFailed, Code.TOOL_FAILED),
    (ConnectionError, Code.OUTCOME_UNKNOWN),
]


async def call_failing_tool(error_type, hook):
    """Returns the result's code, and all the text that is visible to the model and to an approver."""

    def send_payment(arguments):
        raise error_type("login failed for token-123")

    registry = ToolRegistry()
    registry.register("pay", "", {"type": "object"}, {}, send_payment)
    registry.hooks.register_post_hook(hook)
    async with Sandbox(registry, ALLOW_ALL) as sandbox:
        result = await sandbox.call("pay", {}, idempotency_key="k")
        approver = await sandbox.approver("alice")
        requests = [await approver.show(result.approval_id)] if result.approval_id else []
        return result.code, result.for_model() + repr([request.reasons for request in requests])


@pytest.mark.parametrize(("error_type", "expected_code"), OUTCOMES)
async def test_post_hook_that_redacts_outputs_redacts_errors_too(error_type, expected_code):
    def redact_token(name, arguments, result):
        assert isinstance(result, ErrorResult)
        return {key: value.replace("token-123", "***") for key, value in result.items()}

    code, visible_text = await call_failing_tool(error_type, redact_token)
    assert code == expected_code
    assert "login failed for ***" in visible_text
    assert "token-123" not in visible_text


@pytest.mark.parametrize(("error_type", "expected_code"), OUTCOMES)
async def test_post_hook_that_fails_on_an_error_withholds_its_text_and_keeps_the_outcome(
    error_type, expected_code
):
    code, visible_text = await call_failing_tool(error_type, lambda name, arguments, result: result["rows"])
    assert code == expected_code
    assert "withheld" in visible_text
    assert "token-123" not in visible_text
