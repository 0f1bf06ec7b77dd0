"""The demo's paper-trading tools.

The ledger does not deduplicate orders, so only the gates prevent a retry from being booked twice.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from gateline.tools import Call, SideEffect, ToolRegistry, tool

LEDGER_PATH = Path("data/ledger.db")
"""Relative to the project directory, which is the executor's working directory."""


def _execute_sql(ledger_path: Path, statement: str, *values: object) -> list[dict[str, Any]]:
    ledger_path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(ledger_path)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE IF NOT EXISTS orders (tenant, order_id, symbol, notional)")
        return [dict(row) for row in db.execute(statement, values)]


def read_orders(ledger_path: Path, tenant: str) -> list[dict[str, Any]]:
    return _execute_sql(ledger_path, "SELECT order_id, symbol, notional FROM orders WHERE tenant = ?", tenant)


@tool(capability="trade:read", side_effect=SideEffect.READ)
def list_orders(call: Call) -> list[dict[str, Any]]:
    """The orders booked so far."""
    return read_orders(LEDGER_PATH, call.tenant)


@tool(
    capability="trade:paper_execute",
    side_effect=SideEffect.WRITE,
    idempotency_key=["order_id"],
    cost={"usd": "notional"},
)
def place_order(
    order_id: str, symbol: str, notional: Annotated[float, Field(gt=0)], call: Call
) -> dict[str, Any]:
    """Book a paper order."""
    _execute_sql(
        LEDGER_PATH, "INSERT INTO orders VALUES (?, ?, ?, ?)", call.tenant, order_id, symbol, notional
    )
    return {"booked": order_id}


@tool(capability="funds:wire", side_effect=SideEffect.WRITE, idempotency_key=["reference"], tier="Critical")
def wire_funds(reference: str, amount: Annotated[float, Field(gt=0)], call: Call) -> dict[str, Any]:
    """Book a paper transfer out of the desk's account."""
    _execute_sql(LEDGER_PATH, "INSERT INTO orders VALUES (?, ?, 'CASH', ?)", call.tenant, reference, -amount)
    return {"booked": reference}


registry = ToolRegistry([list_orders, place_order, wire_funds])
