import uuid

from gateline.core.policy import Effect, PolicyBundle


def build_input(**arguments):
    return {
        "action": {
            "tool": "place_order",
            "capability": "trade:paper_execute",
            "side_effect": "WRITE",
            "tier": "Medium",
            "annotations": {},
            "arguments": arguments,
        },
        "actor": {"agent": "bot", "tenant": "acme", "on_behalf_of": None},
        "context": {"mode": "paper", "as_of": "2026-01-14T15:00:00+00:00"},
        "usage": {"grant": {"calls": {"used": 0, "cost": 1, "max": None}}, "tenant": {}},
    }


def build_rego_bundle(rules, files=None):
    return PolicyBundle("opa", {"policy.rego": f"package gateline\n{rules}\n", **(files or {})})


def build_cedar_bundle(policies):
    return PolicyBundle("cedar", {"policy.cedar": policies})


def write_engine(root, source):
    """Writes `source` to a module and returns its reference. The name is unique, since imports are cached."""
    name = f"engine_{uuid.uuid4().hex}"
    (root / f"{name}.py").write_text(source)
    return f"{name}:Engine"


def list_outcomes(decisions):
    assert all(
        decision.effect is Effect.DENY and decision.reasons for decision in decisions if decision.failed
    )
    return ["failed" if decision.failed else decision.effect for decision in decisions]


ECHO_BUNDLE = build_rego_bundle("decision := input.action.arguments.answer")
ALLOW = {"effect": "ALLOW"}
