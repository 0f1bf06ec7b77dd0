import asyncio
import shutil
import subprocess
import sys

import pytest

from gateline.config.files import is_locked
from gateline.core.errors import ConfigError, UnavailableError
from gateline.runtime.replica_identity import ReplicaIdentityStore
from tests.deployment import wait_until


@pytest.fixture
def identity_store(tmp_path):
    return ReplicaIdentityStore(tmp_path)


def simulate_exit(identity):
    (identity.directory / "approval.0.db").write_text("since erased")
    identity.lock.release()
    return identity


def test_replicas_never_share_an_identity_and_a_restart_reuses_its_identity(identity_store):
    first, second = (identity_store.acquire_identity(["grant", "tenant"]) for _ in range(2))
    identities = first, second, identity_store.acquire_identity(["grant"])
    assert (
        len({identity.name for identity in identities})
        == len({identity.directory for identity in identities})
        == 3
    )
    simulate_exit(second)
    reacquired = identity_store.acquire_identity(["tenant", "grant"])
    assert (reacquired.name, reacquired.directory) == (second.name, second.directory)


def test_a_copied_cache_gives_another_name_and_a_moved_one_keeps_it(tmp_path):
    original = simulate_exit(ReplicaIdentityStore(tmp_path / "original").acquire_identity(["grant"]))
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (tmp_path / "original").rename(tmp_path / "moved")
    assert ReplicaIdentityStore(tmp_path / "copy").acquire_identity(["grant"]).name != original.name
    assert ReplicaIdentityStore(tmp_path / "moved").acquire_identity(["grant"]).name == original.name


def test_a_worker_name_is_exclusive_and_cannot_be_a_path(identity_store):
    assert identity_store.acquire_identity(["grant"], "pod-0").name == "pod-0"
    with pytest.raises(UnavailableError, match="running already"):
        identity_store.acquire_identity(["grant"], "pod-0")
    with pytest.raises(ConfigError):
        identity_store.acquire_identity(["grant"], "a/../../b")


ACQUIRE_FORK_AND_EXEC_SCRIPT = """
import os, pathlib, sys
from gateline.runtime.replica_identity import ReplicaIdentityStore

store = ReplicaIdentityStore(pathlib.Path(sys.argv[1]))
store.acquire_identity(["views"], inheritable=sys.argv[2] == "True")
if os.fork() == 0:
    sys.exit()
os.wait()
os.execv(sys.executable, [sys.executable, "-c", "print(flush=True); input()"])
"""


@pytest.mark.parametrize("inheritable", [True, False])
def test_only_an_inheritable_lock_survives_exec(tmp_path, inheritable):
    command = [sys.executable, "-c", ACQUIRE_FORK_AND_EXEC_SCRIPT, tmp_path, str(inheritable)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        (lock_file,) = tmp_path.glob("views-*/0/lock")
        assert is_locked(lock_file) == inheritable
        process.communicate(b"\n")
    assert not is_locked(lock_file)


def test_only_directories_that_are_in_the_layout_or_locked_are_kept(identity_store, tmp_path):
    in_layout, spare_replica = map(
        simulate_exit,
        [identity_store.acquire_identity(["approval"]), identity_store.acquire_identity(["approval"])],
    )
    earlier_layout = simulate_exit(identity_store.acquire_identity(["approval", "audit"]))
    removed_toolset = simulate_exit(identity_store.acquire_identity(["executor.gone"], "pod-0"))
    locked = identity_store.acquire_identity(["budget"])
    (unrelated_directory := tmp_path / "views/tables").mkdir(parents=True)
    identity_store.delete_unused([["approval"]])
    assert list(tmp_path.rglob("*.db")) == [in_layout.directory / "approval.0.db"]
    assert (locked.directory / "name").exists() and unrelated_directory.exists()
    deleted_directories = (
        spare_replica.directory,
        earlier_layout.directory.parent,
        removed_toolset.directory.parent,
    )
    assert not any(directory.exists() for directory in deleted_directories)


async def test_the_cleanup_loop_deletes_a_directory_that_stays_unlocked(identity_store):
    locked, unlocked = (
        identity_store.acquire_identity(["budget"]),
        simulate_exit(identity_store.acquire_identity(["approval"])),
    )
    cleanup_task = asyncio.create_task(identity_store.run_cleanup_loop(0.01))
    await wait_until(lambda: not unlocked.directory.exists())
    cleanup_task.cancel()
    assert (locked.directory / "name").exists()


def test_a_directory_that_is_reacquired_between_two_cleanups_is_kept(identity_store):
    restarting = simulate_exit(identity_store.acquire_identity(["approval"]))
    unlocked_directories = identity_store._delete_if_still_unlocked(set())
    assert identity_store.acquire_identity(["approval"]).name == restarting.name
    identity_store._delete_if_still_unlocked(unlocked_directories)
    assert (restarting.directory / "approval.0.db").exists()
