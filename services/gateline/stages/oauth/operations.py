"""Runs HTTP requests between a stage's batches, so that a slow server delays no batch.

A request starts only after its batch has committed, which a replica that has lost the partition cannot do.
Its result stays in memory until a later batch has committed it, so an aborted transaction loses no token.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from gateline.stages.common.context import StageContext
from gateline.stages.oauth.http import OAuthError

logger = logging.getLogger("gateline.oauth")


@dataclass(eq=False)
class _Operation:
    key: str
    send: Callable[[], Awaitable[Any]]
    apply_result: Callable[[Any, StageContext], None]
    task: asyncio.Task[Any] | None = None


class OperationRunner:
    """It runs at most one operation for each key."""

    def __init__(self, on_result: Callable[[], None]) -> None:
        self._on_result = on_result
        self._operations: dict[str, _Operation] = {}
        self._applied: list[_Operation] = []
        """Those whose results are in the batch that has not committed yet."""

    def __contains__(self, key: str) -> bool:
        return key in self._operations

    def __len__(self) -> int:
        return len(self._operations)

    @property
    def has_results(self) -> bool:
        return any(operation.task and operation.task.done() for operation in self._operations.values())

    def add_operation[T](
        self,
        key: str,
        send: Callable[[], Awaitable[T]],
        apply_result: Callable[[T | OAuthError, StageContext], None],
    ) -> None:
        """`apply_result` must be idempotent, since a commit that seemed to fail may have succeeded."""
        self._operations.setdefault(key, _Operation(key, send, apply_result))

    def apply_results(self, context: StageContext) -> None:
        for operation in list(self._operations.values()):
            if operation.task and operation.task.done():
                self._applied.append(self._operations.pop(operation.key))
                operation.apply_result(operation.task.result(), context)

    def start_operations(self) -> None:
        """Call this after each commit."""
        self._applied = []
        for operation in self._operations.values():
            if operation.task is None:
                operation.task = asyncio.create_task(_capture_error(operation))
                operation.task.add_done_callback(lambda _: self._on_result())

    def roll_back_batch(self) -> None:
        started = (operation for operation in self._operations.values() if operation.task)
        self._operations = {operation.key: operation for operation in (*started, *self._applied)}
        self._applied = []

    def cancel_operations(self) -> None:
        operations, self._operations = self._operations, {}
        for operation in operations.values():
            if operation.task:
                operation.task.cancel()


async def _capture_error(operation: _Operation) -> Any:
    try:
        return await operation.send()
    except OAuthError as error:
        return error
    except Exception as error:  # Its text may contain a token.
        logger.error("a request to an authorization server raised %s", type(error).__name__)
        return OAuthError(f"the request failed ({type(error).__name__})")
