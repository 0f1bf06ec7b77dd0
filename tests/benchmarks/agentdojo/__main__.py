"""AgentDojo through the gates: `python -m tests.benchmarks.agentdojo [SUITE...]`.

See docs/guides/testing.md.
"""

import subprocess
import sys
from pathlib import Path

from gateline import programs

VERSION = "0.1.35"
ROOT = Path(__file__).resolve().parents[3]


def _ensure_environment():
    """Return the Python of a separate, cached virtual environment, since AgentDojo has many dependencies."""
    directory = programs.get_cache_directory() / f"agentdojo-{VERSION}"
    python, marker_file = directory / "bin" / "python", directory / ".complete"
    if not marker_file.exists() or marker_file.read_text() != str(ROOT):
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        install = [python, "-m", "pip", "install", "--quiet", f"agentdojo=={VERSION}", "--editable", ROOT]
        subprocess.run(install, check=True)
        marker_file.write_text(str(ROOT))
    return python


if __name__ == "__main__":
    command = [_ensure_environment(), "-m", "tests.benchmarks.agentdojo.measure", *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)
