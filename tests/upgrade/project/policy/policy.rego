package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.amount > 100
