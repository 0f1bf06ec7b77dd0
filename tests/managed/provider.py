"""A cluster as a managed provider runs it: Apache's defaults, an authorizer, and logins of its own."""

import argparse
import base64
import json
import shlex
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, unquote_plus

from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from gateline.core.settings import KafkaSettings
from gateline.embedded import broker
from gateline.embedded.data_directory import _find_free_port
from gateline.stream.kafka.admin import _build_client_options
from gateline.stream.kafka.brokers import connect_to_all_brokers
from tests.deployment import wait_until
from tests.managed.certificate_authority import CertificateAuthority

_LISTENERS = {"PASSWORD": "SASL_PLAINTEXT", "TOKEN": "SASL_SSL", "CERTIFICATE": "SSL"}
_STRUCTURAL_KEYS = (
    *("process.roles", "log.dirs", "node.id", "controller.", "listener", "inter.broker.", "sasl."),
    *("authorizer.", "super.users"),
)
"""The embedded broker's settings without which there is no cluster. All others get Apache's defaults."""
_SINGLE_NODE_KEYS = ("offsets.topic.", "transaction.state.log.")


def derive_password(username):
    return f"secret-of-{username}"


@dataclass
class ManagedCluster:
    administrator: KafkaSettings
    """Only the provider has this login."""
    bootstrap_by_listener: dict[str, str]
    authority: CertificateAuthority
    node_count: int

    async def add_acls(self, printed_text):
        """Do what `kafka-acls.sh` does with each line of `printed_text`."""
        bindings = [binding for line in printed_text.splitlines() for binding in _parse_acl_arguments(line)]
        client = AdminClient(_build_client_options(self.administrator))
        for future in client.create_acls(bindings).values():
            future.result()

        async def is_replicated():
            async with connect_to_all_brokers(self.administrator) as connections:
                acl_sets = [await connection.describe_acls() for connection in connections]
            expected = {(b.principal, b.name, b.operation.value) for b in bindings}
            return all(expected <= {(a.principal, a.name, a.operation) for a in acls} for acls in acl_sets)

        await wait_until(is_replicated)


def _parse_acl_arguments(line):
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--add", action="store_true", required=True)
    parser.add_argument("--operation", action="append", required=True)
    for option in (
        "--allow-principal",
        "--resource-pattern-type",
        "--topic",
        "--group",
        "--transactional-id",
    ):
        parser.add_argument(option)
    arguments = vars(parser.parse_args(shlex.split(line)))
    (resource,) = (name for name in ("topic", "group", "transactional_id") if arguments[name])
    operations = {name.replace("_", ""): value for name, value in AclOperation.__members__.items()}
    return [
        AclBinding(
            ResourceType[resource.upper()],
            arguments[resource],
            ResourcePatternType[arguments["resource_pattern_type"].upper()],
            arguments["allow_principal"],
            "*",
            operations[operation.upper()],
            AclPermissionType.ALLOW,
        )
        for operation in arguments["operation"]
    ]


@asynccontextmanager
async def run_managed_cluster(directory: Path, node_count, usernames):
    """`usernames` can log in with PLAIN. Any unsigned JWT, and any certificate of the authority, can too."""
    authority, ports = CertificateAuthority(directory / "ca.pem"), []
    for _ in range(node_count * len(_LISTENERS)):
        ports.append(_find_free_port(ports))
    addresses = {listener: [f"127.0.0.1:{ports.pop()}" for _ in range(node_count)] for listener in _LISTENERS}
    keystore = authority.issue_certificate(directory / "broker.pem", "CN=broker", address="127.0.0.1")
    users = " ".join(f'user_{name}="{derive_password(name)}"' for name in usernames)
    build_embedded_properties = broker.KafkaNode._build_properties

    def build_properties(node):
        kept_keys = _STRUCTURAL_KEYS + (_SINGLE_NODE_KEYS if node_count == 1 else ())
        properties = {k: v for k, v in build_embedded_properties(node).items() if k.startswith(kept_keys)}
        for listener, protocol in _LISTENERS.items():
            properties["listeners"] += f",{listener}://{addresses[listener][node._node_id]}"
            properties["listener.security.protocol.map"] += f",{listener}:{protocol}"
        return properties | {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": authority.file,
            "listener.name.certificate.ssl.client.auth": "required",
            "listener.name.password.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.password.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
            ),
            "listener.name.token.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.token.oauthbearer.sasl.jaas.config": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
                ' unsecuredLoginStringClaim_sub="broker";'
            ),
        }

    cluster = broker.EmbeddedCluster(directory / "kafka", node_count)
    with patch.object(broker.KafkaNode, "_build_properties", build_properties):
        administrator = await cluster.start_server()
    try:
        bootstraps = {listener: ",".join(items) for listener, items in addresses.items()}
        yield ManagedCluster(administrator, bootstraps, authority, node_count)
    finally:
        await cluster.stop_server()


def create_unsigned_token(subject, lifetime):
    parts = [{"alg": "none"}, {"sub": subject, "iat": time.time() - 1, "exp": time.time() + lifetime}]
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


@contextmanager
def run_token_endpoint(lifetime):
    """An OAuth token endpoint. `requests` has each client id and form, and `status` makes it fail."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            encoded = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
            client_id, secret = map(unquote_plus, encoded.split(":"))
            server.requests.append((client_id, form))
            self.send_response(server.status if secret == derive_password(client_id) else 401)
            self.end_headers()
            token = create_unsigned_token(client_id, lifetime)
            self.wfile.write(json.dumps({"access_token": token, "expires_in": lifetime}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.status = f"http://127.0.0.1:{server.server_port}/token", [], 200
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
