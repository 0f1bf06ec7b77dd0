"""`gateline.toml` and other project files. The loader is imported lazily: clients need only `files`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
