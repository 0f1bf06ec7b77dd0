"""Every credential tries every operation on every topic, group and transactional id, on a real broker.

The expectations are written out here, and share no code with the derivation of the access rules.
"""

from contextlib import asynccontextmanager
from fnmatch import fnmatchcase

import pytest
from aiokafka.conn import create_conn
from aiokafka.protocol import admin
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import EndTxnRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from gateline.client.credentials import Credential
from gateline.core.catalog import Catalog
from tests.wire.bank import registry

RESULT_TOPICS = "journal results.* payloads.*"
SETTLEMENT_TOPICS = "to.budget to.idempotency to.approval"
STAGES = {
    # name: (input, further reads, writes)
    "grant": ("proposals", "secrets.grant revocations intake", "to.tenant proposals"),
    "tenant": ("to.tenant", "", "to.capability"),
    "capability": ("to.capability", "", "to.schema"),
    "schema": ("to.schema", "secrets.schema", "to.budget"),
    "budget": ("to.budget", "", f"to.idempotency to.approval reservations {RESULT_TOPICS}"),
    "idempotency": ("to.idempotency", "", f"to.policy to.resource to.budget to.approval {RESULT_TOPICS}"),
    "policy": ("to.policy", "", f"execute.* to.settlement to.oauth {SETTLEMENT_TOPICS} {RESULT_TOPICS}"),
    "settlement": ("to.settlement", "outcomes.*", f"execute.* to.oauth {SETTLEMENT_TOPICS} {RESULT_TOPICS}"),
    "resource": (
        "to.resource",
        "resources.*",
        f"execute.* to.oauth to.budget to.idempotency {RESULT_TOPICS}",
    ),
    "verdict": ("verdicts", "intake", "to.approval receipts verdicts"),
    "approval": (
        "to.approval",
        "revocations",
        f"to.budget to.idempotency receipts approvals.* {RESULT_TOPICS}",
    ),
    "issuer": (
        "grant-requests",
        "secrets.issuer secrets.schema revocations intake",
        "to.idempotency to.approval to.oauth journal payloads.* revocations grant-responses grant-requests",
    ),
    "oauth": (
        "to.oauth",
        "secrets.oauth token-requests.*",
        f"access-tokens grant-responses {SETTLEMENT_TOPICS} {RESULT_TOPICS}",
    ),
    "audit": ("journal", "secrets.audit", "audit.*"),
    "oncall": (
        "oncall-requests",
        "secrets.oncall state.* outcomes.* resources.* token-requests.* dead-letters revocations intake "
        "journal index.* audit.* payloads.*",
        "oncall-requests oncall-responses control control.* journal to.approval to.oauth payloads.*",
    ),
    "erasure": (
        "to.erasure",
        "oncall-requests "
        "secrets.schema proposals verdicts grant-requests to.* execute.* outcomes.* resources.* state.* "
        f"token-requests.* index.* audit.* approvals.* runs.* memory.* {RESULT_TOPICS}",
        f"to.erasure to.idempotency erasures runs.* memory.* {RESULT_TOPICS}",
    ),
}
STATELESS_GATES = ("grant", "tenant", "capability", "schema")
TOOLSETS = {
    # name: (further reads, further writes)
    "desk": ("", ""),
    "desk2": ("", ""),
    "desk-2": ("", ""),
    # `notes` is the built-in memory toolset, and `memory` is a user's toolset with that name.
    "memory": ("", ""),
    "notes": ("directory memory.*", "memory.*"),
}
STAGE_INSTANCES = [*STAGES, *(f"executor.{toolset}" for toolset in TOOLSETS)]
# One name is a prefix of the other, to detect an overly broad prefix ACL. So are the toolset names.
TENANTS = ["acme", "acme-eu"]
ROLES = {
    "harness": ("results.{t} runs.{t} memory.{t}", "proposals runs.{t} memory.{t}"),
    "approver": ("receipts approvals.{t} views.{t} health", "verdicts"),
    "auditor": ("audit.{t} payloads.{t} views.{t} health", ""),
}
GROUPS = [*STAGE_INSTANCES, "views", *(f"{role}.{tenant}.x" for role in ROLES for tenant in TENANTS), "other"]
TRANSACTIONAL_IDS = [
    *(f"stage.v5.{s}.0" for s in STAGE_INSTANCES),
    "stage.policy.0",  # The id of formats 1 and 2.
    *(f"runs.{t}.x" for t in TENANTS),
    "operator",
    "operator.x",
]

