"""Finds the current usage of the caps that apply to one approval request."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from gateline.client.requests import ApprovalRequest
from gateline.core.pseudonyms import is_pseudonym
from gateline.views.records import MAX_ACCOUNTS_PER_CAP, CapUsage


def find_tightest_cap(
    rows: Iterable[CapUsage], meter: str, request: ApprovalRequest
) -> dict[str, str] | None:
    """Return `used` and `max` of the cap with the least remaining, or None if `rows` cannot tell."""
    rows_by_cap: defaultdict[tuple[object, ...], list[CapUsage]] = defaultdict(list)
    for row in rows:
        if row["meter"] == meter:
            rows_by_cap[row["by"], row["per"], row["tz"], row["max"]].append(row)
    usages = []
    for cap_rows in rows_by_cap.values():
        if (used := _find_account_usage(cap_rows, request)) is None:
            return None
        usages.append({"used": used, "max": cap_rows[0]["max"]})
    return min(usages, key=lambda usage: Decimal(usage["max"]) - Decimal(usage["used"]), default=None)


def _find_account_usage(rows: list[CapUsage], request: ApprovalRequest) -> str | None:
    used_by_account = {row["account"] or "": row["used"] for row in rows}
    match rows[0]["by"]:
        case None:
            account = ""
        case "agent":
            account = request.agent
        case "on_behalf_of":
            account = (request.on_behalf_of or "").lower()
            used_by_account = {name.lower(): used for name, used in used_by_account.items()}
        case _:
            return None  # A request does not have its session's id.
    # A snapshot lists only the accounts with the highest usage, and a name may be erased or not yet indexed.
    is_complete = len(rows) < MAX_ACCOUNTS_PER_CAP and not any(is_pseudonym(row["account"]) for row in rows)
    return used_by_account.get(account, "0" if is_complete else None)
