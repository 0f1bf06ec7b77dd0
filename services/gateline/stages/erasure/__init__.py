"""Carries out erasures and retention, and reports when the erased bytes have left the brokers' disks."""

from gateline.stages.erasure.restore import restore_entry
from gateline.stages.erasure.stage import open_stage

__all__ = ["open_stage", "restore_entry"]