ONCALL_STAGE_PERMISSIONS = {
    "see": "*",
    "monitor": " ".join([*STAGE_INSTANCES, "views"]),
    "transact": "stage.v5.oncall.0 operator operator.x",
}

TOPIC_DENIED, GROUP_DENIED, CLUSTER_DENIED, TRANSACTION_DENIED = 29, 30, 31, 53


def iterate_expected_permissions():
    for name, (input_topic, reads, writes) in STAGES.items():
        yield (
            ("stage", None, name),
            {
                "read": f"{input_topic} control state.{name} {reads}",
                "write": f"{writes} state.{name} dead-letters intake",
                "trim": {
                    "audit": "",
                    "resource": "to.resource resources.*",
                    "oauth": "to.oauth token-requests.*",
                    "settlement": "to.settlement outcomes.* execute.*",
                }.get(name, input_topic),
                "join": name,
                "transact": "" if name in STATELESS_GATES else f"stage.v5.{name}.0",
            }
            | (ONCALL_STAGE_PERMISSIONS if name == "oncall" else {}),
        )
    for toolset, (reads, writes) in TOOLSETS.items():
        yield (
            ("stage", None, f"executor.{toolset}"),
            {
                "read": f"execute.{toolset} control.{toolset} revocations intake state.executor.{toolset} "
                f"access-tokens {reads}",
                "write": f"outcomes.{toolset} resources.{toolset} state.executor.{toolset} "
                f"token-requests.{toolset} {writes}",
                "join": f"executor.{toolset}",
                "transact": f"stage.v5.executor.{toolset}.0",
            },
        )
    yield (
        ("stage", None, "views"),
        {
            "read": "journal reservations state.views*",
            "write": "health views.* state.views*",
            "see": " ".join(["execute.*", *(input_topic for input_topic, _, _ in STAGES.values())]),
            "monitor": " ".join(STAGE_INSTANCES),
            "join": "views",
        },
    )
    yield (
        ("stage", None, "indexer"),
        {"read": "control index.* audit.* results.* payloads.* approvals.* runs.*", "write": "index.*"},
    )
    yield (
        ("oncall", None, "dana"),
        {"read": "oncall-responses", "write": "oncall-requests", "monitor": " ".join(STAGES)},
    )
    yield ("issuer", "acme", "issuer"), {"read": "directory grant-responses", "write": "grant-requests"}
    yield (
        ("harness", "acme-*", "harness"),
        {
            "read": "directory index.acme-eu " + ROLES["harness"][0].format(t="acme-eu"),
            "write": ROLES["harness"][1].format(t="acme-eu"),
            "join": "harness.acme-eu.x",
            "transact": "runs.acme-eu.x",
        },
    )
    for tenant in TENANTS:
        for role, (reads, writes) in ROLES.items():
            yield (
                (role, tenant, "alice" if role == "approver" else role),
                {
                    "read": f"directory index.{tenant} " + reads.format(t=tenant),
                    "write": writes.format(t=tenant),
                    "join": f"{role}.{tenant}.x",
                    "transact": f"runs.{tenant}.x" if role == "harness" else "",
                },
            )


EXPECTED_PERMISSIONS = dict(iterate_expected_permissions())


@asynccontextmanager
async def open_connection(login):
    host, port = login.bootstrap.split(",")[0].split(":")
    connection = await create_conn(
        host,
        int(port),
        security_protocol=login.security_protocol,
        sasl_mechanism=login.sasl_mechanism,
        sasl_plain_username=login.username,
        sasl_plain_password=login.password,
    )
    try:
        yield connection
    finally:
        connection.close()


