"""The entries that the issuer stage keeps on `revocations`, each until its grant has expired."""

import orjson

from gateline.core.control import REVOCATIONS_TOPIC
from gateline.stream.processor import ProcessorContext

_KEY_PREFIX = "ended/"
_RETENTION_MS = 3_600_000
"""After a grant's expiry. It is far above the skew between two stages' clocks."""
_MAX_DELETIONS_PER_BATCH = 5000


def publish_entry(key: str, final_expiry: int, value: int, context: ProcessorContext) -> None:
    context.publish_shared_record(REVOCATIONS_TOPIC, key.encode(), orjson.dumps(value))
    context.state.put_value(f"{_KEY_PREFIX}{final_expiry + _RETENTION_MS:015d}/{key}", True)


def delete_expired_entries(now: int, context: ProcessorContext) -> bool:
    """Return True if more entries may have expired."""
    for state_key in context.state.list_keys(_KEY_PREFIX, _MAX_DELETIONS_PER_BATCH):
        _, expiry, key = state_key.split("/", 2)
        if int(expiry) > now:
            return False
        context.publish_shared_record(REVOCATIONS_TOPIC, key.encode(), None)
        context.state.delete_value(state_key)
    return has_entries(context)


def has_entries(context: ProcessorContext) -> bool:
    return bool(context.state.list_keys(_KEY_PREFIX, 1))
