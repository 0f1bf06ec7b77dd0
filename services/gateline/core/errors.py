"""Gateline's exceptions. A refused call is returned as a result, and never raises one."""


class GatelineError(Exception):
    """The base class of every error that Gateline raises. Its message is written for the user."""


class ConfigError(GatelineError):
    """A setting, a name or a file is invalid."""


class GrantScopeError(ConfigError):
    """A new grant would exceed its issuer's tenants or profiles or its parent, or is for a revoked person."""


class CredentialError(GatelineError):
    """A credential is missing, malformed or not accepted."""


class UnavailableError(GatelineError):
    """The broker, a topic or a service cannot be reached."""


class WriterExpiredError(UnavailableError):
    """The broker expired an idle writer's transactional id, and committed nothing of this write.

    A new writer can repeat the write. The broker no longer knows whether the old one had been fenced.
    """


class LogTruncatedError(UnavailableError):
    """The log ends before an offset that has been read, so what was derived from it must be read again."""


class NotFoundError(GatelineError):
    """The resource does not exist for this tenant. Also raised for another tenant's resources."""
