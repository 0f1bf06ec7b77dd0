"""First-in, first-out queues in a stage's state, served round-robin so that one backlog delays no other."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gateline.stream.state import StateStore

_MAX_CHUNK_BYTES = 512 * 2**10
_MAX_CACHED_BYTES = 16 * 2**20


@dataclass(slots=True, eq=False)
class _Chunk[T]:
    """The items that one batch added to one queue. Storing them together saves a Kafka record for each."""

    items: list[T] | None
    """None while they are only in state."""
    count: int
    size: int
    due_time: int
    """The earliest of its items' due times."""
    key: str | None = None
    """None until it is saved."""
    start: int = 0
    """The number of items that have been dequeued."""


class FairQueue[T]:
    """An item that is dequeued in the batch that added it is never written to state."""

    def __init__(self, state: StateStore, item_type: type[T]) -> None:
        self._state, self._chunk_type = state, list[item_type]  # type: ignore[valid-type]
        self._queues: dict[str, deque[_Chunk[T]]] = {}
        self._changed_chunks: dict[_Chunk[T], str] = {}
        self._length = self._cached_bytes = self._next_number = 0
        for key in state.list_keys("queue/"):
            _, number, count, size, due_time, name = key.split("/", 5)
            chunk = _Chunk[T](
                None, int(count), int(size), int(due_time), key, state.get(_get_cursor_key(key)) or 0
            )
            self._queues.setdefault(name, deque()).append(chunk)
            self._length += chunk.count - chunk.start
            self._next_number = int(number) + 1

    def __len__(self) -> int:
        return self._length

    def __contains__(self, name: str) -> bool:
        return name in self._queues

    def list_names(self) -> list[str]:
        return list(self._queues)

    def peek_items(self, name: str, size: int) -> list[T]:
        """Return the first items of the queue `name` without dequeuing them, about `size` bytes in all."""
        items: list[T] = []
        for chunk in self._queues[name]:
            items += self._load_items(chunk)[chunk.start :]
            if (size := size - chunk.size) <= 0:
                break
        return items

    def count_items(self, name: str) -> int:
        return sum(chunk.count - chunk.start for chunk in self._queues.get(name, ()))

    def enqueue_item(self, name: str, item: T, size: int, due_time: int) -> None:
        """Add `item` to the queue `name`. From `due_time` on, it is offered even without capacity."""
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = deque()
        if not queue or queue[-1].key or queue[-1].size >= _MAX_CHUNK_BYTES:
            queue.append(_Chunk([], 0, 0, due_time))
            self._changed_chunks[queue[-1]] = name
        chunk = queue[-1]
        self._load_items(chunk).append(item)
        chunk.count, chunk.size, chunk.due_time = (
            chunk.count + 1,
            chunk.size + size,
            min(chunk.due_time, due_time),
        )
        self._length += 1
        self._cached_bytes += size

    def dequeue_ready(
        self, has_capacity: Callable[[str], bool], now: int, get_due_time: Callable[[T], int]
    ) -> Iterator[T]:
        """Yield from each queue in turn, while it has capacity or its first item is due."""
        names = deque(self._queues)
        while names:
            queue = self._queues[name := names.popleft()]
            chunk = queue[0]
            if not has_capacity(name) and (
                now < chunk.due_time or now < get_due_time(self._load_items(chunk)[chunk.start])
            ):
                continue
            item = self._load_items(chunk)[chunk.start]
            chunk.start += 1
            self._length -= 1
            self._changed_chunks[chunk] = name
            if chunk.start == chunk.count:
                self._unload_items(queue.popleft())
            del self._queues[name]
            if queue:
                self._queues[name] = queue
                names.append(name)
            yield item

    def save_changes(self) -> None:
        for chunk, name in self._changed_chunks.items():
            if chunk.key and chunk.start == chunk.count:
                self._state.delete_value(chunk.key)
                self._state.delete_value(_get_cursor_key(chunk.key))
            elif chunk.key:
                self._state.put_value(_get_cursor_key(chunk.key), chunk.start)
            elif chunk.items:
                chunk.items, chunk.count, chunk.start = (
                    chunk.items[chunk.start :],
                    chunk.count - chunk.start,
                    0,
                )
                chunk.key = (
                    f"queue/{self._next_number:015d}/{chunk.count}/{chunk.size}/{chunk.due_time}/{name}"
                )
                self._next_number += 1
                self._state.put_value(chunk.key, chunk.items)
            if self._cached_bytes > _MAX_CACHED_BYTES:
                self._unload_items(chunk)
        self._changed_chunks = {}

    def _load_items(self, chunk: _Chunk[T]) -> list[T]:
        if chunk.items is None:
            chunk.items = self._state.load_value(chunk.key or "", self._chunk_type) or []
            self._cached_bytes += chunk.size
        return chunk.items

    def _unload_items(self, chunk: _Chunk[T]) -> None:
        if chunk.items is not None:
            chunk.items = None
            self._cached_bytes -= chunk.size


def _get_cursor_key(chunk_key: str) -> str:
    return f"cursor/{chunk_key.split('/', 2)[1]}"
