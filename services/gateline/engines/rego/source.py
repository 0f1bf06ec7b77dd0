"""Moves a Rego file into its bundle's namespace, and validates the syntax tree that OPA parses from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from gateline.engines.contract import PolicyError

_FORBIDDEN_BUILTINS = {
    "time.now_ns": "the clock (use input.decided_at)",
    "io.jwt.decode_verify": "the clock",
    "crypto.x509.parse_and_verify_certificates": "the clock",
    "crypto.x509.parse_and_verify_certificates_with_options": "the clock",
    "http.send": "the network",
    "net.lookup_ip_addr": "the network",
    "json.match_schema": "the network, to follow references",
    "json.verify_schema": "the network, to follow references",
    "rand.intn": "randomness",
    "uuid.rfc4122": "randomness",
    "io.jwt.encode_sign": "randomness",
    "io.jwt.encode_sign_raw": "randomness",
    "opa.runtime": "the server's environment",
}
_TOKEN = re.compile(r'#[^\n]*|\$["`]|"(?:[^"\\\n]|\\.)*"|`[^`]*`|[{}]|\.?[A-Za-z_]\w*|[^\s\w]|\w+', re.ASCII)
_TEMPLATE_TEXT = {'"': re.compile(r'(?:[^"\\{]|\\.)*'), "`": re.compile(r"(?:[^`\\{]|\\\{?)*")}


def _iterate_tokens(text: str) -> Iterator[re.Match[str]]:
    """Yields every token except comments and the literal parts of template strings."""
    open_braces: list[str] = []  # for each, the quote of the template that it interrupts, if any
    position = 0
    while token := _TOKEN.search(text, position):
        position, token_text, quote = token.end(), token[0], ""
        if token_text in ('$"', "$`"):
            quote = token_text[1]
        elif token_text == "{":
            open_braces.append("")
        elif token_text == "}" and open_braces:
            quote = open_braces.pop()
        elif not token_text.startswith("#"):
            yield token
        if quote and (literal := _TEMPLATE_TEXT[quote].match(text, position)):
            if text.startswith("{", literal.end()):
                open_braces.append(quote)
            position = literal.end() + 1


def move_to_namespace(text: str, namespace: str) -> str:
    """Put the package, and every use of `data`, under `data.<namespace>`. Lines keep their numbers."""
    fragments, copied_offset = [], 0
    in_package_clause = False
    for index, token in enumerate(_iterate_tokens(text)):
        if in_package_clause:
            fragments += [text[copied_offset : token.start()], f"{namespace}."]
            copied_offset = token.start()
        elif token[0] == "data":
            fragments += [text[copied_offset : token.end()], f".{namespace}"]
            copied_offset = token.end()
        in_package_clause = index == 0 and token[0] == "package"
    return "".join([*fragments, text[copied_offset:]])


@dataclass(frozen=True)
class RegoModule:
    name: str
    text: str
    """The source after `move_to_namespace`."""
    tree: dict[str, Any]

    def check_references(self, namespace: str) -> None:
        """Rejects forbidden built-ins and `data` outside `namespace`.

        Checks the syntax tree, so that neither alternative syntax nor a bug in `move_to_namespace` evades it.
        """
        for path in self.iterate_references():
            builtin = ".".join(path)
            if builtin in _FORBIDDEN_BUILTINS:
                raise PolicyError(
                    f"{self.name}:{self._find_line_number(path)}: {builtin} uses "
                    f"{_FORBIDDEN_BUILTINS[builtin]}, but a decision may depend on its input alone"
                )
            if path[0] == "data" and path[1:2] != [namespace]:
                raise PolicyError(
                    f"{self.name}:{self._find_line_number(['data'])}: this use of `data` is not supported"
                )

    def iterate_references(self) -> Iterator[list[str]]:
        return _iterate_references([self.tree, {"type": "ref", "value": self.tree["package"]["path"]}])

    @property
    def package(self) -> str:
        """The package path as a Rego reference, without the leading `data.`."""
        return _format_reference(self.tree["package"]["path"][1:])

    def has_decision_rule(self) -> bool:
        package = _get_constant_prefix(self.tree["package"]["path"])[2:]
        for head in self._list_rule_heads():
            path = package + _get_constant_prefix(head["ref"])
            if path[:2] == ["gateline", "decision"] and "args" not in head:
                return True
        return False

    def build_declarations(self) -> str:
        """Returns always-undefined stubs of the rules, so that mutually dependent files load one by one."""
        rules: dict[str, None] = {}
        for head in self._list_rule_heads():
            name = _format_reference(head["ref"])
            if "args" in head:
                name += f"({', '.join('_' * len(head['args']))})"
            rules[f"{name} {':=' if 'value' in head else 'contains'} input.x if false"] = None
        return "\n".join([f"package {self.package}", *rules])

    def _list_rule_heads(self) -> list[dict[str, Any]]:
        return [rule["head"] for rule in self.tree.get("rules", [])]

    def _find_line_number(self, path: list[str]) -> int:
        """OPA's tree has no positions, so look for the path in the text, or else for its first identifier."""
        tokens = [token for token in _iterate_tokens(self.text) if token[0] not in "()[]"]
        identifiers = [token[0].strip('."`') for token in tokens]
        start_indices = [index for index, token in enumerate(tokens) if token[0] == path[0]]
        start_indices = [
            index for index in start_indices if identifiers[index : index + len(path)] == path
        ] or start_indices
        return self.text.count("\n", 0, tokens[start_indices[0]].start()) + 1 if start_indices else 1


def _iterate_references(tree: Any) -> Iterator[list[str]]:
    """Yields the constant prefix of each reference and variable in `tree`."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += reversed(node)
        elif isinstance(node, dict):
            if node.get("type") == "var":
                yield [node["value"]]
            elif node.get("type") == "ref" and node["value"][0]["type"] == "var":
                yield _get_constant_prefix(node["value"])
                pending.append(node["value"][1:])
            else:
                pending += [value for key, value in node.items() if key not in _NON_CODE_KEYS]


_NON_CODE_KEYS = ("package", "annotations", "comments")


def _get_constant_prefix(terms: list[dict[str, Any]]) -> list[str]:
    path = [terms[0]["value"]]
    for term in terms[1:]:
        if term["type"] != "string":
            break
        path.append(term["value"])
    return path


def _format_reference(terms: list[dict[str, Any]]) -> str:
    keys = [
        orjson.dumps(term["value"]).decode() if term["type"] == "string" else "input.x" for term in terms[1:]
    ]
    return "".join([terms[0]["value"], *(f"[{key}]" for key in keys)])
