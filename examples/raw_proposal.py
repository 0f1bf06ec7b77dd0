"""Propose a call with a plain Kafka client and no Gateline import. See docs/reference/wire-format.md.

GATELINE_GRANT=... python raw_proposal.py .gateline/credentials/tenants/acme/harness.json TOOL JSON
"""

import hmac
import json
import os
import secrets
import sys
import time
import uuid
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

TIMEOUT = 90


def compute_hmac(key, message):
    return hmac.digest(key, message, "sha256")


def generate_uuid7():
    milliseconds = time.time_ns() // 1_000_000
    bits = milliseconds << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62)
    return str(uuid.UUID(int=bits))


def build_client_config(credential):
    kafka = credential["kafka"]
    options = {"bootstrap.servers": kafka["bootstrap"], "security.protocol": kafka["security_protocol"]}
    if kafka["username"]:
        options["sasl.mechanism"] = kafka["sasl_mechanism"]
        options["sasl.username"] = kafka["username"]
        options["sasl.password"] = compute_hmac(
            credential["secret"].encode(), b"gateline broker password"
        ).hex()
    if kafka["ca_file"]:
        options["ssl.ca.location"] = kafka["ca_file"]
    return options


def propose_call(credential, grant, tool, arguments):
    prefix, tenant, call_id = credential["kafka"]["prefix"], credential["tenant"], generate_uuid7()
    value = json.dumps({"v": 1, "id": call_id, "grant": grant, "tool": tool, "arguments": arguments}).encode()
    signing_key = compute_hmac(credential["secret"].encode(), b"gateline signing key")
    headers = {
        "gateline-credential": credential["id"],
        "gateline-signature": compute_hmac(signing_key, value).hex(),
    }

    consumer_config = {"isolation.level": "read_committed", "enable.auto.commit": False}
    consumer = Consumer(
        build_client_config(credential) | consumer_config | {"group.id": f"{prefix}harness.{tenant}.raw"}
    )
    try:
        # Read the end offset of the results topic before producing, so that the result cannot be missed.
        results_partition = TopicPartition(f"{prefix}results.{tenant}", 0)
        _, results_partition.offset = consumer.get_watermark_offsets(results_partition, TIMEOUT)
        consumer.assign([results_partition])

        producer = Producer(build_client_config(credential) | {"enable.idempotence": True})
        producer.produce(f"{prefix}proposals", value, call_id, headers=headers, on_delivery=check_delivery)
        producer.flush(TIMEOUT)
        return wait_for_result(call_id, consumer)
    finally:
        consumer.close()


def check_delivery(error, _):
    if error:
        raise KafkaException(error)


def wait_for_result(call_id, consumer):
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        record = consumer.poll(1)
        if record is not None and record.error():
            raise KafkaException(record.error())
        if record is not None and record.key() == call_id.encode():
            return json.loads(record.value())
    return {"id": call_id, "status": "PENDING"}


if __name__ == "__main__":
    if len(sys.argv) != 4 or "GATELINE_GRANT" not in os.environ:
        sys.exit(__doc__)
    credential_file, tool, arguments = sys.argv[1:]
    credential = json.loads(Path(credential_file).read_text("utf-8-sig"))
    result = propose_call(credential, os.environ["GATELINE_GRANT"], tool, json.loads(arguments))
    print(json.dumps(result))
    sys.exit(result["status"] != "OK")
