"""Carries out a signed-in person's requests: list, connect and disconnect their upstreams."""

import hmac
import secrets
from functools import partial

import msgspec
import orjson

from gateline.core import tokens
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.control import OAuthEntry
from gateline.core.issuer_protocol import (
    RESPONSE_TOPIC,
    ConnectionSummary,
    DisconnectRequest,
    FinishConsentRequest,
    IssuerAnswer,
    IssuerResponse,
    ListConnectionsRequest,
    StartConsentRequest,
)
from gateline.core.oauth_protocol import CONSENT_CALLBACK_PATH, ConnectionCommand, compute_token_digest
from gateline.core.pseudonyms import PSEUDONYM_PREFIX
from gateline.stages.common.context import StageContext
from gateline.stages.oauth.client import OAuthClient, Tokens
from gateline.stages.oauth.discovery import Discovery, discover_server
from gateline.stages.oauth.http import OAuthError, get_host
from gateline.stages.oauth.operations import OperationRunner
from gateline.stages.oauth.store import (
    CONNECTION,
    CONSENT,
    Authorization,
    Connection,
    ConnectionKey,
    PendingConsent,
    TokenStore,
    compute_settings_digest,
)

_CONSENT_LIFETIME_MS = 15 * 60_000
_NO_CONSENT_ERROR = "this consent was not started by you, has expired or is already used: connect again"


class _ConsentSecrets(msgspec.Struct):
    client: OAuthClient
    code_verifier: str


def handle_command(command: ConnectionCommand, operations: OperationRunner, context: StageContext) -> None:
    request, entries = command.request, context.control.deployment.get("oauth", {})
    if isinstance(request, ListConnectionsRequest):
        summaries = [
            _summarize_connection(command, toolset, entry, context) for toolset, entry in entries.items()
        ]
        return publish_answer(command, IssuerAnswer(connections=summaries), context)
    key = ConnectionKey(command.tenant, request.person, request.toolset)
    try:
        if (entry := entries.get(key.toolset)) is None:
            raise OAuthError(f"there is no toolset {key.toolset!a:.80} that people connect")
        if isinstance(request, DisconnectRequest):
            context.state.delete_value(key.format_key(CONSENT))
            TokenStore(context).remove_connection(key, "disconnected")
            return publish_answer(command, IssuerAnswer(), context)
        if key.format_key(CONSENT) in operations:
            raise OAuthError("your previous attempt is still waiting for the authorization server")
        if isinstance(request, FinishConsentRequest):
            return _start_redemption(command, request, key, operations, context)
        _check_link(request)
        operations.add_operation(
            key.format_key(CONSENT),
            partial(discover_server, entry),
            partial(_apply_discovery, command, key, entry),
        )
    except OAuthError as error:
        publish_answer(command, IssuerAnswer(error=str(error)), context)
    return None


def publish_answer(command: ConnectionCommand, answer: IssuerAnswer, context: StageContext) -> None:
    ciphertext = tokens.encrypt_claims(answer, bytes.fromhex(command.response_key))
    value = orjson.dumps(IssuerResponse(v=FORMAT_VERSION, answer=ciphertext))
    context.processor_context.publish_shared_record(RESPONSE_TOPIC, command.response_id.encode(), value)


def _summarize_connection(
    command: ConnectionCommand, toolset: str, entry: OAuthEntry, context: StageContext
) -> ConnectionSummary:
    stored = TokenStore(context).load_connection(
        ConnectionKey(command.tenant, command.request.person, toolset)
    )
    return ConnectionSummary(
        toolset=toolset, host=get_host(entry["resource"]), connected=stored[0].connected if stored else None
    )


def _check_link(request: StartConsentRequest) -> None:
    if request.link_person is not None and PSEUDONYM_PREFIX + request.link_person != request.person:
        raise OAuthError("this link is for another person")


