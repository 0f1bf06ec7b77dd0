from datetime import UTC, datetime

from gateline import SideEffect, ToolRateLimit, ToolRegistry, tool, verify_chain

RULES = """package gateline
default decision := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"]}
decision := {"effect": "ALLOW"} if input.action.arguments.amount <= 100
"""


@tool(
    capability="bank:pay",
    side_effect=SideEffect.WRITE,
    idempotency_key=["invoice"],
    cost={"usd": "amount"},
    rate_limit=ToolRateLimit(2, 60),
)
def send_payment(invoice: str, amount: float) -> dict:
    """Pay an invoice."""
    return {"paid": invoice}


def test_a_large_payment_runs_once_it_is_approved(sandbox):
    project = sandbox(ToolRegistry([send_payment]), policy=RULES)
    parked = project.call("send_payment", {"invoice": "A", "amount": 500})
    assert parked.status == "APPROVAL_REQUIRED"
    assert [request.arguments["amount"] for request in project.approver("bob").pending()] == [500]
    project.approve(parked)
    assert project.wait(parked).output.unwrap_untrusted() == {"paid": "A"}
    assert verify_chain(project.chain()).ok


def test_advancing_the_clock_slides_windows_and_expires_requests(sandbox):
    project = sandbox(ToolRegistry([send_payment]), policy=RULES, now=datetime(2030, 1, 1, tzinfo=UTC))
    parked = project.call("send_payment", {"invoice": "A", "amount": 500})
    assert [project.call("send_payment", {"invoice": n, "amount": 1}).code for n in "BCD"] == [
        None,
        None,
        "rate_limited",
    ]
    project.advance("61s")
    assert project.call("send_payment", {"invoice": "D", "amount": 1}).ok
    assert project.wait(parked).status == "APPROVAL_REQUIRED"
    project.advance("1d")
    assert project.wait(parked).code == "approval_expired"
    assert project.now.date().isoformat() == "2030-01-02"


def test_with_no_arguments_it_runs_the_project(sandbox, tmp_path, monkeypatch):
    (tmp_path / "gateline.toml").write_text('[tools]\nshop = "shop_tools:registry"\n[tenants.north]\n')
    (tmp_path / "shop_tools.py").write_text(
        "from gateline import *\n"
        "@tool(capability='shop:read', side_effect=SideEffect.READ)\n"
        "def whoami(call: Call) -> str:\n    return call.tenant\n"
        "registry = ToolRegistry([whoami])\n"
    )
    monkeypatch.chdir(tmp_path)
    assert sandbox().call("whoami").output.unwrap_untrusted() == "north"
