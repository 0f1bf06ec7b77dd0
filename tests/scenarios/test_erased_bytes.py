"""Erased bytes leave the disks."""

import pytest

from gateline import ConfigError, ToolRegistry
from gateline.core import erasure
from gateline.embedded import broker
from gateline.stream import recent_entries, task
from gateline.stream.kafka import batch_compression
from tests.erased_bytes import check_erased_bytes, pay


@pytest.mark.timeout(400)
async def test_erased_bytes_leave_every_file_of_an_idle_deployment(opa, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_compression, "_MIN_BYTES", 0)  # Compress as under load.
    monkeypatch.setattr(erasure, "MIN_DEADLINE_MS", 0)
    monkeypatch.setattr(recent_entries, "MAX_AGE_MS", 500)
    monkeypatch.setattr(task, "_CLEANUP_INTERVAL_MS", 2000)
    for name in "log.retention.check.interval.ms", "log.cleaner.backoff.ms", "log.segment.delete.delay.ms":
        monkeypatch.setitem(broker._COMMON_PROPERTIES, name, 500)
    await check_erased_bytes(tmp_path, opa, 12, is_applied_late=True)


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_the_embedded_broker_meets_a_deadline_of_three_minutes(opa, tmp_path):
    assert await check_erased_bytes(tmp_path, opa, 180, is_applied_late=False) < 180


async def test_apply_refuses_a_deadline_that_the_brokers_cannot_meet(deploy, monkeypatch):
    monkeypatch.setattr(erasure, "MIN_DEADLINE_MS", 0)
    with pytest.raises(ConfigError, match=r"erasure_deadline is 10 s.*log\.cleaner\.backoff\.ms=2000"):
        async with deploy(ToolRegistry([pay]), settings={"limits": {"erasure_deadline": "10s"}}):
            pass
