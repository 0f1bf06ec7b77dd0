"""Keeps the notifier's settings equal to `gateline.toml`. They hold secrets, so they are not on a topic."""

import logging
from pathlib import Path

from gateline.config import load_config
from gateline.core.console_links import CONSOLE_ADDRESS_FILE, DEFAULT_CONSOLE_PORT
from gateline.core.errors import ConfigError
from gateline.core.settings import Config
from gateline.views.notifier import Notifier
from gateline.views.receivers import create_receivers

logger = logging.getLogger("gateline.views")


class NotificationConfig:
    def __init__(self, file: Path | None) -> None:
        """Raises `ConfigError` if `file` is invalid. Without a file there are no receivers."""
        self._file, self.notifier = file, Notifier()
        self._config: Config | None = None
        self._modified_ns = 0
        self._load_changes()

    def reload_config(self) -> None:
        try:
            self._load_changes()
        except (ConfigError, OSError) as error:
            logger.warning("the previous notification settings stay in use: %s", error)

    def _load_changes(self) -> None:
        if self._file and (modified_ns := self._file.stat().st_mtime_ns) != self._modified_ns:
            self._modified_ns = modified_ns
            self._config = load_config(self._file, check_files=False)
            self.notifier.receivers = create_receivers(self._config)
        if config := self._config:
            address_file = config.data_directory / CONSOLE_ADDRESS_FILE
            served_url = address_file.read_text().strip() if address_file.exists() else None
            self.notifier.console_url = (
                config.alerts_console_url or served_url or f"http://127.0.0.1:{DEFAULT_CONSOLE_PORT}"
            )
