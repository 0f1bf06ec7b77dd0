"""Tokens for SASL/OAUTHBEARER: from a file, from an OAuth token endpoint, or signed for MSK's IAM."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, override
from urllib.parse import quote_plus

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider

from gateline.config.files import read_text
from gateline.core.addresses import is_loopback_url
from gateline.core.errors import ConfigError, CredentialError, GatelineError, UnavailableError
from gateline.core.settings import KafkaSettings

_REQUEST_TIMEOUT = 8.0
_RETRY_INTERVAL = 1.0
_REFRESH_FRACTION = 0.5
"""Of a token's lifetime. It is lower than the fraction at which a connection authenticates again."""
_UNKNOWN_LIFETIME = 2.0
"""Seconds for which a token is reused if its expiry is not known, as for a file."""


class BearerToken(NamedTuple):
    value: str
    expiry_time: float


class TokenError(errors.KafkaConnectionError):  # type: ignore[misc]
    """No token is available. aiokafka retries it like any failed connection."""

    def __init__(self, reason: GatelineError) -> None:
        super().__init__(str(reason))
        self.reason = reason


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches one login's token for all its connections. Faust and librdkafka call it from other threads."""

    def __init__(self, fetch_token: Callable[[], BearerToken], extensions: dict[str, str]) -> None:
        self._fetch_token, self._extensions = fetch_token, extensions
        self._lock = threading.Lock()
        self._token: BearerToken | None = None
        self._error: GatelineError = UnavailableError("the Kafka token expired on arrival: check the clock")
        self._refresh_time = 0.0

    def get_token(self) -> BearerToken:
        """May block. While a refresh fails, the previous token is returned until it expires."""
        with self._lock:
            if (now := time.time()) >= self._refresh_time:
                try:
                    self._token = self._fetch_token()
                    self._refresh_time = now + _REFRESH_FRACTION * (self._token.expiry_time - now)
                except GatelineError as error:
                    self._error, self._refresh_time = error, time.time() + _RETRY_INTERVAL
            if self._token is None or self._token.expiry_time <= now:
                raise TokenError(self._error)
            return self._token

    @override
    async def token(self) -> str:
        return (await asyncio.to_thread(self.get_token)).value

    @override
    def extensions(self) -> dict[str, str]:
        return self._extensions


@cache
def get_token_provider(settings: KafkaSettings) -> TokenProvider:
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        fetch_token = _create_msk_signer(settings)
    elif settings.token_file:
        fetch_token = partial(_read_token_file, settings.token_file)
    elif settings.token_url:
        fetch_token = lambda: asyncio.run(_request_token(settings))  # noqa: E731
    else:
        raise CredentialError("the Kafka settings use OAUTHBEARER, but have no `token_url` or `token_file`")
    pairs = (pair.partition("=") for pair in (settings.oauth_extensions or "").split(",") if pair)
    return TokenProvider(fetch_token, {name: value for name, _, value in pairs})


def read_password(settings: KafkaSettings) -> str | None:
    return _read_secret_file(settings.password_file) if settings.password_file else settings.password


def _read_secret_file(file: str) -> str:
    if not (secret := read_text(Path(file), CredentialError).rstrip("\r\n")):
        raise CredentialError(f"{file} is empty, but must hold the secret of a Kafka login")
    return secret


def _read_token_file(file: str) -> BearerToken:
    return BearerToken(_read_secret_file(file).strip(), time.time() + _UNKNOWN_LIFETIME)


async def _request_token(settings: KafkaSettings) -> BearerToken:
    """Use the client credentials grant, with `username` as the client id and the password as its secret."""
    import aiohttp  # Imported lazily, because no other login needs it.

    url, start_time = settings.token_url or "", time.time()
    form = {"grant_type": "client_credentials"}
    if settings.oauth_scope:
        form["scope"] = settings.oauth_scope
    client_id, client_secret = settings.username or "", read_password(settings) or ""
    headers = {"Authorization": aiohttp.encode_basic_auth(quote_plus(client_id), quote_plus(client_secret))}
    timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=not is_loopback_url(url)) as session,
            session.post(url, data=form, headers=headers, allow_redirects=False) as response,
        ):
            if response.status in (400, 401, 403):
                raise CredentialError(
                    f"{url} refuses a Kafka token to the client {client_id!r} (HTTP {response.status}):"
                    " check its `username`, password and `oauth_scope`"
                )
            if response.status != 200:
                raise UnavailableError(f"cannot get a Kafka token from {url}: HTTP {response.status}")
            body = await response.json(content_type=None)
        return BearerToken(
            body["access_token"].strip(), start_time + float(body.get("expires_in") or _UNKNOWN_LIFETIME)
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UnavailableError(f"cannot get a Kafka token from {url}: {str(error) or 'no answer'}") from None
    except ValueError, KeyError, TypeError, AttributeError:
        raise UnavailableError(f"the answer of {url} is not an OAuth token response") from None


def _create_msk_signer(settings: KafkaSettings) -> Callable[[], BearerToken]:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider as signer
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise ConfigError("AWS_MSK_IAM needs an extra: pip install 'gateline[msk]'") from None
    if not settings.msk_cluster_arn:
        raise ConfigError("AWS_MSK_IAM needs kafka.msk_cluster_arn: set it, and run `gateline apply`")
    region = settings.msk_cluster_arn.split(":")[3]

    def sign_token() -> BearerToken:
        try:
            if settings.aws_role_arn:
                token, expiry_ms = signer.generate_auth_token_from_role_arn(region, settings.aws_role_arn)
            elif settings.aws_profile:
                token, expiry_ms = signer.generate_auth_token_from_profile(region, settings.aws_profile)
            else:
                token, expiry_ms = signer.generate_auth_token(region)
        except AttributeError:  # The signer does not check that the default chain found credentials.
            raise CredentialError(
                "cannot sign a token for MSK: this process has no AWS credentials"
            ) from None
        except (BotoCoreError, ClientError, ValueError) as error:
            raise CredentialError(f"cannot sign a token for MSK: {error}") from None
        return BearerToken(token, expiry_ms / 1000)

    return sign_token
