"""The npm packages of examples/typescript, installed once into the user's cache."""

import hashlib
import shutil
from pathlib import Path

from gateline import programs
from tests.mcp_support.programs import run_npm_install

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "examples" / "typescript"


def install_example_packages():
    """Returns the node_modules directory. package.json pins each package."""
    manifest = EXAMPLE_DIRECTORY / "package.json"

    def install_packages(directory):
        shutil.copy(manifest, directory)
        run_npm_install(directory)

    digest = hashlib.sha256(manifest.read_bytes()).hexdigest()
    return programs._ensure_cached(f"typescript-example-{digest[:12]}", install_packages) / "node_modules"
