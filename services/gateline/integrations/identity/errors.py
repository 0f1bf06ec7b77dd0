"""The reasons for which a person's request is refused. No message contains a token."""

from gateline.core.errors import CredentialError, GatelineError


class InvalidTokenError(CredentialError):
    """The token is malformed, expired, or not from the provider for this server."""


class AccessDeniedError(GatelineError):
    """The token is valid, but gives no access."""


class InsufficientScopeError(AccessDeniedError):
    """The token lacks one of `identity.scopes`."""
