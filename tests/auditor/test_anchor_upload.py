import json
import socket
import ssl
import threading
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateline import ConfigError, UnavailableError
from gateline.auditor import read_anchors
from gateline.auditor.report import CorruptRecordError
from gateline.stream.log import Partition
from tests.auditor.bank import connect_auditor
from tests.certificates import write_self_signed_certificate


@pytest.fixture
def anchor_server(tmp_path, monkeypatch):
    """An HTTPS endpoint that responds with each status in `answers`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.received.append((self.headers["Authorization"], body and json.loads(body)))
            server.last_path = self.path
            self.send_response(server.answers.pop(0) if server.answers else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        do_GET = do_POST

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(write_self_signed_certificate(tmp_path / "ca.pem", "127.0.0.1"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.received, server.answers, server.url = [], [], f"https://127.0.0.1:{server.server_port}/hush"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def test_an_anchor_is_posted_with_its_token(recorded_calls, anchor_server, monkeypatch):
    monkeypatch.setenv("GATELINE_ANCHOR_TOKEN", "sesame")
    await recorded_calls.auditor.anchor(anchor_server.url)
    assert anchor_server.received == [("Bearer sesame", recorded_calls.anchor.to_json())]


async def test_an_anchor_for_loopback_bypasses_the_proxy(recorded_calls, anchor_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with socket.socket() as proxy:  # Bound but not listening, so it refuses connections.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        await recorded_calls.auditor.anchor(anchor_server.url)
    assert len(anchor_server.received) == 1


async def test_a_presigned_url_is_sent_unchanged(recorded_calls, anchor_server):
    await recorded_calls.auditor.anchor(f"{anchor_server.url}?credential=a%2Fb%3Ac")
    assert anchor_server.last_path == "/hush?credential=a%2Fb%3Ac"


async def test_a_token_with_a_line_break_is_a_configuration_error(recorded_calls, anchor_server, monkeypatch):
    monkeypatch.setenv("GATELINE_ANCHOR_TOKEN", "first\nsecond")
    with pytest.raises(ConfigError, match="one-line token"):
        await recorded_calls.auditor.anchor(anchor_server.url)
    assert anchor_server.received == []


@pytest.mark.parametrize("status_code", [302, 307, 500])
async def test_redirect_or_error_status_fails_the_upload(recorded_calls, anchor_server, status_code):
    anchor_server.answers.append(status_code)
    with pytest.raises(UnavailableError, match=str(status_code)) as failure:
        await recorded_calls.auditor.anchor(anchor_server.url)
    assert len(anchor_server.received) == 1 and "hush" not in str(failure.value)


async def test_anchor_is_not_sent_over_http_or_to_an_untrusted_certificate(
    recorded_calls, anchor_server, monkeypatch
):
    with pytest.raises(ConfigError, match="https://"):
        await recorded_calls.auditor.anchor(anchor_server.url.replace("https", "http"))
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(UnavailableError, match="CERTIFICATE"):
        await recorded_calls.auditor.anchor(anchor_server.url)
    assert anchor_server.received == []


async def test_periodic_anchoring_retries_after_an_outage(sandbox, anchor_server):
    auditor = await connect_auditor(sandbox)
    async with aclosing(auditor.anchor_every(0.01, anchor_server.url)) as anchors:
        first = await anext(anchors)
        anchor_server.answers += [503, 503]
        await sandbox.call("look_up")
        assert (await anext(anchors)).seq > first.seq
    assert len(anchor_server.received) == 4


async def test_anchors_are_written_to_a_directory_and_a_truncated_chain_stops_periodic_anchoring(
    sandbox, tmp_path
):
    auditor, partition = await connect_auditor(sandbox), sandbox.log.get_partition(Partition("audit.acme"))
    entry_count = len(partition.records)
    async with aclosing(auditor.anchor_every(0.01, directory := tmp_path / "anchors")) as anchors:
        received_anchors = [await anext(anchors)]
        await sandbox.call("look_up")
        await sandbox.chain()
        received_anchors.append(await anext(anchors))
        assert read_anchors(directory) == received_anchors and (await auditor.verify(directory)).ok
        await sandbox.stop_replicas()
        del partition.records[entry_count:]
        with pytest.raises(CorruptRecordError):
            await anext(anchors)
    assert [finding.fault for finding in (await auditor.verify(directory)).findings] == ["cut off"]
