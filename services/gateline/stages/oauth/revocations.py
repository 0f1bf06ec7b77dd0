"""Revokes deleted tokens at their authorization server, with retries."""

import logging
from functools import partial

from gateline.stages.common.context import StageContext
from gateline.stages.oauth.http import OAuthError
from gateline.stages.oauth.operations import OperationRunner
from gateline.stages.oauth.store import REVOCATION_PREFIX, Authorization, PendingRevocation, TokenStore

logger = logging.getLogger("gateline.oauth")

_MAX_CONCURRENT_REVOCATIONS = 32
_MIN_RETRY_DELAY_MS = 5000
_RETRY_PERIOD_MS = 3_600_000


def start_due_revocations(operations: OperationRunner, context: StageContext) -> int | None:
    """Return when to call this again. The end of a running revocation calls it too."""
    state_keys, store, due_times = context.state.list_keys(REVOCATION_PREFIX), TokenStore(context), []
    running_count = sum(state_key in operations for state_key in state_keys)
    for state_key in state_keys:
        if running_count >= _MAX_CONCURRENT_REVOCATIONS:
            return None
        entry = context.state.load_value(state_key, PendingRevocation)
        if entry is None or state_key in operations:
            continue
        if entry.due > context.now:
            due_times.append(entry.due)
        elif authorization := store.decrypt_value(state_key, entry.ciphertext, Authorization):
            send = partial(authorization.client.revoke_tokens, authorization.tokens)
            operations.add_operation(state_key, send, partial(_apply_result, state_key))
            running_count += 1
        else:
            context.state.delete_value(state_key)
    return min(due_times, default=None)


def _apply_result(state_key: str, error: OAuthError | None, context: StageContext) -> None:
    context.memo[REVOCATION_PREFIX] = True
    if (entry := context.state.load_value(state_key, PendingRevocation)) is None:
        return
    entry.due = context.now + max(_MIN_RETRY_DELAY_MS, context.now - entry.created)
    if error and entry.due - entry.created < _RETRY_PERIOD_MS:
        context.state.put_value(state_key, entry)
        return
    if error:
        logger.error("a deleted token could not be revoked, so it is valid until it expires: %s", error)
    context.state.delete_value(state_key)
