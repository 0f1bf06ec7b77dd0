# Allows whatever the grant allows, unless exfiltration.rego requires a confirmation.
# Put your own DENY rules before that branch. Try changes with `gateline policy test`.
package gateline

default decision := {"effect": "DENY", "reasons": ["no rule allows this call"]}

decision := data.gateline.exfiltration.requirement if {
	data.gateline.exfiltration.requirement
} else := {"effect": "ALLOW"} if input.action.side_effect in {"READ", "PROPOSE", "WRITE"}
