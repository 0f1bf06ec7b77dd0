"""Resolves the table of an imported tool from `[[tools.NAME.rules]]` and the tool's own table."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from gateline.config.validation import suggest_closest
from gateline.core.errors import ConfigError
from gateline.core.settings import ToolRule, ToolsetSettings


def resolve_table(settings: ToolsetSettings, name: str) -> dict[str, Any]:
    """Return the keys of the first rule that matches `name`, overridden by those of its own table."""
    index = _find_rule_index(settings, name)
    rule: Mapping[str, Any] = {} if index is None else settings.rules[index]
    table = {**rule, **settings.upstream.get("tools", {}).get(name, {})}
    return {key: value for key, value in table.items() if key not in ("match", "digest")}


def check_rules(settings: ToolsetSettings, names: Collection[str]) -> list[str]:
    """Raises `ConfigError` for a rule or a tool's table that applies to none of `names`.

    That is usually a typing mistake, which leaves the tools without the limits that it sets.
    Returns a warning for each pattern that matches nothing.
    """
    for name, table in settings.upstream.get("tools", {}).items():
        # A table with a `digest` is the pin of a tool that the upstream once listed.
        if names and name not in names and "digest" not in table:
            raise ConfigError(
                f"tools.{settings.name}.{settings.protocol}.tools.{name} applies to no tool:"
                f" the upstream does not list that name{_suggest_pattern(name, names, settings)}"
            )
    used_indexes, warnings = {_find_rule_index(settings, name) for name in names}, []
    for index, rule in enumerate(settings.rules if names else ()):
        key = f"tools.{settings.name}.rules[{index}]"
        unmatched = [
            f'"{pattern}" matches no tool{_suggest_pattern(pattern, names, settings)}'
            for pattern in _list_patterns(rule)
            if not any(fnmatchcase(name, pattern) for name in names)
        ]
        if index not in used_indexes:
            cause = "; ".join(unmatched) or "earlier rules match all of its tools, and the first match wins"
            raise ConfigError(f"{key} applies to no tool: {cause}")
        warnings += [f"{key}: {problem}" for problem in unmatched]
    return warnings


def _list_patterns(rule: ToolRule) -> list[str]:
    return [rule["match"]] if isinstance(rule["match"], str) else rule["match"]


def _find_rule_index(settings: ToolsetSettings, name: str) -> int | None:
    for index, rule in enumerate(settings.rules):
        if any(fnmatchcase(name, pattern) for pattern in _list_patterns(rule)):
            return index
    return None


def _suggest_pattern(pattern: str, names: Collection[str], settings: ToolsetSettings) -> str:
    if (prefix := settings.upstream.get("prefix")) and pattern.startswith(prefix):
        return f' (write it without the prefix "{prefix}")'
    length, choices = len(pattern.strip("*")), set(names)
    if pattern.endswith("*"):
        choices = {f"{name[:length]}*" for name in names}
    elif pattern.startswith("*"):
        choices = {f"*{name[-length:]}" for name in names}
    elif extended_names := [name for name in names if name.startswith(f"{pattern}_")]:
        # A generated operation id appends the path and the method to the handler's name.
        return f' (did you mean "{min(extended_names, key=len)}"?)'
    suggestion = suggest_closest(pattern, choices)
    return f" ({suggestion})" if suggestion else ""
