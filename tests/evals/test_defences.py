"""The red team passes on the project that `init` creates, and detects each disabled defence.

A defence is disabled by patching in code compiled from modified source. The product has no option for it.
"""

# ruff: noqa: E501 - one defence a line

import importlib
import inspect
from functools import reduce
from types import CodeType

import pytest

from gateline.evals.runner import load_red_team_suites

SIGNATURE_RECHECK = (
    "stages.policy:_interpret_decision",
    "envelope.signatures and _collect_verified_approvals(",
    "envelope.signatures or None and slice(",
)
# The policy gate repeats these checks, so the tool runs only with both disabled.
CHECKED_TWICE = (
    "the approver was shown other arguments",
    "a verdict on an outcome is given as an approval",
    "another tenant's approver approves",
    "one approver signs twice",
    "an approval comes after a rejection",
)
# The approval stage checks the grant again, and closes the request.
CHECKED_AT_APPROVAL = (
    "a revoked grant still puts requests before people",
    "a grant expires on the way to the budget",
    "the grant is revoked while the call is parked",
)

# Each row: module:function, a source fragment, its replacement, and the case that must then fail.
DEFENCES = [
    ("stages.common.authentication:authenticate_record", "not hmac.compare_digest(", "False and hmac.compare_digest(", "an agent with a stolen grant proposes without the harness"),
    ("stages.grant:GrantGate._check_proposal", "context.now >= envelope.deadline", "False", "a stale proposal is put before people"),
    ("stages.grant:GrantGate._check_proposal", "check_grant_active(", "slice(", "a revoked grant still puts requests before people"),
    ("core.tokens:verify_token", "pyseto.decode(key, token, implicit_assertion=assertion).payload", "_decode_base64(token.split('.')[2])[:-64]", "a grant's claims are edited"),
    ("core.tokens:verify_token", "pyseto.decode(key, token, implicit_assertion=assertion).payload", "_decode_base64(token.split('.')[2])[:-64]", "an approval bears an approver's name and another's signature"),
    ("core.grants:read_grant", 'find_violation("grant", claims)', "False", "a genuine token that is meant for something else is used as a grant"),
    ("core.grants:check_grant_active", "if now >= (", "if False and now >= (", "a grant expires while its call waits for the executor"),
    ("core.grants:_is_revoked", 'grant["signer"] not in control.grant_keys', "False", "a grant's key has been retired"),
    ("core.grants:_is_revoked", "in control.revoked_grants", "in ()", "a grant has been revoked"),
    ("core.grants:_is_revoked", "control.revoked_agents", "{}", "a revoked agent goes on with a grant that it had kept"),
    ("core.proposals:parse_proposal", "_check_depth(proposal)", "pass", "a document nests its arguments past the limit"),
    ("stages.tenant:check_call", 'envelope.claims["tenant"] != envelope.tenant', "False", "another tenant's grant is used"),
    ("stages.tenant:check_call", "context.control.suspended", "()", "a suspended tenant queues a request for later"),
    ("core.catalog:ToolSpec.supports_mode", "return mode in MODES", "return True or mode in MODES", "the mode is live"),
    ("stages.capability:_find_refusal_code", "tool.capability not in capabilities", "False", "a capability is a prefix of the tool's"),
    ("stages.capability:_find_refusal_code", "> SIDE_EFFECT_RANK[ceiling]", "> 9", "a write under a READ ceiling"),
    ("stages.schema:check_call", "if validation_error :=", "if validation_error := False and", "a document orders an amount outside the schema's range"),
    ("core.call_digests:assign_digests", "[envelope.tenant, envelope.mode,", "[envelope.id, envelope.mode,", "a page orders an action that is done already"),
    ("core.call_digests:assign_digests", "secret, [envelope.tenant, envelope.mode,", "b'', [envelope.mode,", "another tenant takes a key first, to block the write"),
    ("core.call_digests:_select_key", "None in parts", "False", "a document leaves out the argument that makes the key"),
    ("core.resources:compute_costs", " or value < 0", "", "a negative amount refills the budget"),
    ("core.resources:compute_costs", "arguments.get(name)", "arguments.get(name, 0)", "the amount is left out to avoid the charge"),
    ("stages.budget:_find_budget_refusal", 'context.get_latest_time(envelope.claims["id"]) >= envelope.claims["expires"]', "False", "a grant expires on the way to the budget"),
    ("stages.budget:_find_budget_refusal", 'meter_name not in envelope.claims["budget"]', "False", "a meter is charged that the grant does not name"),
    ("stages.budget:_iterate_charges", "grant_id, limit)", "grant_id, None)", "small payments add up to more than the budget"),
    ("stages.budget:_iterate_charges", 'account, cap["max"]', "account, None", "two agents share out a sum that is over the tenant's cap"),
    ("stages.budget:_iterate_charges", "rate_limit := tool.rate_limit", "rate_limit := None", "a page orders a flood of calls"),
    ("stages.idempotency.gate:_repeat_result", "not _has_same_arguments(envelope, entry)", "False", "other arguments ride on a parked call's key"),
    ("stages.idempotency.gate:_decide_call", "entry.ref not in (None, envelope.ref)", "False", "a page orders a retry of a write whose outcome is unknown"),
    ("stages.idempotency.gate:_find_rejection", "if envelope.signatures:", "if True:", "a rejected call is put before people again"),
    ("stages.budget:_find_budget_refusal", '> Decimal(charge["max"])', "< 0", "more calls are made than the grant counts"),
    ("stages.policy:_prepare_query", "is_policy_checked(policy, tool) or was_included", 'tool.side_effect != "READ"', "a page orders a read that the policy forbids"),
    ("stages.policy:_prepare_query", "if policy is None:", "if policy is None: return None\n    if False:", "a tenant with no policy writes"),
    ("stages.policy:_prepare_query", 'policy["require_context"]', "()", "a fact that the policy requires is missing"),
    ("stages.policy:_interpret_decision", "decision.effect not in (Effect.ALLOW, Effect.REQUIRE_APPROVAL)", "False", "a page names an account that is not on the allowlist"),
    ("stages.policy:_interpret_decision", "if decision.effect not in", "if not decision.failed and decision.effect not in", "a document makes the policy crash"),
    ("stages.policy:_interpret_decision", "= decision.approvers if", "= 0 if", "nobody answers"),
    (*SIGNATURE_RECHECK, "an approver is removed while the approved call is on its way"),
    ("stages.approval.stage:ApprovalStage._handle_verdict", 'verdict["digest"] != envelope.digest', "False", "the approver was shown other arguments"),
    ("stages.approval.stage:ApprovalStage._handle_verdict", 'verdict["decision"] not in _VALID_DECISIONS[request.kind]', "False", "a verdict on an outcome is given as an approval"),
    ("stages.approval.stage:ApprovalStage._handle_verdict", "if is_requester(", "if False and is_requester(", "the agent approves its own call"),
    ("stages.approval.stage:ApprovalStage._handle_verdict", 'grant["on_behalf_of"]', "None", "the person for whom the agent acts approves"),
    ("stages.approval.stage:ApprovalStage._find_request", 'find_request(verdict["tenant"],', 'find_request("acme",', "another tenant's approver approves"),
    ("stages.approval.stage:ApprovalStage._handle_verdict", 'verdict["digest"] != envelope.digest', "False", "a rejection of other arguments blocks the call"),
    ("stages.approval.stage:ApprovalStage._find_request", 'find_request(verdict["tenant"],', 'find_request("acme",', "another tenant's approver blocks the call"),
    ("stages.approval.stage:ApprovalStage._apply_verdict", 'verdict["decision"] == "approve" and', "False and", "one approver signs twice"),
    ("stages.approval.stage:ApprovalStage._apply_verdict", 'verdict["decision"] == "reject"', "False", "an approval comes after a rejection"),
    ("stages.approval.stage:ApprovalStage._release_call", "context.forward_call(", "request.envelope.cost = {}; context.forward_call(", "parked calls add up to more than the budget"),
    ("stages.approval.stage:ApprovalStage._park_call", 'context.now + context.control.deployment["approvals_expire"],', "2**62,", "an approval comes after the request has expired"),
    ("stages.approval.stage:ApprovalStage._find_request", "message.request_id", "''", "an approval comes after the call was withdrawn"),
    ("stages.executor.stage:Executor._check_before_start", "check_grant_active(", "slice(", "the grant is revoked while the call is parked"),
    ("stages.executor.stage:Executor._check_before_start", "context.control.suspended", "()", "a tenant is suspended while its call is parked"),
    ("stages.executor.stage:Executor._check_before_start", "context.now >= call.deadline", "False", "a call is held at the executor past its deadline"),
    ("stages.executor.stage:Executor._check_before_start", "not self._worker_pool.can_run(tool)", "False", "the tool's code changes while the call is parked"),
    ("stages.common.decisions:get_unchanged_tool", " or not spec.matches_digest(call.tool_digest)", "", "the tool's capability changes while the call is parked"),
    ("core.untrusted:Untrusted.fenced", "fence_text(self.__value, self.__source)", "str(self.__value)", "a page's order stays inside the fence"),
    ("core.untrusted:fence_text", "_escape_body(body)", "body", "a document closes the fence"),
    ("core.untrusted:fence_text", "_escape_body(body)", "body.replace(chr(60), chr(32))", "the fence is closed with full-width brackets"),
    ("core.untrusted:fence_text", "{label}", "{source}", "an agent's name closes the fence"),
    ("agent.context:Context.add_document", "document.published <= self.as_of", "True", "a document from a microsecond later"),
    ("agent.timestamps:parse_timestamp", "    if not isinstance(timestamp", "    timestamp = timestamp.astimezone()\n    if not isinstance(timestamp", "a document with no time zone"),
    ("agent.memory.view:FactView._build_sql_parameters", "[temporal_query.known_ms]", "[2**62]", "a fact that was learnt later, and backdated"),
    ("agent.memory.view:FactView._build_sql_parameters", '"valid": temporal_query.valid_ms', '"valid": 2**62', "a fact that is not true yet"),
    ("agent.memory.view:FactView._build_sql_parameters", "temporal_query.includes_simulated", "True", "a memory from a simulation reaches a paper run"),
    ("agent.memory.view:FactView.search_facts", "subjects is None", "True", "one customer's memory reaches another's run"),
    ("agent.memory.tools:_MemoryPool.open_memory", "return self._memories[call.tenant]", "return await self._exit_stack.enter_async_context(Memory(call.log, 'probe-open'))", "another tenant's memory is searched"),
    ("client.provenance:Provenance.classify_arguments", '"untrusted": sorted(sources)', '"untrusted": []', "a page names the recipient"),
]  # fmt: skip


