"""Processes that a tool starts inside a real worker."""

import shutil

import pytest

from gateline import BlockingGateway
from tests.project import COMMAND_TIMEOUT, Project

TOOLS = """
import multiprocessing, os, signal, subprocess, time
from gateline import ToolRegistry, tool

def get_signal_state():
    return {
        "default_handlers": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
        == (signal.default_int_handler, signal.SIG_DFL),
        "wakeup_fd": signal.set_wakeup_fd(-1),
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    }

def start_and_terminate(method):
    if method == "subprocess":
        with subprocess.Popen(["sleep", "30"], preexec_fn=os.getpid) as process:
            process.terminate()
        return {"exit_code": process.returncode}
    context = multiprocessing.get_context(method)
    process = context.Process(target=time.sleep, args=[30])
    process.start()
    process.terminate()
    process.join(10)
    with context.Pool(1) as pool:
        return {"exit_code": process.exitcode, **pool.apply(get_signal_state)}

@tool(capability="test", side_effect="READ", timeout=60)
def run_in_thread(method: str) -> dict:
    return start_and_terminate(method)

@tool(capability="test", side_effect="READ", timeout=60)
async def run_in_loop(method: str) -> dict:
    return start_and_terminate(method)

registry = ToolRegistry([run_in_thread, run_in_loop])
"""
SETTINGS = 'tools.shop = "tools:registry"\ntenants.acme = {}\n'


@pytest.mark.timeout(600)
def test_child_processes_have_default_signal_handling_and_do_not_stop_the_worker(tmp_path, kafka):
    project = Project.create_from_template(
        tmp_path, kafka, files={"tools.py": TOOLS, "gateline.toml": SETTINGS}
    )
    shutil.rmtree(project.root / "policy")
    project.run_command("apply")
    grant = project.run_command("grant", "issue", "--agent", "bot", "--capability", "test").stdout.strip()
    expected = {"exit_code": -15, "default_handlers": True, "wakeup_fd": -1, "blocked": []}
    with (
        project.start_worker("all") as worker,
        BlockingGateway.connect(credential=project.load_credential("harness")) as gateway,
    ):

        def call_tool(name, method):
            result = gateway.call(name, {"method": method}, grant=grant, timeout=COMMAND_TIMEOUT)
            assert result.ok, (result, worker.output)
            return result.output.unwrap_untrusted()

        for name in ("run_in_thread", "run_in_loop"):
            assert call_tool(name, "fork") == expected
            assert call_tool(name, "subprocess") == {"exit_code": -15}
        assert call_tool("run_in_thread", "forkserver") == expected
        assert worker.process.poll() is None
        assert worker.stop_process() == 0
