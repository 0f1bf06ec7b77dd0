import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateline import programs
from gateline.core.errors import UnavailableError


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GATELINE_CACHE", str(tmp_path / "cache"))


def test_concurrent_callers_fetch_once_and_all_read_the_complete_file():
    fetches = []

    def populate_directory(directory):
        fetches.append(directory)
        time.sleep(0.2)
        (directory / "program").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        contents = pool.map(
            lambda _: (programs._ensure_cached("x", populate_directory) / "program").read_text(), range(4)
        )
    assert (list(contents), len(fetches)) == (["whole"] * 4, 1)


def test_a_failed_fetch_shows_its_output_and_the_next_starts_clean():
    def fail_midway(directory):
        (directory / "half").touch()
        programs._run_with_progress("it", [sys.executable, "-c", "raise SystemExit('connection lost')"])

    with pytest.raises(UnavailableError, match="connection lost"):
        programs._ensure_cached("x", fail_midway)
    directory = programs._ensure_cached("x", lambda directory: None)
    assert not (directory / "half").exists()


@pytest.mark.parametrize(
    ("version", "is_used"), [("1.8.0_392", False), ("21.0.9", False), ("25", True), ("25.0.3", True)]
)
def test_an_installed_java_is_used_only_if_new_enough(tmp_path, monkeypatch, version, is_used):
    java = tmp_path / "java"
    java.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\" 2024-01-16' >&2\n")
    java.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr(programs, "_run_with_progress", lambda *_: None)
    assert programs.ensure_java() == (
        java if is_used else programs.get_cache_directory() / "openjdk-25/lib/jvm/bin/java"
    )


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("version", "is_used"), [("1.17.0", False), ("1.23.2", False), ("1.23.3", True), ("1.100.0", True)]
)
def test_an_installed_opa_is_used_only_if_new_enough(tmp_path, monkeypatch, version, is_used):
    opa = write_script(tmp_path / "opa", f"echo 'Version: {version}'; echo 'Go Version: go1.27.5'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_run_with_progress", lambda *_: None)
    assert programs.ensure_opa() == (opa if is_used else programs.get_cache_directory() / "opa-1.23.3/opa")


def test_opa_is_built_once_and_go_caches_are_deleted(tmp_path, monkeypatch):
    write_script(
        tmp_path / "go",
        """[ "$1" = version ] && echo 'go version go1.27.5 linux/amd64' && exit
        command -p mkdir "$GOCACHE" "$GOMODCACHE" "$GOPATH" && echo "$@" >> "$GOBIN/opa"
        """,
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GOCACHE", raising=False)
    monkeypatch.delenv("GOMODCACHE", raising=False)
    opa = programs.ensure_opa()
    assert programs.ensure_opa() == opa
    assert opa.read_text().count("github.com/open-policy-agent/opa@v1.23.3") == 1
    assert {path.name for path in opa.parent.iterdir()} == {"opa", ".complete"}
