"""Replaces the pseudonyms in snapshots and alerts with names. The views themselves never see a name."""

from contextlib import suppress

import orjson
from fastapi import Request

from gateline.core.pseudonyms import PSEUDONYM_PATTERN
from gateline.integrations.http.callers import Caller, ForbiddenError
from gateline.integrations.http.indexes import get_indexed_auditor

_INDEX_TIMEOUT = 0.5


async def insert_names[T](request: Request, caller: Caller, document: T) -> T:
    """A pseudonym stays if its name is erased, or the server has no auditor's credential for the tenant."""
    text = orjson.dumps(document).decode()
    if pseudonyms := set(PSEUDONYM_PATTERN.findall(text)):
        with suppress(ForbiddenError):
            auditor = await get_indexed_auditor(request, caller)
            names = await auditor.find_names(pseudonyms, index_timeout=_INDEX_TIMEOUT)
            escaped = {pseudonym: orjson.dumps(name).decode()[1:-1] for pseudonym, name in names.items()}
            document = orjson.loads(
                PSEUDONYM_PATTERN.sub(lambda match: escaped.get(match[0], match[0]), text)
            )
    return document
