import pytest

from tests.tools.openapi.support import Service, build_description, run_server


@pytest.fixture
async def server():
    async with run_server() as server:
        yield server


@pytest.fixture
async def load_service(tmp_path, server):
    """Takes the `paths` of a description. `settings` are keys of the `openapi` table."""
    services = []

    async def load_service(paths, *, settings=None, **fields):
        settings = {"base_url": server.url} | (settings or {})
        services.append(Service(tmp_path, build_description(paths, **fields), **settings))
        return await services[-1].load_definitions()

    yield load_service
    for service in services:
        await service.upstream.close()
