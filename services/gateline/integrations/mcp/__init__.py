"""An MCP server that exposes the tools of one grant. Needs the `mcp` extra."""

import gateline.tools.mcp  # noqa: F401  # Raises an error with install instructions if the extra is missing.
from gateline.integrations.mcp.server import McpServer

__all__ = ["McpServer"]
