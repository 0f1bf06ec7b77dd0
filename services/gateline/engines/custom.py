"""Loads a custom policy engine and determines its version."""

import functools
import hashlib
import inspect
from pathlib import Path
from types import ModuleType
from typing import cast

from gateline.config.object_loader import load_object
from gateline.core.errors import ConfigError
from gateline.core.policy import PolicyBundle
from gateline.engines.contract import PolicyEngine, PolicyError, describe_error


def load_engine(reference: str, root: Path) -> PolicyEngine:
    """Loads `reference`, a `module:object` naming an engine or a class whose constructor has no arguments."""
    try:
        engine = load_object(reference, root)
    except ConfigError as error:
        raise PolicyError(str(error)) from error
    if isinstance(engine, type):
        try:
            engine = engine()
        except Exception as error:
            raise PolicyError(
                f"cannot instantiate the engine {reference!r}: {describe_error(error)}"
            ) from error
    if not callable(getattr(engine, "decide", None)):
        raise PolicyError(f"{reference!r} is not a policy engine: it has no `decide(input)` method")
    return cast(PolicyEngine, engine)


def load_matching_engine(bundle: PolicyBundle, root: Path) -> PolicyEngine:
    """Loads the bundle's engine. Raises if its version differs, since decisions record the bundle's hash."""
    engine = load_engine(bundle.engine, root)
    if get_engine_version(engine) != bundle.files.get("version"):
        raise PolicyError(
            f"this process has another version of {bundle.engine!r} than the one in force: "
            "apply the policy and restart the policy stage with the same code"
        )
    return engine


def get_engine_version(engine: PolicyEngine) -> str:
    version = getattr(engine, "version", None)
    if version is None:
        module = inspect.getmodule(type(engine))
        try:
            if module is not None:
                return _hash_module_source(module)
        except OSError, TypeError:
            pass
        raise PolicyError(f"cannot read the source of {type(engine).__name__}: give it a `version`")
    if not isinstance(version, str) or not version:
        raise PolicyError(f"the `version` of {type(engine).__name__} must be a non-empty string")
    return version


@functools.cache  # the file may change later, but the code that runs does not
def _hash_module_source(module: ModuleType) -> str:
    return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()
