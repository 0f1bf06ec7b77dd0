import asyncio
import ctypes
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gateline.runtime import gc_tuning


@pytest.mark.parametrize("has_malloc_trim", [True, False])
def test_memory_is_released_repeatedly_if_the_allocator_can(monkeypatch, has_malloc_trim):
    library, loop = Mock() if has_malloc_trim else SimpleNamespace(), Mock()
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: library)
        patch.setattr(asyncio, "get_running_loop", lambda: loop)
        gc_tuning.schedule_memory_release()
    assert loop.call_later.called == has_malloc_trim
    if has_malloc_trim:
        library.malloc_trim.assert_called_once_with(0)
        assert loop.call_later.call_args.args[1] is gc_tuning.schedule_memory_release
