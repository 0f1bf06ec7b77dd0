"""Loads `gateline.toml`. An invalid setting raises a `ConfigError` that names the key and suggests a fix."""

import os
from pathlib import Path

from gateline.config.files import parse_toml, read_text
from gateline.config.sections import parse_config
from gateline.core.errors import ConfigError
from gateline.core.settings import Config

FILE_NAME = "gateline.toml"


def locate_config(path: Path | None = None) -> Path | None:
    """Return `path`, else GATELINE_CONFIG (a file or its directory), else the nearest `gateline.toml`."""
    if explicit_path := path or os.environ.get("GATELINE_CONFIG"):
        file = Path(explicit_path).expanduser().absolute()
        return file / FILE_NAME if file.is_dir() else file
    candidates = (directory / FILE_NAME for directory in (Path.cwd(), *Path.cwd().parents))
    return next((file for file in candidates if file.is_file()), None)


def find_config(path: Path | None = None) -> Path:
    """Like `locate_config`, but raises `ConfigError` if there is no file."""
    if file := locate_config(path):
        return file
    raise ConfigError(
        f"no {FILE_NAME} in {Path.cwd()} or above it: run `gateline init`, or set GATELINE_CONFIG"
    )


def load_config(path: Path | None = None, *, check_files: bool = True) -> Config:
    """With `check_files=False`, policy paths need not exist: gates read their policy from the log."""
    file = find_config(path)
    text = read_text(file)
    try:
        config = parse_config(parse_toml(text), file.parent, check_files=check_files)
        if check_files:
            _check_policy_directory_is_used(config)
        return config
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _check_policy_directory_is_used(config: Config) -> None:
    """Reject rules in `policy/` that no `[policy]` table enables, since they would be silently ignored."""
    directory = config.root / "policy"
    tenant_policies = [tenant.policy for tenant in (config.tenant_defaults, *config.tenants.values())]
    if config.policy or any(
        policy and policy.path and policy.path.is_relative_to(directory) for policy in tenant_policies
    ):
        return
    if any(file.suffix in (".rego", ".cedar") or file.name == "cases.toml" for file in directory.glob("*")):
        raise ConfigError(
            f"there is no [policy] table, so the rules in {directory} would be ignored:"
            " add the table, or rename the directory"
        )
