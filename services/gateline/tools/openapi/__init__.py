"""Imports a REST service's operations as tools, from its OpenAPI description."""

from gateline.tools.openapi.upstream import OpenApiUpstream

__all__ = ["OpenApiUpstream"]
