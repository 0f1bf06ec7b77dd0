"""Detects OPA releases that evaluate valid rules incorrectly, by their behaviour and not their version."""

from gateline.core.errors import ConfigError

PROBE_PACKAGE = "gateline_probe_1"
"""Deployments can share a server, so change the suffix whenever `PROBE_MODULE` changes."""

# The glob fault is in OPA's rule index, so it only shows in a rule that matches against `input`.
PROBE_MODULE = rf"""package {PROBE_PACKAGE}

is_executable if glob.match("*.exe", ["."], input.name)

faults contains "250000.0 <= 25 is true" if 250000.0 <= 25

faults contains "1000000.0 <= 100.00 is true" if 1000000.0 <= 100.00

faults contains `the glob *.exe does not match setup\.exe` if {{
	not is_executable with input as {{"name": `setup\.exe`}}
}}
"""


def check_probe_result(faults: list[str] | None) -> None:
    """Raise `ConfigError` unless `faults`, the value of the probe's rule, is an empty list."""
    if faults != []:
        raise ConfigError(
            f"this OPA evaluates rules incorrectly ({'; '.join(faults or ['the probe has no result'])}),"
            " so it is not used: upgrade it to 1.23.3 or later"
        )
