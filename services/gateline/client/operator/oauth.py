"""Publishes what the oauth stage needs: each toolset's settings, and the key that encrypts its tokens."""

import secrets
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from gateline.client.operator.change import ControlChange
from gateline.client.operator.stage_state import StateReplica
from gateline.config.files import read_text
from gateline.core.control import Control, OAuthEntry
from gateline.core.differences import Difference
from gateline.core.errors import ConfigError, NotFoundError
from gateline.core.messages import Recheck
from gateline.core.oauth_protocol import ENCRYPTED_STATE_PREFIXES, ConnectionErasure, split_ciphertext
from gateline.core.operator_events import SettingsChangedEvent
from gateline.core.secret_entries import TOKEN_SECRET_NAME, TokenSecret
from gateline.core.settings import Config
from gateline.stream.log import Log
from gateline.stream.topology import load_topology

_FIRST_KEY_ID = "oauth"
"""Each later key's id is this with a random suffix."""


def build_oauth_entries(config: Config) -> dict[str, OAuthEntry]:
    entries = {}
    for name, toolset in config.tools.items():
        if "oauth" in (upstream := toolset.upstream):
            entry = entries[name] = OAuthEntry(
                settings=upstream["oauth"],
                resource=toolset.upstream_url or "",
                protocol=toolset.protocol or "",
                console_url=config.console_url or "",
            )
            if "ca_file" in upstream:
                entry["ca_certificates"] = read_text(config.root / Path(upstream["ca_file"]))
    return entries


def reconcile_oauth_stage(change: ControlChange) -> None:
    """The key outlives the `oauth` tables, since their tokens must still be revoked."""
    entries = change.get_entry("settings", "deployment").get("oauth")
    if change.control.settings and entries != change.control.deployment.get("oauth"):
        recheck_connections(change, change.control.tenants)
    if entries and not list_token_keys(change.control):
        _add_token_key(change, _FIRST_KEY_ID)


def list_token_keys(control: Control) -> list[str]:
    """Return the ids of the keys that encrypt upstream tokens, oldest first."""
    return [key_id for key_id in control.stage_keys if key_id.startswith(_FIRST_KEY_ID)]


def rotate_token_key(change: ControlChange) -> str:
    if not list_token_keys(change.control):
        raise ConfigError("there is no oauth key to rotate: no applied toolset has an `oauth` table")
    _add_token_key(change, key_id := f"{_FIRST_KEY_ID}-{secrets.token_hex(8)}")
    _journal_key_change(change, key_id, None, "active")
    recheck_connections(change, change.control.tenants)
    return key_id


async def check_token_key_is_unused(log: Log, control: Control, key_id: str) -> None:
    """Retiring a key that is in use would lose tokens without revoking them."""
    if key_id not in (key_ids := list_token_keys(control)):
        raise NotFoundError("there is no oauth key with that id: see `gateline keys list`")
    if key_id == key_ids[-1]:
        raise ConfigError("this key is still in use: rotate it first")
    entry_count = 0
    for partition in range(control.deployment["partitions"]):
        with closing(StateReplica(log, load_topology().stages["oauth"], partition)) as state:
            await state.read_changes()
            entry_count += sum(
                split_ciphertext(state.get(state_key)["ciphertext"])[0] == _format_secret_name(key_id)
                for prefix in ENCRYPTED_STATE_PREFIXES
                for state_key in state.list_keys(prefix)
            )
    if entry_count:
        raise ConfigError(
            f"the oauth stage has not yet re-encrypted all entries of key {key_id} ({entry_count} remain):"
            " check `gateline status`, and retry"
        )


def retire_token_key(change: ControlChange, key_id: str) -> None:
    if change.put_entry("stage_keys", key_id, None):
        change.put_secret("oauth", _format_secret_name(key_id), None)
        _journal_key_change(change, key_id, "active", None)


def recheck_connections(change: ControlChange, tenants: Iterable[str]) -> None:
    """Have the oauth stage remove at once the connections that `change` ends."""
    if list_token_keys(change.control):
        for tenant in tenants:
            change.send_to_stage("oauth", tenant, Recheck(tenant))


def erase_connections(change: ControlChange, tenant: str, people: Iterable[str]) -> None:
    if list_token_keys(change.control):
        for person in people:
            erasure = ConnectionErasure(tenant, change.control.get_pseudonym(tenant, person) or person)
            change.send_to_stage("oauth", tenant, erasure)


def _add_token_key(change: ControlChange, key_id: str) -> None:
    change.put_entry("stage_keys", key_id, True)
    change.put_secret("oauth", _format_secret_name(key_id), TokenSecret(key=secrets.token_hex(32)))


def _format_secret_name(key_id: str) -> str:
    return TOKEN_SECRET_NAME + key_id.removeprefix(_FIRST_KEY_ID)


def _journal_key_change(change: ControlChange, key_id: str, old: str | None, new: str | None) -> None:
    difference = Difference(subject="settings", key=f"oauth_keys.{key_id}", old=old, new=new)
    change.journal_event(change.list_names("tenants"), SettingsChangedEvent(), [difference])
