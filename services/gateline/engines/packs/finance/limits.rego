# Validates data.json. Rego compares values of any two types, so a malformed limit would silently not apply.
package gateline

import data.limits

invalid_limits contains $"data.json: limits.{name} is {json.marshal(value)}, but must be {format}" if {
	some name, format in limit_formats
	value := object.get(limits, split(name, "."), null)
	not has_format(value, format)
}

invalid_limits contains "data.json: limits must be an object" if not has_limits

has_limits if is_object(limits)

limit_formats := {
	"symbols": "a list of strings",
	"without_approval": "a number",
	"with_one_approver": "a number",
	"with_two_approvers": "a number",
	"daily_exposure": "a number",
	"hours.zone": "an IANA time zone",
	"hours.days": "a list of weekday names",
	"hours.holidays": "a list of YYYY-MM-DD dates",
	"hours.open": "a time as HH:MM",
	"hours.close": "a time as HH:MM",
}

has_format(value, "a number") if is_number(value)

has_format(value, "a time as HH:MM") if matches_pattern(value, `([01]\d|2[0-3]):[0-5]\d|24:00`)

# OPA would take "" as UTC and "Local" as the server's zone. It reports an unknown name itself.
has_format(value, "an IANA time zone") if matches_pattern(value, `UTC|\w+/.+`)

has_format(value, "a list of strings") if all_match_pattern(value, `.+`)

has_format(value, "a list of weekday names") if all_match_pattern(value, `(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day`)

has_format(value, "a list of YYYY-MM-DD dates") if all_match_pattern(value, `\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])`)

matches_pattern(value, pattern) if {
	is_string(value)
	regex.match($"^({pattern})$", value)
}

all_match_pattern(values, pattern) if {
	is_array(values)
	every value in values {
		matches_pattern(value, pattern)
	}
}
