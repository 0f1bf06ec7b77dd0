"""Disables and enables tools. `apply` never changes these entries."""

from gateline.client.operator.change import ControlChange
from gateline.core.control import ALL_TENANTS, format_disabled_name
from gateline.core.errors import ConfigError, NotFoundError
from gateline.core.operator_events import ToolDisabledEvent, ToolEnabledEvent


def disable_tool(change: ControlChange, tool: str, tenant: str | None) -> None:
    control = change.control
    if not any(tool in tools for tools in (control.tools, control.withheld, control.removed_tools)):
        raise NotFoundError(f"there is no tool {tool!r}, so nothing was disabled: see `gateline status`")
    if change.put_entry("disabled_tools", format_disabled_name(tool, tenant), True):
        event = ToolDisabledEvent(tool=tool, scope="tenant" if tenant else "deployment")
        change.journal_event([tenant] if tenant else change.list_names("tenants"), event)


def enable_tool(change: ControlChange, tool: str, tenant: str | None) -> list[str]:
    """Undo `disable_tool` with the same arguments. Return the tenants for which `tool` stays disabled."""
    if tenant and change.get_entry("disabled_tools", format_disabled_name(tool, None)):
        raise ConfigError(f"tool {tool!r} is disabled for all tenants: enable it without --tenant")
    is_changed = change.put_entry("disabled_tools", format_disabled_name(tool, tenant), None)
    remaining_tenants = sorted(
        name
        for name in change.list_names("tenants")
        if change.get_entry("disabled_tools", format_disabled_name(tool, name))
    )
    if not is_changed:
        hint = f". It is disabled for {', '.join(remaining_tenants)}: set --tenant" * bool(remaining_tenants)
        raise NotFoundError(f"tool {tool!r} is not disabled for {tenant or 'all tenants'}{hint}")
    event = ToolEnabledEvent(tool=tool, scope="tenant" if tenant else "deployment")
    change.journal_event([tenant] if tenant else change.list_names("tenants"), event)
    return remaining_tenants


def journal_disabled_tools(change: ControlChange, new_tenant: str) -> None:
    """Record in a new tenant's chain the tools that are disabled for all tenants."""
    for name in change.control.disabled_tools:
        scope, _, tool = name.partition("/")
        if scope == ALL_TENANTS:
            change.journal_event([new_tenant], ToolDisabledEvent(tool=tool, scope="deployment"))
