"""Installs Gateline as a user would, and runs the demo from a directory outside the checkout.

python -m tests.installs

That tests a wheel and a git URL, each with an empty cache and with no Go, Java, Maven or OPA on the PATH.
CI tests the wheel with its existing cache.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gateline.programs import _ensure_cached

CHECKOUT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]


def build_wheel(output_directory):
    """Build the wheel from the sdist, so that both are tested."""
    subprocess.run([*UV, "build", "--out-dir", output_directory, CHECKOUT], check=True)
    return next(output_directory.glob("*.whl"))


def install_into_venv(source, venv_directory, *, with_pip=False):
    """Install `source` into a new virtual environment, and return its `bin` directory."""
    python = venv_directory / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "venv", *([] if with_pip else ["--without-pip"]), venv_directory], check=True
    )
    installer = (
        [python, "-m", "pip", "--quiet", "install"] if with_pip else [*UV, "pip", "install", "-p", python]
    )
    subprocess.run([*installer, source], check=True)
    return python.parent


def create_cached_environment(name, requirements_file, *sources, python=sys.executable):
    """A virtual environment in the user's cache, with exactly these packages. Returns its directory.

    `python` is an interpreter's path, or a version for uv to find.
    """

    def create_environment(directory):
        subprocess.run([*UV, "venv", "--allow-existing", "--python", python, directory], check=True)
        options = ["--python", directory, "--no-deps", "--compile", "-r", requirements_file]
        subprocess.run([*UV, "pip", "install", *options, *sources], check=True)

    # The environment links to the interpreter, so another interpreter needs another environment.
    digest = hashlib.sha256(requirements_file.read_bytes() + sys.base_prefix.encode()).hexdigest()
    return _ensure_cached(f"{name}-{digest[:12]}", create_environment)


def build_minimal_environment(directory):
    """Return environment variables with an empty cache and a PATH without go, java, mvn and opa."""
    (bin_directory := directory / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("go", "java", "mvn", "opa"):
            (bin_directory / program.name).symlink_to(program)
    inherited_variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("JAVA_HOME", "GATELINE_"))
    }
    maven_option = f"-Dmaven.repo.local={directory / 'maven'}"
    return inherited_variables | {
        "PATH": str(bin_directory),
        "GATELINE_CACHE": str(directory / "cache"),
        "MAVEN_OPTS": maven_option,
    }


def main():
    for kind in ("wheel", "git"):
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = Path(temp_directory)
            source = build_wheel(directory / "dist") if kind == "wheel" else f"git+{CHECKOUT.as_uri()}"
            bin_directory, env = (
                install_into_venv(source, directory / "venv", with_pip=True),
                build_minimal_environment(directory),
            )
            assert not any(shutil.which(name, path=env["PATH"]) for name in ("go", "java", "mvn", "opa"))
            start_time = time.monotonic()
            subprocess.run([bin_directory / "gateline", "demo"], cwd=directory, env=env, check=True)
            print(
                f"{kind}: the demo ran in {time.monotonic() - start_time:.0f} s, downloads included",
                flush=True,
            )


if __name__ == "__main__":
    main()
