"""Coverage-guided fuzzing of Gateline's own parsers. It needs `pip install atheris`.

python -m tests.fuzz.parsers -max_total_time=120

An input's first byte selects the parser. Each must return, or raise the one error that its callers expect.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import orjson

with atheris.instrument_imports(include=["gateline", "pyseto"]):
    import pyseto

    from gateline.core import chain, durations, tokens
    from gateline.core.codes import Refusal
    from gateline.core.errors import ConfigError
    from gateline.core.grants import read_grant
    from gateline.core.proposals import parse_proposal, parse_timestamp, serialize_request
    from gateline.core.verdicts import read_verdict
    from gateline.stages import verdict
    from gateline.stages.settlement import stage as settlement
    from gateline.stream import record_batch
    from tests.chain_records import link_record

ID = "01a2d722-75f2-7480-9fcc-51adb259a341"
SECRET_KEY = pyseto.Key.from_asymmetric_key_params(4, d=bytes(32)).to_paserk()
PUBLIC_KEY = tokens.derive_public_key(SECRET_KEY)
KEYS = {tokens.compute_key_id(PUBLIC_KEY): {"public": PUBLIC_KEY, "tenant": "acme", "name": "alice"}}
TIME = "2030-01-01T00:00:00.000Z"
GRANT = {
    "aud": "gateline.grant",
    "jti": ID,
    "iat": TIME,
    "exp": TIME,
    "tenant": "acme",
    "sub": "bot",
    "epoch": 1,
}
GRANT |= {"on_behalf_of": None, "capabilities": ["pay"], "ceiling": "WRITE", "budget": {"usd": "1.5"}}
VERDICT = {"aud": "gateline.verdict", "jti": "0" * 16, "iat": TIME, "request": ID, "digest": "0" * 64}
VERDICT |= {"decision": "approve", "note": None}
FIRST_RECORD = link_record({"type": "started", "tenant": "acme"}, chain.ChainHead())
SECOND_RECORD = link_record({"type": "finished", "tenant": "acme"}, chain.ChainHead(1, FIRST_RECORD["hash"]))


def parse_proposal_input(data):
    with suppress(Refusal):
        parsed = parse_proposal(data)
        parse_timestamp(parsed.get("deadline", TIME), "deadline")
        if parsed.get("kind", "call") == "call":
            request = json.loads(serialize_request(parsed, parsed.get("context", {})))
            assert request["arguments"] == json.loads(data)["arguments"], (
                "orjson and json parsed different arguments"
            )


def parse_grant_token(data):
    with suppress(Refusal):
        assert read_grant(data.decode(errors="replace"), KEYS)["budget"] == GRANT["budget"], (
            "forged grant accepted"
        )


def parse_signed_claims(data):
    """Sign `data` with a valid key, so that arbitrary claims reach the parsers."""
    footer = json.dumps({"kid": tokens.compute_key_id(PUBLIC_KEY)}).encode()
    token = pyseto.encode(pyseto.Key.from_paserk(SECRET_KEY), data or b" ", footer).decode()
    with suppress(Refusal):
        read_grant(token, KEYS)
    with suppress(tokens.TokenError):
        read_verdict(token, KEYS)


def parse_verdict_record(data):
    with suppress(tokens.TokenError, ValueError):
        claims, _ = verdict._parse_verdict_record(
            data, SimpleNamespace(control=SimpleNamespace(approvers=KEYS))
        )
        assert (claims["request"], claims["decision"]) == (ID, "approve"), "forged verdict accepted"


def parse_record_batch(data):
    # A newer format version raises NotImplementedError, which stops the stage by design.
    with suppress(ValueError, NotImplementedError):
        assert len(list(record_batch.iter_valid_messages(data))) <= len(record_batch.unpack_messages(data)[1])


def parse_executor_report(data):
    """An accepted `output` is embedded in results and payloads, so it must be exactly one JSON value."""
    control = SimpleNamespace(tenants={"acme": {}}, deployment={"partitions": 1})
    spec = SimpleNamespace(input="to.settlement")
    context = SimpleNamespace(input_topic="outcomes.desk", spec=spec, control=control)
    try:
        report = settlement.SettlementStage(None).decode_message(data, context)
    except ValueError, RecursionError:
        return
    if output := getattr(report, "output", None):
        result = orjson.dumps({"output": orjson.Fragment(str(output, "utf-8"))})
        assert list(orjson.loads(result)) == ["output"], "`output` added a field to the result"


def parse_chain_lines(data):
    lines = data.split(b"\n")
    if chain.verify_chain(lines, "acme", chain.ChainHead(2, SECOND_RECORD["hash"])).ok:
        assert [json.loads(line) for line in lines[:2]] == [FIRST_RECORD, SECOND_RECORD], (
            "forged chain accepted"
        )


def parse_duration(data):
    with suppress(ConfigError):
        assert 0 < durations.parse_duration(data.decode(errors="replace")) < 4e9


SEED_INPUTS = {
    parse_proposal_input: [
        {
            "v": 1,
            "id": ID,
            "grant": "g",
            "tool": "t",
            "arguments": {"a": [1.5, 2**63, "é"]},
            "deadline": TIME,
        },
        {"v": 1, "id": ID, "kind": "withdraw", "call": ID, "context": {"mode": "paper"}},
    ],
    parse_grant_token: [tokens.sign_claims(GRANT, SECRET_KEY)],
    parse_signed_claims: [GRANT, VERDICT],
    parse_verdict_record: [{"v": 1, "token": tokens.sign_claims(VERDICT, SECRET_KEY), "note": None}],
    parse_record_batch: ['{"v":3,"control":3,"sender":"budget.0","sequence":7}\n{"kind":"call"}\n'],
    parse_executor_report: [
        {"kind": "started", "ref": "0-1", "time": 1, "attempt": 2},
        {"kind": "finished", "ref": "0-1", "outcome": "done", "output": {"a": [1.5, "é"]}},
        {"kind": "declined", "ref": "0-1", "code": "tool_changed"},
        {"kind": "trim", "partition": 0, "before_offset": 9},
    ],
    parse_chain_lines: [f"{json.dumps(FIRST_RECORD)}\n{json.dumps(SECOND_RECORD)}"],
    parse_duration: ["1h30m", "0.5s", "2w 1d"],
}
PARSERS = list(SEED_INPUTS)


def run_one_input(data):
    if data:
        PARSERS[data[0] % len(PARSERS)](data[1:])


def main():
    # The seed inputs must be valid, or the fuzzer would rarely get past the first checks.
    assert read_grant(tokens.sign_claims(GRANT, SECRET_KEY), KEYS) and read_verdict(
        tokens.sign_claims(VERDICT, SECRET_KEY), KEYS
    )
    corpus = Path(tempfile.mkdtemp(prefix="gateline-fuzz-"))
    for index, examples in enumerate(SEED_INPUTS.values()):
        for number, example in enumerate(examples):
            text = example if isinstance(example, str) else json.dumps(example)
            (corpus / f"{index}-{number}").write_bytes(bytes([index]) + text.encode())
    options = ["-max_total_time=120", "-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}/"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:], str(corpus)], run_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
