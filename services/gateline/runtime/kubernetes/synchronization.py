"""Merges the credential files in `.gateline/` with a release's Secrets, in both directions."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import orjson

from gateline.client.credentials import get_credential_path
from gateline.config.files import acquire_lock, read_text, write_private
from gateline.core.errors import CredentialError
from gateline.runtime.kubernetes.release import Release, SecretKey


class SecretStore(Protocol):
    def read_secret(self, name: str) -> Mapping[str, str]: ...

    def update_secret(self, name: str, changes: Mapping[str, str | None]) -> None:
        """Set the keys in `changes`, delete those that map to None, and keep the others."""


def synchronize_credentials(home: Path, release: Release, store: SecretStore) -> None:
    """Copy each file from the side on which it has changed since the last call.

    Raises `CredentialError`, having changed nothing, if a file has changed on both.
    """
    lock = acquire_lock(home / "kubernetes.lock", blocking=True)
    assert lock is not None
    try:
        _merge_files(home, release, store)
    finally:
        lock.release()


def _merge_files(home: Path, release: Release, store: SecretStore) -> None:
    paths = dict(release.list_files(home))
    local_texts = {secret_key: read_text(path, CredentialError) for secret_key, path in paths.items()}
    remote_texts: dict[SecretKey, str] = {}
    for name in release.secret_names:
        for key, text in store.read_secret(name).items():
            if relative_path := release.find_path(secret_key := SecretKey(name, key)):
                paths[secret_key], remote_texts[secret_key] = home / relative_path, text

    # A side without the operator's credential has been wiped, so its missing files are no deletions.
    operator_key = SecretKey(release.operator, get_credential_path(home, "operator").name)
    digests_path = home / "kubernetes-digests.json"
    has_history = operator_key in local_texts and operator_key in remote_texts and digests_path.exists()
    previous_digests = orjson.loads(digests_path.read_bytes()) if has_history else {}

    merged_texts: dict[SecretKey, str | None] = {}
    for secret_key, path in paths.items():
        versions = {local_texts.get(secret_key), remote_texts.get(secret_key)}
        previous_digest = previous_digests.get("/".join(secret_key))
        changed = [text for text in versions if _compute_digest(text) != previous_digest] or [*versions]
        if len(new_texts := [text for text in changed if text is not None]) > 1:
            raise CredentialError(
                f"{path} differs from the key {secret_key.key} of the Secret {secret_key.secret}, and"
                f" both are new or changed. If {home} belongs to another deployment, use another directory."
                " Otherwise delete the outdated one"
            )
        merged_texts[secret_key] = new_texts[0] if new_texts else None

    for name in release.secret_names:
        if changes := {
            secret_key.key: text
            for secret_key, text in merged_texts.items()
            if secret_key.secret == name and text != remote_texts.get(secret_key)
        }:
            store.update_secret(name, changes)
    for secret_key, merged_text in merged_texts.items():
        if merged_text is None:
            paths[secret_key].unlink(missing_ok=True)
        elif merged_text != local_texts.get(secret_key):
            write_private(paths[secret_key], merged_text)
    digests = {"/".join(secret_key): _compute_digest(text) for secret_key, text in merged_texts.items()}
    write_private(digests_path, orjson.dumps(digests).decode())


def _compute_digest(text: str | None) -> str | None:
    return None if text is None else hashlib.sha256(text.encode()).hexdigest()
