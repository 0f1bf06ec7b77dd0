"""Policy engines, which evaluate a policy bundle to one decision per input. Any failure gives a DENY."""

from gateline.engines.bundles import pack_path, read_bundle
from gateline.engines.contract import PolicyEngine, PolicyError
from gateline.engines.engines import PolicyEngines

__all__ = ["PolicyEngine", "PolicyEngines", "PolicyError", "pack_path", "read_bundle"]
