"""An MCP server as the upstream of an imported toolset. Requires the `mcp` extra."""

from gateline.core.errors import ConfigError

try:
    import mcp  # noqa: F401
except ModuleNotFoundError:
    raise ConfigError("MCP needs an extra: run pip install '.[mcp]' in Gateline's clone") from None

from gateline.tools.mcp.upstream import McpUpstream

__all__ = ["McpUpstream"]
