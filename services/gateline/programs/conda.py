"""Installs one conda-forge package: `python -m gateline.programs.conda SPEC PREFIX CACHE`.

It runs as its own process, so that Ctrl-C ends a download at once and rattler's threads stay out of ours.
scripts/create-venv runs this file with whichever Python the machine has, so it imports nothing of Gateline.
"""

import asyncio
import sys
from pathlib import Path

import rattler
from rattler.install import InstallerReporter


class _Reporter(InstallerReporter):
    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        print("Downloading", package_name, flush=True)
        return operation


async def install_package(spec: str, prefix: Path, cache_directory: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache_directory / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    reporter = _Reporter()  # type: ignore[abstract]  # The other methods are documented as optional.
    await rattler.install(
        records, prefix, cache_dir=cache_directory / "packages", show_progress=False, reporter=reporter
    )


if __name__ == "__main__":
    sys.tracebacklimit = 0
    asyncio.run(install_package(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
