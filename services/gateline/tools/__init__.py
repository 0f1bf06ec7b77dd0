"""The API for declaring tools, and the toolsets through which the executor runs them."""

from gateline.core.catalog import CALLER, SideEffect
from gateline.tools.call import Call, current_call
from gateline.tools.decorator import Tool, tool
from gateline.tools.definition import ToolAnnotations, ToolDefinition, ToolHandler, ToolRateLimit
from gateline.tools.errors import (
    HookError,
    ToolCrashed,
    ToolDefinitionError,
    ToolExecutionError,
    ToolFailed,
    ToolRefusal,
    ToolValidationError,
)
from gateline.tools.hooks import ErrorResult, HookRegistry
from gateline.tools.reconciliation import Done, NotDone
from gateline.tools.registry import ToolRegistry
from gateline.tools.toolset import RegistryToolset, Toolset, load_toolset

__all__ = [
    "CALLER",
    "Call",
    "Done",
    "ErrorResult",
    "HookError",
    "HookRegistry",
    "NotDone",
    "RegistryToolset",
    "SideEffect",
    "Tool",
    "ToolAnnotations",
    "ToolCrashed",
    "ToolDefinition",
    "ToolDefinitionError",
    "ToolExecutionError",
    "ToolFailed",
    "ToolHandler",
    "ToolRateLimit",
    "ToolRefusal",
    "ToolRegistry",
    "ToolValidationError",
    "Toolset",
    "current_call",
    "load_toolset",
    "tool",
]
