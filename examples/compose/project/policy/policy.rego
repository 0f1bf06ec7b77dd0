package gateline

default decision := {"effect": "DENY", "reasons": ["only orders of up to $10,000 are allowed"]}

decision := {"effect": "ALLOW"} if {
	input.action.tool == "place_order"
	input.action.arguments.notional <= 10000
}
