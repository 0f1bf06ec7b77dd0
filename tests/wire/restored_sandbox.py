"""A `Sandbox` that opens stored records."""

from gateline.config.files import write_private
from gateline.stream.memory import InMemoryPartition, MemoryLog, MemoryRecord
from gateline.testing import Sandbox


class RestoredSandbox(Sandbox):
    def __init__(self, metadata, records, *arguments, **options):
        super().__init__(*arguments, **options)
        self.metadata, self.stored_records = metadata, records

    def create_memory_log(self):
        log = MemoryLog(self.metadata["time"] + 1000)
        records_by_offset = {(record["topic"], record["offset"]): record for record in self.stored_records}
        for topic, end_offset in self.metadata["ends"].items():
            entries, timestamp = [], 0
            for offset in range(end_offset):
                if record := records_by_offset.get((topic, offset)):
                    timestamp = record["timestamp"]
                    key, value = (record[part] and record[part].encode() for part in ("key", "value"))
                    headers = [(name, text.encode()) for name, text in record["headers"].items()]
                    entries.append(MemoryRecord(0, offset, timestamp, key, value, headers))
                else:
                    entries.append(MemoryRecord(0, offset, timestamp, None, None, (), is_marker=True))
            log.topics[topic] = [InMemoryPartition(entries)]
        for name, text in self.metadata["credentials"].items():
            write_private(self.data_directory / name, text)
        return log

    async def wait_for_result(self, name):
        return await (await self.gateway()).wait(self.metadata["calls"][name], timeout=60)
