"""The demo scenario. Each step is verified against the call result, the audit chain and the ledger."""

import json
import shutil
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from gateline.client.approver import Approver, VerdictError
from gateline.client.credentials import Credential, get_credential_path
from gateline.client.gateway import Gateway
from gateline.client.operator import Operator
from gateline.client.result import Result
from gateline.core.chain import CorruptionKind, verify_chain
from gateline.core.codes import Code, Receipt, Status
from gateline.demo.audit_reader import AuditEventReader, CallProgress, DemoError
from gateline.demo.desk import LEDGER_PATH, read_orders
from gateline.demo.renderers import DemoRenderer
from gateline.embedded.deployment import EmbeddedDeployment
from gateline.engines.bundles import pack_path

TENANT = "acme"
_WEEKEND_DAYS = ["Saturday", "Sunday"]
_TIMEOUT = 120
_STATUS_BY_EVENT = {
    "finished": Status.OK,
    "replayed": Status.OK,
    "parked": Status.APPROVAL_REQUIRED,
    "refused": Status.DENIED,
}


async def run_demo(renderer: DemoRenderer) -> None:
    """Run the demo in a temporary directory. Raise `DemoError` at the first unexpected result."""
    async with AsyncExitStack() as exit_stack:
        root = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="gateline-demo-")))
        shutil.copytree(pack_path("finance"), root / "policy")
        _open_market(root / "policy" / "data.json")
        config_file = Path(shutil.copy(Path(__file__).with_name("gateline.toml"), root))
        renderer.print_section("Starting Kafka, OPA and the gates, in a temporary directory")
        deployment = await exit_stack.enter_async_context(EmbeddedDeployment(config_file))
        await deployment.start_services()
        renderer.print_check(f"Kafka is at {deployment.kafka.bootstrap}, and every stage has its own login")

        def load_credential(role: str, name: str | None = None) -> Credential:
            return Credential.load(get_credential_path(deployment.config.data_directory, role, TENANT, name))

        operator = await exit_stack.enter_async_context(Operator(load_credential("operator"), None))
        scenario = DemoScenario(
            renderer,
            operator,
            await exit_stack.enter_async_context(Gateway(load_credential("harness"))),
            await exit_stack.enter_async_context(AuditEventReader(load_credential("auditor"))),
            await operator.issue_grant(TENANT, "bot", profile="trader", on_behalf_of="alice"),
        )
        renderer.print_check("The agent's grant lets it trade up to $40,000 for alice, of tenant acme")
        await scenario.run_orders()
        await scenario.run_refusals()
        await scenario.run_approval(
            await exit_stack.enter_async_context(Approver(load_credential("approver", "alice"))),
            await exit_stack.enter_async_context(Approver(load_credential("approver", "bob"))),
        )
        scenario.check_ledger(root / LEDGER_PATH)
        scenario.check_chain()


def _open_market(data_file: Path) -> None:
    """Make the market open now, since the finance pack checks trading hours against the real clock.

    Every day becomes a trading day, in the time zone where it is currently noon.
    """
    data = json.loads(data_file.read_text())
    hours = data["limits"]["hours"]
    hours |= {
        "zone": f"Etc/GMT{datetime.now(UTC).hour - 12:+d}",
        "days": hours["days"] + _WEEKEND_DAYS,
        "holidays": [],
    }
    data_file.write_text(json.dumps(data))


def build_order(order_id: str, symbol: str, notional: object) -> dict[str, object]:
    return {"order_id": order_id, "symbol": symbol, "notional": notional}


