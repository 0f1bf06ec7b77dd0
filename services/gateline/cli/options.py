"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gateline.config.files import read_text
from gateline.core.errors import ConfigError
from gateline.core.strict_json import InexactJsonError, parse_json

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON; lists have one object per line.")]
TenantOption = Annotated[
    str | None,
    typer.Option("--tenant", envvar="GATELINE_TENANT", help="Optional if there is only one tenant."),
]
CredentialFile = Annotated[
    Path | None,
    typer.Option("--credential", help="Default: GATELINE_CREDENTIAL, else the one in .gateline/."),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="Default: the nearest gateline.toml.")]
GrantToken = Annotated[
    str | None, typer.Option("--grant", envvar="GATELINE_GRANT", help="The grant's token.")
]
GrantFile = Annotated[
    Path | None,
    typer.Option("--grant-file", help="A file containing the grant token. It is re-read on each call."),
]
Insecure = Annotated[bool, typer.Option("--insecure", help="Accept a broker that has no authorizer.")]
AcceptDataLoss = Annotated[
    bool, typer.Option("--accept-data-loss", help="Confirm an edit that discards stored keys or spending.")
]
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="JSON", help="Context values for the policy.")
]


def create_grant_reader(token: str | None, file: Path | None) -> Callable[[], str]:
    """Return a function that reads the grant token.

    `file` takes precedence over `token`, which may come from the environment.
    """
    if file is None and not token:
        raise ConfigError("a grant is required: set --grant, --grant-file or GATELINE_GRANT")
    return lambda: (token or "").strip() if file is None else read_text(file).strip()


def parse_json_object(text: str | None, label: str) -> dict[str, Any]:
    try:
        value = parse_json(text or "{}")
    except InexactJsonError as error:
        raise ConfigError(f"{label} cannot be read as written: {error}") from None
    except ValueError as error:
        raise ConfigError(f"{label} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f'{label} must be a JSON object, such as {{"name": "value"}}')
    return value
