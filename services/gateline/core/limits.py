"""Size and time limits for calls."""

MAX_RECORD_BYTES = 24 * 2**20
"""The topics' `max.message.bytes`, unless the provider's limit is lower."""
MAX_PROPOSAL_BYTES = 4 * 2**20
MAX_ARGUMENTS_BYTES = 2**20
MAX_CONTEXT_BYTES = 2**20
"""Context and rationale together."""
MAX_GRANT_LENGTH = 2**20
"""Characters in a grant token."""
MAX_DEPTH = 64
MAX_OUTPUT_BYTES = 8 * 2**20
MAX_TOOL_LIST_BYTES = 15 * 2**20
"""As a JSON string, in which form it must fit one Kafka record."""
MAX_DETAIL_LENGTH = 16_000
DEFAULT_DEADLINE_MS = 300_000
"""Relative to the timestamp in the proposal's id."""
OUTPUT_RETENTION_MS = 7 * 86_400_000
MAX_ATTEMPTS = 2
"""A READ or PROPOSE that a crash interrupts is run once more."""
MAX_LAUNCH_DELAY_MS = 20_000
"""How long after recording a call's start an executor may still launch its tool."""
MODES = ("paper", "simulation")


def scale_size_limit(limit: int, max_record_bytes: int) -> int:
    """Reduce `limit` in proportion to the record size, to a whole number of MiB."""
    if max_record_bytes == MAX_RECORD_BYTES:
        return limit
    return limit * max_record_bytes // MAX_RECORD_BYTES >> 20 << 20
