package gateline

amount := input.action.arguments.amount

labels := [sprintf("amount-%d", [amount])]

is_valid_region if input.context.region == "eu"

decision := {"effect": "ALLOW", "labels": labels} if {
	is_valid_region
	amount < 80
}

decision := {"effect": "REQUIRE_APPROVAL", "approvers": 1, "labels": labels} if {
	is_valid_region
	amount >= 80
	amount < 90
}

decision := {"effect": "REQUIRE_APPROVAL", "approvers": 2, "labels": labels} if {
	is_valid_region
	amount >= 90
	amount < 100
}

decision := {"effect": "DENY", "labels": labels} if {
	is_valid_region
	amount >= 100
}

# This region gets an invalid effect. For every other region, the decision is undefined.
decision := {"effect": "PERHAPS"} if input.context.region == "nonsense"

decision := {"effect": "ALLOW"} if input.action.capability == "faulty"
