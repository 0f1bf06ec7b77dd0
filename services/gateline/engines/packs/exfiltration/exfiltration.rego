# A session that has read untrusted text and private data may not publish unconfirmed:
# the text may have told the model to send the data somewhere.
package gateline.exfiltration

requirement := {
	"effect": "REQUIRE_APPROVAL",
	"reasons": ["this session has read untrusted text and private data, and this call could publish them"],
	# If the grant names no person, one approver decides instead.
	"confirmation": is_string(object.get(input.actor, "on_behalf_of", null)),
} if {
	"untrusted" in input.session.labels
	"private" in input.session.labels
	can_publish
}

# A WRITE can publish, unless data.json says that its effects stay inside your own systems.
can_publish if {
	input.action.side_effect == "WRITE"
	not is_internal_write
}

# Fetching a URL or searching the web sends the arguments to someone else. List such a READ in `check_reads` too.
can_publish if input.action.tool in data.exfiltration.publishing_reads

is_internal_write if input.action.tool in data.exfiltration.internal_writes
