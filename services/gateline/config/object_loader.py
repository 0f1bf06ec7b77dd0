"""Imports an object from the user's code by its `module:object` reference."""

import importlib
import sys
from functools import reduce
from pathlib import Path

from gateline.core.errors import ConfigError


def load_object(reference: str, root: Path) -> object:
    """Import `module:object` with `root` first on `sys.path`, or raise `ConfigError` with the cause."""
    module_name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), *attribute.split("."))):
        raise ConfigError(f"{reference!r} is not of the form 'module:object', such as 'tools:registry'")
    # `root` stays on `sys.path`, because the user's code may import sibling modules later.
    directory = str(root.resolve())
    sys.path[:] = [directory, *(entry for entry in sys.path if entry != directory)]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            cause = f"there is no module {module_name!r} in {directory} or among the installed packages"
        else:
            cause = f"importing {module_name!r} raised {type(error).__name__}: {error}"
        raise ConfigError(f"cannot load {reference!r}: {cause}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigError(f"cannot load {reference!r}: {module!r} has no {attribute!r}") from None
