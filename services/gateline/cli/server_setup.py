"""What `gateline serve` and `gateline mcp --http` load before they listen."""

from pathlib import Path
from typing import TYPE_CHECKING

from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.core.settings import IdentitySettings
    from gateline.integrations.http.callers import CallerRegistry


def load_identity_settings() -> IdentitySettings | None:
    """Return `[identity]`. A server without it needs no `gateline.toml`, and ignores that file's tables."""
    from gateline.config.files import parse_toml, read_text
    from gateline.config.loader import load_config, locate_config

    if (file := locate_config()) is None:
        return None
    try:
        if "identity" not in parse_toml(read_text(file)):
            return None
    except ValueError, RecursionError:
        pass  # `load_config` reports it.
    return load_config(file, check_files=False).identity


def create_caller_registry(directory: Path | None) -> CallerRegistry:
    from gateline.client.credentials import find_home
    from gateline.integrations.http.callers import CallerRegistry
    from gateline.stream.kafka.log import KafkaLog

    if not (directory := directory or find_home() / "credentials").is_dir():
        raise ConfigError(f"{directory} is not a directory: run `gateline up`, or pass --credentials")
    return CallerRegistry(directory, lambda credential: KafkaLog(credential.connection_settings))
