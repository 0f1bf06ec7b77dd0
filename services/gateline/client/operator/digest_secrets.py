"""Reads the tenants' digest secrets, from which a named session's id is derived."""

import orjson

from gateline.core.errors import NotFoundError
from gateline.stream.log import Log, Partition, read_to_end


class DigestSecretCache:
    """A tenant's digest secret never changes."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._secrets: dict[str, bytes] = {}

    async def fetch_secret(self, tenant: str) -> bytes:
        if tenant not in self._secrets:
            async for records in read_to_end(self._log, Partition("secrets.schema")):
                for record in records:
                    if record.key and record.value:
                        name = record.key.decode().removeprefix("secrets/")
                        self._secrets[name] = bytes.fromhex(orjson.loads(record.value)["key"])
        if tenant not in self._secrets:
            raise NotFoundError(f"there is no tenant {tenant!r}")
        return self._secrets[tenant]