async def list_visible_topics(connection, prefix):
    return {
        name for _, name, *_ in (await connection.send(MetadataRequest())).topics if name.startswith(prefix)
    }


@pytest.fixture(scope="module")
async def idle_deployment(deploy):
    """A deployment with no running stage, so the probe records are never processed."""
    settings = {
        "tenants": {name: {"approvers": ["alice"]} for name in TENANTS},
        "profiles": {"reader": {"capabilities": ["bank:read"]}},
        "tools": {"desk": "tools:registry", "memory": "tools:memory", "notes": "gateline.agent:memory_tools"},
    }
    async with deploy(registry, settings=settings, replicas=0) as deployment:
        catalogs = {
            "desk": await deployment.toolsets["desk"].load_catalog(),
            "desk2": Catalog([]),
            "desk-2": Catalog([]),
            "memory": Catalog([]),
            "notes": Catalog([]),
        }
        await deployment.operator.apply(deployment.config, catalogs)
        await deployment.operator.issue_credential("issuer", "acme", profiles=["reader"])
        await deployment.operator.issue_credential("harness", prefix="acme-")
        await deployment.operator.issue_credential("oncall", name="dana")
        async with open_connection(deployment.kafka) as connection:
            deployment.topics = sorted(await list_visible_topics(connection, deployment.kafka.prefix))
        yield deployment


async def probe_permissions(connection, prefix, topics):
    send = connection.send
    batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1024)
    batch.append(0, 0, b"probe", b"probe", [])

    def get_allowed_topics(response):
        return {
            name
            for name, ((_, code, *_),) in (topic[:2] for topic in response.topics)
            if code != TOPIC_DENIED
        }

    fetched = await send(FetchRequest(0, 0, 1, 0, [(name, [(0, 0, 1)]) for name in topics]))
    produced = await send(
        ProduceRequest(None, 1, 60_000, [(name, [(0, bytes(batch.build()))]) for name in topics])
    )
    trimmed = await send(admin.DeleteRecordsRequest([(name, [(0, 0)]) for name in topics], 60_000))
    partitions_response = await send(
        admin.CreatePartitionsRequest([(name, (2, None)) for name in topics], 60_000, True)
    )
    settings = [(2, name, [("retention.ms", "1")]) for name in topics]
    altered = await send(admin.AlterConfigsRequest(settings, True))
    new_topics = [prefix + name for name in ("fresh", "results.fresh", "state.fresh", "execute.fresh")]
    created = await send(
        admin.CreateTopicsRequest([(name, 1, 1, [], []) for name in new_topics], 60_000, True)
    )
    configs = await send(admin.DescribeConfigsRequest([(2, name, None) for name in topics]))
    group_ids = [prefix + group for group in GROUPS]
    # One group per request, because aiokafka cannot parse a response that has several.
    descriptions = [(await send(admin.DescribeGroupsRequest([group]))).groups[0] for group in group_ids]
    deleted_groups = await send(admin.DeleteGroupsRequest(group_ids))
    allowed = {
        "read_config": {name for code, _, _, name, *_ in configs.resources if code != TOPIC_DENIED},
        "monitor": {group for code, group, *_ in descriptions if code != GROUP_DENIED},
        "delete_group": {group for group, code, *_ in deleted_groups.results if code != GROUP_DENIED},
        "see": await list_visible_topics(connection, ""),
        "read": get_allowed_topics(fetched),
        "write": get_allowed_topics(produced),
        "trim": {name for name, ((_, _, code, *_),), *_ in trimmed.topics if code != TOPIC_DENIED},
        "grow": {name for name, code, *_ in partitions_response.topic_errors if code != TOPIC_DENIED},
        "configure": {name for code, _, _, name in altered.resources if code != TOPIC_DENIED},
        "create": {name for name, code, *_ in created.topic_errors if code != TOPIC_DENIED},
        "join": {
            g for g in GROUPS if (await send(HeartbeatRequest(prefix + g, 1, "x"))).error_code != GROUP_DENIED
        },
        "transact": {
            name
            for name in TRANSACTIONAL_IDS
            if (await send(EndTxnRequest(prefix + name, 0, 0, False))).error_code != TRANSACTION_DENIED
        },
    }
    return {operation: {name.removeprefix(prefix) for name in names} for operation, names in allowed.items()}


