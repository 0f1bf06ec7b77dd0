"""Links to the console's pages, relative to its URL."""

from urllib.parse import urlencode

CONSOLE_ADDRESS_FILE = "console-url"
"""The file in the data directory with the URL at which the console was last served."""
DEFAULT_CONSOLE_PORT = 8470

PIPELINE, INBOX = "#pipeline", "#inbox"
UNVERIFIED = "(unverified)"
"""As a filter's `agent` or `tool`, it selects calls that were refused before a gate verified that name."""


def format_request_link(request_id: str) -> str:
    return f"{INBOX}/{request_id}"


def format_calls_link(**filters: str) -> str:
    """`filters` are query parameters of `GET /v1/audit/calls`."""
    return f"#calls?{urlencode(filters)}"
