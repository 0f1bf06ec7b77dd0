"""The keys of `[tools.NAME.mcp.oauth]` and `[tools.NAME.openapi.oauth]`."""

from typing import Annotated, Required, TypedDict

from gateline.core.setting_keys import Key

_URL_PATTERN = r"^https?://[^\s/@?#]+(/[^\s#]*)?$"

type _Endpoint = Annotated[str, Key("an https address with no login in it", pattern=_URL_PATTERN)]


class OAuthSettings(TypedDict, total=False):
    client_id: Required[Annotated[str, Key("an OAuth client's id", "gateline", minLength=1)]]
    client_secret_env: Annotated[
        str, Key("the name of an environment variable", "GITHUB_SECRET", pattern="^[A-Za-z_][A-Za-z0-9_]*$")
    ]
    scopes: Annotated[
        list[Annotated[str, Key("an OAuth scope", "repo", pattern=r"^[!#-\[\]-~]+$")]],
        Key("a list of OAuth scopes", ["repo"]),
    ]
    issuer_url: Annotated[_Endpoint, Key(example="https://login.shop.example")]
    authorization_url: Annotated[_Endpoint, Key(example="https://shop.example/oauth/authorize")]
    token_url: Annotated[_Endpoint, Key(example="https://shop.example/oauth/token")]
    revocation_url: Annotated[_Endpoint, Key(example="https://shop.example/oauth/revoke")]
