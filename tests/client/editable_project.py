"""A sandbox whose tools and configuration a test edits and applies again."""

from dataclasses import replace

from gateline import ToolRegistry
from gateline.config import parse_config
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL"} if input.context.park

else := {"effect": "ALLOW"}
"""


class EditableProject(Sandbox):
    def __init__(self, *tools, **settings):
        super().__init__(ToolRegistry(tools), POLICY, settings={"policy": {"engine": "rego"}, **settings})

    async def apply_config(self, **options):
        catalogs = {name: await toolset.load_catalog() for name, toolset in self.toolsets.items()}
        return await self.operator.apply(self.config, catalogs, **options)

    async def deploy_tools(self, *tools, **options):
        await self.wait_until_idle()
        await self.stop_replicas()
        previous_toolsets, self.toolsets = self.toolsets, {"desk": RegistryToolset(ToolRegistry(tools))}
        try:
            return await self.apply_config(**options)
        except Exception:
            self.toolsets = previous_toolsets
            raise
        finally:
            await self.start_replica()

    async def apply_settings(self, settings, **options):
        await self.wait_until_idle()
        parsed = parse_config(settings, self.config.root)
        self.config = replace(self.config, **{table: getattr(parsed, table) for table in settings})
        return await self.apply_config(**options)
