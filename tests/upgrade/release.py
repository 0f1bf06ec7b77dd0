"""Installs the released commit, once, into an environment in the user's cache."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.installs import CHECKOUT, create_cached_environment

RELEASED_COMMIT = "64ac05f"
REQUIREMENTS = Path(__file__).with_name("released-requirements.txt")


def install_release():
    """Returns the environment's Python, or None if the checkout lacks RELEASED_COMMIT."""
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        return None
    with tempfile.TemporaryDirectory() as source_directory:
        subprocess.run(["tar", "-x", "-C", source_directory], input=archive.stdout, check=True)
        environment = create_cached_environment(f"gateline-{RELEASED_COMMIT}", REQUIREMENTS, source_directory)
    return environment / "bin/python"


def require_release():
    """Like `install_release`, but skips the test if the checkout lacks RELEASED_COMMIT."""
    if not (python := install_release()):
        pytest.skip(f"this checkout lacks the released commit {RELEASED_COMMIT}: run `git fetch --unshallow`")
    return python
