"""A worker whose credentials were copied before the indexer had one."""

import shutil

import pytest

from gateline.core.errors import CredentialError
from gateline.pipeline import select_stage_instances
from gateline.runtime.worker import Worker
from gateline.testing import Sandbox
from tests.stream.test_clock_jumps import REGISTRY


async def test_gates_start_without_the_indexer_credential_and_the_indexer_alone_does_not(tmp_path):
    async with Sandbox(REGISTRY) as sandbox:
        directory = shutil.copytree(sandbox.data_directory / "credentials/stages", tmp_path / "stages")
        stage_instances = select_stage_instances(sandbox.config, ["gates"])
        worker = Worker(sandbox.config, stage_instances, directory)
        assert worker._load_credentials()["indexer"].name == "indexer"

        (directory / "indexer.json").unlink()
        assert worker._load_credentials().keys() == set(stage_instances) - {"indexer"}
        with pytest.raises(CredentialError, match="indexer has no credential"):
            Worker(sandbox.config, ["indexer"], directory)._load_credentials()
