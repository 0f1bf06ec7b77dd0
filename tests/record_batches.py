"""Builds the records that one stage sends to another."""

from gateline.stream import record_batch


def pack_records(messages, control_offset=0):
    lines = bytearray()
    for message in messages:
        record_batch.append_message(lines, message)
    header = record_batch.BatchHeader(record_batch.BATCH_VERSION, control_offset)
    return list(record_batch.pack_messages(lines, header))
