"""A complete deployment on the shared Kafka broker and OPA server, with a unique topic prefix.

Stages run in this process, each with its own least-privilege credential.
"""

import asyncio
import secrets
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from gateline import Operator
from gateline.config import parse_config
from gateline.stream.kafka.log import KafkaLog
from gateline.testing.deployment import InProcessDeployment
from gateline.testing.sandbox import build_settings
from gateline.tools import RegistryToolset

ALLOW_ALL = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'


class KafkaDeployment(InProcessDeployment):
    def __init__(self, root, kafka, opa, registry, policy=ALLOW_ALL, settings=None, partitions=1):
        """`settings` are tables of gateline.toml. By default: tenants acme (alice, bob) and globex (gina)."""
        self.root, self.opa, self.registry = root, opa, registry
        self.kafka = replace(kafka, prefix=f"t{secrets.token_hex(4)}.")
        config = parse_config(build_settings(policy, root, settings or {}), root)
        super().__init__(
            replace(config, partitions=partitions), self.get_replica_toolsets(), config.data_directory
        )

    def create_operator(self):
        return Operator.load_or_create(self.data_directory, self.kafka, self.opa)

    def create_log(self, credential):
        return KafkaLog(credential.connection_settings)

    def get_replica_toolsets(self):
        return {"desk": RegistryToolset(self.registry)}

    async def apply_changes(self, *, policy=None, registry=None):
        """Apply a new `policy` or `registry`. Running executors keep their current tools."""
        if policy:
            (self.root / "policy" / "policy.rego").write_text(policy)
        if registry:
            self.registry = registry
            self.toolsets = self.get_replica_toolsets()
        return await self.apply_config()


async def wait_until(condition, timeout=60):
    """Poll `condition`, which may be async, and return its first truthy value."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.05)


@pytest.fixture(scope="session")
def deploy(kafka, opa, tmp_path_factory):
    """`async with deploy(registry, policy=..., settings=..., partitions=..., replicas=1) as deployment`."""

    @asynccontextmanager
    async def start_deployment(registry, *, replicas=1, **options):
        root = tmp_path_factory.mktemp("project")
        async with KafkaDeployment(root, kafka, opa, registry, **options) as deployment:
            await asyncio.gather(*(deployment.start_replica() for _ in range(replicas)))
            yield deployment

    return start_deployment
