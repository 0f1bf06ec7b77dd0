"""Classifies network addresses."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

_SECURE_URL = re.compile(r"https://|http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?(/|$)")


def is_secure_url(url: str) -> bool:
    """Whether a request to `url` is encrypted or stays on this machine."""
    return _SECURE_URL.match(url) is not None


def is_loopback_url(url: str) -> bool:
    """Whether `url` names this machine. A request to it must not go through a proxy, which could read it."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
