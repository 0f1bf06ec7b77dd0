import pytest

from gateline.config import load_config
from gateline.evals.environment import EvalEnvironment
from gateline.evals.runner import EvalRunner
from gateline.runtime.catalogs import read_catalogs
from tests.project import write_basic_project


@pytest.fixture(scope="module")
async def environment(tmp_path_factory):
    """An eval environment for a shop under the `tiers` pack."""
    write_basic_project(directory := tmp_path_factory.mktemp("project"))
    config = load_config(directory)
    async with EvalEnvironment(config, await read_catalogs(config)) as environment:
        yield environment


@pytest.fixture(scope="module")
def runner(environment):
    return EvalRunner(environment, {}, None, {})
