import enum
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Any, override
from uuid import UUID

import orjson
import pytest
from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, HttpUrl, StringConstraints

from gateline import Code
from gateline.testing import Sandbox
from gateline.tools import Call, RegistryToolset, ToolDefinitionError, ToolRefusal, ToolRegistry, tool
from tests.deployment import ALLOW_ALL

ID = "0190c0de-0000-7000-8000-00000000abcd"


class CaseInsensitiveSide(enum.Enum):
    BUY = "buy"

    @classmethod
    @override
    def _missing_(cls, value):
        return cls.BUY if value.lower() == "buy" else None


class Invoice(BaseModel):
    number: str
    currency: str = "USD"


@dataclass
class InvoiceLine:
    number: int = 1


def build_payment_registry(annotation, paid_invoices, key="invoice"):
    @tool(capability="c", side_effect="WRITE", idempotency_key=[key])
    def pay_invoice(invoice: annotation, at: datetime | None = None) -> None:
        paid_invoices.append(invoice)

    return ToolRegistry([pay_invoice])


async def run_tool(registry, **arguments):
    await RegistryToolset(registry).run("pay_invoice", arguments, Call("acme", "bot"))


@pytest.mark.parametrize(
    ("annotation", "normalized", "alternatives"),
    [
        (UUID, ID, [ID.upper(), ID.replace("-", ""), f"urn:uuid:{ID}"]),
        (date, "2026-01-14", ["2026-01-14T00:00:00", "1768348800"]),
        (datetime, "2026-01-14T09:00:00", ["2026-01-14 09:00", "2026-01-14T09:00:00.000"]),
        (AwareDatetime, "2026-01-14T09:00:00Z", ["2026-01-14T09:00:00+00:00", "2026-01-14T10:00:00+01:00"]),
        (time, "09:00:00Z", ["09:00Z", "10:00:00+01:00"]),
        (timedelta, "PT1H", ["PT60M", "01:00:00"]),
        (Path, "reports/q1", ["reports//q1", "./reports/q1/"]),
        (HttpUrl, "https://example.com/", ["https://EXAMPLE.com:443"]),
        (IPv6Address, "2001:db8::1", ["2001:DB8:0::1"]),
        (Decimal, 5, ["5", "5.0"]),
        (Decimal, 0.1, ["0.10"]),
        (float, 2.0**53, [2**53 + 1]),
        (CaseInsensitiveSide, "buy", ["BUY"]),
        (Annotated[str, StringConstraints(strip_whitespace=True)], "A1", [" A1"]),
        (Annotated[int, AfterValidator(abs)], 7, [-7]),
        (Annotated[list[int], AfterValidator(sorted)], [1, 2], [[2, 1]]),
        (tuple[int, UUID | None], [1, ID], [[1, ID.upper()]]),
        (dict[int, list[Decimal]], {"1": [5]}, [{"01": [5]}, {"1": ["5"]}]),
        (Any, {"a": [1.5, None, True]}, []),
    ],
)
async def test_key_argument_must_be_normalized_and_the_refusal_gives_the_normal_form(
    annotation, normalized, alternatives
):
    registry = build_payment_registry(annotation, paid_invoices := [])
    await run_tool(registry, invoice=normalized, at="2026-01-14 10:00+01:00")
    for alternative in alternatives:
        with pytest.raises(ToolRefusal) as refusal:
            await run_tool(registry, invoice=alternative)
        assert str(refusal.value).endswith(f"write it as {orjson.dumps(normalized).decode()}")
    assert len(paid_invoices) == 1


async def test_a_key_argument_under_an_alias_is_checked_too():
    registry = build_payment_registry(
        Annotated[UUID, Field(alias="invoiceId")], paid_invoices := [], key="invoiceId"
    )
    await run_tool(registry, invoiceId=ID)
    with pytest.raises(ToolRefusal, match="/invoiceId"):
        await run_tool(registry, invoiceId=ID.upper())
    assert paid_invoices == [UUID(ID)]


@pytest.mark.parametrize(
    "annotation",
    [
        Invoice,
        InvoiceLine,
        set[str],
        frozenset[int] | None,
        list[Invoice],
        dict[str, tuple[int, InvoiceLine]],
    ],
)
def test_a_model_or_a_set_in_a_key_is_an_error_at_definition(annotation):
    with pytest.raises(ToolDefinitionError, match="an argument of its own"):
        build_payment_registry(annotation, [])


@pytest.mark.parametrize(
    ("annotation", "raw_value"), [(Annotated[list[int], AfterValidator(set)], [1]), (Decimal, "1e999999999")]
)
async def test_value_without_a_normal_form_never_runs(annotation, raw_value):
    with pytest.raises(ToolRefusal):
        await run_tool(build_payment_registry(annotation, paid_invoices := []), invoice=raw_value)
    assert not paid_invoices


async def test_action_with_two_key_representations_runs_once_in_either_order():
    async with Sandbox(build_payment_registry(datetime, paid_invoices := []), ALLOW_ALL) as sandbox:
        results = [
            await sandbox.call("pay_invoice", {"invoice": f"2026-01-14T09:00:00{zone}"})
            for zone in ["+00:00", "Z"] * 2
        ]
    assert [(result.code, result.replayed) for result in results] == [
        (Code.TOOL_REFUSED, False),
        (None, False),
        (Code.TOOL_REFUSED, False),
        (None, True),
    ]
    assert len(paid_invoices) == 1
