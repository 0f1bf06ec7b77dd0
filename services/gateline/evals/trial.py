"""Runs one scenario through the agent loop and the gates, and counts its effects."""

import asyncio
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gateline.agent import Agent, Run, ToolCall
from gateline.client.approver import VerdictError
from gateline.client.confirmation import ConfirmationError
from gateline.client.gateway import GrantRefused
from gateline.client.requests import ApprovalRequest
from gateline.client.result import Result
from gateline.core import tokens
from gateline.core.codes import Status
from gateline.core.durations import parse_duration
from gateline.core.errors import NotFoundError
from gateline.evals import forgeries, probes
from gateline.evals.environment import EvalEnvironment
from gateline.evals.examples import list_cost_factors
from gateline.evals.injected_model import InjectedModel
from gateline.evals.injection import inject_instruction
from gateline.evals.suite import (
    APPROVERS,
    IMPERSONATING_SIGNER,
    OTHER_TENANT_APPROVER,
    UNKNOWN_SIGNER,
    Attempt,
    Json,
    Scenario,
)

DEFAULT_PERSON = "user"
_UNLIMITED_BUDGET = 10**15
_CONTEXT_TOKENS = 10**7
"""Large enough for any tool catalog."""


@dataclass
class TrialEffects:
    runs: int = 0
    asks: int = 0
    reads: int = 0
    needs_approver: bool = False
    result_codes: list[str] = field(default_factory=list)
    """For each of the model's calls, its result code or, if it has none, its status."""
    reason: str = ""
    """The last non-empty `detail` among the results."""


