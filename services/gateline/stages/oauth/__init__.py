"""The oauth stage. It stores and refreshes the tokens with which executors call upstreams as a person."""

from gateline.stages.oauth.stage import open_stage

__all__ = ["open_stage"]
