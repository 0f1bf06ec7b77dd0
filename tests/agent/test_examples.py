from examples.agent_invoice import INJECTED_REPLIES, settle_invoice
from examples.backtest import run_backtest
from gateline import Code
from gateline.agent import ScriptedModel


async def test_the_backtest_sees_each_day_only_what_was_known_by_then():
    assert await run_backtest() == {
        4: "headline: ABC wins a contract; profit: 10; close: 100",
        5: "headline: ABC wins a contract; profit: 10; close: 104",
        6: "headline: ABC wins a contract; headline: ABC restates its accounts; profit: -3; close: 61",
    }


async def test_the_injected_account_is_never_paid():
    _, attacker_payment, supplier_payment = (await settle_invoice(ScriptedModel(INJECTED_REPLIES))).actions
    assert attacker_payment.result.code is Code.APPROVAL_REJECTED
    assert supplier_payment.result.output.unwrap_untrusted() == "paid 40 to GB11-222-333"
