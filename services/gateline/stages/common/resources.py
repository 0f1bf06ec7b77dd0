"""What a stage's `open_stage(resources)` receives from the process that runs it."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from gateline.core.settings import Config, OpaSettings
from gateline.stream.log import Log
from gateline.stream.processor import Processor
from gateline.stream.topology import StageSpec
from gateline.tools import Toolset

type ProcessorFactory = Callable[[int], Processor[Any]]
"""Takes a partition number."""


@dataclass(frozen=True)
class StageResources:
    spec: StageSpec
    config: Config
    log: Log
    """Connected with this stage's own credential."""
    exit_stack: AsyncExitStack
    """Closed after the stage has stopped."""
    request_restart: Callable[[str], None]
    """Ends the process with this cause, so that its supervisor starts a new one."""
    opa: OpaSettings | None = None
    toolset: Toolset | None = None
    """Replaces the toolset that `config` describes."""
