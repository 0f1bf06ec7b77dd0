"""Rewrites the state entries that hold offsets, when a backup is restored to a new log."""

from typing import Any

import orjson


def restore_entry(key: str, value: bytes) -> bytes | None:
    """Return the value to restore under `key`, or None to omit the entry."""
    kind = key.partition("/")[0]
    if kind in ("block", "retention"):
        return None
    if kind == "indexed":
        return orjson.dumps({"subject_sources": orjson.loads(value).get("subject_sources", {})})
    return orjson.dumps(_restore_job(orjson.loads(value))) if kind == "job" else value


def _restore_job(job: dict[str, Any]) -> dict[str, Any]:
    """An unfinished job starts again. A backup omits the runs and facts that a job has erased."""
    end_offsets = job.pop("end_offsets", {})
    if job["status"]["is_recorded"]:
        job["end_offsets"] = dict.fromkeys(end_offsets, 0)
    if job["status"]["completed"] is None:
        job |= {"needs_search": True, "input_ends": None, "disk_progress": None}
    return job
