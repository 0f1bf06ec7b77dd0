"""Fixtures for every test: one real broker, one real OPA, and the public data sets."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from tests.services import read_services

pytest_plugins = ["tests.deployment"]

settings.register_profile("gateline", derandomize=True, deadline=None)
settings.load_profile("gateline")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs in `make test-long`, and not in `make test`")


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Operators save the offsets that they have seen there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def _start_or_reuse_service(name, service):
    if file := os.environ.get("GATELINE_TEST_SERVICES"):
        yield read_services(Path(file))[name]
        return
    # Use a dedicated event loop, so that both synchronous and async tests can use the fixture.
    loop = asyncio.new_event_loop()
    try:
        yield loop.run_until_complete(service.start_server())
    finally:
        loop.run_until_complete(service.stop_server())
        loop.close()


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The administrator's `KafkaSettings`. The broker is shared: give each test its own `prefix`."""
    yield from _start_or_reuse_service("kafka", EmbeddedBroker(tmp_path_factory.mktemp("kafka")))


@pytest.fixture(scope="session")
def opa(tmp_path_factory):
    yield from _start_or_reuse_service("opa", OpaServer(tmp_path_factory.mktemp("opa")))


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return directory
