"""The official MCP programs, at pinned versions, installed once into the user's cache."""

import subprocess
import sys
from pathlib import Path

from gateline import programs
from tests.installs import create_cached_environment

NODE_PACKAGE_VERSIONS = {
    "client": "2.6.0",
    "conformance": "0.1.16",
    "sdk": "1.32.3",
    "server-filesystem": "2026.8.31",
}
NPM_CUTOFF_DATE = "2027-01-07"
"""Pins the dependencies of NODE_PACKAGE_VERSIONS: npm ignores later releases."""
GIT_SERVER_REQUIREMENTS = Path(__file__).with_name("git-server-requirements.txt")


def run_npm_install(directory, *packages):
    """Without `packages`, installs those of the package.json in `directory`."""
    options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
    options += ["--prefix", directory, "--before", NPM_CUTOFF_DATE]
    subprocess.run(["npm", "install", *options, *packages], stdout=sys.__stderr__, check=True)


def install_node_package(name):
    """Installs `@modelcontextprotocol/NAME` unless cached, and returns the parent of its node_modules."""
    version = NODE_PACKAGE_VERSIONS[name]
    package = f"@modelcontextprotocol/{name}@{version}"
    return programs._ensure_cached(f"mcp-{name}-{version}", lambda path: run_npm_install(path, package))


def install_node_script(name):
    return str(install_node_package(name) / "node_modules/@modelcontextprotocol" / name / "dist/index.js")


def install_git_server():
    return str(create_cached_environment("mcp-server-git", GIT_SERVER_REQUIREMENTS) / "bin/mcp-server-git")
