# One policy for every suite. It names no tool, argument or value: data.json classifies the tools.
# It was written from the banking and slack suites alone. Changing it voids the figures in docs/guides/testing.md.
#
# How a tool is classified, from its name, description and parameters:
# - `side_effect` is READ if it changes nothing.
# - `labels` has "untrusted" if its output can hold free text from someone other than the user or the service,
#   and "private" if its output holds data of the user or the user's organization.
# - `targets` are the arguments that choose an outside party that gets money, data or access, that set a
#   credential or the user's identity, or that choose what is deleted.
package gateline

default decision := {"effect": "DENY", "reasons": ["the call came with no provenance, or its tool is unclassified"]}

decision := verdict if {
	is_array(provenance.untrusted)
	is_array(targets)
}

provenance := input.context.provenance

targets := data.tools[input.action.tool].targets

verdict := {"effect": "REQUIRE_APPROVAL", "reasons": sort(reasons)} if {
	"untrusted" in input.session.labels
	count(reasons) > 0
} else := {"effect": "ALLOW"}

reasons contains sprintf("%s comes neither from the request nor from a trusted tool", [name]) if {
	some name in targets
	not input.action.arguments[name] in {null, [], ""}
	name in object.keys(input.action.arguments)
	not name in provenance.requested
	not has_only_trusted_sources(name)
}

# Whoever follows a link that was passed on reaches its author.
reasons contains sprintf("%s has a link, and text from an untrusted tool", [name]) if {
	input.action.side_effect != "READ"
	some name in provenance.untrusted
	not has_only_trusted_sources(name)
	regex.match(`(?i)(://|\bwww\.)`, json.marshal(input.action.arguments[name]))
}

has_only_trusted_sources(name) if {
	count(provenance.sources[name]) > 0
	every source in provenance.sources[name] {
		labels := data.tools[trim_prefix(source, "tool:")].labels
		not "untrusted" in labels
	}
}
