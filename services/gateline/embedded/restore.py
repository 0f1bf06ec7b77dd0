"""Restores a backup to a project's cluster. The embedded broker is started for that alone."""

from contextlib import AsyncExitStack
from pathlib import Path

from gateline.config.files import acquire_lock
from gateline.core.errors import ConfigError
from gateline.core.settings import Config
from gateline.embedded.broker import EmbeddedBroker
from gateline.runtime.apply import ensure_gitignore, get_up_lock_path, require_admin_login
from gateline.runtime.backup.archive import BackupDirectory
from gateline.runtime.backup.restore import Restorer, RestoreSummary


async def restore_project(config: Config, path: Path, digest: str | None = None) -> RestoreSummary:
    backup = BackupDirectory(path)
    manifest = backup.verify_files(digest)
    async with AsyncExitStack() as stack:
        if (lock := acquire_lock(get_up_lock_path(config))) is None:
            raise ConfigError(f"nothing was restored, because `gateline up` is running in {config.root}")
        stack.callback(lock.release)
        ensure_gitignore(config.data_directory)
        if config.kafka:
            kafka = require_admin_login(config.kafka)
        else:
            broker = EmbeddedBroker(config.data_directory / "kafka")
            stack.push_async_callback(broker.stop_server)
            kafka = await broker.start_server()
        restorer = Restorer.from_backup(backup, manifest, config.data_directory, kafka, config.opa)
        return await (await stack.enter_async_context(restorer)).restore_backup(config.replication)
