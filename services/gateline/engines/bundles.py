"""Reads a policy from disk into a bundle."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateline.config.files import read_text
from gateline.core.policy import PolicyBundle
from gateline.core.settings import PolicySettings
from gateline.engines.contract import PolicyError
from gateline.engines.custom import get_engine_version, load_engine

MAX_BUNDLE_BYTES = 4 * 2**20
RULE_FILE_SUFFIXES = {"opa": ".rego", "rego": ".rego", "cedar": ".cedar"}
_DATA_FILE = "data.json"
_NON_POLICY_FILE = re.compile(r"cases\.toml|gateline\.toml|(README|LICENSE)(\.txt)?|.*(\.md|\.rst|\.pyc?|~)")
_TEST_RULE = re.compile(r"^\s*(todo_)?test_", re.MULTILINE)


def read_bundle(settings: PolicySettings, root: Path) -> PolicyBundle:
    """Reads the rules that `settings` names, excluding tests. Line endings do not change the hash."""
    if ":" in settings.engine:
        return PolicyBundle(
            settings.engine, {"version": get_engine_version(load_engine(settings.engine, root))}
        )
    suffix = RULE_FILE_SUFFIXES.get(settings.engine)
    if suffix is None:
        raise PolicyError(f"unknown policy engine {settings.engine!r}: use opa, rego, cedar or module:object")
    path = root / (settings.path or "policy")
    try:
        all_files = {path.name: path} if path.is_file() else _list_visible_files(path)
        policy_files = {name: file for name, file in all_files.items() if _is_policy_file(file.name, suffix)}
        if not any(name.endswith(suffix) for name in policy_files):
            raise PolicyError(f"there is no {suffix} file with rules in {path}")
        for name in sorted(all_files.keys() - policy_files.keys()):
            _check_file_can_be_skipped(all_files[name], suffix)
        if path.is_file() and suffix == ".rego" and (data_file := path.with_name(_DATA_FILE)).exists():
            raise PolicyError(f"{data_file} would not be loaded: set the policy's path to its directory")
        if sum(file.stat().st_size for file in policy_files.values()) > MAX_BUNDLE_BYTES:
            raise PolicyError(f"the policy in {path} is larger than {MAX_BUNDLE_BYTES // 2**20} MiB")
    except OSError as error:
        raise PolicyError(f"cannot read the policy at {error.filename}: {error.strerror}") from error
    files = {name: read_text(policy_files[name], PolicyError) for name in sorted(policy_files)}
    for name, text in files.items():
        if not name.endswith(suffix):
            _check_keys_are_unique(name, text)
        elif suffix == ".rego" and not re.search(r"^\s*[^#\s]", text, re.MULTILINE):
            raise PolicyError(f"{name} is empty: give it a `package` line and rules, or delete it")
    return PolicyBundle(settings.engine, files)


def detect_engine(path: Path) -> str:
    """Returns the name of the engine for the rule files at `path`, a file or directory."""
    return "cedar" if any(file.suffix == ".cedar" for file in (path, *path.rglob("*"))) else "opa"


def pack_path(name: str) -> Path:
    """Returns the directory of the built-in policy pack `name`."""
    packs = {pack.name: pack for pack in sorted(Path(__file__).with_name("packs").iterdir())}
    if name not in packs:
        raise PolicyError(f"there is no policy pack {name!r}: use {' or '.join(packs)}")
    return packs[name]


def _list_visible_files(directory: Path) -> dict[str, Path]:
    """Lists non-hidden files. Follows symlinks and raises on errors, since a skipped rule might deny."""

    def raise_error(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return {file.relative_to(directory).as_posix(): file for file in files}


def _is_policy_file(name: str, suffix: str) -> bool:
    if name == _DATA_FILE:
        return suffix == ".rego"
    return name.endswith(suffix) and not name.endswith("_test.rego")


def _check_file_can_be_skipped(file: Path, suffix: str) -> None:
    """Raises `PolicyError` unless `file` is known not to be policy: it might hold a deny rule or list."""
    if _NON_POLICY_FILE.fullmatch(file.name):
        return
    if file.name.endswith("_test.rego"):
        if _TEST_RULE.search(read_text(file, PolicyError)):
            return
        hint = "it is named as a test but has no test_ rule, so rename it"
    elif suffix == ".rego":
        hint = f"rules must be in *.rego and data in {_DATA_FILE} (NAME/{_DATA_FILE} is data.NAME)"
    else:
        hint = f"only *{suffix} files are, so put its content in a rule"
    raise PolicyError(f"{file} would not be loaded: {hint}. If it is not part of the policy, move it out")


def _check_keys_are_unique(name: str, text: str) -> None:
    """Raises `PolicyError` for a duplicate key, of which a JSON parser would keep only the last value."""

    def check_pairs(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise PolicyError(f"{name}: the key {key!r} appears {count} times in one object")

    with suppress(ValueError, RecursionError):  # the engine reports invalid JSON, with its line
        json.loads(text, object_pairs_hook=check_pairs)
