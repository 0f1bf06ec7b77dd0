from types import SimpleNamespace

import pytest

from gateline.core.pseudonyms import compute_pseudonym
from gateline.integrations.console.cap_usage import find_tightest_cap

REQUEST = SimpleNamespace(agent="bot", on_behalf_of="Ann")


def build_row(by, account, used, maximum):
    return {
        "meter": "usd",
        "by": by,
        "account": account,
        "used": used,
        "max": maximum,
        "per": "day",
        "tz": "UTC",
    }


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("on_behalf_of", "bea", "199", "200"), ("on_behalf_of", "ann", "150", "200")], ("150", "200")),
        ([("on_behalf_of", "bea", "199", "200")], ("0", "200")),
        ([("agent", "bot", "10", "500")], ("700", "1000")),
        ([("on_behalf_of", compute_pseudonym("00" * 32, "ann"), "150", "200")], None),
        ([("agent", f"other-{index}", "5", "200") for index in range(10)], None),
    ],
)
def test_a_request_gets_its_own_accounts_usage_or_none(rows, expected):
    rows = [build_row(None, None, "700", "1000"), *(build_row(*row) for row in rows)]
    usage = find_tightest_cap(rows, "usd", REQUEST)
    assert (usage and (usage["used"], usage["max"])) == expected
