"""A real kube-apiserver and etcd on loopback, with RBAC and Pod Security admission. No controller runs."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.health_port import find_free_port
from tests.kubernetes.chart import NAMESPACE
from tests.programs import find_or_install
from tests.project import Project, wait_until_sync

_GROUPS = {"statefulsets": "apis/apps/v1", "deployments": "apis/apps/v1", "jobs": "apis/batch/v1"}


class ApiServer:
    def __init__(self, url, certificate_path, token):
        self.url, self._certificate_path = url, certificate_path
        self.client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate_path),
            trust_env=False,
            timeout=60,
        )
        self.kubeconfig = self.write_kubeconfig(certificate_path.with_name("kubeconfig"), token)

    def send_request(self, method, resource, body=None, **options):
        """`resource` is a path within the namespace, such as `secrets/NAME`."""
        group = _GROUPS.get(resource.partition("/")[0], "api/v1")
        return self.client.request(
            method, f"/{group}/namespaces/{NAMESPACE}/{resource}", json=body, **options
        )

    def get_object(self, resource):
        return self.send_request("GET", resource).raise_for_status().json()

    def create_secret(self, name, **data):
        self.send_request(
            "POST", "secrets", {"metadata": {"name": name}, "stringData": data}
        ).raise_for_status()

    def create_token(self, service_account):
        response = self.send_request("POST", f"serviceaccounts/{service_account}/token", {"spec": {}})
        return response.raise_for_status().json()["status"]["token"]

    def write_kubeconfig(self, path, token):
        cluster = {"server": self.url, "certificate-authority": str(self._certificate_path)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}
            ],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(json.dumps(kubeconfig))
        return path


@contextmanager
def run_api_server(directory):
    """Yield a server with a namespace that enforces the `restricted` Pod Security level."""
    project, token, port = Project(directory), secrets.token_hex(16), find_free_port()
    etcd_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    signing_key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    project.write_file("signing.key", signing_key.decode())
    project.write_file("tokens.csv", f"{token},admin,admin,system:masters\n")
    project.env = {}
    options_by_program = {
        "etcd": f"""--data-dir=etcd --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url}
            --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url}
            --initial-cluster=default={peer_url}""",
        "kube-apiserver": f"""--etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certificates
            --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=signing.key --service-account-signing-key-file=signing.key
            --service-account-issuer=https://127.0.0.1:{port}""",
    }
    with ExitStack() as exit_stack:
        for name, options in options_by_program.items():
            command = project.start_command(*options.split(), program=[find_or_install(name)])
            exit_stack.callback(command.process.wait)
            exit_stack.callback(command.process.kill)

        def connect_if_ready():
            assert command.process.poll() is None, command.output
            with suppress(OSError, httpx.TransportError):
                server = ApiServer(
                    f"https://127.0.0.1:{port}", directory / "certificates/apiserver.crt", token
                )
                exit_stack.enter_context(server.client)
                return server.client.get("/readyz").is_success and server
            return None

        server = wait_until_sync(connect_if_ready)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        server.client.post("/api/v1/namespaces", json=namespace).raise_for_status()
        yield server
