"""Lets an operator detect a disk snapshot that was put back, even one of the whole project directory."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from gateline.client.credentials import Credential
from gateline.config.files import make_private_parents
from gateline.core.control import CONTROL_TOPIC, Control
from gateline.stream.log import Log, Partition
from gateline.stream.truncation import TruncationDetector


def locate_offsets_file(credential: Credential, home: Path | None) -> Path | None:
    """The file is outside the project, which a snapshot may include. A copy of a project has its own."""
    names = credential.id, credential.kafka.bootstrap, credential.kafka.prefix, str(home and home.resolve())
    with suppress(OSError, RuntimeError):
        directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "gateline"
        digest = hashlib.sha256(repr(names).encode()).hexdigest()[:32]
        make_private_parents(path := directory / f"offsets-{digest}.json")
        return path
    return None


async def check_and_save_offsets(log: Log, control: Control, path: Path | None) -> None:
    """Report a log that is shorter than the file at `path` records, and then update the file."""
    detector = TruncationDetector(log, path)
    journal = [Partition("journal", number) for number in range(control.deployment["partitions"])]
    partitions = [Partition(CONTROL_TOPIC), *journal]
    end_offsets = await detector.check_offsets(control, partitions, "operator")
    detector.record_offsets(control, dict(zip(partitions, end_offsets, strict=True)))
    detector.save_offsets()
