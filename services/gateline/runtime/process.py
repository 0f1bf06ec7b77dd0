"""Signal handling, forced exit and environment cleanup for long-running Gateline processes."""

import asyncio
import os
import re
import signal
import sys
import threading
from collections.abc import Coroutine
from itertools import filterfalse
from typing import Any

from gateline.config.kafka_login import PASSWORD_VARIABLE, hide_password_variable
from gateline.core.settings import Config, ToolsetSettings

PYTHON_COMMAND = (sys.executable, "-P")
"""Without -P, a project's `secrets.py` or `queue.py` would shadow the standard library's module."""
GATELINE_COMMAND = (*PYTHON_COMMAND, "-m", "gateline")
_SYSTEM_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|PWD|TZ|LANG|LANGUAGE|LC_\w+|TMPDIR|TMP|TEMP|XDG_\w+|VIRTUAL_ENV"
    r"|PYTHON(PATH|HOME|UNBUFFERED|UTF8|IOENCODING)|(DY)?LD_LIBRARY_PATH|JAVA_HOME|SSL_CERT_(FILE|DIR)"
    r"|(REQUESTS|CURL)_CA_BUNDLE|(?i:(HTTPS?|ALL|NO)_PROXY)"
)
"""These configure every process, so naming one in `pass_env` does not make it that toolset's secret."""
_SECRET_VARIABLES = ("GATELINE_CREDENTIAL", "GATELINE_GRANT", "GATELINE_MCP_TOKEN", "GATELINE_ANCHOR_TOKEN")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def create_stop_event() -> asyncio.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second signal exits immediately."""
    stop_event = asyncio.Event()

    def on_signal(signal_number: int) -> None:
        if stop_event.is_set():
            os._exit(128 + signal_number)
        stop_event.set()

    for signal_number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, on_signal, signal_number)
    _reset_signals_after_fork()
    return stop_event


def _reset_signals_after_fork() -> None:
    """Restore Python's default signal handlers in forked children.

    With the event loop's handlers, a child would ignore SIGTERM and forward it to its parent through the
    wakeup file descriptor.
    """
    loop_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in _STOP_SIGNALS}
    forking_thread = threading.local()

    def block_signals() -> None:
        # A signal that reached the child before `reset_handlers` had run would go to the loop's handler.
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def restore_mask() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def reset_handlers() -> None:
        if loop_handlers:  # Empty in grandchildren, which inherit the handlers that the child set.
            signal.set_wakeup_fd(-1)
        while loop_handlers:
            signal_number, handler = loop_handlers.popitem()
            if signal.getsignal(signal_number) == handler:
                signal.signal(
                    signal_number,
                    signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL,
                )
        restore_mask()

    os.register_at_fork(before=block_signals, after_in_parent=restore_mask, after_in_child=reset_handlers)


async def run_unless_stopped(stop_event: asyncio.Event, coroutine: Coroutine[Any, Any, object]) -> bool:
    """Run `coroutine`, and cancel it when `stop_event` is set. Returns whether it completed."""
    work_task, stop_task = asyncio.create_task(coroutine), asyncio.create_task(stop_event.wait())
    try:
        await asyncio.wait([work_task, stop_task], return_when="FIRST_COMPLETED")
    finally:
        work_task.cancel()
        stop_task.cancel()
        await asyncio.wait([work_task])
    if work_task.cancelled():
        return False
    work_task.result()
    return True


def schedule_forced_exit(delay: float, exit_code: int) -> None:
    """Exit with `exit_code` after `delay` seconds, even if a tool has left a non-daemon thread running."""
    timer = threading.Timer(delay, os._exit, [exit_code])
    timer.daemon = True
    timer.start()


def remove_secrets_from_environment(config: Config) -> None:
    """Delete the variables with the Kafka password or OPA token, to hide them from tools and subprocesses."""
    hide_password_variable()
    secrets = {config.kafka and config.kafka.password, config.opa and config.opa.token}
    for name in [name for name, value in os.environ.items() if value in secrets]:
        del os.environ[name]


def build_toolset_environment(config: Config, toolset: str) -> dict[str, str]:
    """Return the environment for a process that runs the code of `toolset`, without others' secrets."""
    passed_names = {name for settings in config.tools.values() for name in _list_variables(settings)}
    secret_names = {
        *_SECRET_VARIABLES,
        PASSWORD_VARIABLE,
        *filterfalse(_SYSTEM_VARIABLE.fullmatch, passed_names),
    }
    tenants = (config.tenant_defaults, *config.tenants.values())
    secret_names.update(filter(None, (tenant.notification_urls_env for tenant in tenants)))
    if config.identity and config.identity.console_secret_env:
        secret_names.add(config.identity.console_secret_env)
    oauth_tables = (settings.upstream.get("oauth", {}) for settings in config.tools.values())
    secret_names.update(filter(None, (table.get("client_secret_env") for table in oauth_tables)))
    secret_names -= _list_variables(config.tools[toolset])
    return {name: value for name, value in os.environ.items() if name not in secret_names}


def _list_variables(settings: ToolsetSettings) -> set[str]:
    """Return the environment variables that the table of an imported toolset names."""
    upstream = settings.upstream
    sources = [source for source in upstream.get("headers", {}).values() if not isinstance(source, str)]
    names = (
        upstream.get("token_env"),
        *upstream.get("pass_env", ()),
        *(source.get("env") for source in sources),
    )
    return set(filter(None, names))
