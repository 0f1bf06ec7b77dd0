"""Agent framework adapters. Each provides `governed_tools` and requires its own extra."""
