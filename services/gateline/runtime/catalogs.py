"""Reads each toolset's catalog in a subprocess, so that tool code never shares the operator's process."""

import asyncio
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson

from gateline.core.catalog import Catalog, ToolSpec
from gateline.core.errors import ConfigError, GatelineError, UnavailableError
from gateline.core.settings import Config, ToolsetSettings
from gateline.runtime.process import PYTHON_COMMAND, build_toolset_environment
from gateline.runtime.watchdog import wrap_with_watchdog

_LOAD_TIMEOUT = 300


async def read_catalogs(config: Config, *, allow_unavailable: bool = False) -> dict[str, Catalog]:
    """With `allow_unavailable`, a toolset whose server is down has an `unavailable_cause` and no tools."""
    catalogs = await asyncio.gather(
        *(_read_catalog_in_subprocess(name, config, allow_unavailable) for name in config.tools)
    )
    return dict(zip(config.tools, catalogs, strict=True))


async def _read_catalog_in_subprocess(toolset: str, config: Config, allow_unavailable: bool) -> Catalog:
    with tempfile.TemporaryDirectory(prefix="gateline-") as temporary_directory:
        # Communicate through files: a tool's module may print to stdout, and its settings may contain
        # secrets.
        request_file, response_file, output_file = (
            Path(temporary_directory, name) for name in ("question", "answer", "output")
        )
        request_file.write_bytes(orjson.dumps(config.tools[toolset]))
        with output_file.open("wb") as output_stream:
            process = await asyncio.create_subprocess_exec(
                *wrap_with_watchdog([*PYTHON_COMMAND, "-m", __name__, request_file, response_file]),
                cwd=config.root,
                env=build_toolset_environment(config, toolset),
                stdin=asyncio.subprocess.PIPE,
                stdout=output_stream,
                stderr=output_stream,
                start_new_session=True,
            )
        assert process.stdin
        try:
            exit_code = await asyncio.wait_for(process.wait(), _LOAD_TIMEOUT)
        except TimeoutError:
            raise ConfigError(f"toolset {toolset} did not load within {_LOAD_TIMEOUT} s") from None
        finally:
            process.stdin.close()
            await process.wait()
        if not response_file.exists():
            output_tail = "\n".join(output_file.read_text(errors="replace").splitlines()[-20:])
            raise ConfigError(
                f"toolset {toolset} ended its process as it loaded (status {exit_code})\n{output_tail}"
            )
        response = orjson.loads(response_file.read_bytes())
    if allow_unavailable and response.get("is_unavailable"):
        return Catalog([], unavailable_cause=response["error"])
    if "error" in response:
        raise ConfigError(f"toolset {toolset}: {response['error']}")
    return Catalog(**response | {"tools": [ToolSpec(**tool) for tool in response["tools"]]})


def _describe_toolset(settings: ToolsetSettings) -> dict[str, Any]:
    import traceback

    from gateline.tools import load_toolset

    root = Path.cwd()
    try:
        return asdict(asyncio.run(load_toolset(settings, root).load_catalog()))
    except GatelineError as error:
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        project_frames = [
            frame
            for frame in frames
            if Path(frame.filename).is_relative_to(root) and "site-packages" not in frame.filename
        ]
        message = (
            f"{error} ({project_frames[-1].filename}, line {project_frames[-1].lineno})"
            if project_frames
            else str(error)
        )
        return {"error": message, "is_unavailable": isinstance(error, UnavailableError)}


if __name__ == "__main__":
    toolset_description = _describe_toolset(ToolsetSettings(**orjson.loads(Path(sys.argv[1]).read_bytes())))
    Path(sys.argv[2]).write_bytes(orjson.dumps(toolset_description))
    os._exit(0)  # The module may have started threads that never end.
