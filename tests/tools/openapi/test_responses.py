"""The outcome and the output that follow from a real server's response."""

import gzip
import socket
import ssl
import tracemalloc
from compression import zstd

import pytest
from aiohttp import web

from gateline.core.limits import MAX_OUTPUT_BYTES
from gateline.tools import Call, ToolFailed, ToolRefusal
from gateline.tools.errors import ToolCrashed
from tests.certificates import write_self_signed_certificate
from tests.tools.openapi.support import build_operation, run_server

PATHS = {"/a": {method: build_operation(name=method) for method in ("get", "head", "post", "put", "delete")}}


def set_response(server, **fields):
    async def respond(request):
        return web.Response(**fields)

    server.respond = respond


@pytest.mark.parametrize(
    ("statuses", "write_error", "read_error"),
    [
        ([307, 400, 401, 403, 404, 409, 422, 429], ToolRefusal, ToolRefusal),
        ([302, 406, 408, 424, 499, 500, 502, 503, 504], ToolCrashed, ToolFailed),
    ],
)
async def test_an_error_status_tells_whether_anything_happened(
    load_service, server, statuses, write_error, read_error
):
    service = await load_service(PATHS)
    for status in statuses:
        set_response(server, status=status, text="no stock")
        for name, error_type in (("post", write_error), ("get", read_error)):
            with pytest.raises(error_type, match=f"HTTP {status}: no stock"):
                await service.call({}, name, call=(call := Call("acme", "bot")))
            assert call.function_started
    assert len(server.requests) == 2 * len(statuses)


async def test_tables_map_statuses_otherwise(load_service, server):
    service = await load_service(PATHS, settings={"statuses": {"5xx": "failed", "503": "not_done"}})
    for status, table, error_type in [
        (500, {}, ToolFailed),
        (503, {}, ToolRefusal),
        (503, {"5xx": "unknown"}, ToolCrashed),
        (202, {"202": "unknown"}, ToolCrashed),
    ]:
        set_response(server, status=status)
        with pytest.raises(error_type):
            await service.call({}, "post", statuses=table)
    set_response(server, status=404)
    assert await service.call({}, "delete", statuses={"404": "done"}) == {"status": 404}


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("application/hal+json", b'{"a": [1.5]}', {"body": {"a": [1.5]}}),
        ("application/json", b'{"a": 1.00000000000000000001}', {"body": '{"a": 1.00000000000000000001}'}),
        ("application/json", b"18446744073709551616", {"body": "18446744073709551616"}),
        ("application/json", b"<html>", {"body": "<html>"}),
        ("text/plain; charset=latin-1", b"\xe9", {"body": "é"}),
        ("image/png", b"\x00\xff", {"body_base64": "AP8="}),
        ("application/json", b"", {}),
    ],
)
async def test_the_output_has_the_body_unchanged(load_service, server, content_type, body, expected):
    set_response(server, body=body, headers={"Content-Type": content_type})
    assert await (await load_service(PATHS)).call({}, "get") == {"status": 200} | expected


async def test_declared_headers_are_returned_and_cookies_are_neither_returned_nor_kept(load_service, server):
    responses = {"200": {"headers": {"ETag": {}, "Set-Cookie": {}}}}
    settings = {"base_url": server.url.replace("127.0.0.1", "localhost")}
    service = await load_service({"/a": {"head": build_operation(responses=responses)}}, settings=settings)
    set_response(server, headers={"ETag": "1", "Set-Cookie": "session=ann", "X-Internal": "a"})
    for _ in range(2):
        assert await service.call({}) == {"status": 200, "headers": {"etag": "1"}}
    assert "Cookie" not in server.requests[1].headers


async def test_a_redirect_is_not_followed(load_service, server):
    service = await load_service(PATHS)
    async with run_server() as other_server:
        set_response(server, status=307, headers={"Location": other_server.url})
        with pytest.raises(ToolRefusal, match=f"HTTP 307 to {other_server.url}"):
            await service.call({}, "get")
        set_response(server, status=303, headers={"Location": other_server.url})
        assert await service.call({}, "post") == {"status": 303, "headers": {"location": other_server.url}}
    assert other_server.requests == []


@pytest.mark.parametrize("method", ["post", "put", "delete"])
async def test_a_write_whose_connection_drops_is_unknown_and_is_not_sent_again(load_service, server, method):
    async def drop_connection(request):
        request.transport.abort()
        return web.Response()

    service = await load_service(PATHS)
    await service.call({}, "get")  # aiohttp retries on a connection that it reused.
    server.respond = drop_connection
    with pytest.raises(ToolCrashed):
        await service.call({}, method)
    assert [request.method for request in server.requests] == ["GET", method.upper()]


async def test_a_write_whose_body_is_cut_off_is_done(load_service, server):
    async def truncate_body(request):
        response = web.StreamResponse(status=201, headers={"Content-Length": "100"})
        await response.prepare(request)
        await response.write(b"{")
        request.transport.close()
        return response

    server.respond = truncate_body
    service = await load_service(PATHS)
    assert (await service.call({}, "post")).keys() == {"status", "body_error"}
    with pytest.raises(ToolFailed, match="could not be read"):
        await service.call({}, "get")


async def test_a_connection_that_was_never_made_is_not_done(load_service, server):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # It does not listen.
        closed_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        for base_url in (closed_url, server.url.replace("http:", "https:")):
            service = await load_service(PATHS, settings={"base_url": base_url})
            with pytest.raises(ToolRefusal, match="was not sent"):
                await service.call({}, "post", call=(call := Call("acme", "bot")))
            assert not call.function_started


async def test_a_private_certificate_is_trusted_only_with_ca_file(load_service, tmp_path):
    certificate = write_self_signed_certificate(tmp_path / "server.pem", "127.0.0.1")
    (ssl_context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate)
    async with run_server(ssl_context) as server:
        with pytest.raises(ToolRefusal, match=r"self.signed certificate"):
            await (await load_service(PATHS, settings={"base_url": server.url})).call({}, "post")
        service = await load_service(PATHS, settings={"base_url": server.url, "ca_file": str(certificate)})
        assert (await service.call({}, "post"))["status"] == 200
    assert len(server.requests) == 1


@pytest.mark.parametrize("encoding", ["identity", "gzip", "zstd"])
async def test_a_response_past_the_output_limit_is_not_read_into_memory(load_service, server, encoding):
    compress = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}[encoding]
    chunk = compress(bytes(2**20 if encoding == "identity" else 2**23))

    async def stream_forever(request):
        response = web.StreamResponse(headers={"Content-Encoding": encoding})
        await response.prepare(request)
        while True:
            await response.write(chunk if encoding == "identity" else chunk * 32)

    server.respond = stream_forever
    service = await load_service(PATHS)
    tracemalloc.start()
    try:
        output = await service.call({}, "post")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert MAX_OUTPUT_BYTES < output.size < 2 * MAX_OUTPUT_BYTES
    assert peak_bytes < 4 * MAX_OUTPUT_BYTES
