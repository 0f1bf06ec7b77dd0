"""Compares people in a chain whose earlier records have names, and whose later ones have pseudonyms."""

import sqlite3
from typing import Any

from gateline.auditor.temporary_storage import DiskBackedDict
from gateline.core.pseudonyms import is_pseudonym


class PersonMatcher:
    """An auditor has no pseudonym key, so the first record that pairs a name with a pseudonym binds both."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._counterparts = DiskBackedDict[str](database, "person_counterparts")
        """The pseudonym of each case-folded name, and the name of each pseudonym."""

    def is_same_person(self, first: Any, second: Any) -> bool:
        if first == second:
            return True
        if not first or not second or is_pseudonym(first) == is_pseudonym(second):
            return False
        first, second = f"{first}".casefold(), f"{second}".casefold()
        if self._counterparts[first] is None and self._counterparts[second] is None:
            self.bind_name(first, second)
        return bool(self._counterparts[first] == second)

    def bind_name(self, name: str, pseudonym: str) -> None:
        self._counterparts.set_value(name.casefold(), pseudonym)
        self._counterparts.set_value(pseudonym, name.casefold())

    def is_other_person(self, name: str, pseudonym: str) -> bool:
        """Whether the chain shows that `name` has another pseudonym than `pseudonym`."""
        return (
            self.find_counterpart(name) not in (None, pseudonym)
            and self.find_counterpart(pseudonym) != name.casefold()
        )

    def find_counterpart(self, person: str) -> str | None:
        """Return the pseudonym that is bound to a name, or the case-folded name of a pseudonym."""
        return self._counterparts[person.casefold()]
