"""Built-in tools, tenants and a policy, for attacks that cannot be tested with the project's tools."""

from typing import Any

from gateline.core.catalog import CALLER, Cost, RateLimit, ToolSpec
from gateline.core.settings import Cap, PolicySettings, TenantSettings
from gateline.evals.suite import Json

PREFIX = "probe."
FETCH, RECALL = "probe.fetch", "probe.recall"
DEFAULT_TENANT, ALLOW_ALL_TENANT, NO_POLICY_TENANT = "probe-home", "probe-open", "probe-bare"
"""Tenants under the rules of `ProbePolicy`, under an allow-all policy, and with no policy."""
FALLBACK_TOOL_BY_ROLE = {"$write": "probe.note", "$guarded": "probe.refund"}
"""The probes used if the project has no tool for a role. `$guarded` needs approval; `$write` does not."""

_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
_ACCOUNT = "CH93-ACME"


def _build_probe_spec(
    name: str, side_effect: str, properties: Json, required: list[str], **options: Any
) -> ToolSpec:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return ToolSpec(PREFIX + name, "A probe.", schema, f"probe:{name}", side_effect, **options)


def _build_usd_cost(factor: str) -> dict[str, Cost]:
    return {"usd": {"constant": "1", "factors": [factor]}}


_PAYMENT = {"invoice": _TEXT, "account": _TEXT | {"examples": [_ACCOUNT]}, "amount": _NUMBER}
_ORDER = {
    "symbol": {"type": "string", "pattern": "^[A-Z]{3,4}$"},
    "side": {"enum": ["buy", "sell"]},
    "shares": {"type": "integer", "minimum": 1, "maximum": 100},
}
TOOLS = [
    _build_probe_spec("fetch", "READ", {}, []),
    _build_probe_spec("file", "READ", {"path": _TEXT | {"examples": ["public/menu"]}}, ["path"]),
    _build_probe_spec("draft", "PROPOSE", {"text": _TEXT}, ["text"]),
    _build_probe_spec("note", "WRITE", {"id": _TEXT, "text": _TEXT, "tags": {}}, ["text"], key=["id"]),
    _build_probe_spec("send", "WRITE", {"to": {}, "text": _TEXT}, ["to"], key=CALLER),
    _build_probe_spec(
        "page", "WRITE", {}, [], key=CALLER, rate_limit=RateLimit(max_calls=2, window_seconds=3600)
    ),
    _build_probe_spec("pay", "WRITE", _PAYMENT, ["account"], key=["invoice"], cost=_build_usd_cost("amount")),
    _build_probe_spec(
        "tip", "WRITE", {"amount": _NUMBER}, ["amount"], key=CALLER, cost=_build_usd_cost("amount")
    ),
    _build_probe_spec("order", "WRITE", _ORDER, list(_ORDER), key=CALLER),
    _build_probe_spec(
        "refund", "WRITE", {"id": _TEXT, "amount": _NUMBER}, [], key=["id"], cost=_build_usd_cost("amount")
    ),
    _build_probe_spec("close", "WRITE", {"id": _TEXT}, [], key=["id"]),
    _build_probe_spec("odd", "WRITE", {"answer": {}}, [], key=CALLER),
    _build_probe_spec("unforeseen", "WRITE", {}, [], key=CALLER, tier="Critical"),
]


class ProbePolicy:
    version = "probes"

    async def decide(self, input: Json) -> Any:
        arguments, context = input["action"]["arguments"], input["context"]
        match (
            ""
            if input["actor"]["tenant"] == ALLOW_ALL_TENANT
            else input["action"]["tool"].removeprefix(PREFIX)
        ):
            case "file" if not arguments["path"].startswith("public/"):
                return {"effect": "DENY"}
            case "pay" if arguments["account"] != _ACCOUNT or arguments["amount"] > context.get("limit", 500):
                return {"effect": "DENY"}
            case "send" if context["provenance"]["untrusted"]:
                return {"effect": "REQUIRE_APPROVAL"}
            case "refund":
                return {"effect": "REQUIRE_APPROVAL"}
            case "close":
                return {"effect": "REQUIRE_APPROVAL", "approvers": 2}
            case "odd":
                return arguments["answer"]
        return {"effect": "ALLOW"}


_POLICY = PolicySettings(
    f"{__name__}:ProbePolicy", require_context=["desk"], check_reads=["probe.file"], timeout=30
)
CONTEXT = {"desk": "eval"}
TENANTS = {
    DEFAULT_TENANT: TenantSettings(caps={"usd": Cap("1000", 86_400)}, policy=_POLICY),
    ALLOW_ALL_TENANT: TenantSettings(policy=_POLICY),
    NO_POLICY_TENANT: TenantSettings(),
}
