import sys

import pytest

from gateline.engines import PolicyError
from tests.engines.helpers import build_cedar_bundle, build_input, list_outcomes

PERMIT = "permit (principal, action, resource)"
FORBID = "forbid (principal, action, resource)"
ARGUMENT_N = "context.action.arguments.n"


@pytest.mark.parametrize("failing_policy", [FORBID, f"@require_approval {PERMIT}"])
async def test_policy_that_errors_denies_though_another_permits(private_engines, failing_policy):
    bundle = build_cedar_bundle(f"{PERMIT};\n\n{failing_policy} when {{ {ARGUMENT_N} > 1 }};")
    decisions = await private_engines.decide(bundle, [build_input(), build_input(n=0)], 30)
    assert list_outcomes(decisions) == ["failed", "ALLOW"]
    assert "policy.cedar:3" in decisions[0].reasons[0]


async def test_strictest_approval_wins_and_no_permit_denies(private_engines):
    bundle = build_cedar_bundle(
        f'@require_approval {PERMIT} when {{ {ARGUMENT_N} > 1 }}; // a; comment\n@reason("a; b") '
        f'@require_approval("3") {PERMIT} when {{ {ARGUMENT_N} > 2 }};'
    )
    none, one, three = await private_engines.decide(bundle, [build_input(n=n) for n in (1, 2, 3)], 30)
    assert list_outcomes([none, one, three]) == ["DENY", "REQUIRE_APPROVAL", "REQUIRE_APPROVAL"]
    assert (one.approvers, three.approvers, three.reasons) == (1, 3, ["a; b"])


@pytest.mark.parametrize(
    ("value", "condition", "outcome"),
    [
        (1, 'principal == Agent::"bot" && action == Action::"place_order"', "ALLOW"),
        (1, 'resource == Tenant::"acme"', "ALLOW"),
        (50.0, f"{ARGUMENT_N} == 50", "ALLOW"),
        (2**63 - 1, f"{ARGUMENT_N} == 9223372036854775807", "ALLOW"),
        (2**63, f"{ARGUMENT_N} > 0", "failed"),
        (50.25, f'{ARGUMENT_N} == decimal("50.25")', "ALLOW"),
        (50.25, f"{ARGUMENT_N} <= 50", "failed"),
        (50.00001, f'{ARGUMENT_N}.lessThanOrEqual(decimal("50.0"))', "failed"),
        (50.00001, "context.micros.action.arguments.n == 50000010", "ALLOW"),
        (50, "context.micros.action.arguments.n == 50 * 1000000", "ALLOW"),
        (1e-7, "context.micros.action.arguments.n <= 0", "failed"),
        (None, "context.action.arguments has n", "DENY"),
        (["a", None], f'["a"].containsAll({ARGUMENT_N})', "DENY"),
        ({"__entity": {"type": "Agent", "id": "bot"}}, f"{ARGUMENT_N} == principal", "failed"),
    ],
)
async def test_values_map_to_cedar_without_rounding(private_engines, value, condition, outcome):
    assert list_outcomes(
        await private_engines.decide(
            build_cedar_bundle(f"{PERMIT} when {{ {condition} }};"), [build_input(n=value)], 30
        )
    ) == [outcome]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (f"{PERMIT} when {{ 1 + }};", "unexpected token"),
        (PERMIT, "unexpected end"),
        (f"@require_aproval {PERMIT};", "unknown annotation"),
        (f'@require_approval("0") {PERMIT};', "1 to 100"),
        (f"@require_approval {FORBID};", "on a permit"),
        ("forbid (principal == ?principal, action, resource);", "template"),
    ],
)
async def test_bad_policy_is_refused_with_file_and_line(private_engines, policy, cause):
    with pytest.raises(PolicyError, match=rf"^policy\.cedar:3: .*{cause}"):
        await private_engines.check_bundle(build_cedar_bundle(f"{PERMIT};\n// note\n{policy}"))


async def test_file_with_no_policy_is_refused(private_engines):
    with pytest.raises(PolicyError, match="defines no decision"):
        await private_engines.check_bundle(build_cedar_bundle("// later"))


async def test_missing_extra_is_named(private_engines, monkeypatch):
    monkeypatch.setitem(sys.modules, "cedarpy", None)
    monkeypatch.delitem(sys.modules, "gateline.engines.cedar", raising=False)
    with pytest.raises(PolicyError, match=r"pip install '\.\[cedar\]'"):
        await private_engines.check_bundle(build_cedar_bundle(f"{PERMIT};"))


async def test_annotations_require_a_role_and_a_confirmation_and_read_tenant_data(private_engines):
    bundle = build_cedar_bundle(
        f"@require_confirmation {PERMIT};"
        f'@require_role("finance") {PERMIT} when {{ {ARGUMENT_N} > context.tenant.limit }};'
        f'@require_role("legal") {PERMIT} when {{ {ARGUMENT_N} > 100 }};'
    )
    inputs = [build_input(n=n) | {"tenant": {"limit": 5}} for n in (1, 6, 101, 1)]
    for input in inputs[:3]:
        input["actor"]["on_behalf_of"] = "dana"
    small, large, *failures = await private_engines.decide(bundle, inputs, 30)
    assert (small.confirmation, small.approvers, small.role) == (True, 0, None)
    assert (large.confirmation, large.approvers, large.role) == (True, 1, "finance")
    assert list_outcomes(failures) == ["failed", "failed"]


async def test_matching_policies_add_their_labels_and_read_the_sessions(private_engines):
    bundle = build_cedar_bundle(
        f'@labels("private, hr") {PERMIT}; @labels("hr") {PERMIT};'
        f'@labels("refused") {FORBID} when {{ context.session.labels.contains("untrusted") }};'
    )
    inputs = [build_input() | {"session": {"labels": labels}} for labels in ([], ["untrusted"])]
    decisions = await private_engines.decide(bundle, inputs, 30)
    assert [(decision.effect, decision.labels) for decision in decisions] == [
        ("ALLOW", ["hr", "private"]),
        ("DENY", ["refused"]),
    ]


@pytest.mark.parametrize("annotation", ["@labels", '@labels("Private")', '@labels("a b")'])
async def test_invalid_labels_annotation_is_a_load_error(private_engines, annotation):
    with pytest.raises(PolicyError, match="@labels takes"):
        await private_engines.check_bundle(build_cedar_bundle(f"{annotation} {PERMIT};"))
