"""Shares evaluation capacity between tenants, so that one tenant's slow calls cannot fail another's."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from gateline.engines.contract import DecisionList


def get_batch_timeout(call_timeout: float) -> float:
    """Returns a whole batch's timeout. `call_timeout` covers one evaluation, excluding time spent queued."""
    return min(10 * call_timeout, call_timeout + 60)


def get_tenant(input: dict[str, Any]) -> str:
    return str(input.get("actor", {}).get("tenant"))


def group_undecided_by_tenant(inputs: list[dict[str, Any]], decisions: DecisionList) -> dict[str, list[int]]:
    indices: defaultdict[str, list[int]] = defaultdict(list)
    for index, decision in enumerate(decisions):
        if decision is None:
            indices[get_tenant(inputs[index])].append(index)
    return indices


async def run_concurrently[T](
    function: Callable[[T], Coroutine[Any, Any, None]], items: Iterable[T], *semaphores: asyncio.Semaphore
) -> None:
    """Run `function` on each item while holding every semaphore. The first error cancels the rest.

    Only one item waits on a semaphore at a time, so callers that share one are served round-robin. A shared
    semaphore must be the last.
    """

    def release_semaphores(_: object) -> None:
        for semaphore in semaphores:
            semaphore.release()

    try:
        async with asyncio.TaskGroup() as tasks:
            for item in items:
                for semaphore in semaphores:
                    await semaphore.acquire()
                tasks.create_task(function(item)).add_done_callback(release_semaphores)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
