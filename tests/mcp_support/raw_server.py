"""An MCP server without an SDK, which can answer as irregular servers do: `raw_server.py [ARGUMENT]...`.

It reads its behaviour from `server.json` in its working directory for each request, and logs each call.
"""

import json
import sys
from pathlib import Path


def build_tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def configure_server(directory, *tools, **behaviour):
    """`pages` maps each cursor to a page, and replaces `tools`."""
    pages = {"first": {"tools": [build_tool(tool) if isinstance(tool, str) else tool for tool in tools]}}
    (directory / "next.json").write_text(json.dumps({"pages": pages} | behaviour))
    (directory / "next.json").replace(directory / "server.json")  # A running server may be reading it.


def build_response(directory, request):
    """A call returns its argument `result`, a text of `size` times `character`, or else the request."""
    behaviour, params = json.loads((directory / "server.json").read_text()), request.get("params", {})
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": behaviour.get("version", "2025-06-18"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "raw", "version": "1"},
                "instructions": behaviour.get("instructions", ""),
            }
        case "tools/list" if params.get("cursor", "first") in behaviour["pages"]:
            result = behaviour["pages"][params.get("cursor", "first")]
        case "tools/call":
            with (directory / "calls").open("a") as calls:
                calls.write(params["name"] + "\n")
            arguments = params["arguments"]
            text = arguments.get("character", "x") * arguments.get("size", 0)
            structured = {"params": params, "argv": sys.argv[1:], "headers": request.get("headers")}
            echo = {"content": [{"type": "text", "text": text}], "structuredContent": structured}
            result = arguments.get("result", echo)
        case method:
            code = -32602 if method == "tools/list" else -32601
            return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": "no"}}
    if behaviour.get("id_last"):
        return {"result": result, "jsonrpc": "2.0", "id": request["id"]}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def main():
    for index, line in enumerate(sys.stdin):
        request, behaviour = json.loads(line), json.loads(Path("server.json").read_text())
        if index == 0 and request["method"] != "initialize" and behaviour.get("initialize_first"):
            sys.exit(1)
        if "id" in request:
            print(behaviour.get("noise", "") + json.dumps(build_response(Path(), request)), flush=True)


if __name__ == "__main__":
    main()
