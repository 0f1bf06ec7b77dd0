"""Pairs a tenant's new caps with its published ones, so that each keeps its recorded usage."""

import itertools
from collections.abc import Callable

from gateline.core.caps import CapEntry, Caps, to_cap_list


def assign_cap_slots(caps: Caps, previous_caps: Caps) -> Caps:
    """Return `caps`, each with the slot of the cap in `previous_caps` that it continues, or an unused one."""
    assigned: Caps = {}
    for meter, entry in caps.items():
        meter_caps = _assign_meter_slots(to_cap_list(entry), to_cap_list(previous_caps.get(meter, [])))
        assigned[meter] = meter_caps[0] if len(meter_caps) == 1 else meter_caps
    return assigned


def describe_lossy_edit(previous: CapEntry, current: CapEntry) -> str | None:
    """Return None if the usage that was recorded under `previous` is all that `current` must count."""
    if previous["by"] != current["by"]:
        return f"changes `by` from {previous['by'] or 'unset'} to {current['by'] or 'unset'}"
    # An amount expires at the time computed when it was settled, which is too early for any longer window.
    match previous["per"], current["per"]:
        case int(previous_ms), int(current_ms):
            return "gets a longer window" if current_ms > previous_ms else None
        case str(previous_period), str(period) if previous_period != period:
            return f"changes from a calendar {previous_period} to a calendar {period}"
        case str(), str():
            return "changes `tz`" if previous["tz"] != current["tz"] else None
        case _:
            return "changes between a sliding window and a calendar period"


_MATCH_RULES: tuple[Callable[[CapEntry, CapEntry], bool], ...] = (
    lambda old, new: (old["per"], old["tz"], old["by"]) == (new["per"], new["tz"], new["by"]),
    lambda old, new: describe_lossy_edit(old, new) is None,
    lambda old, new: True,  # `check_data_loss` reports this edit.
)
"""In order of preference."""


def _assign_meter_slots(caps: list[CapEntry], previous_caps: list[CapEntry]) -> list[CapEntry]:
    unmatched = {cap.get("slot", 0): cap for cap in previous_caps}
    previous_slots, slot_by_index = set(unmatched), dict[int, int]()
    for is_match in _MATCH_RULES:
        for (index, cap), (slot, previous) in itertools.product(enumerate(caps), unmatched.items()):
            if index not in slot_by_index and slot in unmatched and is_match(previous, cap):
                slot_by_index[index] = slot
                del unmatched[slot]
    unused_slots = (slot for slot in itertools.count() if slot not in previous_slots)
    assigned = []
    for index, cap in enumerate(caps):
        assigned.append(CapEntry(max=cap["max"], per=cap["per"], tz=cap["tz"], by=cap["by"]))
        if slot := slot_by_index[index] if index in slot_by_index else next(unused_slots):
            assigned[-1]["slot"] = slot
    return assigned
