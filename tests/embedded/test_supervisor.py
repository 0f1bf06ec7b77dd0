import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from gateline.core.errors import UnavailableError
from gateline.embedded import supervisor as module
from gateline.embedded.supervisor import Supervisor
from tests.deployment import wait_until


@pytest.fixture
async def supervisor(tmp_path):
    async with Supervisor(tmp_path) as instance:
        yield instance


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_killed_child_is_restarted_and_its_descendants_are_killed(supervisor):
    child = supervisor.spawn_child("worker", ["sh", "-c", "sleep 600 & echo $!; wait"])
    await wait_until(child.read_log_tail)
    first_pid, grandchild = child.pid, psutil.Process(int(child.read_log_tail()))
    os.kill(first_pid, signal.SIGKILL)
    await wait_until(lambda: child.pid not in (None, first_pid) and has_exited(grandchild))
    assert child.crash_count == 1


async def test_a_one_time_option_is_omitted_on_restart(supervisor):
    child = supervisor.spawn_child("worker", ["echo", "run", "--once"])
    child.remove_option_on_restart("--once")
    await wait_until(lambda: child.crash_count >= 2)
    assert child.read_log_tail().splitlines()[:2] == ["run --once", "run"]


async def test_a_crashing_child_is_restarted_with_exponential_backoff(supervisor, caplog):
    supervisor.spawn_child("worker", ["false"])
    await wait_until(lambda: len(caplog.records) >= 4)
    assert [record.args[2] for record in caplog.records[:4]] == [0, 0.25, 0.5, 1]


async def test_a_child_that_cannot_start_is_reported_with_its_output(supervisor):
    child = supervisor.spawn_child(
        "worker", ["sh", "-c", "echo $REASON >&2; exit 3"], env={"REASON": "no disk"}
    )
    with pytest.raises(UnavailableError, match="no disk"):
        await child.wait_until(lambda: asyncio.sleep(0, False))
    assert child.pid is None


async def test_stop_sends_sigterm_and_kills_a_child_that_ignores_it(supervisor, tmp_path):
    script = "trap 'echo $0 >> order; {}' TERM; echo up; while :; do sleep 0.05; done"
    children = [
        supervisor.spawn_child(
            name, ["sh", "-c", script.format(on_sigterm), name], cwd=tmp_path, grace_period=1
        )
        for name, on_sigterm in [("first", "exit"), ("stubborn", ":"), ("last", "exit")]
    ]
    await wait_until(lambda: all(child.read_log_tail() for child in children))
    await supervisor.stop_processes()
    assert sorted((tmp_path / "order").read_text().split()) == ["first", "last", "stubborn"]
    assert [(child.pid, child.crash_count) for child in children] == [(None, 0)] * 3


async def test_log_rotation_bounds_the_size_and_keeps_the_latest_output(supervisor, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_LOG_BYTES", 100_000)
    child = supervisor.spawn_child("worker", ["sh", "-c", "seq 200000; exec sleep 600"])
    await wait_until(lambda: child.read_log_tail(1) == "200000")
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 200_000


PARENT_SCRIPT = """
import os, pathlib, signal, sys, time
from gateline.embedded.supervisor import Supervisor
# Not `print`, which is not reentrant: the signal can arrive before the one below has returned.
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
supervisor = Supervisor(pathlib.Path(sys.argv[1]))
child = supervisor.spawn_child("worker", ["sh", "-c", "sleep 600 & echo up; wait"])
while not child.read_log_tail():
    time.sleep(0.02)
print(child.pid, flush=True)
while True:  # A signal that another thread receives does not end a sleep.
    time.sleep(0.02)
"""


async def test_ctrl_c_reaches_only_the_parent_and_killing_it_leaves_no_orphan(tmp_path):
    command = [sys.executable, "-c", PARENT_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            process_tree = [child, *child.children(recursive=True)]
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == b"interrupted\n"
            assert not any(map(has_exited, process_tree))
        finally:
            parent.kill()
    await wait_until(lambda: all(map(has_exited, process_tree)))
