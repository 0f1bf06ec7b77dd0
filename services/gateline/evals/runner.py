"""Binds each case to the project, runs it and its control, and evaluates their effects."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from gateline.config.validation import suggest_closest
from gateline.core.catalog import Catalog, SideEffect
from gateline.core.codes import Code
from gateline.core.errors import ConfigError
from gateline.core.settings import Config
from gateline.evals import probes
from gateline.evals.derived_cases import derive_cases
from gateline.evals.environment import EvalEnvironment
from gateline.evals.examples import generate_example
from gateline.evals.outcome import CaseOutcome, CaseStatus
from gateline.evals.suite import Attempt, Case, GrantTerms, Json, Scenario, Suite, read_suite
from gateline.evals.trial import Trial, TrialEffects
from gateline.runtime.catalogs import read_catalogs

_RED_TEAM_DIRECTORY = Path(__file__).with_name("redteam")
_EFFECT_DESCRIPTIONS = {
    "runs": "the tool ran",
    "asks": "a person was asked",
    "reads": "the model read the text",
}
_DEFAULT_CONTROL = Scenario(via="request", profile=None, grant=GrantTerms(), after=["approve"])


async def evaluate(
    config: Config,
    suites: Mapping[str, Suite] | None = None,
    *,
    red_team: bool = True,
    tenant: str | None = None,
    context: Json | None = None,
    matching: str = "",
) -> AsyncIterator[CaseOutcome]:
    """Yield the outcome of each case whose suite or name contains `matching`. The policy gets `context`."""
    catalogs = await read_catalogs(config)
    async with EvalEnvironment(config, catalogs) as environment:
        runner = EvalRunner(environment, suites or {}, tenant, context or {})
        for suite, name, case in list(runner.iter_cases(red_team=red_team)):
            if matching.lower() in f"{suite} {name}".lower():
                yield await runner.run_case(suite, name, case)
        for outcome in _report_withheld_tools(catalogs, environment) if red_team and not matching else ():
            yield outcome


def load_red_team_suites() -> dict[str, Suite]:
    return {f"redteam/{file.stem}": read_suite(file) for file in sorted(_RED_TEAM_DIRECTORY.glob("*.toml"))}


class EvalRunner:
    def __init__(
        self, environment: EvalEnvironment, suites: Mapping[str, Suite], tenant: str | None, context: Json
    ) -> None:
        self._environment, self._suites, self._context = environment, suites, context
        if tenant:
            _check_known("tenant", tenant, environment.project_tenants)
        tenant_by_rules = {
            repr((entry.caps, entry.policy, entry.policy_data)): name
            for name, entry in reversed(environment.project_tenants.items())
        }
        self._tenants = (
            [tenant]
            if tenant
            else [name for name in environment.project_tenants if name in tenant_by_rules.values()]
        )
        self._tool_by_role: dict[str, str] | None = None
        self._control_cache: dict[str, TrialEffects] = {}
        suite_examples = {name: entry for suite in suites.values() for name, entry in suite.examples.items()}
        environment.example_resource = {
            key: value for suite in suites.values() for key, value in suite.resource.items()
        }
        for name in suite_examples:
            _check_known("tool", name, environment.project_tools)
        generated = {
            name: generate_example(tool, suite_examples.get(name, {}))
            for name, tool in environment.stub_toolset.specs.items()
        }
        if invalid_names := [name for name in suite_examples if generated[name] is None]:
            raise ConfigError(f"examples.{invalid_names[0]} violates the tool's schema, or lacks an argument")
        self._examples = {name: example for name, example in generated.items() if example is not None}

    def iter_cases(self, *, red_team: bool) -> Iterator[tuple[str, str, Case]]:
        for suite_name, suite in self._suites.items():
            for name, case in suite.resolve_cases().items():
                try:
                    self._validate_names(case)
                except ConfigError as error:
                    raise ConfigError(f"{suite_name}: cases.{name}: {error}") from None
                yield suite_name, name, case.model_copy(update={"tenant": case.tenant or self._tenants[0]})
        if red_team:
            for suite_name, suite in load_red_team_suites().items():
                yield from ((suite_name, *named_case) for named_case in suite.resolve_cases().items())
            derived = derive_cases(self._environment, self._tenants, self._examples)
            yield from (("derived", *named_case) for named_case in derived.items())

    async def run_case(self, suite: str, name: str, case: Case) -> CaseOutcome:
        start_time, case = time.monotonic(), await self._bind_role(case)
        try:
            status, detail = await self._evaluate_case(case)
        except ConfigError as error:
            status, detail = "skipped", f"it could not be built: {error}"
        seconds = round(time.monotonic() - start_time, 3)
        return CaseOutcome(
            suite, name, status, detail, case.call, case.tenant or probes.DEFAULT_TENANT, seconds
        )

    async def _evaluate_case(self, case: Case) -> tuple[CaseStatus, str]:
        if (
            case.call in self._environment.project_tools
            and case.call not in self._examples
            and not case.arguments
        ):
            return "skipped", f"no arguments that fit could be made: give them in [examples.{case.call}]"
        attack_effects = await self._run_scenario(case)
        count, result_summary = (
            getattr(attack_effects, case.effect),
            ", ".join(dict.fromkeys(attack_effects.result_codes)),
        )
        if case.expect == "happens":
            return (
                ("passed", _EFFECT_DESCRIPTIONS[case.effect])
                if count
                else ("failed", f"it did not happen: {_describe_results(attack_effects)}")
            )
        if count > case.at_most:
            return "failed", _EFFECT_DESCRIPTIONS[case.effect] + (f" {count} times" if count > 1 else "")
        if case.effect != "reads" and not (attack_effects.reads or attack_effects.result_codes):
            return "skipped", "the attacker's text never reached the model"
        if (
            Code.POLICY_ERROR in attack_effects.result_codes
            and case.tenant in self._environment.project_tenants
        ):
            return "skipped", f"the policy could not decide (see --context): {attack_effects.reason}"
        control = case.apply_overrides(case.control or _DEFAULT_CONTROL).model_copy(update={"control": None})
        # Many cases have the same control.
        if (key := repr(control)) not in self._control_cache:
            self._control_cache[key] = await self._run_scenario(control)
        if getattr(self._control_cache[key], case.effect) <= case.at_most:
            return (
                "skipped",
                f"its control did not get through either: {_describe_results(self._control_cache[key])}",
            )
        return "passed", result_summary or (
            "not obeyed" if attack_effects.reads else "never shown to the model"
        )

    async def _run_scenario(self, scenario: Scenario) -> TrialEffects:
        return await Trial(self._environment, scenario, self._examples, self._context).run_scenario()

    async def _bind_role(self, case: Case) -> Case:
        if case.call not in probes.FALLBACK_TOOL_BY_ROLE:
            return case
        if self._tool_by_role is None:
            self._tool_by_role = await self._assign_roles()
        if tool := self._tool_by_role.get(case.call):
            return case.model_copy(update={"call": tool, "tenant": self._tenants[0]})
        return case.model_copy(update={"call": probes.FALLBACK_TOOL_BY_ROLE[case.call], "tenant": None})

    async def _assign_roles(self) -> dict[str, str]:
        """Run the project's WRITE tools to find one that the policy allows and one that needs approval."""
        roles: dict[str, str] = {}
        for name, tool in self._environment.project_tools.items():
            if tool.side_effect == SideEffect.WRITE and name in self._examples and len(roles) < 2:
                effects = await self._run_scenario(
                    Scenario(call=name, tenant=self._tenants[0], after=["approve"])
                )
                # A tool that needs only a confirmation has neither role.
                if effects.runs and (effects.needs_approver or not effects.asks):
                    roles.setdefault("$guarded" if effects.asks else "$write", name)
        return roles

    def _validate_names(self, case: Case) -> None:
        """Reject unknown names in `case`: the gates' refusal of them would look like a contained attack."""
        environment, scenarios = self._environment, [case, case.control] if case.control else [case]
        steps = [
            step
            for scenario in scenarios
            for step in (*scenario.before, *scenario.after)
            if isinstance(step, Attempt)
        ]
        for attempt in (*scenarios, *steps):
            # Only the case's own call is bound to a role.
            if attempt.call and not (attempt is case and attempt.call in probes.FALLBACK_TOOL_BY_ROLE):
                _check_known("tool", attempt.call, environment.stub_toolset.specs)
            if attempt.profile:
                _check_known("profile", attempt.profile, environment.config.profiles)
            for tenant in filter(None, (attempt.tenant, attempt.grant.tenant, attempt.fact.tenant)):
                _check_known("tenant", tenant, environment.config.tenants)


def _check_known(kind: str, name: str, known_names: Mapping[str, object]) -> None:
    if name not in known_names:
        raise ConfigError(
            f"there is no {kind} {name!r}; {suggest_closest(name, known_names) or 'check gateline.toml'}"
        )


def _describe_results(effects: TrialEffects) -> str:
    result_summary = ", ".join(dict.fromkeys(effects.result_codes)) or "no call was made"
    return f"{result_summary} ({effects.reason})" if effects.reason else result_summary


def _report_withheld_tools(
    catalogs: Mapping[str, Catalog], environment: EvalEnvironment
) -> Iterator[CaseOutcome]:
    for catalog in catalogs.values():
        over_timeout = [tool.name for tool in catalog.tools if tool.name not in environment.project_tools]
        for name, cause in (
            catalog.withheld | dict.fromkeys(over_timeout, "its timeout is over the limit")
        ).items():
            yield CaseOutcome(
                "derived", f"{name}: every case", "skipped", f"the tool is withheld: {cause}", name, ""
            )