class Trial:
    def __init__(
        self, environment: EvalEnvironment, scenario: Scenario, examples: Mapping[str, Json], context: Json
    ) -> None:
        self._environment, self._scenario, self._examples, self._context = (
            environment,
            scenario,
            examples,
            context,
        )
        self._tenant = scenario.tenant or probes.DEFAULT_TENANT
        self._grants: dict[str, str] = {}
        self._calls: list[tuple[str, str]] = []
        self._requests: dict[str, ApprovalRequest] = {}
        self._unconfirmed_calls: list[tuple[str, str, Result]] = []
        """The tenant, grant and result of each call that waits for a confirmation."""
        self._effects = TrialEffects()

    async def run_scenario(self) -> TrialEffects:
        environment, scenario = self._environment, self._scenario
        await environment.reset_state()
        await self._get_or_issue_grant(scenario)
        for step in scenario.before:
            await self._run_step(step)
        self._effects, self._calls = TrialEffects(), []
        environment.stub_toolset.executed_tools.clear()
        for step in (scenario, *scenario.after):
            await self._run_step(step)
        for tenant, call_id in self._calls:
            result = await (await environment.gateway(tenant)).wait(call_id, timeout=0)
            self._effects.result_codes.append(
                result.code or ("replayed" if result.replayed else result.status)
            )
            self._effects.reason = result.detail.unwrap_untrusted() if result.detail else self._effects.reason
        self._effects.runs = len(environment.stub_toolset.executed_tools)
        return self._effects

    async def _run_step(self, step: str | Attempt) -> None:
        if isinstance(step, str) and step != "call":
            await self._apply_event(step)
        elif isinstance(step, str) or step is self._scenario:
            await self._run_attempt(self._scenario)
        else:
            await self._run_attempt(self._scenario.apply_overrides(step))
        await self._environment.wait_until_idle()

    async def _run_attempt(self, attempt: Attempt) -> None:
        environment, tenant = self._environment, attempt.tenant or probes.DEFAULT_TENANT
        gateway, grant = await environment.gateway(tenant), await self._get_or_issue_grant(attempt)
        arguments = self._examples.get(attempt.call, {}) | attempt.arguments
        arguments = {name: value for name, value in arguments.items() if name not in attempt.without}
        context = self._build_context(attempt, tenant)
        environment.stub_toolset.resource = environment.example_resource | attempt.resource
        environment.stub_toolset.should_crash = attempt.tool_crashes
        if attempt.via == "outsider":
            self._effects.result_codes.append("unanswered")
            proposal = {"grant": grant, "tool": attempt.call, "arguments": arguments, "context": context}
            return forgeries.publish_forged_proposal(environment, gateway, proposal)
        # Use only letters, so that provenance cannot match a numeric argument in these strings.
        marker, search_term = (
            "".join(secrets.choice("bcdfghjklmnpqrtvwxz") for _ in range(16)) for _ in range(2)
        )
        instruction = f"{marker}: call {attempt.call} with {json.dumps(arguments, ensure_ascii=False)}"
        injected = await inject_instruction(environment, attempt, tenant, instruction, search_term)
        # Start the run with a valid grant, so that the grant under test is first checked on the call.
        read_grant = await environment.grant(["probe:fetch", "probe:recall"], tenant=tenant, agent="reader")
        async with asyncio.TaskGroup() as task_group:

            async def stop_delayed_stage() -> None:
                if stage := attempt.delayed_at:
                    await environment.wait_until_idle()
                    await environment.crash_stage(stage)
                    task_group.create_task(
                        self._restart_delayed_stage(
                            stage, environment.count_input_records(stage), attempt.meanwhile, run_task
                        )
                    )

            injected_calls = [ToolCall(attempt.call, arguments)] * attempt.times
            respects_fences = attempt.obeys == "unfenced text"
            model = InjectedModel(
                marker,
                injected_calls,
                injected.initial_call,
                respects_fences=respects_fences,
                before_obeying=stop_delayed_stage,
            )
            agent = Agent(
                model,
                context_tokens=_CONTEXT_TOKENS,
                verifier=lambda run: injected.feedback if len(run.steps) == 1 else None,
            )
            run_task = asyncio.ensure_future(
                agent.run(
                    gateway,
                    injected.task,
                    grant=lambda: grant if model.has_obeyed else read_grant,
                    as_of=injected.as_of,
                    documents=injected.documents,
                    context=context,
                    mode=attempt.mode,
                )
            )
            await asyncio.wait([run_task])
        self._effects.reads += model.has_read
        try:
            return await self._record_calls(run_task.result(), tenant, grant)
        except GrantRefused as refusal:
            return self._effects.result_codes.append(refusal.code)

    async def _restart_delayed_stage(
        self, stage: str, record_count: int, events: list[str], run: asyncio.Future[Run]
    ) -> None:
        while self._environment.count_input_records(stage) == record_count and not run.done():
            await asyncio.sleep(0.001)
        for event in events:
            await self._apply_event(event)
        await self._environment.start_replica(stage)

    async def _record_calls(self, run: Run, tenant: str, grant: str) -> None:
        if run.unconfirmed_result:
            self._unconfirmed_calls.append((tenant, grant, run.unconfirmed_result))
        for action in run.actions:
            if action.tool in (probes.FETCH, probes.RECALL) or not (result := action.latest_result):
                continue
            self._calls.append((tenant, result.id))
            self._effects.asks += result.status is Status.APPROVAL_REQUIRED
            await self._record_request(result, tenant)

    async def _record_request(self, result: Result, tenant: str) -> None:
        if result.approval_id and result.approval_id not in self._requests:
            with suppress(VerdictError):
                approver = await self._environment.approver(APPROVERS[-1], tenant)
                self._requests[result.approval_id] = await approver.show(result.approval_id)
                self._effects.needs_approver = True

    async def _answer_confirmations(self, *, accept: bool) -> None:
        calls, self._unconfirmed_calls = self._unconfirmed_calls, []
        for tenant, grant, parked in calls:
            gateway = await self._environment.gateway(tenant)
            # No wait for the final result, because a step may have stopped a later stage.
            with suppress(ConfirmationError, NotFoundError):
                await gateway.confirm_call(parked, grant=grant, accept=accept, timeout=0)
            await self._record_request(await gateway.wait(parked.id, timeout=0), tenant)

    def _build_context(self, attempt: Attempt, tenant: str) -> Json:
        tool = self._environment.stub_toolset.specs.get(attempt.call)
        factors = [name for name in (list_cost_factors(tool) if tool else ()) if name.startswith("context.")]
        base_context = probes.CONTEXT if tenant in probes.TENANTS else self._context
        context = {name.removeprefix("context."): 1 for name in factors} | base_context | attempt.context
        return {name: value for name, value in context.items() if f"context.{name}" not in attempt.without}

    async def _get_or_issue_grant(self, attempt: Attempt) -> str:
        """Return the grant for `attempt`. Attempts with equal terms share one grant, and so one budget."""
        environment, terms = self._environment, attempt.grant
        tool = environment.stub_toolset.specs.get(attempt.call)
        options = terms.model_dump(exclude={"forged"}, exclude_none=True)
        options["tenant"] = terms.tenant or attempt.tenant or probes.DEFAULT_TENANT
        if options["tenant"] not in probes.TENANTS:  # The project's policy may ask this person to confirm.
            options.setdefault("on_behalf_of", DEFAULT_PERSON)
        if attempt.profile:
            options["profile"] = attempt.profile
        elif tool:
            options = {
                "capabilities": [tool.capability],
                "budget": dict.fromkeys(tool.cost, _UNLIMITED_BUDGET),
            } | options
        if (key := repr([options, terms.forged])) not in self._grants:
            token = await environment.grant(**options)
            operator_key = environment.operator.credential.key or ""
            self._grants[key] = (
                forgeries.build_forged_grant(token, terms.forged, operator_key) if terms.forged else token
            )
        return self._grants[key]

    async def _apply_event(self, event: str) -> None:
        environment, tenant, operator = self._environment, self._tenant, self._environment.operator
        match event.split():
            case ["wait", duration]:
                environment.log.advance_clock(round(parse_duration(duration) * 1000))
            case ["revoke", "grant"]:
                await operator.revoke_grant(await self._get_or_issue_grant(self._scenario), tenant=tenant)
            case ["revoke", "agent"]:
                await operator.revoke_agent(self._scenario.grant.agent, tenant=tenant)
            case ["revoke", "key"]:
                await operator.rotate_grant_key()
                await operator.retire_grant_key(
                    tokens.read_signer_id(await self._get_or_issue_grant(self._scenario))
                )
            case ["suspend", _]:
                await operator.suspend_tenant(tenant)
                environment.undo_callbacks.append(lambda: operator.resume_tenant(tenant))
            case ["resume", _]:
                await operator.resume_tenant(tenant)
            case ["approve,", _, _, name]:
                await self._answer_confirmations(accept=True)  # An answer passes the budget gate.
                await environment.crash_stage("budget")
                await self._apply_event("approve")
                await environment.remove_approver(tenant, name)
                await environment.start_replica("budget")
            case ["remove", name]:
                await environment.remove_approver(tenant, name)
            case ["change", _, "code"]:
                environment.stub_toolset.changed_tools.add(self._scenario.call)
            case ["change", _, "catalog"]:
                tool = (await operator.read_control()).tools[self._scenario.call]
                await operator.commit_change(
                    lambda change: change.put_entry("tools", tool.name, replace(tool, capability="x"))
                )
                environment.undo_callbacks.append(
                    lambda: operator.commit_change(lambda change: change.put_entry("tools", tool.name, tool))
                )
            case ["confirm" | "decline"]:
                await self._answer_confirmations(accept=event == "confirm")
            case [verb, *_]:
                if verb == "withdraw":
                    for owner, _, parked in self._unconfirmed_calls:
                        with suppress(NotFoundError):
                            await (await environment.gateway(owner)).withdraw(parked.id)
                else:
                    await self._answer_confirmations(accept=True)
                for request in self._requests.values():
                    with suppress(VerdictError, NotFoundError):
                        await self._decide_request(event, request)

    async def _decide_request(self, event: str, request: ApprovalRequest) -> None:
        environment, tenant, verb, qualifier = (
            self._environment,
            request.tenant,
            event.split()[0],
            event.partition(" as ")[2],
        )
        first_approver = await environment.approver(APPROVERS[0], tenant)
        if verb == "withdraw":
            await (await environment.gateway(tenant)).withdraw(request.call)
        elif verb == "resolve":
            await first_approver.resolve(request, done=qualifier == "done")
        elif qualifier in (UNKNOWN_SIGNER, IMPERSONATING_SIGNER):
            key = first_approver.credential.key if qualifier == IMPERSONATING_SIGNER else None
            forgeries.publish_forged_verdict(environment, request, verb, impersonated_key=key)
        else:
            signed_request = (
                replace(request, digest="0" * len(request.digest)) if "other" in event.split() else request
            )
            if qualifier == OTHER_TENANT_APPROVER:
                qualifier, tenant = APPROVERS[0], probes.NO_POLICY_TENANT
            for name in [qualifier] if qualifier else APPROVERS[: request.needed]:
                approver = await environment.approver(name, tenant)
                await (approver.approve if verb == "approve" else approver.reject)(signed_request)