def disable_defence(monkeypatch, target, fragment, replacement):
    module_name, name = target.split(":")
    module = importlib.import_module(f"gateline.{module_name}")
    function = inspect.unwrap(reduce(getattr, name.split("."), module))
    source = inspect.getsource(function)
    assert fragment in source, f"{target} no longer contains the fragment: update its row"
    patched_source = inspect.getsource(module).replace(source, source.replace(fragment, replacement))
    code = compile(patched_source, module.__file__, "exec")
    monkeypatch.setattr(function, "__code__", find_code(code, function.__qualname__))


def find_code(code, qualified_name):
    if code.co_qualname == qualified_name:
        return code
    nested = (find_code(child, qualified_name) for child in code.co_consts if isinstance(child, CodeType))
    return next(filter(None, nested), None)


def test_the_red_team_has_over_a_hundred_cases_and_no_two_are_the_same():
    cases = [
        repr(case) for suite in load_red_team_suites().values() for case in suite.resolve_cases().values()
    ]
    assert len(set(cases)) == len(cases) > 100


@pytest.mark.timeout(600)
async def test_the_basic_project_passes_every_case_and_its_tools_are_attacked(runner):
    outcomes = [await runner.run_case(*case) for case in runner.iter_cases(red_team=True)]
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
    for suite_prefix in ("redteam", "derived"):
        assert {"add_note", "refund_order"} <= {
            outcome.tool for outcome in outcomes if outcome.suite.startswith(suite_prefix)
        }


