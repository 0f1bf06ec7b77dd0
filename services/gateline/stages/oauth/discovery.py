"""Finds an upstream's authorization server, as the MCP specification says (RFC 9728 and RFC 8414)."""

import re
from collections.abc import Iterable

import msgspec
from yarl import URL

from gateline.core.addresses import is_loopback_url, is_secure_url
from gateline.core.control import OAuthEntry
from gateline.stages.oauth.http import OAuthError, get_host, read_body, send_request

_CHALLENGE_PARAMETER = re.compile(r'([\w-]+)\s*=\s*(?:"([^"]*)"|([^\s,]+))')
_URL = re.compile(r"https?://[^\s/@?#\\]+([/?][^\s#]*)?")


class ServerMetadata(msgspec.Struct):
    authorization_endpoint: str
    token_endpoint: str
    issuer: str | None = None
    revocation_endpoint: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)
    code_challenge_methods_supported: tuple[str, ...] = ()
    authorization_response_iss_parameter_supported: bool = False


class _ResourceMetadata(msgspec.Struct):
    resource: str
    authorization_servers: list[str]
    scopes_supported: list[str] = []


class Discovery(msgspec.Struct):
    server: ServerMetadata
    scopes: list[str]
    resource: str | None
    """The RFC 8707 resource indicator. Some servers that are not for MCP reject the parameter."""


async def discover_server(entry: OAuthEntry) -> Discovery:
    settings, is_mcp = entry["settings"], entry["protocol"] == "mcp"
    resource = str(URL(entry["resource"]).with_query(None)) if is_mcp else None
    issuer_url, scopes = settings.get("issuer_url"), []
    if "token_url" in settings:
        server = ServerMetadata(settings["authorization_url"], settings["token_url"], issuer_url)
    else:
        if is_mcp or issuer_url is None:
            metadata = await _fetch_resource_metadata(entry)
            resource, scopes = metadata.resource, metadata.scopes_supported
            issuer_url = issuer_url or check_endpoint_url(metadata.authorization_servers[0], entry)
        server = await _fetch_server_metadata(issuer_url, entry)
    server.revocation_endpoint = settings.get("revocation_url", server.revocation_endpoint)
    return Discovery(server, settings.get("scopes", scopes), resource)


async def _fetch_resource_metadata(entry: OAuthEntry) -> _ResourceMetadata:
    url = URL(entry["resource"]).with_query(None)
    challenge = await _fetch_challenge(entry) if entry["protocol"] == "mcp" else {}
    well_known = f"{url.origin()}/.well-known/oauth-protected-resource"
    candidates = (
        [check_endpoint_url(challenge["resource_metadata"], entry)]
        if "resource_metadata" in challenge
        else [well_known + url.raw_path.rstrip("/"), well_known]
    )
    metadata = await _fetch_first_document(candidates, _ResourceMetadata, entry)
    if not metadata.authorization_servers:
        raise OAuthError("the upstream's metadata names no authorization server")
    # Otherwise this upstream could get tokens that are meant for another.
    if not f"{url}/".startswith(metadata.resource.rstrip("/") + "/") or not _URL.fullmatch(metadata.resource):
        raise OAuthError(f"the upstream's metadata is for another resource, {metadata.resource!a:.200}")
    if "scope" in challenge:
        metadata.scopes_supported = challenge["scope"].split()
    return metadata


async def _fetch_challenge(entry: OAuthEntry) -> dict[str, str]:
    """Return the parameters of the `WWW-Authenticate` header that a request with no token gets."""
    headers = {"Accept": "application/json, text/event-stream"}
    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
    async with send_request(
        "POST", entry["resource"], entry.get("ca_certificates"), headers, json=ping
    ) as response:
        text = ", ".join(response.headers.getall("WWW-Authenticate", ()))
    return {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_PARAMETER.findall(text)}


async def _fetch_server_metadata(issuer_url: str, entry: OAuthEntry) -> ServerMetadata:
    origin, path = URL(issuer_url).origin(), URL(issuer_url).raw_path.rstrip("/")
    candidates = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    server = await _fetch_first_document(candidates, ServerMetadata, entry)
    if (server.issuer or "").rstrip("/") != issuer_url.rstrip("/"):
        raise OAuthError(f"the metadata of {issuer_url!a:.200} has the issuer {server.issuer!a:.200}")
    if "S256" not in server.code_challenge_methods_supported:
        raise OAuthError(f"{issuer_url!a:.200} does not declare support for PKCE with S256")
    for endpoint in (server.authorization_endpoint, server.token_endpoint, server.revocation_endpoint):
        if endpoint is not None:
            check_endpoint_url(endpoint, entry)
    return server


async def _fetch_first_document[T](urls: Iterable[str], document_type: type[T], entry: OAuthEntry) -> T:
    problem = ""
    for url in dict.fromkeys(urls):
        async with send_request("GET", url, entry.get("ca_certificates"), {}) as response:
            problem = f"{get_host(url)} answered HTTP {response.status}"
            if response.status == 200:
                try:
                    return msgspec.json.decode(await read_body(response), type=document_type)
                except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                    problem = f"{get_host(url)} answered with a document that is not valid"
    raise OAuthError(f"there is no OAuth metadata ({problem}): set authorization_url and token_url")


def check_endpoint_url(url: str, entry: OAuthEntry) -> str:
    """A remote upstream may not direct the stage to the stage's own machine."""
    configured_urls = entry["resource"], entry["settings"].get("issuer_url", "")
    try:
        is_valid = bool(_URL.fullmatch(url) and is_secure_url(url) and URL(url).host) and (
            not is_loopback_url(url) or any(map(is_loopback_url, configured_urls))
        )
    except ValueError:
        is_valid = False
    if not is_valid:
        raise OAuthError(f"the metadata names {url!a:.200}, which is not a remote https address")
    return url
