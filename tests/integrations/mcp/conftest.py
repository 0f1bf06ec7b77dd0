import pytest

from gateline.testing import Sandbox
from tests.mcp_support.file_tools import RecordingFileTools
from tests.mcp_support.servers import CONTEXT_APPROVAL_POLICY


@pytest.fixture
def file_tools():
    return RecordingFileTools()


@pytest.fixture
async def sandbox(file_tools):
    async with Sandbox(
        file_tools.registry, CONTEXT_APPROVAL_POLICY, settings={"policy": {"check_reads": True}}
    ) as sandbox:
        yield sandbox
