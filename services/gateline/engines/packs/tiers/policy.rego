# The riskier a tool's security tier, the more people must agree to a call.
# Only what a rule below lists can happen. Try changes with `gateline policy test`.
package gateline

default decision := {"effect": "DENY", "reasons": ["no rule allows this call"]}

decision := {"effect": "ALLOW"} if input.action.tier in {"Low", "Medium"}

decision := {
	"effect": "REQUIRE_APPROVAL",
	"reasons": ["a tool of the High tier needs one approver"],
	"approvers": 1,
} if input.action.tier == "High"

decision := {
	"effect": "REQUIRE_APPROVAL",
	"reasons": ["a tool of the Critical tier needs two approvers"],
	"approvers": 2,
} if input.action.tier == "Critical"
