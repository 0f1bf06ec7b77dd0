"""The approval stage, where parked calls and unknown outcomes wait for signed verdicts."""

from gateline.stages.approval.stage import open_stage

__all__ = ["open_stage"]
