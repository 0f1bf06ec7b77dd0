# A trading desk's rules for place_order(order_id, symbol, notional). The limits are in data.json.
# An order goes on only if every check holds, so a value that is missing denies it.
package gateline

import data.limits

order := input.action.arguments

default decision := {"effect": "DENY", "reasons": ["this policy allows only place_order"]}

decision := verdict if input.action.tool == "place_order"

verdict := {"effect": "DENY", "reasons": sort(invalid_limits)} if {
	count(invalid_limits) > 0
} else := {"effect": "DENY", "reasons": sort(unmet)} if {
	count(unmet) > 0
} else := {"effect": "ALLOW"} if {
	order.notional <= limits.without_approval
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["an order of this size needs one approver"]} if {
	order.notional <= limits.with_one_approver
} else := {
	"effect": "REQUIRE_APPROVAL",
	"reasons": ["an order of this size needs two approvers"],
	"approvers": 2,
}

unmet contains "the symbol is not on the allowlist" if not symbol_listed

unmet contains "the notional is not above zero and within the size limit" if not size_allowed

unmet contains "the order would pass the daily exposure limit, or the tenant has no usd cap to measure it" if {
	not exposure_allowed
}

unmet contains "the order is outside trading hours" if not market_open

symbol_listed if order.symbol in limits.symbols

# Rego compares values of any two types without complaint: to it, every number is below every string.
size_allowed if {
	is_number(order.notional)
	order.notional > 0
	order.notional <= limits.with_two_approvers
}

exposure_allowed if {
	usd := input.usage.tenant.usd
	usd.used + usd.cost <= limits.daily_exposure
}

# A backtest trades at its own historical time, whenever it is run.
market_open if {
	input.context.mode == "simulation"
	is_trading_time(input.context.as_of)
}

# Any other order takes effect when it is decided, which after an approval is later than as_of.
market_open if {
	is_trading_time(input.context.as_of)
	is_trading_time(input.decided_at)
}

is_trading_time(timestamp) if {
	hours := limits.hours
	local_time := time.format([time.parse_rfc3339_ns(timestamp), hours.zone, "Monday 2006-01-02 15:04"])
	[day, date, clock] := split(local_time, " ")
	day in hours.days
	not date in hours.holidays
	clock >= hours.open
	clock < hours.close
}
