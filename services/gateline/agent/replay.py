"""Replays a recorded run through the current gates. Stubs return the recorded results, so no tool runs."""

from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from gateline.agent.action_runner import STOP_BY_CODE, build_idempotency_key
from gateline.agent.agent_config import GOAL_NOT_MET, AgentConfig
from gateline.agent.grant_claims import compute_tools_digest
from gateline.agent.run import Action, Json, Run, Step
from gateline.client.approver import Approver
from gateline.client.gateway import Gateway
from gateline.client.operator import Operator
from gateline.client.result import Result
from gateline.core import times
from gateline.core.catalog import Catalog
from gateline.core.codes import Code, Status
from gateline.core.errors import ConfigError
from gateline.core.roles import reassign_roles
from gateline.core.settings import Config
from gateline.engines.contract import MAX_APPROVERS
from gateline.stream.memory import MemoryLog
from gateline.tools import Call, HookError, ToolFailed, ToolRefusal, Toolset

_ALLOWED, _PARKED = "allowed", "parked"
_TOOL_ERROR_BY_CODE = {
    Code.TOOL_REFUSED: ToolRefusal,
    Code.HOOK_VETO: HookError,
    Code.TOOL_FAILED: ToolFailed,
}
_UNAPPROVED_CODES = (
    Code.APPROVAL_REJECTED,
    Code.APPROVAL_EXPIRED,
    Code.WITHDRAWN,
    Code.CONFIRMATION_DECLINED,
)
# These codes depend on timing or on calls outside the run, and the run records neither.
_UNREPRODUCIBLE_CODES = (
    *STOP_BY_CODE,
    Code.BUDGET_EXCEEDED,
    Code.RATE_LIMITED,
    Code.IDEMPOTENCY_CONFLICT,
    Code.IDEMPOTENCY_KEY_IN_USE,
    Code.RESOURCE_LOCKED,
    Code.RESOURCE_UNAVAILABLE,
    Code.TOOL_CHANGED,
    Code.TOOL_DISABLED,
    Code.INTERNAL_ERROR,
)
_APPROVERS = [f"replay-{number}" for number in range(MAX_APPROVERS)]
_STARTUP_MS = 60_000


class ReplaySandbox(Protocol):
    """The part of `gateline.testing.Sandbox` that a replay uses."""

    config: Config
    toolsets: dict[str, Toolset]
    operator: Operator
    log: MemoryLog
    start_time: int | None

    async def __aenter__(self) -> Any: ...
    async def __aexit__(self, *error: object) -> None: ...
    async def gateway(self, tenant: str | None = None) -> Gateway: ...
    async def approver(self, name: str | None = None, tenant: str | None = None) -> Approver: ...


@dataclass(frozen=True)
class Difference:
    step: int
    what: str
    """`instructions`, `tools`, `call`, `answer`, or `erased` if the run's content was erased at this step."""
    then: str
    now: str
    call: str | None = None
    result: Result | None = None
    """For a `call` difference, the replayed result. Its `detail` contains the policy's reasons."""


@dataclass
class Replay:
    run: Run
    differences: list[Difference] = field(default_factory=list)
    """In step order. The list ends at the first differing call or answer, where the model could diverge."""
    checked: int = 0
    unchecked: list[str] = field(default_factory=list)
    """Ids of calls with no result, or one that depended on a resource, on timing or on other calls."""

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None


async def replay_run(run: Run, sandbox: ReplaySandbox, *, agent: AgentConfig | None = None) -> Replay:
    """Replay `run` in `sandbox`, which has the current tools and policy and must not have been entered.

    With `agent`, its instructions and its verifier's verdicts are compared too.
    """
    if hasattr(sandbox, "operator"):
        raise ConfigError(
            "`sandbox` must be a Sandbox that has not been entered, because a replay replaces its tools"
        )
    report, config, tenant = Replay(run), sandbox.config, run.grant_claims["tenant"]
    replay = _ReplayRun(sandbox, report)
    sandbox.toolsets = {
        name: _ReplayToolset(await tools.load_catalog(), replay) for name, tools in sandbox.toolsets.items()
    }
    settings = config.tenants.get(tenant, config.tenant_defaults)
    settings = replace(settings, approvers=_APPROVERS, roles=reassign_roles(settings.roles, _APPROVERS))
    sandbox.config = replace(config, tenants={tenant: settings})
    if run.task_erased:
        report.differences.append(Difference(1, "erased", "recorded", "erased"))
        return report
    if agent and agent.instructions != run.instructions:
        report.differences.append(Difference(1, "instructions", "as recorded", "changed"))
    # The policy sees the time of each decision, so the clock must show the recorded date.
    if call_times := [
        attempt.time for step in run.steps for action in step.actions for attempt in action.attempts
    ]:
        sandbox.start_time = min(call_times) - _STARTUP_MS
    async with sandbox:
        for step in run.steps:
            if difference := await replay.replay_step(step) or await _compare_verdict(run, step, agent):
                report.differences.append(difference)
                break
    return report


async def _compare_verdict(run: Run, step: Step, agent: AgentConfig | None) -> Difference | None:
    """Re-run the verifier on an answer. The goal is skipped: it reads external state, which has changed."""
    if not (agent and step.is_answer and step.verified) or step.feedback == GOAL_NOT_MET:
        return None
    partial_run = replace(
        run, steps=[*run.steps[: step.number - 1], replace(step, rejected=False, feedback=None)]
    )
    verdict, _ = await replace(agent, goal=None).evaluate_last_step(partial_run)
    recorded, replayed = (
        "rejected" if is_rejected else "accepted" for is_rejected in (step.rejected, verdict == "rejected")
    )
    return None if recorded == replayed else Difference(step.number, "answer", recorded, replayed)


