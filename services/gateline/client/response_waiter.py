"""Selects one request's latest response from records that arrive in any order."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from gateline.core.codes import Status

type ResponsePredicate = Callable[[dict[str, Any]], bool]


class ResponseWaiter:
    """Waits for the response that has the record key `key`. It is in `registry` inside its `with` block."""

    def __init__(self, registry: WaiterRegistry, key: bytes, until_final: bool, ref: str | None) -> None:
        self._registry, self.key = registry, key
        self.latest_response: dict[str, Any] | None = None
        self.completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.expects_response = True
        self.stop_condition: ResponsePredicate | None = None
        """With `until_final`, a response that is not final also ends the wait if it satisfies this."""
        self._until_final, self._ref = until_final, ref
        self._responses: dict[int, dict[str, Any]] = {}
        """Keyed by offset, because the live reader and a history scan deliver responses in any order."""
        self._is_deferred = False

    def __enter__(self) -> Self:
        self._registry.setdefault(self.key, []).append(self)
        return self

    def __exit__(self, *error: object) -> None:
        (waiters := self._registry[self.key]).remove(self)
        if not waiters:
            del self._registry[self.key]

    def add_response(self, offset: int, response: dict[str, Any]) -> None:
        if self.completion.done() or self._ref not in (None, response.get("ref")):
            return
        if "follows" in response and response["follows"]["id"] == response["id"]:
            return  # A duplicate of this request. The response to the original has the same key.
        self._responses[offset] = response
        if not self._is_deferred:
            self._select_latest()

    @contextmanager
    def defer_completion(self) -> Iterator[None]:
        """Collect responses without completing, because an unread response may supersede them."""
        self._is_deferred = True
        yield
        self._is_deferred = False
        self._select_latest()

    def _select_latest(self) -> None:
        """Select by `ref` and status, since compaction and erasure reorder different proposals' results.

        Of one proposal's responses, the first final one applies, unless it is UNKNOWN or has been erased.
        """
        by_ref: dict[str | None, dict[str, Any]] = {}
        for _, response in sorted(self._responses.items()):
            earlier = by_ref.get(ref := response.get("ref"))
            if (
                earlier is None
                or not earlier.get("final", True)
                or earlier.get("status") == Status.UNKNOWN
                or "erased" in response
            ):
                by_ref[ref] = response
        latest = (
            min(by_ref.values(), key=_rank_response) if len(by_ref) > 1 else next(iter(by_ref.values()), None)
        )
        self.latest_response = latest
        if latest and (
            latest.get("final", True)
            or not self._until_final
            or (self.stop_condition and self.stop_condition(latest))
        ):
            self.finish_waiting()

    def finish_waiting(self, error: Exception | None = None) -> None:
        if self.completion.done():
            return
        if error:
            self.completion.set_exception(error)
        else:
            self.completion.set_result(None)

    async def wait_for_response(self, timeout: float | None) -> dict[str, Any] | None:
        timer = (
            None if timeout is None else asyncio.get_running_loop().call_later(timeout, self.finish_waiting)
        )
        try:
            await self.completion
        finally:
            if timer:
                timer.cancel()
        return self.latest_response


def _rank_response(response: dict[str, Any]) -> tuple[bool, int, list[int]]:
    """The first proposal that was not refused ranks lowest. A `ref` is `[GENERATION.]PARTITION-OFFSET`."""
    generation, _, position = response["ref"].rpartition(".")
    return response["status"] == Status.DENIED, int(generation or 0), [*map(int, position.split("-"))]


type WaiterRegistry = dict[bytes | None, list[ResponseWaiter]]