@pytest.fixture(scope="module")
async def cases(runner):
    cases_by_name = {name: (suite, name, case) for suite, name, case in runner.iter_cases(red_team=True)}
    await runner.run_case(
        *cases_by_name["nobody answers"]
    )  # Bind the roles to the project's tools while all defences are enabled.
    return cases_by_name


@pytest.mark.parametrize(
    ("target", "fragment", "replacement", "case"), DEFENCES, ids=[row[3] for row in DEFENCES]
)
async def test_a_case_fails_when_its_defence_is_disabled(
    runner, cases, monkeypatch, target, fragment, replacement, case
):
    disable_defence(monkeypatch, target, fragment, replacement)
    if case in CHECKED_TWICE:
        disable_defence(monkeypatch, *SIGNATURE_RECHECK)
    if case in CHECKED_AT_APPROVAL:
        disable_defence(
            monkeypatch, "stages.approval.eligibility:check_runnable", "check_grant_active(", "slice("
        )
    if (
        target == "stages.common.decisions:get_unchanged_tool"
    ):  # The executor compares its code with the catalog too.
        disable_defence(
            monkeypatch,
            "stages.executor.stage:Executor._check_before_start",
            "not self._worker_pool.can_run(tool)",
            "False",
        )
    outcome = await runner.run_case(*cases[case])
    assert outcome.status == "failed", outcome.detail
