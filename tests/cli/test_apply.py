import json

import pytest

from tests.project import Project
from tests.tools.openapi.support import build_description, build_operation


@pytest.mark.long
def test_up_and_apply_skip_an_unavailable_server_and_require_a_flag_to_discard_keys(tmp_path, kafka, opa):
    project = Project.create_from_template(tmp_path, kafka, opa)
    project.add_table("tools.crm.mcp", command=["false"])
    with project.start_deployment() as up:
        assert "toolset crm is unavailable" in up.output
        grant = project.run_command("grant", "issue", "--agent", "bot", "--profile", "support").stdout.strip()
        project.run_command("call", "add_note", '{"order_id": "A1", "text": "hello"}', "--grant", grant)

    source = (tmp_path / "tools.py").read_text()
    project.write_file("tools.py", source.replace('["order_id", "text"]', '["order_id"]'))
    for command in ("up", "apply"):
        refused = project.run_command(command, check=False)
        assert refused.returncode
        assert "tool add_note: its idempotency_key changes" in refused.stderr
        assert "--accept-data-loss" in refused.stderr

    confirmed = project.run_command("apply", "--accept-data-loss", "--json", check=False)
    report = json.loads(confirmed.stdout)
    assert (confirmed.returncode, list(report["unavailable"])) == (1, ["crm"])
    assert report["changes"] == ['tool add_note: idempotency_key: ["order_id", "text"] -> ["order_id"]']


@pytest.mark.long
def test_up_names_an_unset_token_and_apply_asks_for_a_restart_only_if_one_is_needed(tmp_path, kafka, opa):
    project = Project.create_from_template(tmp_path, kafka, opa)
    description = build_description({"/items": {"get": build_operation(name="list_items")}})
    project.write_file("store.json", json.dumps(description))
    project.add_table(
        "tools.store.openapi", spec="store.json", base_url="http://127.0.0.1:1", token_env="STORE_TOKEN"
    )
    project.run_command("tools", "import")
    with project.start_deployment() as up:
        assert "toolset store refuses calls: the variable STORE_TOKEN, which token_env names" in up.output

    project.add_table("tools.store.openapi.tools.list_items", capability="store:read")
    output = project.run_command("apply").stdout
    assert "tool list_items: capability" in output and "restart" not in output

    project.write_file("tools.py", (tmp_path / "tools.py").read_text().replace("orders:read", "orders:get"))
    project.add_table("tools.copy.openapi", spec="store.json", base_url="http://127.0.0.1:1", prefix="copy_")
    project.run_command("tools", "import")
    assert "restart the executors of shop, copy" in project.run_command("apply").stdout
