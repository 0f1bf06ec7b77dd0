"""What `gateline up` passes to the processes that run a toolset's code."""

import json
import os
import subprocess

from gateline.embedded.deployment import EmbeddedDeployment
from gateline.runtime.catalogs import _read_catalog_in_subprocess

SETTINGS = """
[kafka]
bootstrap = "127.0.0.1:1"
security_protocol = "SASL_PLAINTEXT"
username = "admin"
password_env = "BROKER_PASSWORD"

[opa]
url = "http://127.0.0.1:1"
token_env = "POLICY_TOKEN"

[tools]
shop = "tools:registry"
crm.mcp = { url = "http://127.0.0.1:1/mcp", token_env = "CRM_TOKEN", headers.X-Key.env = "CRM_KEY" }
git.mcp = { command = ["server"], pass_env = ["PATH", "GIT_LOGIN"] }
"""
TOOLS = """
import json, os, pathlib
from gateline import ToolRegistry
pathlib.Path("environment.json").write_text(json.dumps(dict(os.environ)))
registry = ToolRegistry()
"""
SECRET_NAMES = (
    *("BROKER_PASSWORD", "POLICY_TOKEN", "CRM_TOKEN", "CRM_KEY", "GIT_LOGIN"),
    *("GATELINE_CREDENTIAL", "GATELINE_GRANT", "GATELINE_MCP_TOKEN", "GATELINE_ANCHOR_TOKEN"),
)


def find_secret_names(value):
    return {name for name in SECRET_NAMES if f"secret-{name}" in repr(value)}


async def test_a_toolsets_processes_get_no_secret_of_another_holder(tmp_path, monkeypatch):
    (tmp_path / "gateline.toml").write_text(SETTINGS)
    (tmp_path / "tools.py").write_text(TOOLS)
    for name in SECRET_NAMES:
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("SHOP_DATABASE", "orders")
    async with EmbeddedDeployment(tmp_path / "gateline.toml") as deployment:
        await _read_catalog_in_subprocess("shop", deployment.config, False)
        spawned, popen = [], subprocess.Popen

        def record_spawn(command, *, env, **options):
            spawned.append((command, env))
            return popen(["sleep", "60"], **options)

        monkeypatch.setattr(subprocess, "Popen", record_spawn)
        for name in ("executor.shop", "executor.crm", "executor.git"):
            deployment._spawn_worker(name, name)
    import_environment = json.loads((tmp_path / "environment.json").read_text())
    expected = [set(), set(), {"CRM_TOKEN", "CRM_KEY"}, {"GIT_LOGIN"}]
    assert list(map(find_secret_names, [import_environment, *spawned])) == expected
    assert import_environment["SHOP_DATABASE"] == spawned[0][1]["SHOP_DATABASE"] == "orders"
    assert spawned[0][1]["PATH"] == os.environ["PATH"]
