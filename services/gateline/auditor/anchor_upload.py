"""Uploads an anchor to a directory or an HTTPS endpoint."""

import asyncio
import json
import os
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from gateline.auditor.anchors import Anchor
from gateline.config.files import write_atomically
from gateline.config.proxies import find_proxy
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.names import check_name

TOKEN_VARIABLE = "GATELINE_ANCHOR_TOKEN"
_TIMEOUT_SECONDS = 30


async def upload_anchor(anchor: Anchor, destination: Path | str) -> None:
    body = json.dumps(anchor.to_json()).encode() + b"\n"
    if isinstance(destination, str) and "://" in destination:
        await _post_anchor(body, destination)
    else:
        # The file name includes the hash, so the head of a rewritten chain never overwrites the original.
        file_name = f"{check_name('tenant', anchor.tenant)}-{anchor.seq:012d}-{anchor.hash[:16]}.json"
        await asyncio.to_thread(_save_anchor, body, Path(destination) / file_name)


def _save_anchor(body: bytes, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            write_atomically(file, body)
    except OSError as error:
        raise UnavailableError(f"cannot write an anchor to {file.parent}: {error.strerror}") from None


async def _post_anchor(body: bytes, url: str) -> None:
    # Slow to import, and most audit commands post nothing.
    import aiohttp
    from yarl import URL

    headers = {"Content-Type": "application/json"}
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        headers["Authorization"] = f"Bearer {token}"
    # Errors include only the host name, because the rest of `url` may be a secret.
    try:
        url_parts = urlsplit(url)
        if url_parts.scheme != "https" or not url_parts.hostname or url_parts.username:
            raise ValueError
        # A new context loads the current CA files, which may change while a schedule runs.
        ssl_context = await asyncio.to_thread(ssl.create_default_context)
        async with aiohttp.request(
            "POST",
            URL(url, encoded=url.isascii()),  # Re-encoding would invalidate a presigned URL.
            data=body,
            headers=headers,
            ssl=ssl_context,
            proxy=find_proxy(url),
            allow_redirects=False,  # A redirect would drop the body and forward the token.
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
        ) as response:
            failure = None if response.status < 300 else f"HTTP Error {response.status}: {response.reason}"
    except aiohttp.ClientConnectorError as error:
        failure = str(error)
    except (aiohttp.ClientConnectionError, aiohttp.ClientResponseError, OSError) as error:
        failure = type(error).__name__  # Its text may hold the URL.
    except ValueError:
        raise ConfigError(
            f"`to` must be a directory or an https:// URL, with any one-line token in {TOKEN_VARIABLE}"
        ) from None
    if failure:
        raise UnavailableError(f"{url_parts.hostname} did not accept the anchor: {failure}")
