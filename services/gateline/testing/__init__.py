"""The real gates on the in-memory log, with a clock that tests control. No Java is needed."""

from gateline.testing.blocking import BlockingSandbox
from gateline.testing.sandbox import Sandbox

__all__ = ["BlockingSandbox", "Sandbox"]
