"""Checks that every call recorded in the chain was authorized."""

from gateline.auditor.conduct.calls import ConductChecker

__all__ = ["ConductChecker"]
