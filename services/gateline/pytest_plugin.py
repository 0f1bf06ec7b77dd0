"""The `sandbox` fixture. pytest loads this module in every project, so Gateline is imported lazily."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gateline.testing import BlockingSandbox


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Disable pytest's assertion rewriting for the `gateline` package, where it only slows imports."""
    getattr(early_config.pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("gateline")


@pytest.fixture
def sandbox() -> Iterator[Callable[..., BlockingSandbox]]:
    """A factory that takes the arguments of `gateline.testing.Sandbox` and starts the gates in memory."""
    from anyio.from_thread import start_blocking_portal

    from gateline.testing import BlockingSandbox, Sandbox

    with ExitStack() as exit_stack:
        portal = exit_stack.enter_context(start_blocking_portal())

        def start_sandbox(*arguments: Any, **options: Any) -> BlockingSandbox:
            sandbox_manager = portal.wrap_async_context_manager(Sandbox(*arguments, **options))
            return BlockingSandbox(portal, exit_stack.enter_context(sandbox_manager))

        yield start_sandbox
