"""Records the outcome of each call that was sent to an executor, and has unknown outcomes reconciled."""

from gateline.stages.settlement.stage import open_stage

__all__ = ["open_stage"]
