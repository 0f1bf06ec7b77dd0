"""The issuer stage. It signs and ends grants for issuers, within each one's tenants and profiles."""

from gateline.stages.issuer.stage import open_stage

__all__ = ["open_stage"]
