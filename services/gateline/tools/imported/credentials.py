"""Reads an upstream's credentials on each use, and removes them from whatever the upstream sends back."""

import os
import re
from collections.abc import Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from cachetools import LRUCache

from gateline.config.files import read_text
from gateline.core.errors import UnavailableError
from gateline.tools.imported.redaction import Redactor, is_ordinary_word, split_credential

_MAX_REMEMBERED_SECRETS = 64
_SECRET_NAME = re.compile(
    r"(token|secret|key|password|passwd|credentials?|(^|_)(pat|sig|auth))$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


class Credentials:
    """For one `UpstreamSettings`. Remembers recent secrets, since a session may echo a rotated one."""

    def __init__(self, settings: Mapping[str, Any], root: Path) -> None:
        self._settings, self._root = settings, root
        self._unlabelled_secrets = _find_unlabelled_secrets(settings)
        self._recent_secrets: LRUCache[str, set[str]] = LRUCache(_MAX_REMEMBERED_SECRETS)
        self._build_redactors()

    async def resolve_headers(self, access_token: str | None = None) -> dict[str, str]:
        """Return the headers to send. A person's `access_token` replaces the configured token.

        Raises `UnavailableError` if a secret cannot be read.
        """
        headers = {
            name: value if isinstance(value, str) else self._read_secret(value, f"headers.{name}.")
            for name, value in self._settings.get("headers", {}).items()
        }
        if access_token:
            return headers | {"Authorization": f"Bearer {access_token}"}
        for kind in ("env", "file"):
            if location := self._settings.get(f"token_{kind}"):
                headers["Authorization"] = f"Bearer {self._read_secret({kind: location}, 'token_')}"
        return headers

    def redact_secrets(self, value: Any) -> Any:
        """Return the JSON `value` with each secret replaced, in keys too."""
        return self._redactor.redact_value(value)

    def redact_definitions(self, value: Any) -> Any:
        """Keeps a secret that is an ordinary word: replacing it would corrupt names, paths and defaults."""
        return self._definition_redactor.redact_value(value)

    def _build_redactors(self) -> None:
        secrets = self._unlabelled_secrets.union(*self._recent_secrets.values())
        self._redactor = Redactor(secrets)
        self._definition_redactor = Redactor(filterfalse(is_ordinary_word, secrets))

    def _read_secret(self, source: Mapping[str, str], key_prefix: str) -> str:
        if variable := source.get("env"):
            origin = f"the variable {variable}, which {key_prefix}env names,"
            secret = os.environ.get(variable, "").strip()
        else:
            origin = f"the file {source['file']}, which {key_prefix}file names,"
            secret = read_text(self._root / Path(source["file"]).expanduser(), UnavailableError).strip()
        if not secret:
            raise UnavailableError(f"{origin} is {'not set' if variable else 'empty'}")
        if not (secret.isascii() and secret.isprintable()):
            raise UnavailableError(f"{origin} must hold one line of ASCII text")
        if self._recent_secrets.get(secret) is None:
            self._recent_secrets[secret] = split_credential(secret)
            self._build_redactors()
        return secret


def _find_unlabelled_secrets(settings: Mapping[str, Any]) -> set[str]:
    """Search the passed variables and the URL's parameters for secrets' names, and for passwords in URLs."""
    pairs = [(name, os.environ.get(name, "").strip()) for name in settings.get("pass_env", ())]
    pairs += parse_qsl(urlsplit(settings.get("url", "")).query)
    secrets = {unquote(password) for _, value in pairs for password in _URL_PASSWORD.findall(value)}
    for name, value in pairs:
        is_identifier = name.lower().endswith("key") and is_ordinary_word(value)  # As in `PROJECT_KEY=SHOP`.
        if _SECRET_NAME.search(name) and not is_identifier:
            secrets.add(value)
    return secrets
