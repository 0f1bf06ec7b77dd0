"""Uploads a policy bundle to an OPA server, in a namespace that is named after the bundle's hash.

Concurrent uploads are safe, because they write the same bytes to the same paths. The batch rule is uploaded
last and depends on every other part, so a partially uploaded bundle is never evaluated. It also requires the
probe to pass, so a faulty OPA returns no decisions even if it already has the bundle.
"""

import asyncio
from typing import Any
from urllib.parse import quote, unquote

import orjson

from gateline.core.errors import UnavailableError
from gateline.core.policy import PolicyBundle
from gateline.engines.contract import PolicyError, encode_input
from gateline.engines.rego.probe import PROBE_MODULE, PROBE_PACKAGE, check_probe_result
from gateline.engines.rego.projection import Projection, apply_projection, build_projection
from gateline.engines.rego.server import OpaTransport
from gateline.engines.rego.source import RegoModule, move_to_namespace

_BATCH_RULE = """package {namespace}_probed

answers := [answer |
	some item in input
	answer := [decision | decision := data.{namespace}.gateline.decision with input as item]
] if {{
	count(data.{probe}.faults) == 0
	data.{namespace}.gateline_data_loaded
	{parts}
}}
"""


class BundleInstallation:
    def __init__(self, bundle: PolicyBundle, server: OpaTransport, upload_lock: asyncio.Lock) -> None:
        self._files = bundle.files
        self._server = server
        self._upload_lock = upload_lock
        self._namespace = f"gateline_{bundle.version}"
        self._query_path = f"data/{self._namespace}_probed/answers?strict-builtin-errors=true"
        self._projection: Projection = None

    def encode_input(self, input: dict[str, Any]) -> bytes:
        return encode_input(apply_projection(input, self._projection))

    async def query_decisions(self, inputs: list[bytes]) -> list[list[Any]] | None:
        """Returns one list per input with its decision (empty if undefined), or None if not installed.

        Raises `PolicyError` if a rule fails on any input.
        """
        body = b'{"input":[' + b",".join(inputs) + b"]}"
        results: list[list[Any]] | None = (await self._send_request("POST", self._query_path, body)).get(
            "result"
        )
        if results is not None and len(results) != len(inputs):
            raise PolicyError("OPA did not give one answer for each input")
        return results

    async def install_bundle(self) -> None:
        modules = [await self._parse_module(name) for name in sorted(self._files) if name.endswith(".rego")]
        if not any(module.has_decision_rule() for module in modules):
            raise PolicyError(
                f"{modules[0].name if modules else 'policy'}:1: "
                "the policy defines no decision: it needs a rule `decision` in `package gateline`"
            )
        self._projection = build_projection(
            path for module in modules for path in module.iterate_references()
        )
        if await self.query_decisions([]) is None:
            async with self._upload_lock:
                await self._probe_server()
                await self._upload_bundle(modules)

    async def _probe_server(self) -> None:
        await self._send_request("PUT", f"policies/{PROBE_PACKAGE}", PROBE_MODULE.encode())
        check_probe_result((await self._send_request("GET", f"data/{PROBE_PACKAGE}/faults")).get("result"))

    async def _upload_bundle(self, modules: list[RegoModule]) -> None:
        await self._send_request("PUT", f"data/{self._namespace}", orjson.dumps(self._build_data_document()))
        declaration_stubs = {
            f"declarations/{quote(module.name)}": module.build_declarations()
            for module in modules
            if len(modules) > 1
        }
        for name, text in declaration_stubs.items():
            # Errors are ignored: stubs conflict only if the rules do, whose upload reports the right lines.
            await self._server.send_request("PUT", self._get_policy_path(name), text.encode())
        marker_calls = []
        for index, module in enumerate(modules):
            marked_source = f"{module.text}\ngateline_part_{index}(_) := true\n"
            await self._send_request(
                "PUT", self._get_policy_path(f"files/{quote(module.name)}"), marked_source.encode()
            )
            marker_calls.append(f"data.{module.package}.gateline_part_{index}(0)")
        for name in declaration_stubs:
            await self._server.send_request("DELETE", self._get_policy_path(name))
        batch_rule = _BATCH_RULE.format(
            namespace=self._namespace, probe=PROBE_PACKAGE, parts="\n\t".join(marker_calls)
        )
        await self._send_request("PUT", self._get_policy_path("probed"), batch_rule.encode())

    def _get_policy_path(self, name: str) -> str:
        return f"policies/{self._namespace}/{name}"

    def _build_data_document(self) -> dict[str, Any]:
        """As in any OPA bundle, `a/data.json` is `data.a`."""
        data: dict[str, Any] = {"gateline_data_loaded": True}
        for name in sorted(self._files, key=len):
            if name.endswith(".rego"):
                continue
            try:
                document = orjson.loads(self._files[name])
            except orjson.JSONDecodeError as error:
                raise PolicyError(f"{name}:{error.lineno}: not JSON: {error.msg}") from None
            for directory in reversed(name.split("/")[:-1]):
                document = {directory: document}
            _merge_document(data, document, name)
        return data

    async def _parse_module(self, name: str) -> RegoModule:
        text = move_to_namespace(self._files[name], self._namespace)
        query = {"query": "tree := rego.parse_module(input[0], input[1])", "input": [name, text]}
        status, response = await self._server.send_request("POST", "query", orjson.dumps(query))
        if status != 200 or not response.get("result"):
            # Only an upload reports the syntax error. OPA does not store a module that it cannot parse.
            unparsed_path = self._get_policy_path(f"unparsed/{quote(name)}")
            await self._send_request("PUT", unparsed_path, text.encode())
            await self._send_request("DELETE", unparsed_path)
            raise PolicyError(f"{name}:1: OPA cannot parse this file")
        module = RegoModule(name, text, response["result"][0]["tree"])
        module.check_references(self._namespace)
        return module

    async def _send_request(self, method: str, path: str, body: bytes = b"") -> Any:
        status, response = await self._server.send_request(method, path, body)
        if status < 300:
            return response
        if status == 400 or (status == 500 and response.get("errors")):
            causes = [self._format_error(error) for error in response.get("errors") or [response]]
            raise PolicyError("\n".join(causes))
        raise UnavailableError(f"OPA answered with status {status}: {response.get('message')}")

    def _format_error(self, error: dict[str, Any]) -> str:
        location = error.get("location") or {}
        name = unquote(location.get("file", "").partition("/")[2].partition("/")[2])
        location_prefix = f"{name}:{location.get('row')}: " if name else ""
        return location_prefix + str(error.get("message")).replace(f"{self._namespace}.", "")


def _merge_document(data: Any, document: Any, name: str) -> None:
    if not isinstance(data, dict) or not isinstance(document, dict):
        raise PolicyError(f"{name}:1: must hold an object, and set nothing that another data.json sets")
    for key, value in document.items():
        if key in data:
            _merge_document(data[key], value, name)
        else:
            data[key] = value
