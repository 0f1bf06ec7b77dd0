"""Budget, policy, approver and tool see the same values, with a real OPA server."""

from decimal import Decimal

from pydantic import BaseModel

from gateline import CALLER, Code, Status, ToolRegistry, tool

POLICY = """package gateline

arguments := input.action.arguments

decision := {"effect": "DENY", "reasons": ["negative"]} if {
    arguments.fee < 0
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"]} if {
    is_number(arguments.amount)
    arguments.amount > 100
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["forced"]} if {
    arguments.options.force
} else := {"effect": "DENY", "reasons": ["only a dry run"]} if {
    input.action.tool == "delete"
    not arguments.dry_run
} else := {"effect": "ALLOW"}
"""


class PushOptions(BaseModel):
    force: bool = True


def build_registry(effects):
    write_options = {"capability": "c", "side_effect": "WRITE", "idempotency_key": CALLER}

    @tool(**write_options, cost={"usd": ["amount", "quantity"]})
    def send_payment(amount: Decimal, fee: Decimal = Decimal(0), quantity: int = 2) -> None:
        effects.append(amount)

    @tool(**write_options)
    def push_changes(options: PushOptions) -> None:
        effects.append(options.force)

    registry = ToolRegistry([send_payment, push_changes])
    schema = {"type": "object", "properties": {"repo": {"type": "string"}}}
    registry.register("delete", "", schema, {}, effects.append, capability_manifest={"capability": "c"})
    return registry


async def test_policy_budget_and_approver_decide_on_what_the_tool_receives(deploy):
    async with deploy(build_registry(effects := []), policy=POLICY) as deployment:
        gateway, approver = await deployment.gateway(), await deployment.approver("alice")
        grant = await deployment.grant(budget={"usd": 18_009})

        async def call_tool(name, **arguments):
            return await gateway.call(
                name, arguments, grant=grant, idempotency_key=repr(arguments), timeout=60
            )

        assert (await call_tool("send_payment", amount=1, fee="-5")).code == Code.POLICY_DENIED
        assert (await call_tool("send_payment", amount="9000")).status == Status.APPROVAL_REQUIRED
        assert (await call_tool("send_payment", amount="4.50")).ok
        assert (await call_tool("send_payment", amount="9000.01")).code == Code.BUDGET_EXCEEDED
        assert (await call_tool("delete", repo="r", dry_run=True)).code == Code.ARGUMENTS_INVALID

        parked = await call_tool("push_changes", options={})
        request = await approver.show(parked.approval_id)
        assert request.defaults == {"options.force": True}
        assert request.effective_arguments == {"options": {"force": True}}
        assert list(map(str, effects)) == ["4.50"]
