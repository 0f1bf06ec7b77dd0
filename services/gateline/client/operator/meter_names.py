"""Checks the meter names in limits against those that tools charge: a misspelt limit has no effect."""

import difflib
from collections.abc import Collection, Iterable

from gateline.client.operator.change import ControlChange
from gateline.core.errors import ConfigError

_MIN_SIMILARITY = 0.8


def get_charged_meters(change: ControlChange) -> set[str]:
    """Return the meters that tools charge. A withheld tool counts with its last published definition."""
    tools = [change.get_entry("tools", name) for name in change.list_names("tools")]
    tools += filter(None, (change.get_entry("removed_tools", name) for name in change.list_names("withheld")))
    return {"calls", *(meter for tool in tools for meter in tool.cost)}


def check_meter_names(setting: str, limited_meters: Iterable[str], charged_meters: set[str]) -> list[str]:
    """Raises `ConfigError` for a near match. Returns a warning for each other meter that no tool charges."""
    limited_meters, warnings = list(limited_meters), []
    for meter in limited_meters:
        is_charged = meter in charged_meters
        candidates = charged_meters.difference(limited_meters) if is_charged else charged_meters
        if near_match := _find_near_match(meter, candidates, is_charged=is_charged):
            raise ConfigError(
                f"{setting}: meter {meter!r} does not limit {near_match!r}, which tools are charged on."
                " Meter names match exactly, so use one spelling"
            )
        if not is_charged:
            warnings.append(f"{setting}: no tool has a cost on meter {meter!r}, so it limits nothing")
    return warnings


def _find_near_match(meter: str, candidates: Collection[str], *, is_charged: bool) -> str | None:
    """Return a candidate that `meter` is probably a misspelling of.

    If `is_charged`, only a difference in case or underscores matches: usd and usdc can both be real meters.
    """
    name = _normalize_name(meter)
    for candidate in sorted(candidates):
        other = _normalize_name(candidate)
        is_typo = (
            sorted(name) == sorted(other)
            or difflib.SequenceMatcher(None, name, other).ratio() >= _MIN_SIMILARITY
        )
        if name == other or (is_typo and not is_charged):
            return candidate
    return None


def _normalize_name(meter: str) -> str:
    return meter.casefold().replace("_", "")
