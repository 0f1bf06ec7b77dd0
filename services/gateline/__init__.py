"""The gateway between AI agents and their tools: the model proposes, deterministic code decides."""

import lazy_loader

# The public names are listed in __init__.pyi. Lazy imports keep the CLI's startup time low.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
