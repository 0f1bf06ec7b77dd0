"""Formats permissions for whoever administers the cluster: as Kafka ACLs, or as IAM policies for MSK."""

import shlex
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal, NamedTuple

from gateline.stream.admin import Permission

_IAM_ACTIONS = {
    ("topic", "read"): ("DescribeTopic", "ReadData"),
    ("topic", "write"): ("DescribeTopic", "WriteData"),
    ("topic", "describe"): ("DescribeTopic",),
    ("topic", "delete"): ("DescribeTopic", "DeleteTopic"),
    ("topic", "create"): ("CreateTopic",),
    ("topic", "alter"): ("DescribeTopic", "AlterTopic"),
    ("topic", "describe_configs"): ("DescribeTopicDynamicConfiguration",),
    ("topic", "alter_configs"): ("DescribeTopicDynamicConfiguration", "AlterTopicDynamicConfiguration"),
    ("group", "read"): ("DescribeGroup", "AlterGroup"),
    ("group", "describe"): ("DescribeGroup",),
    ("transactional_id", "write"): ("DescribeTransactionalId", "AlterTransactionalId"),
}
"""IAM has no implied actions, whereas in Kafka's ACLs reading and writing imply describing."""


class ResourceAcl(NamedTuple):
    """The operations that one principal may perform on one resource pattern."""

    resource_type: str
    name: str
    pattern_type: Literal["literal", "prefixed"]
    operations: list[str]


def list_acls(permissions: Iterable[Permission], prefix: str) -> list[ResourceAcl]:
    acls = []
    for (resource_type, pattern), group in groupby(sorted(permissions), lambda p: (p.resource, p.name)):
        name, operations = prefix + pattern, [permission.operation for permission in group]
        if name.endswith("*") and name != "*":
            acls.append(ResourceAcl(resource_type, name[:-1], "prefixed", [*operations]))
        else:
            acls.append(ResourceAcl(resource_type, name, "literal", [*operations]))
    return acls


def format_acl_arguments(principal: str, acl: ResourceAcl) -> str:
    """Return the arguments with which `kafka-acls.sh` adds `acl`, quoted for a shell and for `xargs`."""
    arguments = ["--add", "--allow-principal", f"User:{principal}"]
    for operation in acl.operations:
        arguments += ["--operation", operation.title().replace("_", "")]
    arguments += [f"--{acl.resource_type.replace('_', '-')}", acl.name]
    return shlex.join([*arguments, "--resource-pattern-type", acl.pattern_type])


def build_iam_policy(acls: Iterable[ResourceAcl], cluster_arn: str) -> dict[str, Any]:
    """Return an identity policy. IAM limits its size, so resources with equal actions share a statement."""
    arn_prefix, _, cluster = cluster_arn.partition(":cluster/")
    cluster_actions = {"Connect"}
    resources_by_actions: dict[tuple[str, ...], list[str]] = {}
    for acl in acls:
        actions = {action for name in acl.operations for action in _IAM_ACTIONS[acl.resource_type, name]}
        if "WriteData" in actions:
            cluster_actions.add("WriteDataIdempotently")
        name = acl.name + ("*" if acl.pattern_type == "prefixed" else "")
        resource_arn = f"{arn_prefix}:{acl.resource_type.replace('_', '-')}/{cluster}/{name}"
        resources_by_actions.setdefault(tuple(sorted(actions)), []).append(resource_arn)
    statements = {tuple(sorted(cluster_actions)): [cluster_arn]} | resources_by_actions
    return {
        "Version": "2012-10-17",
        "Statement": [
            {"Effect": "Allow", "Action": [f"kafka-cluster:{name}" for name in names], "Resource": resources}
            for names, resources in statements.items()
        ],
    }