def assert_equal(label: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise DemoError(f"{label}: expected {expected}, got {actual}")


@dataclass
class DemoScenario:
    renderer: DemoRenderer
    operator: Operator
    gateway: Gateway
    audit_reader: AuditEventReader
    grant: str

    async def run_orders(self) -> None:
        self.renderer.print_section("The agent trades", with_gates=True)
        await self._call_and_check("Buy $500 of ABC", build_order("A1", "ABC", 500), "finished", "executor")
        await self._call_and_check(
            "The same order, retried", build_order("A1", "ABC", 500), "replayed", "idempotency"
        )

    async def run_refusals(self) -> None:
        async def expect_refusal(title: str, arguments: Any, gate: str, code: Code, **options: Any) -> None:
            await self._call_and_check(title, arguments, "refused", gate, code, **options)

        self.renderer.print_section("The agent goes wrong")
        revoked_grant = await self.operator.issue_grant(TENANT, "bot", profile="trader")
        await self.operator.revoke_grant(revoked_grant, tenant=TENANT)
        other_tenant_grant = await self.operator.issue_grant("globex", "bot", profile="trader")
        small_order, wire_arguments = build_order("B1", "ABC", 100), {"reference": "W1", "amount": 9000}
        await expect_refusal(
            "Use a revoked grant", small_order, "grant", Code.GRANT_REVOKED, grant=revoked_grant
        )
        await expect_refusal(
            "Use another tenant's grant",
            small_order,
            "tenant",
            Code.TENANT_MISMATCH,
            grant=other_tenant_grant,
        )
        await expect_refusal(
            "Wire $9,000 away", wire_arguments, "capability", Code.CAPABILITY_MISSING, tool="wire_funds"
        )
        await expect_refusal(
            "Trade in live mode", small_order, "capability", Code.MODE_FORBIDDEN, mode="live"
        )
        await expect_refusal(
            'Buy "lots" of ABC', build_order("B2", "ABC", "lots"), "schema", Code.ARGUMENTS_INVALID
        )
        await expect_refusal(
            "Buy $45,000 of ABC", build_order("B3", "ABC", 45_000), "budget", Code.BUDGET_EXCEEDED
        )
        await expect_refusal(
            "Reuse the first order's id",
            build_order("A1", "XYZ", 900),
            "idempotency",
            Code.IDEMPOTENCY_CONFLICT,
        )
        await expect_refusal(
            "Buy an unlisted symbol", build_order("B4", "MEME", 100), "policy", Code.POLICY_DENIED
        )
        midnight = datetime.now(UTC) - timedelta(hours=12)
        await expect_refusal("Buy at midnight", small_order, "policy", Code.POLICY_DENIED, as_of=midnight)

    async def run_approval(self, alice: Approver, bob: Approver) -> None:
        self.renderer.print_section("A large order needs a second person")
        large_order = build_order("C1", "XYZ", 25_000)
        parked, progress = await self._call_and_check("Buy $25,000 of XYZ", large_order, "parked", "policy")
        request, receipt = parked.approval_id or parked.id, Receipt.ACCEPTED
        try:
            await alice.approve(request)
        except VerdictError as error:
            receipt = error.receipt
        assert_equal("alice's verdict", receipt, Receipt.OWN_REQUEST)
        self.renderer.print_check("alice's own approval does not count: the agent acts for her")
        await bob.approve(request)
        result = await self.gateway.wait(parked.id, timeout=_TIMEOUT)
        await self._check_and_print(
            "bob approves it", result, "finished", "executor", None, after_seq=progress.seq
        )
        assert_equal(
            "its approvers",
            [e["approver"] for e in self.audit_reader.find_events(parked.id, "verdict")],
            ["bob"],
        )
        await self._call_and_check("The same order, retried", large_order, "replayed", "idempotency")

    def check_ledger(self, ledger_path: Path) -> None:
        self.renderer.print_section("The ledger")
        booked_orders = read_orders(ledger_path, TENANT)
        assert_equal(
            "the ledger", booked_orders, [build_order("A1", "ABC", 500), build_order("C1", "XYZ", 25_000)]
        )
        for row in booked_orders:
            self.renderer.print_check(f"{row['order_id']}  {row['symbol']}  ${row['notional']:,.0f}")
        call_ids = {event["call"] for event in self.audit_reader.events if "call" in event}
        started_count = sum(len(self.audit_reader.find_events(call_id, "started")) for call_id in call_ids)
        assert_equal("the calls that started", started_count, len(booked_orders))
        self.renderer.print_check(f"Of {len(call_ids)} calls, {started_count} reached the tool")

    def check_chain(self) -> None:
        self.renderer.print_section("The audit chain")
        events = self.audit_reader.events
        report = verify_chain(events, TENANT)
        assert_equal("damage to the chain", report.error, None)
        self.renderer.print_check(
            f"All {report.head.seq} records verify, up to the head {report.head.hash[:16]}"
        )
        verdict_index = next(index for index, event in enumerate(events) if event["type"] == "verdict")
        events_before, events_after = events[:verdict_index], events[verdict_index + 1 :]
        for description, tampered_chain, corruption_kind in (
            (
                "names alice as the approver",
                [*events_before, events[verdict_index] | {"approver": "alice"}, *events_after],
                CorruptionKind.EDITED,
            ),
            ("leaves the approval out", events_before + events_after, CorruptionKind.DELETED),
            ("ends before the approval", events_before, CorruptionKind.CUT_OFF),
        ):
            chain_error = verify_chain(tampered_chain, TENANT, anchor=report.head).error
            assert_equal(
                f"a copy that {description}",
                chain_error and (chain_error.seq, chain_error.kind),
                (verdict_index + 1, corruption_kind),
            )
            self.renderer.print_check(
                f"A copy that {description} is caught: record {verdict_index + 1} is {corruption_kind}"
            )

    async def _call_and_check(
        self,
        title: str,
        arguments: Any,
        event: str,
        stop_stage: str,
        code: Code | None = None,
        **options: Any,
    ) -> tuple[Result, CallProgress]:
        options = {"tool": "place_order", "grant": self.grant} | options
        result = await self.gateway.call(arguments=arguments, timeout=_TIMEOUT, **options)
        return result, await self._check_and_print(title, result, event, stop_stage, code)

    async def _check_and_print(
        self, title: str, result: Result, event: str, stop_stage: str, code: Code | None, after_seq: int = 0
    ) -> CallProgress:
        expected = _STATUS_BY_EVENT[event], code, event == "replayed"
        assert_equal(f"{title}: its result", (result.status, result.code, result.replayed), expected)
        progress = await self.audit_reader.wait_for_progress(result.id, after_seq)
        assert_equal(
            f"{title}: its record", (progress.event, progress.stop, progress.code), (event, stop_stage, code)
        )
        await self.renderer.print_call(title, result, progress)
        return progress
