"""The printed ACLs, and what commands say when they cannot change a login."""

from dataclasses import replace

import pytest

from gateline import Operator, ToolRegistry
from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.client.operator.external_logins import describe_unused_mappings, list_principals
from gateline.config import parse_config
from gateline.core.control import Control
from gateline.core.errors import ConfigError
from gateline.core.principals import format_holder_principal
from gateline.core.settings import KafkaSettings
from gateline.runtime.acls import AclReport, build_acl_report
from gateline.testing import Sandbox

EXTERNAL = KafkaSettings("memory", "PLAINTEXT", prefix="prod.", logins="external")
SETTINGS = {
    "profiles": {"support": {"capabilities": ["orders:read"]}},
    "identity": {
        "issuer_url": "https://login.example",
        "console_client_id": "gateline",
        "access": [{"group": "finance", "tenant": "acme", "approver": True}],
    },
}


class ExternalSandbox(Sandbox):
    def create_operator(self):
        return Operator.load_or_create(self.data_directory, EXTERNAL, log=self.log, admin=self.log)


@pytest.fixture
async def sandbox():
    async with ExternalSandbox(ToolRegistry([]), settings=SETTINGS) as sandbox:
        yield sandbox


def build_report(tmp_path, **kafka_keys):
    kafka = {"bootstrap": "broker:1", "logins": "external", "prefix": "prod.", **kafka_keys}
    config = parse_config({"kafka": kafka, "tenants": {"acme": {}}}, tmp_path)
    principals = list_principals(config, config.kafka, Control())
    return AclReport(config.kafka, principals, describe_unused_mappings(config, principals), True)


async def test_the_listed_permissions_are_those_that_gateline_would_grant_itself(sandbox):
    def list_permissions(control):
        principals = list_principals(sandbox.config, EXTERNAL, control)
        return {p.name: (p.permissions, p.quota) for p in principals if p.name != "operator"}

    def list_granted_permissions(control):
        return {
            format_holder_principal(entry["role"], entry["tenant"], entry["name"]): (p.permissions, p.quota)
            for credential_id, entry in control.credentials.items()
            if (p := access.build_principal(ControlChange(control, 0), credential_id))
        }

    operator = sandbox.operator
    assert list_permissions(Control()) == list_granted_permissions(await operator.read_control())
    await operator.create_tenant("initech", approvers=["ivan"], quota=4096)
    await operator.issue_credential("issuer", prefix="shop-", profiles=["support"])
    control = await operator.read_control()
    assert list_permissions(control) == list_granted_permissions(control)


async def test_each_change_of_credentials_names_what_remains_to_be_done_at_the_provider(sandbox):
    operator = sandbox.operator

    async def collect_warnings(change):
        operator.login_warnings.clear()
        await change
        return "\n".join(operator.login_warnings)

    assert operator.login_warnings == []
    added = await collect_warnings(operator.add_approver("acme", "carol"))
    assert added.endswith("`gateline apply --print-acls` for: prod.approver.acme.carol")
    removed = await collect_warnings(operator.remove_approver("acme", "carol"))
    assert removed.endswith("Delete the login and the ACLs of: prod.approver.acme.carol")
    keys = await operator.list_keys()
    assert await collect_warnings(operator.issue_credential("harness", "acme")) == ""
    old_id = next(key.id for key in keys if (key.kind, key.tenant) == ("harness", "acme"))
    assert (await collect_warnings(operator.retire_credential(old_id))).endswith("secret: prod.harness.acme")
    assert "tenant acme to 2048 bytes" in await collect_warnings(operator.update_tenant("acme", quota=2048))

    stage_id = next(key.id for key in keys if key.name == "budget")
    for change in (operator.retire_credential(stage_id), operator.issue_credential("stage", name="budget")):
        with pytest.raises(ConfigError, match=r"Change or delete the Kafka login of prod\.stage\.budget"):
            await change


def test_a_mapped_principal_is_printed_under_the_providers_name(tmp_path):
    report = build_report(tmp_path, principals={"harness.acme": "CN=bot,O=A B", "stage.budgett": "sa-1"})
    assert (
        "--add --allow-principal 'User:CN=bot,O=A B' --operation Write --transactional-id prod.runs.acme."
        " --resource-pattern-type prefixed"
    ) in report.format_text().splitlines()
    assert report.warnings[0].endswith('did you mean "stage.budget"?')


def test_two_principals_cannot_share_a_name(tmp_path):
    with pytest.raises(ConfigError, match=r"'operator' and 'harness\.acme' are both 'sa-1'"):
        build_report(tmp_path, principals={"operator": "sa-1", "harness.acme": "sa-1"})


def test_without_a_prefix_no_acl_covers_another_applications_resources(tmp_path):
    assert " '*' " not in build_report(tmp_path, prefix="").format_text()


def test_msk_iam_gets_a_policy_with_the_actions_that_kafka_implies(tmp_path):
    cluster_arn = "arn:aws:kafka:eu-west-1:111122223333:cluster/main/0a1b-1"
    report = build_report(tmp_path, sasl_mechanism="AWS_MSK_IAM", msk_cluster_arn=cluster_arn)
    (harness,) = (row for row in report.to_json()["principals"] if row["name"] == "harness.acme")
    actions = {
        resource.removeprefix("arn:aws:kafka:eu-west-1:111122223333:"): [
            action.removeprefix("kafka-cluster:") for action in statement["Action"]
        ]
        for statement in harness["iam_policy"]["Statement"]
        for resource in statement["Resource"]
    }
    assert actions["cluster/main/0a1b-1"] == ["Connect", "WriteDataIdempotently"]
    assert actions["topic/main/0a1b-1/prod.proposals"] == ["DescribeTopic", "WriteData"]
    assert actions["transactional-id/main/0a1b-1/prod.runs.acme.*"][0] == "AlterTransactionalId"


async def test_printing_acls_creates_no_file_and_no_topic(kafka, tmp_path):
    config = parse_config({"tenants": {"acme": {}}}, tmp_path)
    with pytest.raises(ConfigError, match='needs logins = "external"'):
        await build_acl_report(config)
    report = await build_acl_report(
        replace(config, kafka=replace(kafka, prefix="unused.", logins="external"))
    )
    assert not report.is_complete and "not set up on this cluster" in report.warnings[0]
    assert "User:unused.harness.acme" in report.format_text() and not list(tmp_path.iterdir())
