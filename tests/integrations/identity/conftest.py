import pytest

from tests.integrations.identity.support import serve_fake_provider


@pytest.fixture
async def provider():
    async with serve_fake_provider() as provider:
        yield provider
