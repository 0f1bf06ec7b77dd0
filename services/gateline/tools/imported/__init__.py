"""Toolsets whose tools are defined and run by another system. Nothing here knows a protocol."""
