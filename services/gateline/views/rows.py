"""One tenant's rows, which are saved individually."""

from collections import defaultdict
from typing import Any

RowKey = tuple[str, Any]
"""A kind and a name, such as a window's kind and its start, or `alert` and an id."""


class RowStore(defaultdict[str, dict[Any, Any]]):
    """The rows by kind and name, with the keys of those that have changed since they were saved."""

    def __init__(self) -> None:
        super().__init__(dict)
        self.changed_keys: set[RowKey] = set()

    def put_row(self, kind: str, name: Any, value: Any) -> None:
        self[kind][name] = value
        self.changed_keys.add((kind, name))

    def delete_row(self, kind: str, name: Any) -> None:
        if self[kind].pop(name, None) is not None:
            self.changed_keys.add((kind, name))
