"""Runs oidc-provider-mock, with the two things added that it lacks: JWT access tokens and PKCE."""

import threading
import time
from contextlib import contextmanager
from operator import attrgetter
from urllib.parse import parse_qs, urlsplit

import flask
import oidc_provider_mock
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.jwk import KeySet
from werkzeug.serving import make_server

# The provider still reads these properties, which Authlib 1.10 has removed.
for name in ("redirect_uri", "data"):
    setattr(FlaskOAuth2Request, name, property(attrgetter(f"payload.{name}")))


def generate_access_token(client, grant_type, user, scope, **_):
    claims = user.claims | {
        "iss": flask.request.host_url.rstrip("/"),
        "aud": flask.request.form.get("resource", "userinfo"),
        "sub": user.sub,
        "client_id": client.id,
        "scope": scope,
        "exp": int(time.time()) + 600,
    }
    return jwt.encode(
        {"alg": "RS256", "typ": "at+jwt"}, claims, KeySet([flask.g.oidc_provider_mock_storage.jwk])
    )


@contextmanager
def run_mock_provider(groups_by_subject):
    """Yields the issuer's URL."""
    app, challenges_by_code = flask.Flask("oidc_provider_mock"), {}
    app.config["OAUTH2_ACCESS_TOKEN_GENERATOR"] = generate_access_token
    users = [
        oidc_provider_mock.User(sub=subject, claims={"email": f"{subject}@acme.example", "groups": groups})
        for subject, groups in groups_by_subject.items()
    ]
    oidc_provider_mock.init_app(app, user_claims=users)

    @app.before_request
    def check_code_verifier():
        if code := flask.request.form.get("code"):
            challenge = create_s256_code_challenge(flask.request.form["code_verifier"])
            if challenges_by_code.get(code) != challenge:
                return {"error": "invalid_grant"}, 400
        return None

    @app.after_request
    def extend_response(response):
        for code in parse_qs(urlsplit(response.location or "").query).get("code", ()):
            challenges_by_code[code] = flask.request.args["code_challenge"]
        if flask.request.path.endswith("openid-configuration"):
            response.data = flask.json.dumps(response.json | {"code_challenge_methods_supported": ["S256"]})
        response.headers["Content-Security-Policy"] = "default-src 'self'"  # Its pages link to a CDN.
        return response

    server = make_server("127.0.0.1", 0, app, threaded=True)
    (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
