"""The operator's actions on published tools."""

from collections.abc import Callable

from gateline.client.operator import disabled_tools
from gateline.client.operator.change import ControlChange
from gateline.client.operator.session import OperatorSession
from gateline.client.operator.tenants import require_tenant


class ToolManager(OperatorSession):
    async def disable_tool(self, tool: str, *, tenant: str | None = None) -> None:
        """Prevent calls to `tool` from starting, for `tenant` or all tenants, until `enable_tool`."""
        await self._change_tool(disabled_tools.disable_tool, tool, tenant)

    async def enable_tool(self, tool: str, *, tenant: str | None = None) -> list[str]:
        """Undo `disable_tool` with the same arguments. Returns the tenants for which it stays disabled."""
        return await self._change_tool(disabled_tools.enable_tool, tool, tenant)

    async def _change_tool[T](
        self, put_entry: Callable[[ControlChange, str, str | None], T], tool: str, tenant: str | None
    ) -> T:
        def populate_change(change: ControlChange) -> T:
            if tenant is not None:
                require_tenant(change, tenant)
            return put_entry(change, tool, tenant)

        await self.read_control()
        return await self._commit_exclusive_change(populate_change)
