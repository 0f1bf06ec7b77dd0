"""Appends a second copy of random committed records to the internal topics."""

from gateline.stream.log import Partition
from tests.faults.history import COPY_HEADER

_INTERNAL_TOPIC_PREFIXES = ("to.", "execute.", "outcomes.", "resources.", "journal")
_MAX_DELAY_SECONDS = 20


class RecordDuplicator:
    def __init__(self, simulation, duplicate_rate):
        self.pending_count = 0
        self._simulation, self._duplicate_rate = simulation, duplicate_rate

    def observe_record(self, topic, record):
        """Schedule a copy of the committed `record`, immediately or after later records."""
        rng = self._simulation.rng
        if topic.startswith(_INTERNAL_TOPIC_PREFIXES) and rng.random() < self._duplicate_rate:
            delay = rng.choice([0, rng.random(), rng.uniform(0, _MAX_DELAY_SECONDS)])
            self.pending_count += 1
            self._simulation.broker.schedule_callback(delay, self._append_copy, topic, record)

    def _append_copy(self, topic, record):
        self.pending_count -= 1
        self._simulation.increment_count(f"duplicate on {topic}")
        self._simulation.broker.append_records(
            Partition(topic, record.partition), [(record.key, record.value, [(COPY_HEADER, b"")])]
        )
