"""Compresses encoded record batches. aiokafka's builder has no size threshold, and uses gzip's level 9."""

import struct
from compression import zstd

from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.util import calc_crc32c
from isal import igzip

from gateline.stream.topology import load_topology

_MIN_BYTES = 4096
"""A smaller batch shrinks by only a third, and would add to the latency of a lone call."""
_MAX_GZIP_BYTES_PER_RECORD = 16 * 2**10
"""gzip is too slow for large arguments and outputs, which may not compress at all."""
_GZIP_LEVEL = 1
"""isal compresses at this level eight times as fast as the standard library."""
_ZSTD_LEVEL = -1
"""A negative level skips entropy coding, which would dominate decoding in the broker and the reader."""

# Byte offsets in the header of a batch. The length and the CRC each cover the bytes after their field.
_LENGTH_OFFSET, _CRC_OFFSET, _ATTRIBUTES_OFFSET, _RECORDS_OFFSET = 8, 17, 21, 61
_UINT32 = struct.Struct(">I")


def compress_batch(batch: bytearray, record_count: int, topic: str) -> bytearray:
    """Return `batch` with its records in the codec of `topic`, or unchanged if that would not pay off."""
    if len(batch) < _MIN_BYTES or not (codec := load_topology().get_codec(topic)):
        return batch
    records = memoryview(batch)[_RECORDS_OFFSET:]
    if codec == "zstd":
        codec_bits, compressed_records = DefaultRecordBatch.CODEC_ZSTD, zstd.compress(records, _ZSTD_LEVEL)
    elif len(records) <= record_count * _MAX_GZIP_BYTES_PER_RECORD:
        codec_bits, compressed_records = DefaultRecordBatch.CODEC_GZIP, igzip.compress(records, _GZIP_LEVEL)
    else:
        return batch
    if len(compressed_records) >= len(records):
        return batch
    compressed = batch[:_RECORDS_OFFSET] + compressed_records
    compressed[_ATTRIBUTES_OFFSET + 1] |= codec_bits
    _UINT32.pack_into(compressed, _LENGTH_OFFSET, len(compressed) - _LENGTH_OFFSET - _UINT32.size)
    _UINT32.pack_into(compressed, _CRC_OFFSET, calc_crc32c(memoryview(compressed)[_ATTRIBUTES_OFFSET:]))
    return compressed
