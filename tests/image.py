"""Emulates the Dockerfile's install with no container engine: the same files, and the same pip arguments."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_pip_arguments():
    (arguments,) = re.findall(r"^RUN .*?pip install (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    return shlex.split(arguments)


def copy_build_context(directory):
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    ignore = shutil.ignore_patterns(
        *(line.removeprefix("**/") for line in patterns if line.startswith("**/"))
    )
    directory.mkdir()
    for name in (line.removeprefix("!") for line in patterns if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, directory / name)


def install_image(directory):
    """Return the `bin` directory of a virtual environment with the image's packages."""
    copy_build_context(source := directory / "source")
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    arguments = [argument.replace("/source", str(source)) for argument in read_pip_arguments()]
    subprocess.run([directory / "venv/bin/pip", "--quiet", "install", *arguments], check=True)
    shutil.rmtree(source)  # It is mounted only during that step.
    return directory / "venv/bin"
