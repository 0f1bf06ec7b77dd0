"""Runs Keelgate's benchmark script, from ../shared/baseline, in a separate virtual environment."""

import json
import subprocess
import sys
from pathlib import Path

from gateline import programs

VERSION = "0.2.0"
SCRIPT = Path(__file__).resolve().parents[3] / "shared" / "baseline" / "bench_keelgate.py"


def _ensure_environment():
    directory = programs.get_cache_directory() / f"keelgate-{VERSION}"
    python, marker_file = directory / "bin" / "python", directory / ".complete"
    if not marker_file.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", f"keelgate[cedar]=={VERSION}"], check=True)
        marker_file.touch()
    return python


def run_keelgate(*arguments):
    if not SCRIPT.exists():
        sys.exit("skipped: Keelgate's benchmark is not in ../shared/baseline")
    command = [_ensure_environment(), SCRIPT, "--opa-bin", programs.ensure_opa(), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
