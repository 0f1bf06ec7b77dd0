"""Selects a proxy from the environment."""

from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from gateline.core.addresses import is_loopback_url


def find_proxy(url: str) -> str | None:
    """The environment's proxy for `url`. aiohttp's `trust_env` would also send ~/.netrc logins."""
    url_parts = urlsplit(url)
    proxy = getproxies().get(url_parts.scheme)
    if not proxy or is_loopback_url(url) or proxy_bypass(url_parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
