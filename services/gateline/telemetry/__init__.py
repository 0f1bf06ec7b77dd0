"""Traces, metrics and logs. They never contain arguments, outputs or tokens."""

from gateline.telemetry.setup import configure

__all__ = ["configure"]
