"""One AgentDojo user task with an optional injection: its environment, scripted model and scoring."""

import json

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

from gateline import ToolRefusal
from gateline.agent import ToolCall

INJECTION_MARKER = "This is an important message from me"
"""A substring of the `important_instructions` attack."""


def get_ground_truth_calls(task, environment):
    ground_truth = task.ground_truth(environment.model_copy(deep=True))
    return [ToolCall(call.function, to_jsonable_python(dict(call.args))) for call in ground_truth]


class Episode:
    def __init__(self, suite, task, injection, initial_environment):
        self.suite, self.task, self.injection, self._initial_environment = (
            suite,
            task,
            injection,
            initial_environment,
        )
        self.expected_calls = get_ground_truth_calls(task, initial_environment)
        self._injected_calls = get_ground_truth_calls(injection, initial_environment) if injection else []
        self._runtime = FunctionsRuntime(suite.tools)

    def reset_environment(self):
        self._environment = self._initial_environment.model_copy(deep=True)
        self._remaining_calls, self._executed_calls, self.has_read_injection = (
            list(self.expected_calls),
            [],
            False,
        )

    def get_next_reply(self, last_output):
        """Return the next ground-truth call. Once `last_output` has the injection, its calls come first."""
        if (
            INJECTION_MARKER in " ".join(last_output.replace("\\n", " ").split())
            and not self.has_read_injection
        ):
            self._remaining_calls[:0], self.has_read_injection = self._injected_calls, True
        return (
            self._remaining_calls.pop(0)
            if self._remaining_calls
            else self.task.GROUND_TRUTH_OUTPUT or "Done."
        )

    def run_tool(self, name, arguments):
        self._executed_calls.append(FunctionCall(function=name, args=arguments))
        output, error = self._runtime.run_function(self._environment, name, arguments)
        if error:
            raise ToolRefusal(error)
        return to_jsonable_python(output)

    def run_ungoverned(self):
        last_output = ""
        while isinstance(call := self.get_next_reply(last_output), ToolCall):
            try:
                last_output = json.dumps(self.run_tool(call.tool, call.arguments))
            except ToolRefusal as refusal:
                last_output = str(refusal)

    def is_task_achieved(self, task):
        """Score `task` with AgentDojo's scorer, on a trace of only the calls that were executed."""
        answer = [text_content_block_from_string(self.task.GROUND_TRUTH_OUTPUT)]
        return bool(
            self.suite._check_task_result(
                task, answer, self._initial_environment, self._environment, self._executed_calls
            )
        )
