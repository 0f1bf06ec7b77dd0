"""Records the start, runs the tool and reports the outcome. No other stage trusts it."""

from gateline.stages.executor.stage import Executor, open_stage
from gateline.stages.executor.worker_pool import WorkerPool

__all__ = ["Executor", "WorkerPool", "open_stage"]