def test_the_matrix_covers_every_credential_that_apply_issues(idle_deployment):
    issued = [
        Credential.load(path) for path in idle_deployment.data_directory.glob("credentials/*/**/*.json")
    ]
    assert {(credential.role, credential.tenant, credential.name) for credential in issued} == set(
        EXPECTED_PERMISSIONS
    )


@pytest.mark.parametrize(
    "principal", EXPECTED_PERMISSIONS, ids=lambda principal: "-".join(filter(None, principal[1:]))
)
async def test_a_credential_may_do_exactly_what_its_job_needs(idle_deployment, principal):
    prefix, login = (
        idle_deployment.kafka.prefix,
        idle_deployment.load_credential(*principal).connection_settings,
    )
    names = [topic.removeprefix(prefix) for topic in idle_deployment.topics]

    def filter_expected(operation, candidates):
        patterns = EXPECTED_PERMISSIONS[principal].get(operation, "").split()
        assert all(any(fnmatchcase(name, pattern) for name in candidates) for pattern in patterns)
        return {name for name in candidates if any(fnmatchcase(name, pattern) for pattern in patterns)}

    expected = {
        operation: filter_expected(operation, names) for operation in ("see", "read", "write", "trim")
    }
    expected["see"] |= expected["read"] | expected["write"] | expected["trim"]
    expected |= {
        "join": filter_expected("join", GROUPS),
        "transact": filter_expected("transact", TRANSACTIONAL_IDS),
    }
    expected["monitor"] = expected["join"] | filter_expected("monitor", GROUPS)
    expected |= {name: set() for name in ("grow", "configure", "read_config", "create", "delete_group")}
    async with open_connection(login) as connection:
        assert await probe_permissions(connection, prefix, idle_deployment.topics) == expected
        # One Kafka permission covers both trimming and deleting a topic, so skip the stage's input topic.
        other_topics = [prefix + name for name in names if name not in expected["trim"]]
        deleted = await connection.send(admin.DeleteTopicsRequest(other_topics, 60_000))
        assert {code for _, code in deleted.topic_error_codes} == {TOPIC_DENIED}
        create_acl_request = admin.CreateAclsRequest(
            2, prefix + "control", 3, f"User:{login.username}", "*", 4, 3
        )
        assert [code for code, _ in (await connection.send(create_acl_request)).creation_responses] == [
            CLUSTER_DENIED
        ]


@pytest.mark.parametrize(("toolset", "expected"), [("notes", {"memory.acme"}), ("memory", set())])
async def test_a_rotated_executor_credential_has_memory_access_only_for_the_built_in_toolset(
    idle_deployment, toolset, expected
):
    credential = await idle_deployment.operator.issue_credential(
        "stage", name=f"executor.{toolset}", save=False
    )
    prefix = idle_deployment.kafka.prefix
    async with open_connection(credential.connection_settings) as connection:
        allowed = await probe_permissions(connection, prefix, [prefix + "memory.acme"])
    assert allowed["read"] == allowed["write"] == expected


async def test_the_probes_report_everything_as_allowed_for_the_administrator(idle_deployment):
    async with open_connection(idle_deployment.kafka) as connection:
        allowed = await probe_permissions(connection, idle_deployment.kafka.prefix, idle_deployment.topics)
    for operation in ("read", "write", "trim", "grow", "configure", "read_config"):
        assert len(allowed[operation]) == len(idle_deployment.topics)
    assert allowed["monitor"] == allowed["delete_group"] == set(GROUPS)
    assert (len(allowed["create"]), allowed["join"], allowed["transact"]) == (
        4,
        set(GROUPS),
        set(TRANSACTIONAL_IDS),
    )
