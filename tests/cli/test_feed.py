"""`gateline audit export --follow` as a process, on Kafka."""

import asyncio
import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from gateline.client.credentials import get_credential_path
from tests.auditor.bank import RULES, Bank, build_payment
from tests.deployment import wait_until
from tests.project import GATELINE_COMMAND


@pytest.fixture
async def deployment(deploy):
    async with deploy(Bank().registry, policy=RULES) as deployment:
        yield deployment


@contextmanager
def start_feed(deployment, cursor, stdout):
    credential = get_credential_path(deployment.data_directory, "auditor", "acme")
    options = ["--follow", "--cursor", cursor, "--payloads", "--credential", credential]
    command = [*GATELINE_COMMAND, "audit", "export", *options]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_no_record_is_lost_to_a_broken_pipe_or_a_kill(deployment, tmp_path):
    cursor, output = tmp_path / "siem.cursor", tmp_path / "events.jsonl"
    gateway, grant = await deployment.gateway(), await deployment.grant(on_behalf_of="carol")
    await deployment.chain()
    with start_feed(deployment, cursor, subprocess.PIPE) as process:
        await asyncio.to_thread(os.read, process.stdout.fileno(), 1)
        process.stdout.close()  # The rest of the batch is in the pipe, unread.
        assert await asyncio.to_thread(process.wait, 60) == 1
        assert b"The next run resumes at record 1" in process.stderr.read()
    for invoice in "first", "second":
        await gateway.call("pay", build_payment(invoice), grant=grant)
        with output.open("ab") as stream, start_feed(deployment, cursor, stream) as process:
            await wait_until(lambda expected=f'"paid":"{invoice}"': expected in output.read_text())
            if invoice == "second":
                process.terminate()
                assert await asyncio.to_thread(process.wait, 60) == 0
            else:
                process.kill()
                stream.write(b'{"partial')
    events = [json.loads(line) for line in output.read_text().splitlines() if line != '{"partial']
    assert {event["seq"] for event in events} == {record["seq"] for record in await deployment.chain()}
    assert (events[-1]["on_behalf_of"], events[-1]["arguments"]["invoice"]) == ("carol", "second")