def _apply_discovery(
    command: ConnectionCommand,
    key: ConnectionKey,
    entry: OAuthEntry,
    result: Discovery | OAuthError,
    context: StageContext,
) -> None:
    settings, store = entry["settings"], TokenStore(context)
    state, code_verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
    try:
        if isinstance(result, OAuthError):
            raise result
        _check_pinned_issuer(key.toolset, entry, result, context)
        redirect_uri = entry["console_url"] + CONSENT_CALLBACK_PATH.format(toolset=key.toolset)
        client = OAuthClient(
            result,
            settings["client_id"],
            settings.get("client_secret_env"),
            redirect_uri,
            entry.get("ca_certificates"),
        )
        url = client.build_authorization_url(state, code_verifier)
    except OAuthError as error:
        return publish_answer(command, IssuerAnswer(error=f"cannot connect {key.toolset}: {error}"), context)
    consent = PendingConsent(
        context.now + _CONSENT_LIFETIME_MS,
        compute_token_digest(state),
        store.encrypt_value(key.format_key(CONSENT), _ConsentSecrets(client, code_verifier)),
        compute_settings_digest(entry),
        command.epoch,
    )
    if not store.find_removal_cause(key, consent):
        context.state.put_expiring(key.format_key(CONSENT), consent)
    return publish_answer(command, IssuerAnswer(url=url), context)


def _check_pinned_issuer(
    toolset: str, entry: OAuthEntry, discovery: Discovery, context: StageContext
) -> None:
    """An upstream that names another authorization server would otherwise get the client's secret."""
    settings = entry["settings"].copy()
    settings.pop("scopes", None)  # New scopes are requested with the same secret, so they keep the pin.
    state_key = f"authorization-server/{toolset}"
    digest = compute_settings_digest(entry | {"settings": settings})
    pinned_digest, pinned_issuer = context.state.get(state_key) or (None, None)
    if pinned_digest != digest:
        context.state.put_value(state_key, [digest, discovery.server.issuer])
    elif pinned_issuer != discovery.server.issuer:
        raise OAuthError(
            f"its authorization server has changed from {pinned_issuer!a:.200} to"
            f" {discovery.server.issuer!a:.200}; an operator can accept that by setting issuer_url"
        )


def _start_redemption(
    command: ConnectionCommand,
    request: FinishConsentRequest,
    key: ConnectionKey,
    operations: OperationRunner,
    context: StageContext,
) -> None:
    """The consent is looked up by the signed-in person, so another person's `state` matches nothing."""
    state_key = key.format_key(CONSENT)
    consent = context.state.load_unexpired(state_key, PendingConsent, context.now)
    if not (
        consent
        and hmac.compare_digest(consent.id, compute_token_digest(request.state))
        and (stored := TokenStore(context).decrypt_value(state_key, consent.ciphertext, _ConsentSecrets))
    ):
        raise OAuthError(_NO_CONSENT_ERROR)
    server = stored.client.discovery.server
    if (
        server.issuer
        and request.issuer != server.issuer
        and (request.issuer is not None or server.authorization_response_iss_parameter_supported)
    ):
        raise OAuthError("the response is not from this upstream's authorization server")
    operations.add_operation(
        state_key,
        partial(stored.client.redeem_code, request.code, stored.code_verifier),
        partial(_apply_redemption, command, key, consent, stored.client, context.now),
    )


def _apply_redemption(
    command: ConnectionCommand,
    key: ConnectionKey,
    consent: PendingConsent,
    client: OAuthClient,
    request_time: int,
    result: Tokens | OAuthError,
    context: StageContext,
) -> None:
    store, answer = TokenStore(context), IssuerAnswer()
    current_consent = context.state.load_value(key.format_key(CONSENT), PendingConsent)
    previous = context.state.load_value(key.format_key(CONNECTION), Connection)
    context.state.delete_value(key.format_key(CONSENT))
    if isinstance(result, OAuthError):
        answer["error"] = f"cannot connect {key.toolset}: {result}"
    elif current_consent and not store.find_removal_cause(key, consent):
        # The tokens that this replaces are not revoked, since many servers would revoke the new ones too.
        connection = Connection(consent.id, "", consent.settings_digest, consent.epoch, context.now)
        connection.set_lifetime(request_time, result.expires_in)
        store.save_connection(key, connection, Authorization(client, result))
    elif not (previous and previous.id == consent.id):  # The person was disconnected during the request.
        store.schedule_revocation(Authorization(client, result))
        answer["error"] = _NO_CONSENT_ERROR
    publish_answer(command, answer, context)