class _ReplayRun:
    def __init__(self, sandbox: ReplaySandbox, report: Replay) -> None:
        self._sandbox, self._report = sandbox, report
        self._grants: dict[str, str] = {}
        self.recorded_result: Result | None = None
        self.tools_with_loaders: set[str] = set()

    async def replay_step(self, step: Step) -> Difference | None:
        if step.erased:
            return Difference(step.number, "erased", "recorded", "erased")
        await self._get_or_issue_grant(step.grant_claims, step.number)
        for action in step.actions:
            recorded = _describe_recorded_decision(action)
            # A run does not record resources, since a harness may not read them.
            if recorded is None or action.tool in self.tools_with_loaders:
                self._report.unchecked += [] if action.malformed else [action.id]
                continue
            replayed, result = await self._replay_action(
                action, should_approve=recorded.startswith(f"{_PARKED},")
            )
            self._report.checked += 1
            if replayed != recorded:
                return Difference(step.number, "call", recorded, replayed, action.id, result)
        return None

    async def _get_or_issue_grant(self, grant_claims: Json, step_number: int) -> str:
        """Return a grant issued by the sandbox with the recorded `grant_claims`."""
        if (cache_key := repr(grant_claims)) not in self._grants:
            grant_options = {key: value for key, value in grant_claims.items() if key != "tools"}
            self._grants[cache_key] = token = await self._sandbox.operator.issue_grant(
                **grant_options, ttl="3650d"
            )
            if (
                compute_tools_digest(await (await self._sandbox.gateway()).tools(token))
                != grant_claims["tools"]
            ):
                self._report.differences.append(Difference(step_number, "tools", "as recorded", "changed"))
        return self._grants[cache_key]

    async def _replay_action(self, action: Action, *, should_approve: bool) -> tuple[str, Result]:
        gateway, latest_result = await self._sandbox.gateway(), action.latest_result
        # Not always the last attempt: a retry under a narrower grant is refused while the first one runs.
        attempt = next(
            candidate for candidate in action.attempts if latest_result and candidate.id == latest_result.id
        )
        self.recorded_result = action.result
        self._advance_clock(attempt.time)
        grant = await self._get_or_issue_grant(attempt.grant_claims, action.step)
        result = await gateway.call(
            action.tool,
            action.arguments,
            grant=grant,
            context={"as_of": times.to_text(attempt.time), **attempt.context},
            idempotency_key=build_idempotency_key(self._report.run.id, action),
            deduplicate=self._report.run.id,
        )
        if result.status is not Status.APPROVAL_REQUIRED:
            await gateway.acknowledge(result)
            return _describe_decision(result), result
        if not should_approve:
            await gateway.withdraw(result.id)
            return _PARKED, result
        if result.confirmation:
            result = await gateway.confirm_call(result, grant=grant)
        if result.status is Status.APPROVAL_REQUIRED:
            request = await (await self._sandbox.approver(_APPROVERS[0])).show(
                result.approval_id or result.id
            )
            for name in _APPROVERS[: request.needed]:
                await (await self._sandbox.approver(name)).approve(request)
        result = await gateway.wait(result.id)
        await gateway.acknowledge(result)
        return f"{_PARKED}, then {_describe_decision(result)}", result

    def _advance_clock(self, recorded_ms: int) -> None:
        """Advance the clock to the recorded time, for the policy, rate limits and caps."""
        log = self._sandbox.log
        log.advance_clock(max(recorded_ms - log.get_time_ms(), 0))


def _describe_recorded_decision(action: Action) -> str | None:
    if (
        (latest_result := action.latest_result) is None
        or latest_result.status is Status.PENDING
        or latest_result.code in _UNREPRODUCIBLE_CODES
    ):
        return None
    if all(attempt.result and attempt.result.replayed for attempt in action.attempts):
        return None
    decision = _describe_decision(latest_result)
    was_parked = any(attempt.was_parked for attempt in action.attempts)
    if was_parked and latest_result.code in (Code.POLICY_DENIED, Code.POLICY_ERROR):
        return _PARKED  # The second decision depends on the time of the approval, which the run lacks.
    return f"{_PARKED}, then {decision}" if was_parked and decision != _PARKED else decision


def _describe_decision(result: Result) -> str:
    if result.status is Status.APPROVAL_REQUIRED or result.code in _UNAPPROVED_CODES:
        return _PARKED
    was_executed = result.status is not Status.DENIED or result.code in _TOOL_ERROR_BY_CODE
    return _ALLOWED if was_executed else f"refused ({result.code})"


class _ReplayToolset:
    """A toolset with the catalog of a real one. It returns recorded results and runs no tool code."""

    def __init__(self, catalog: Catalog, replay: _ReplayRun) -> None:
        self._catalog, self._replay = catalog, replay
        replay.tools_with_loaders.update(tool.name for tool in catalog.tools if tool.has_loader)
        self._digests = {tool.name: tool.digest for tool in catalog.tools}

    async def load_catalog(self) -> Catalog:
        return self._catalog

    def serve_tools(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def get_digest(self, name: str) -> str | None:
        return self._digests.get(name)

    async def run(self, name: str, arguments: dict[str, Any], call: Call) -> Any:
        recorded = self._replay.recorded_result
        if recorded and recorded.code in _TOOL_ERROR_BY_CODE:
            raise _TOOL_ERROR_BY_CODE[recorded.code]("as recorded")
        return recorded and recorded.output and recorded.output.unwrap_untrusted()
