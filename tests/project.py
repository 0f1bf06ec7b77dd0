"""A test project directory, in which `gateline` commands run as subprocesses.

project = Project.create_from_template(tmp_path, kafka, opa)  # omit both for an embedded broker
with project.start_deployment():
    project.run_command("status")
"""

import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import psutil
from anyio.from_thread import start_blocking_portal

from gateline.client.credentials import Credential, get_credential_path
from gateline.engines.bundles import pack_path
from tests.deployment import wait_until

GATELINE_COMMAND = [sys.executable, "-P", "-m", "gateline"]
COMMAND_TIMEOUT = 150


def write_basic_project(root):
    """Write a shop with no loaders, under the `tiers` pack. Its grants need no person, unlike `init`'s."""
    for file in Path(__file__).with_name("basic_project").iterdir():
        shutil.copy(file, root / file.stem)
    shutil.copytree(pack_path("tiers"), root / "policy")


def wait_until_sync(probe, timeout=COMMAND_TIMEOUT):
    """Run `wait_until` from synchronous code. It uses another thread, since this one may run a loop."""
    with start_blocking_portal() as portal:
        return portal.call(wait_until, probe, timeout)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class BackgroundCommand:
    """A background command. Exiting its `with` block sends SIGINT and waits for the process."""

    def __init__(self, command, cwd, env, log_path):
        self.log_path = log_path
        with log_path.open("wb") as output:
            self.process = subprocess.Popen(
                command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_for_line(self, prefix):
        """Wait for an output line that starts with `prefix`, and return it."""

        def find_line():
            has_exited = self.process.poll() is not None
            matching_line = next(
                (line for line in self.output.split("\n")[:-1] if line.startswith(prefix)), None
            )
            assert matching_line or not has_exited, (
                f"the process exited without printing {prefix!r}:\n{self.output}"
            )
            return matching_line

        return wait_until_sync(find_line)

    def wait_until_ready(self):
        try:
            self.wait_for_line("ready")
        except BaseException:
            self.process.kill()
            raise
        return self

    def wait_for_port(self):
        """Wait until the process listens on a port, and return the port. For commands started with port 0."""

        def find_port():
            assert self.process.poll() is None, self.output
            sockets = psutil.Process(self.process.pid).net_connections()
            return next(
                (connection.laddr.port for connection in sockets if connection.status == psutil.CONN_LISTEN),
                None,
            )

        return wait_until_sync(find_port)

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_child(self, argument):
        """Return the child process that has `argument` on its command line, or None."""
        for child in psutil.Process(self.process.pid).children():
            try:
                if argument in child.cmdline():
                    return child
            except psutil.NoSuchProcess:
                continue
        return None

    def stop_process(self, signal_number=signal.SIGINT):
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(COMMAND_TIMEOUT)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop_process()


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.home = self.root / ".gateline"
        self.env = {k: v for k, v in os.environ.items() if k == "GATELINE_CACHE" or "GATELINE_" not in k}
        self.kafka = None

    @classmethod
    def create_from_template(
        cls, root, kafka=None, opa=None, files=None, *, write_template=write_basic_project
    ):
        """Call `write_template` on `root`, then write `files`, a mapping of relative path to text."""
        project = cls(root)
        project.root.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(io.StringIO()):
            write_template(project.root)
        for name, text in (files or {}).items():
            project.write_file(name, text)
        if kafka:
            project.kafka = replace(kafka, prefix=f"t{secrets.token_hex(4)}.")
            project.env["KAFKA_PASSWORD"] = kafka.password
            project.add_table(
                "kafka",
                **{
                    k: getattr(project.kafka, k)
                    for k in ("bootstrap", "security_protocol", "username", "prefix")
                },
                password_env="KAFKA_PASSWORD",
                partitions=1,
                replication=1,
            )
        if opa:
            project.env["OPA_TOKEN"] = opa.token
            project.add_table("opa", url=opa.url, token_env="OPA_TOKEN")
        return project

    def write_file(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def add_table(self, name, **keys):
        with (self.root / "gateline.toml").open("a") as file:
            file.write(f"\n[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items()))

    def load_credential(self, role, tenant="acme", name=None):
        """Load a credential from the project, for example for `Gateway.connect(credential=...)`."""
        return Credential.load(get_credential_path(self.home, role, tenant, name))

    def run_command(self, *arguments, check=True):
        """Run a `gateline` command to completion, and return the `CompletedProcess`."""
        command = [*GATELINE_COMMAND, *map(str, arguments)]
        completed = subprocess.run(
            command, cwd=self.root, env=self.env, capture_output=True, text=True, timeout=COMMAND_TIMEOUT
        )
        assert not (check and completed.returncode), f"{arguments}: {completed.stdout}{completed.stderr}"
        return completed

    def start_command(self, *arguments, program=GATELINE_COMMAND):
        log_path = self.root / f"output-{secrets.token_hex(4)}.log"
        return BackgroundCommand([*program, *map(str, arguments)], self.root, self.env, log_path)

    def start_deployment(self, *options, console=False):
        """Start `gateline up`, and wait until it is ready."""
        return self.start_command("up", *options, *([] if console else ["--no-console"])).wait_until_ready()

    def start_worker(self, *arguments):
        return self.start_command("worker", *arguments).wait_until_ready()
