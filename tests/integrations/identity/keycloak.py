"""Installs and runs Keycloak, with one realm that is set up as docs/guides/identity.md says."""

import asyncio
import hashlib
import os
import secrets
import shutil
import socket
import subprocess
import tarfile
from contextlib import asynccontextmanager, suppress

import httpx2

from gateline import programs
from tests.integrations.identity.support import AUDIENCE

VERSION = "26.7.3"
ARCHIVE_SHA256 = "77657f30b7e90d70f727712ce1c967f430fd6a5e9f458d32d8c6df0635345f47"
REALM, CLIENT_SECRET, PASSWORD = "company", secrets.token_hex(), secrets.token_hex()
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy"


def build_environment():
    java_home = programs.ensure_java().resolve().parent.parent
    return os.environ | {"JAVA_HOME": str(java_home), "JAVA_OPTS": "-Xmx768m -XX:TieredStopAtLevel=1"}


def install_keycloak():
    """Return the directory of a distribution that has been built for `start --optimized`."""

    def populate_directory(directory):
        maven = shutil.which("mvn") or programs._ensure_conda_package("Maven", "maven 3.9.*") / "bin/mvn"
        artifact = f"-Dartifact=org.keycloak:keycloak-quarkus-dist:{VERSION}:tar.gz"
        command = [str(maven), "--batch-mode", _COPY_GOAL, artifact, f"-DoutputDirectory={directory}"]
        programs._run_with_progress(f"Keycloak {VERSION} with Maven", command, build_environment(), directory)
        (archive_path,) = directory.glob("*.tar.gz")
        assert hashlib.sha256(archive_path.read_bytes()).hexdigest() == ARCHIVE_SHA256
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory, filter="data")
        archive_path.unlink()
        command = [directory / f"keycloak-{VERSION}/bin/kc.sh", "build", "--db=dev-file"]
        subprocess.run(command, env=build_environment(), check=True)

    return programs._ensure_cached(f"keycloak-{VERSION}", populate_directory) / f"keycloak-{VERSION}"


def build_realm(groups_by_user):
    def build_mapper(kind, config):
        return {
            "name": kind,
            "protocol": "openid-connect",
            "protocolMapper": f"oidc-{kind}-mapper",
            "config": config,
        }

    both_tokens = {"access.token.claim": "true", "id.token.claim": "true"}
    mappers = [
        build_mapper("audience", {"included.custom.audience": AUDIENCE, "access.token.claim": "true"}),
        build_mapper("group-membership", {"claim.name": "groups", "full.path": "false"} | both_tokens),
    ]
    console = {
        "clientId": "console",
        "secret": CLIENT_SECRET,
        "redirectUris": ["http://127.0.0.1/console/oidc/callback"],
    }
    editor = {"clientId": "editor", "publicClient": True, "directAccessGrantsEnabled": True}
    return {
        "realm": REALM,
        "enabled": True,
        "attributes": {"CreateDefaultClientScopes": "true"},
        "groups": [{"name": name} for name in set().union(*groups_by_user.values())],
        "clientScopes": [{"name": "gateline", "protocol": "openid-connect", "protocolMappers": mappers}],
        "clients": [
            client | {"defaultClientScopes": ["basic", "profile", "email", "gateline"]}
            for client in (console, editor)
        ],
        "defaultOptionalClientScopes": ["gateline"],
        "users": [
            {
                "id": name,
                "username": name,
                "enabled": True,
                "email": f"{name}@acme.example",
                "firstName": name,
                "lastName": name,
                "groups": groups,
                "realmRoles": [
                    f"default-roles-{REALM}"
                ],  # With `offline_access`, which the MCP client requests.
                "credentials": [{"type": "password", "value": PASSWORD}],
            }
            for name, groups in groups_by_user.items()
        ],
    }


@asynccontextmanager
async def run_keycloak(directory, groups_by_user):
    """Yields the realm's issuer URL, and a client of its administration API."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, log_path = f"http://127.0.0.1:{port}", directory / "keycloak.log"
    with log_path.open("w") as log_file:
        process = await asyncio.create_subprocess_exec(
            await asyncio.to_thread(install_keycloak) / "bin/kc.sh",
            *("start", "--optimized", "--cache=local", "--http-enabled=true", "--http-host=127.0.0.1"),
            *(
                f"--http-port={port}",
                f"--hostname={url}",
                f"--db-url=jdbc:h2:file:{directory}/database;NON_KEYWORDS=VALUE",
            ),
            env=build_environment()
            | {"KC_BOOTSTRAP_ADMIN_USERNAME": "admin", "KC_BOOTSTRAP_ADMIN_PASSWORD": PASSWORD},
            stdout=log_file,
            stderr=log_file,
        )

    async def add_admin_token(request):
        form = {"grant_type": "password", "client_id": "admin-cli", "username": "admin", "password": PASSWORD}
        async with httpx2.AsyncClient(timeout=60) as http:
            response = await http.post(f"{url}/realms/master/protocol/openid-connect/token", data=form)
        request.headers["Authorization"] = f"Bearer {response.raise_for_status().json()['access_token']}"

    try:
        async with httpx2.AsyncClient(
            base_url=f"{url}/admin/realms/{REALM}", event_hooks={"request": [add_admin_token]}, timeout=120
        ) as admin:
            while True:
                assert process.returncode is None, log_path.read_text()
                with suppress(httpx2.HTTPError):
                    await admin.get("")
                    break
                await asyncio.sleep(1)
            (await admin.post(f"{url}/admin/realms", json=build_realm(groups_by_user))).raise_for_status()
            # By default, this policy refuses every dynamic client registration.
            for policy in (await admin.get("components", params={"name": "Trusted Hosts"})).json():
                policy["config"]["trusted-hosts"] = ["127.0.0.1"]
                (await admin.put(f"components/{policy['id']}", json=policy)).raise_for_status()
            yield f"{url}/realms/{REALM}", admin
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
