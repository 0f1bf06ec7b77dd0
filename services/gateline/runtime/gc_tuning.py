"""Tunes the garbage collector and the allocator for a process that holds many open requests."""

import asyncio
import ctypes
import gc

_RELEASE_INTERVAL = 30.0


def reduce_gc_frequency() -> None:
    """Call it after all imports. By default the collector often scans open requests and library objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def schedule_memory_release() -> None:
    """Periodically return freed memory to the system. Otherwise glibc keeps the RSS at its peak."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
        asyncio.get_running_loop().call_later(_RELEASE_INTERVAL, schedule_memory_release)
