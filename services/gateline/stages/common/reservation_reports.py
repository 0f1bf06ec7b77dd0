"""Reports what is reserved on caps. The journal has no event for a call that waits for its executor."""

import orjson

from gateline.core import meters
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.reservations import RESERVATIONS_TOPIC, ReservationsRecord
from gateline.stages.common.context import StageContext

REPORT_DELAY_MS = 1000
_CAP_KEY_PREFIX = "tenant/"


class ReservationReporter:
    """Create a new one whenever the budget gate's state is restored."""

    def __init__(self) -> None:
        self.report_time: int | None = None
        """When to call `report_changes` again, even with no input."""
        self._keys: set[str] = set()
        """The state keys of the meters that have, or may have, a reservation."""
        self._reported: dict[str, str] | None = None
        self._is_first_batch = True

    def report_changes(self, context: StageContext) -> None:
        """Call it at the end of each batch. It writes at most one record in `REPORT_DELAY_MS`."""
        used_keys = [key for key in context.memo if type(key) is str and key.startswith(_CAP_KEY_PREFIX)]
        self._keys.update(used_keys)
        if self.report_time is None:
            # The previous owner may have stopped between a change and its report.
            if used_keys or (self._is_first_batch and _has_caps(context)):
                self.report_time = context.now + REPORT_DELAY_MS
            self._is_first_batch = False
        # The upper bound is exceeded if the broker's clock was set back.
        elif not 0 < self.report_time - context.now <= REPORT_DELAY_MS:
            self.report_time = None
            self._publish_reservations(context)

    def _publish_reservations(self, context: StageContext) -> None:
        if self._reported is None:
            self._keys.update(context.state.list_keys(_CAP_KEY_PREFIX))
        amounts = {}
        for key in self._keys:
            meter = context.memo.get(key)
            if meter is None and (stored := context.state.get(key)):
                meter = meters.Meter.from_json(stored)
            if meter and meter.reservation_count:
                amounts[key] = meters.format_amount(meter.compute_reserved())
        self._keys = set(amounts)
        if amounts != self._reported:
            self._reported = amounts
            reserved = {key.removeprefix(_CAP_KEY_PREFIX): amounts[key] for key in sorted(amounts)}
            context.processor_context.publish_shared_record(
                RESERVATIONS_TOPIC,
                str(context.processor_context.partition).encode(),
                orjson.dumps(ReservationsRecord(v=FORMAT_VERSION, reserved=reserved)),
            )


def _has_caps(context: StageContext) -> bool:
    partition = context.processor_context.partition
    return any(
        entry["caps"] and entry["partition"] == partition for entry in context.control.tenants.values()
    )
