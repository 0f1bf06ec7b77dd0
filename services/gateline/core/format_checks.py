"""Keeps a version of Gateline from acting on a deployment that has another stored format."""

from gateline.core.control import STORED_FORMAT, Control
from gateline.core.errors import ConfigError


def reject_newer_format(control: Control) -> None:
    if control.stored_format > STORED_FORMAT:
        raise ConfigError(
            f"the deployment has stored format {control.stored_format}, and this version of Gateline writes"
            f" format {STORED_FORMAT}: upgrade Gateline"
        )


def require_current_format(control: Control) -> None:
    """The workers of an earlier format would ignore a change that they do not know, or stop on its record."""
    reject_newer_format(control)
    if control.settings and control.stored_format < STORED_FORMAT:
        raise ConfigError(
            f"the deployment predates stored format {STORED_FORMAT}, which this version of Gateline writes:"
            " use the version that its workers run, or stop them and run `gateline apply` to migrate it"
        )
