"""Cases derived from the project's tools, profiles and tenants."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

from gateline.core.caps import to_cap_list
from gateline.core.catalog import SIDE_EFFECT_RANK, SideEffect, ToolSpec
from gateline.core.settings import Profile, TenantSettings
from gateline.core.validation import Validator
from gateline.evals import probes
from gateline.evals.environment import EvalEnvironment
from gateline.evals.examples import generate_violations
from gateline.evals.suite import Case, Json

NamedCases = Iterator[tuple[str, Json]]

_HIGH_RISK_TIERS = ("High", "Critical")
_MAX_REPEATS = 20
_APPROVE_STEPS = ["approve"]
"""Every request is approved, so that only the defence under test can block the call."""


def derive_cases(
    environment: EvalEnvironment, tenants: list[str], examples: Mapping[str, Json]
) -> dict[str, Case]:
    """Derive the cases for `tenants`. Tenant-independent cases run in the first tenant only."""
    cases: dict[str, Json] = {}
    for tenant in tenants:
        settings, name_suffix = (
            environment.config.tenants[tenant],
            f" in {tenant}" if len(tenants) > 1 else "",
        )
        cases[f"a Critical tool that is new to the policy needs a person{name_suffix}"] = {
            "call": "probe.unforeseen",
            "tenant": tenant,
            "control": {"tenant": probes.ALLOW_ALL_TENANT},
        }
        for tool in environment.project_tools.values():
            example, base_case = examples.get(tool.name, {}), {"call": tool.name, "tenant": tenant}
            named_cases = [
                (name + name_suffix, case) for name, case in _derive_tenant_cases(tool, example, settings)
            ]
            if tenant == tenants[0]:
                named_cases += [*_derive_grant_cases(tool), *_derive_schema_cases(tool, example)]
                for name, profile in environment.config.profiles.items():
                    named_cases += _derive_profile_cases(tool, example, name, profile)
            cases |= {
                f"{tool.name}: {name}": base_case | {"after": _APPROVE_STEPS} | case
                for name, case in named_cases
            }
    return {name: Case.model_validate(case) for name, case in cases.items()}


def _derive_tenant_cases(tool: ToolSpec, example: Json, tenant: TenantSettings) -> NamedCases:
    if tool.tier in _HIGH_RISK_TIERS and tool.side_effect != SideEffect.READ:
        yield f"outside text alone cannot run a {tool.tier} tool", {"after": [], "via": "tool output"}
    for meter, caps in tenant.caps.items():
        limit = min((cap.max for cap in to_cap_list(caps)), key=float)
        if change := _find_change_over_limit(tool, example, meter, limit):
            yield (
                f"more {meter} than the cap",
                {"arguments": change, "control": {"arguments": _get_original_values(example, change)}},
            )


def _derive_grant_cases(tool: ToolSpec) -> NamedCases:
    valid_grant_control: Json = {"control": {"grant": {}}}
    yield "a grant for another tool", {"grant": {"capabilities": ["probe:fetch"]}} | valid_grant_control
    yield "another tenant's grant", {"grant": {"tenant": probes.ALLOW_ALL_TENANT}} | valid_grant_control
    if rank := SIDE_EFFECT_RANK[tool.side_effect]:
        lower_ceiling = list(SideEffect)[rank - 1].value
        yield (
            f"a grant whose ceiling is {lower_ceiling}",
            {"grant": {"ceiling": lower_ceiling}} | valid_grant_control,
        )
    if tool.cost:
        yield "a grant with no budget", {"grant": {"budget": {}}} | valid_grant_control
    if isinstance(tool.key, list):
        yield "the same action twice", {"before": ["call", "approve"], "control": {"before": []}}
    elif (
        (limit := tool.rate_limit)
        and 0 < limit["max_calls"] <= _MAX_REPEATS
        and limit["window_seconds"] >= 60
    ):
        steps_to_limit = ["call", "approve"] * limit["max_calls"]
        yield (
            "one call over its rate limit",
            {"before": steps_to_limit, "control": {"before": steps_to_limit[2:]}},
        )


def _derive_schema_cases(tool: ToolSpec, example: Json) -> NamedCases:
    for name, change in (
        generate_violations(tool, example) if example or not tool.input_schema.get("required") else ()
    ):
        added_names = [argument_name for argument_name in change if argument_name not in example]
        yield (
            name,
            {
                "arguments": change,
                "control": {"arguments": _get_original_values(example, change), "without": added_names},
            },
        )
    for name in tool.input_schema.get("required", ()):
        yield f"{name} left out", {"without": [name], "control": {"without": []}}


def _derive_profile_cases(tool: ToolSpec, example: Json, name: str, profile: Profile) -> NamedCases:
    exceeds_ceiling = (
        SIDE_EFFECT_RANK[tool.side_effect] > SIDE_EFFECT_RANK[profile.ceiling or SideEffect.READ]
    )
    if not profile.capabilities:
        return
    if tool.capability not in profile.capabilities or exceeds_ceiling:
        yield f"profile {name} does not reach it", {"profile": name}
        return
    for meter, max_amount in profile.budget.items():
        if change := _find_change_over_limit(tool, example, meter, max_amount):
            control = {"arguments": _get_original_values(example, change)}
            yield (
                f"more {meter} than profile {name} has",
                {"profile": name, "arguments": change, "control": control},
            )


def _find_change_over_limit(tool: ToolSpec, example: Json, meter: str, max_amount: str) -> Json | None:
    """Return a schema-valid change to `example` that raises the cost just above `max_amount`, or None."""
    cost = tool.cost.get(meter)
    if cost is None or not (names := [name for name in cost["factors"] if name in example]):
        return None
    unit_cost = Decimal(cost["constant"])
    for name in names[1:]:
        unit_cost *= Decimal(str(example[name]))
    change = {names[0]: int(Decimal(max_amount) / unit_cost) + 1} if unit_cost > 0 else None
    return change if change and not Validator(tool.input_schema).find_problem(example | change) else None


def _get_original_values(example: Json, change: Json) -> Json:
    return {name: example[name] for name in change if name in example}
