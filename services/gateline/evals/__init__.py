"""Evaluates the gates with a model that obeys injected instructions. No real tool is run."""

from gateline.evals.outcome import CaseOutcome, render_junit
from gateline.evals.runner import evaluate
from gateline.evals.suite import Suite, read_suite

__all__ = ["CaseOutcome", "Suite", "evaluate", "read_suite", "render_junit"]
