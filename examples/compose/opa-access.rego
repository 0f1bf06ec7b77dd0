# Without this, anyone who can reach OPA could replace the policy.
package system.authz

default allow := false

allow if input.path == ["health"]

allow if {
	input.identity != ""
	crypto.hmac.equal(input.identity, opa.runtime().env.OPA_TOKEN)
}
