"""The agent loop: plan, act, observe, verify. Each phase is committed before the next has any effect."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from gateline.agent import tracing
from gateline.agent.action_runner import ActionRunner, Suspension
from gateline.agent.agent_config import AgentConfig
from gateline.agent.conversation import ConversationBuilder
from gateline.agent.limits import Stop
from gateline.agent.model import ModelError, Reply, ToolCall
from gateline.agent.run import Action, Json, Step
from gateline.agent.store import RunStore
from gateline.client.gateway import Gateway, ToolOffer
from gateline.core import ids
from gateline.core.limits import MAX_DEPTH
from gateline.core.strict_json import TooLargeJsonError, parse_json
from gateline.core.untrusted import Untrusted

_MAX_NESTING_DEPTH = 200
"""Far above the depth that the gates accept, and far below the limit of Python's JSON encoder."""


class RunDriver:
    """Executes the steps of a claimed run until it stops."""

    def __init__(
        self,
        agent: AgentConfig,
        gateway: Gateway,
        store: RunStore,
        get_token: Callable[[], str],
        tools: Sequence[ToolOffer],
    ) -> None:
        self._agent, self._gateway, self._store, self._run = agent, gateway, store, store.run
        self._conversation = ConversationBuilder(store.run, tools, agent.context_tokens, agent.count_tokens)
        self._action_runner = ActionRunner(gateway, store, get_token, self._build_context, agent.call_timeout)
        self._get_token = get_token
        self._last_monotonic_ms = gateway.log.get_monotonic_ms()

    async def run_until_stopped(self, wait: float | None) -> None:
        """Drive the run until it stops, waiting up to `wait` seconds for each parked call."""
        awaited_id = None
        while True:
            await self._run_steps()
            run = self._run
            if run.stop is Stop.CONFIRMATION:
                if not await self._relay_confirmation():
                    return None
                awaited_id = None
            elif run.stop is not Stop.APPROVAL or wait == 0 or run.waiting_for == awaited_id:
                return None
            else:
                awaited_id = run.waiting_for
                await self._gateway.wait(self._get_parked_call_id(), timeout=wait, until_confirmation=True)
            self._last_monotonic_ms = self._gateway.log.get_monotonic_ms()
            if await self._store.has_new_tombstone():
                run.erased = True
                return await self.stop_run(Stop.ERASED)

    def _get_parked_call_id(self) -> str:
        return next(action for action in self._run.steps[-1].actions if not action.settled).attempts[-1].id

    async def _relay_confirmation(self) -> bool:
        """Return False if the parked call still needs an answer."""
        result = await self._gateway.wait(self._get_parked_call_id(), timeout=0)
        if result.confirmation is None:
            return True  # Another process has answered.
        if (answer := await self._agent.request_confirmation(self._run, result.confirmation)) is None:
            self._run.unconfirmed_result = result
            return False
        await self._gateway.confirm_call(
            result, grant=self._get_token(), accept=answer, timeout=self._agent.call_timeout
        )
        return True

    async def stop_run(
        self, stop: Stop, waiting_for: str | None = None, detail: str | None = None, cause: str | None = None
    ) -> None:
        self._record_elapsed_time()
        await self._store.commit_stop(stop, waiting_for, detail, cause)

    async def _run_steps(self) -> None:
        run = self._run
        while True:
            if run.steps and not (step := run.steps[-1]).verified:
                if suspension := await self._run_actions(step):
                    return await self.stop_run(*suspension)
                if await self._verify_step():
                    return await self.stop_run(Stop.COMPLETED)
            self._record_elapsed_time()
            if limit := run.limits.find_reached_limit(run.usage):
                return await self.stop_run(limit)
            await self._store.commit_events()
            try:
                reply = await self._request_reply()
            except ModelError as error:
                return await self.stop_run(Stop.MODEL_ERROR, detail=str(error), cause=error.cause)
            if reply is None:
                return await self.stop_run(Stop.SECONDS)
            await self._commit_plan(reply)

    async def _request_reply(self) -> Reply | None:
        """Request the model's next reply. Return None if `limits.seconds` expires first."""
        agent, limits = self._agent, self._run.limits
        request = self._conversation.build_request(agent.reply_tokens)
        timeout = asyncio.timeout(
            None if limits.seconds is None else limits.seconds - self._run.usage.seconds
        )
        try:
            with tracing.start_chat_span(agent.model, request.max_tokens) as span:
                async with timeout:
                    reply = await agent.model.complete(request)
                usage_attributes = self._record_usage(reply)
                finish_reason = "length" if reply.truncated else "tool_call" if reply.calls else "stop"
                span.set_attributes({**usage_attributes, "gen_ai.response.finish_reasons": [finish_reason]})
        except TimeoutError:
            if not timeout.expired():
                raise
            return None
        return reply

    def _record_usage(self, reply: Reply) -> dict[str, int]:
        """Add `reply` to the run's usage. Unreported token counts are estimated, so limits still apply."""
        count_tokens, usage = self._agent.count_tokens, self._run.usage
        input_tokens = reply.input_tokens or self._conversation.last_request_tokens
        output_tokens = reply.output_tokens or count_tokens(
            reply.text + "".join(call.tool + call.arguments_json for call in reply.calls)
        )
        usage.iterations += 1
        usage.tokens += input_tokens + output_tokens
        if self._agent.price:
            usage.dollars += self._agent.price.compute_cost(input_tokens, output_tokens)
        return {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens}

    async def _commit_plan(self, reply: Reply) -> None:
        # A truncated reply may contain a partial amount or list, so its calls are discarded.
        calls = (
            [] if reply.truncated else [{"tool": call.tool, **_parse_arguments(call)} for call in reply.calls]
        )
        call_ids = [ids.generate_id(self._gateway.log.get_time_ms()) for _ in calls]
        content = {"text": reply.text, "calls": calls, "state": None if reply.truncated else reply.state}
        self._record_elapsed_time()
        self._store.buffer_event(
            "planned", {"calls": call_ids, "truncated": reply.truncated}, content, call_ids
        )
        await self._store.commit_events()

    async def _run_actions(self, step: Step) -> Suspension | None:
        """Run the actions of `step` sequentially, since a later call may depend on an earlier one."""
        for action in step.actions:
            if action.settled:
                continue
            self._record_elapsed_time()
            if (seconds := self._run.limits.seconds) is not None and self._run.usage.seconds >= seconds:
                return Stop.SECONDS, None
            if suspension := await self._action_runner.run_action(action):
                return suspension
            await self._store.commit_events()
        return None

    async def _verify_step(self) -> bool:
        """Buffer the verdict on the last step, and return whether the run is complete."""
        verdict, feedback = await self._agent.evaluate_last_step(self._run)
        content: Json | None = None
        if isinstance(feedback, Untrusted):
            content = {"feedback": feedback.unwrap_untrusted(), "source": feedback.source}
        elif feedback:
            content = {"feedback": feedback, "source": None}
        self._run.usage.rejections += verdict == "rejected"
        self._store.buffer_event("verified", {"verdict": verdict}, content)
        return verdict == "completed"

    async def _build_context(self, action: Action) -> Json:
        run = self._run
        return {
            **await self._agent.build_policy_context(run, action),
            **({"as_of": run.as_of.isoformat()} if run.as_of else {}),
            "run": {"id": run.id, "step": action.step},
            "provenance": self._conversation.compute_provenance(action),
        }

    def _record_elapsed_time(self) -> None:
        previous_ms, self._last_monotonic_ms = self._last_monotonic_ms, self._gateway.log.get_monotonic_ms()
        self._run.usage.seconds = round(
            self._run.usage.seconds + (self._last_monotonic_ms - previous_ms) / 1000, 3
        )


def _parse_arguments(call: ToolCall) -> Json:
    """Return the stored call's `arguments`, which are None unless they can be proposed."""
    if call.problem:
        return {"arguments": None, "problem": call.problem}
    arguments: Any = call.arguments
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments.strip() or "{}")
        except TooLargeJsonError as parse_error:
            return {"arguments": None, "problem": str(parse_error)}
        except ValueError:
            return {"arguments": None}
    level = [arguments]
    for _ in range(_MAX_NESTING_DEPTH):
        containers = (node for node in level if isinstance(node, dict | list))
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return {"arguments": arguments if isinstance(arguments, dict) else None}
    error = TooLargeJsonError(
        f"a value is nested over {_MAX_NESTING_DEPTH} levels deep; the limit is {MAX_DEPTH}"
    )
    return {"arguments": None, "problem": str(error)}
