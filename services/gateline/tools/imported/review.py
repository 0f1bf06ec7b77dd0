"""Compares an upstream's definitions with `gateline.lock`, and pins those that the operator accepts."""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gateline.config.validation import suggest_closest
from gateline.core.errors import ConfigError
from gateline.core.names import check_name
from gateline.core.settings import ToolsetSettings
from gateline.tools.imported import lock_file
from gateline.tools.imported.catalog import find_pinned_definition
from gateline.tools.imported.digests import (
    compute_definition_digest,
    compute_text_digest,
    normalize_definition,
)
from gateline.tools.imported.lock_file import LockedToolset
from gateline.tools.imported.rules import resolve_table
from gateline.tools.imported.upstream import Definition, Listing

INSTRUCTIONS = "+instructions"
"""The name under which the upstream's instructions are reviewed. No tool can have it."""

_DIGEST_LINE = re.compile(r"""^[ \t]*digest[ \t]*=[ \t]*["'][0-9a-f]{64}["'][ \t]*(\r?\n|\Z)""", re.MULTILINE)

type State = Literal[
    "unchanged", "new", "changed", "disabled", "gone", "unusable", "added", "accepted", "migrated", "removed"
]


@dataclass
class Finding:
    toolset: str
    tool: str
    state: State
    definition: dict[str, Any] | None = None
    """What the upstream lists now."""
    digest: str | None = None
    diff: str | None = None
    """From the pinned definition to `definition`, without the differences that alter no meaning."""
    side_effect: str | None = None
    """After the rules and the tool's table."""
    reason: str | None = None
    """Why the tool is unusable."""


def compare_listing(settings: ToolsetSettings, lock: LockedToolset, listing: Listing) -> list[Finding]:
    """Return the state of each tool, and of the instructions if there are any."""
    findings = [_compare_definition(settings, lock, listing, listed) for listed in listing.definitions]
    findings += [
        Finding(settings.name, name, "unusable", reason=reason) for name, reason in listing.withheld.items()
    ]
    tables = settings.upstream.get("tools", {})
    pinned_names = {*lock.definitions, *(name for name in tables if "digest" in tables[name])}
    findings += [
        Finding(settings.name, name, "gone")
        for name in sorted(pinned_names - {finding.tool for finding in findings})
    ]
    if lock.instructions or listing.instructions:
        digest = compute_text_digest(listing.instructions)
        finding = Finding(settings.name, INSTRUCTIONS, "unchanged", {"text": listing.instructions}, digest)
        if digest != compute_text_digest(lock.instructions):
            finding.state = "changed" if lock.instructions else "new"
            finding.diff = _format_diff(lock.instructions.split("\n"), listing.instructions.split("\n"))
        findings.append(finding)
    return findings


def import_listing(
    settings: ToolsetSettings, lock: LockedToolset, listing: Listing, accept: Collection[tuple[str, str]] = ()
) -> list[Finding]:
    """Pin in `lock` the definitions that `accept` lists by name and digest, and return each tool's state.

    If `accept` is empty, new tools are added and those that are gone are removed. Changed tools stay pinned.
    """
    findings = compare_listing(settings, lock, listing)
    listed = {definition.name: definition for definition in listing.definitions}
    for finding in findings:
        name, is_accepted = finding.tool, (finding.tool, finding.digest) in accept
        if finding.state == "gone" and not accept and name in lock.definitions:
            del lock.definitions[name]
            finding.state = "removed"
        elif finding.state == "new" and (is_accepted or not accept):
            finding.state = "added"
        elif finding.state in ("changed", "disabled") and is_accepted:
            finding.state = "accepted"
        elif finding.state == "unchanged" and name in listed and name not in lock.definitions:
            finding.state = "migrated"
        if finding.state in ("added", "accepted", "migrated"):
            if name == INSTRUCTIONS:
                lock.instructions = listing.instructions
            else:
                lock.definitions[name] = listed[name]
    return findings


def parse_accept_options(values: Iterable[str], listings: Iterable[Listing]) -> list[tuple[str, str]]:
    """Return the name and the digest in each `TOOL@DIGEST`."""
    accepted = [_parse_accept_option(value) for value in values]
    names = {INSTRUCTIONS, *(definition.name for listing in listings for definition in listing.definitions)}
    for name, _ in accepted:
        if name not in names:
            suggestion = suggest_closest(name, names) or "run `gateline tools diff`"
            raise ConfigError(f"--accept: the upstream has no tool {name!r}; {suggestion}")
    return accepted


def remove_legacy_digests(config_file: Path, settings: ToolsetSettings, lock: LockedToolset) -> None:
    """Delete the `digest` line of each tool that `lock` pins, and keep the rest of the file byte for byte.

    A digest in an inline table or before a comment stays. It has no effect, since the lock file overrides it.
    """
    text = original_text = config_file.read_bytes().decode()
    # Toolsets on one server share digests, so each line is tried and the result is parsed.
    for match in reversed(list(_DIGEST_LINE.finditer(text))):
        edited_text = text[: match.start()] + text[match.end() :]
        removed_names = _list_digest_names(text, settings) - _list_digest_names(edited_text, settings)
        if removed_names & lock.definitions.keys():
            text = edited_text
    if text != original_text:
        lock_file.overwrite_file(config_file, text)


def _list_digest_names(text: str, settings: ToolsetSettings) -> set[str]:
    upstream = tomllib.loads(text.removeprefix("\ufeff"))["tools"][settings.name][settings.protocol]
    return {name for name, table in upstream.get("tools", {}).items() if "digest" in table}


def _compare_definition(
    settings: ToolsetSettings, lock: LockedToolset, listing: Listing, listed: Definition
) -> Finding:
    name, table = listed.name, resolve_table(settings, listed.name)
    try:
        check_name("tool", name)
        check_name("tool", settings.upstream.get("prefix", "") + name)
    except ConfigError as error:
        return Finding(settings.name, name, "unusable", reason=str(error))
    is_enabled = table.get("enabled", True)
    finding = Finding(
        settings.name,
        name,
        "unchanged",
        {"name": name, **lock_file.serialize_definition(listed)},
        compute_definition_digest(listed),
        side_effect=table.get("side_effect", listed.side_effect) if is_enabled else None,
    )
    pinned = find_pinned_definition(settings, lock, listing, name)
    if pinned is None or compute_definition_digest(pinned) != finding.digest:
        is_known = pinned or "digest" in settings.upstream.get("tools", {}).get(name, {})
        finding.state = ("changed" if is_known else "new") if is_enabled else "disabled"
        finding.diff = _format_diff(pinned and _prepare_for_diff(pinned), _prepare_for_diff(listed))
    return finding


def _parse_accept_option(value: str) -> tuple[str, str]:
    if match := re.fullmatch(r"(.+)@([0-9a-f]{64})", value):
        return match[1], match[2]
    raise ConfigError(
        f"--accept takes TOOL@DIGEST, not {value!r}: run `gateline tools diff`, read the change, and copy"
        " the option that is printed below it"
    )


def _prepare_for_diff(definition: Definition) -> dict[str, Any]:
    """Puts each sentence of a long description on a line of its own."""
    fields = normalize_definition(definition)
    if len(sentences := re.split(r"(?<=[.!?]) ", fields.get("description", ""))) > 1:
        fields["description"] = sentences
    return fields


def _format_diff(old: Any, new: Any) -> str:
    old_lines, new_lines = (
        lock_file.format_json(json.loads(json.dumps(value, sort_keys=True))).split("\n") if value else []
        for value in (old, new)
    )
    return "\n".join(list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[2:])
