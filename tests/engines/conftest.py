from contextlib import aclosing

import pytest

from gateline.engines import PolicyEngines


@pytest.fixture
async def private_engines(tmp_path):
    async with aclosing(PolicyEngines(opa=None, root=tmp_path)) as engines:
        yield engines


@pytest.fixture
async def remote_engines(opa, tmp_path):
    async with aclosing(PolicyEngines(opa=opa, root=tmp_path)) as engines:
        yield engines
