"""Installs the programs that tests run, and prints a PATH that has them: `python -m tests.programs`.

`make test` runs this first, so that no test skips and no download counts against a test's timeout.
With `--long`, it also installs those that only `make test-long` needs.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gateline import programs
from tests.integrations.http.typescript import install_example_packages
from tests.mcp_support import programs as mcp_programs
from tests.upgrade.release import install_release

NODE_VERSION = "26"
CONDA_SPECS = {
    "curl": "curl 8.*",
    "docker-compose": "docker-compose 5.5.*",
    "git": "git 2.*",
    "helm": "kubernetes-helm 4.2.*",
    "jq": "jq 1.8.*",
    "mailpit": "mailpit 1.30.*",
    "node": f"nodejs {NODE_VERSION}.*",
}
LONG_TEST_CONDA_SPECS = {"etcd": "etcd 3.4.*", "kube-apiserver": "kubernetes-server 1.34.*"}
PROMTOOL_PACKAGES = {"bookworm": ("prometheus", "2.42.0")}
"""By Debian release, the package and its version. conda-forge's `prometheus` has no promtool."""


def find_or_install(name):
    """The path of the program `name`: on PATH, else from conda-forge."""
    if name == "node":
        installed_path = programs._find_installed(name, "--version", NODE_VERSION)
    else:  # The tests use Helm 4's options, and many machines have Helm 3.
        installed_path = None if name == "helm" else shutil.which(name)
    spec = (CONDA_SPECS | LONG_TEST_CONDA_SPECS)[name]
    return Path(installed_path or programs._ensure_conda_package(name, spec) / "bin" / name)


def find_or_install_promtool():
    """The pinned one, else the one on PATH, else None."""
    codename = shutil.which("apt-get") and platform.freedesktop_os_release().get("VERSION_CODENAME")
    if codename not in PROMTOOL_PACKAGES:
        return shutil.which("promtool")
    package, version = PROMTOOL_PACKAGES[codename]

    def extract_package(directory):
        """Installing the package would start a Prometheus server."""
        if os.geteuid() == 0:
            subprocess.run(["apt-get", "update", "-qq"], stdout=sys.stderr, check=True)
        with tempfile.TemporaryDirectory() as download_directory:
            # Debian's revision is left open, since its archive drops the superseded ones.
            command = ["apt-get", "download", "-qq", f"{package}={version}+*"]
            subprocess.run(command, cwd=download_directory, stdout=sys.stderr, check=True)
            subprocess.run(
                ["dpkg-deb", "--extract", *Path(download_directory).glob("*.deb"), directory], check=True
            )

    return programs._ensure_cached(f"promtool-{version}", extract_package) / "usr/bin/promtool"


def find_chromium():
    """Playwright's `executable_path`. None selects the Chromium that Playwright installed."""
    return shutil.which("chromium") or shutil.which("chromium-browser")


def install_chromium():
    """conda-forge has no Chromium. Debian's needs root, and brings the system libraries that it links to."""
    if os.geteuid() == 0 and shutil.which("apt-get") and platform.freedesktop_os_release()["ID"] == "debian":
        commands = [["apt-get", "update", "-qq"], ["apt-get", "install", "-qq", "--yes", "chromium"]]
    else:
        commands = [[sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]]
    for command in commands:
        print("Installing Chromium:", *command, file=sys.stderr)
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(command, env=env, stdout=sys.stderr, check=True)


def main():
    programs.ensure_kafka_classpath()
    programs.ensure_java()
    programs.ensure_opa()
    if not find_chromium():
        install_chromium()
    for name in CONDA_SPECS:
        if (path := find_or_install(name)).is_relative_to(programs.get_cache_directory()):
            os.environ["PATH"] = f"{path.parent}{os.pathsep}{os.environ['PATH']}"
    if "--long" in sys.argv:
        find_or_install_promtool()
        for name in LONG_TEST_CONDA_SPECS:
            find_or_install(name)
    for name in mcp_programs.NODE_PACKAGE_VERSIONS.keys() - {"conformance"}:
        mcp_programs.install_node_package(name)
    mcp_programs.install_git_server()
    install_example_packages()
    install_release()
    print(os.environ["PATH"])


if __name__ == "__main__":
    main()
