"""What the chart tells an operator's commands about a release, and which Secret holds each file."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from msgspec import Struct

from gateline.core.errors import ConfigError
from gateline.core.settings import Config
from gateline.stream.topology import load_topology

_CREDENTIALS, _PENDING_CHANGES = "credentials", "pending-changes"
_ROLE_PATTERN = re.compile(r"(?:sign-in-)?([a-z]+)")
_RESERVED_CHARACTER = re.compile(r"[^A-Za-z0-9._-]|_(?=_)")
_ESCAPE_SEQUENCE = re.compile(r"__([0-9A-F]{2})")


class SecretKey(NamedTuple):
    secret: str
    key: str


class Release(Struct, frozen=True):
    """`release.json` in the release's ConfigMap. The strings are names of Secrets."""

    operator: str
    stages: dict[str, str]
    roles: dict[str, str]
    max_tool_timeout: float

    @property
    def secret_names(self) -> list[str]:
        """The operator's is last, since it holds the write-ahead files of the others' credentials."""
        return [*self.stages.values(), *self.roles.values(), self.operator]

    def check_config(self, config: Config) -> None:
        """Raise `ConfigError` if the release's workloads do not fit `config`."""
        required_stages = load_topology().get_stage_principals(config.tools).keys()
        for name in sorted(required_stages ^ self.stages.keys()):
            if (toolset := name.removeprefix("executor.")) == name:
                raise ConfigError(
                    f"only one of the chart and the image has the stage {name}: use the same version of both"
                )
            raise ConfigError(
                f"gateline.toml has the toolset {toolset}, which nothing would run: add"
                f" executors.{toolset} to the chart's values"
                if name in required_stages
                else f"the chart's values have executors.{toolset}, and gateline.toml has no such toolset"
            )
        if config.max_tool_timeout > self.max_tool_timeout:
            raise ConfigError(
                f"limits.max_tool_timeout is {config.max_tool_timeout:g} s, and the chart's"
                f" maxToolTimeoutSeconds is {self.max_tool_timeout:g}: raise it, so that tools can finish"
            )

    def list_files(self, home: Path) -> Iterator[tuple[SecretKey, Path]]:
        """Yield the files under `home` that belong in a Secret."""
        for directory in (_CREDENTIALS, _PENDING_CHANGES):
            for path in (home / directory).rglob("*.json"):
                if secret_key := self._find_secret_key(path.relative_to(home)):
                    yield secret_key, path

    def find_path(self, secret_key: SecretKey) -> PurePath | None:
        """Return the path under `.gateline/` of a Secret's key, or None if Gateline did not write the key."""
        name = _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), secret_key.key)
        prefix, _, suffix = name.partition(".")
        candidates = (
            PurePath(_CREDENTIALS, "stages", name),
            PurePath(_CREDENTIALS, "tenants", prefix, suffix),
            PurePath(_PENDING_CHANGES, suffix),
            PurePath(_CREDENTIALS, "oncall", suffix),
            PurePath(_CREDENTIALS, name),
        )
        return next((path for path in candidates if self._find_secret_key(path) == secret_key), None)

    def _find_secret_key(self, path: PurePath) -> SecretKey | None:
        secret: str | None
        match path.parts:
            case ("credentials", "stages", name):
                secret = self.stages.get(path.stem)
            case ("credentials", "tenants", tenant, file_name) if role := _ROLE_PATTERN.match(file_name):
                secret, name = self.roles.get(role[1]), f"{tenant}.{file_name}"
            case ("pending-changes" as directory, file_name) | (
                "credentials",
                "oncall" as directory,
                file_name,
            ):
                secret, name = self.operator, f"{directory}.{file_name}"
            case ("credentials", name):
                secret = self.operator
            case _:
                return None
        key = _RESERVED_CHARACTER.sub(lambda match: f"__{ord(match[0]):02X}", name)
        return SecretKey(secret, key) if secret and path.suffix == ".json" else None
