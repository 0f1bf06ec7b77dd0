"""Tests inputs just under, just over and far over each documented size limit, with capped memory and CPU.

python -m tests.fuzz.limits
"""

import resource
import sys
import time

from gateline.core.codes import Refusal
from gateline.core.proposals import parse_proposal, serialize_request
from gateline.stages.executor.results import build_output_result

MIB = 2**20
_MAX_MEMORY_BYTES = 768 * MIB
_MAX_CPU_SECONDS_PER_CASE = 3


def check_proposal(arguments=b"{}", extra_fields=b""):
    head = b'{"v":1,"id":"01a2d722-75f2-7480-9fcc-51adb259a341","grant":"g","tool":"t","arguments":'
    try:
        parsed = parse_proposal(head + arguments + extra_fields + b"}")
        serialize_request(parsed, parsed.get("context", {}))
    except Refusal as refusal:
        return refusal.code
    return "accepted"


def check_key_length(length, character="k"):
    return check_proposal(extra_fields=b',"idempotency_key":"%b"' % (character * length).encode())


def build_sized_object(size):
    """Return a JSON object of exactly `size` bytes."""
    return b'{"a":"' + b"x" * (size - 8) + b'"}'


def build_nested_object(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def build_repeated_items(item, size):
    return b'{"a":[' + b",".join([item] * (size // (len(item) + 1) - 10)) + b"]}"


def check_output(value):
    result = build_output_result(value)
    assert result.outcome == "done"
    return "omitted" if result.omitted else "accepted"


def build_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


CASES = [
    ("arguments of 1 MiB", lambda: check_proposal(build_sized_object(MIB)), "accepted"),
    ("one byte more", lambda: check_proposal(build_sized_object(MIB + 1)), "too_large"),
    ("arguments of 100 MiB", lambda: check_proposal(build_sized_object(100 * MIB)), "too_large"),
    ("1 MiB of empty objects", lambda: check_proposal(build_repeated_items(b"{}", MIB)), "accepted"),
    (
        "4 MiB of empty objects",
        lambda: check_proposal(build_repeated_items(b"{}", 4 * MIB - 200)),
        "too_large",
    ),
    (
        "1 MiB of 64-bit integers",
        lambda: check_proposal(build_repeated_items(b"%d" % (2**64 - 1), MIB)),
        "accepted",
    ),
    (
        "a proposal of 4 MiB, mostly spaces",
        lambda: check_proposal(extra_fields=b" " * (4 * MIB - 200)),
        "accepted",
    ),
    ("a proposal of over 4 MiB", lambda: check_proposal(extra_fields=b" " * 4 * MIB), "too_large"),
    (
        "context of nearly 1 MiB",
        lambda: check_proposal(extra_fields=b',"context":' + build_sized_object(MIB - 200)),
        "accepted",
    ),
    (
        "context of 3 MiB",
        lambda: check_proposal(extra_fields=b',"context":' + build_sized_object(3 * MIB)),
        "too_large",
    ),
    (
        "a rationale of 3 MiB",
        lambda: check_proposal(extra_fields=b',"rationale":"%b"' % (b"x" * 3 * MIB)),
        "too_large",
    ),
    ("a key of 1,024 characters, each of 4 bytes", lambda: check_key_length(1024, "\U0001f511"), "accepted"),
    ("one character more", lambda: check_key_length(1025), "proposal_invalid"),
    ("a key of 100 MiB", lambda: check_key_length(100 * MIB), "too_large"),
    ("64 levels", lambda: check_proposal(build_nested_object(64)), "accepted"),
    ("65 levels", lambda: check_proposal(build_nested_object(65)), "too_large"),
    (
        "1,000 levels and a long number",
        lambda: check_proposal(build_nested_object(1000), b',"x":' + b"1" * 19),
        "too_large",
    ),
    ("a million levels", lambda: check_proposal(build_nested_object(10**6)), "too_large"),
    ("the minimum integer", lambda: check_proposal(b'{"a":%d}' % -(2**63)), "accepted"),
    ("one less", lambda: check_proposal(b'{"a":%d}' % (-(2**63) - 1)), "too_large"),
    ("one more than the maximum", lambda: check_proposal(b'{"a":%d}' % 2**64), "too_large"),
    ("an integer of 3 million digits", lambda: check_proposal(b'{"a":%b}' % (b"9" * 3 * MIB)), "too_large"),
    (
        "a fraction of 3 million digits",
        lambda: check_proposal(b'{"a":0.%b}' % (b"9" * 3 * MIB)),
        "proposal_invalid",
    ),
    ("an output of 8 MiB", lambda: check_output("x" * (8 * MIB - 2)), "accepted"),
    ("one byte more", lambda: check_output("x" * (8 * MIB - 1)), "omitted"),
    ("an output of 100 MiB", lambda: check_output("x" * 100 * MIB), "omitted"),
    ("an output of 100 MiB with a null", lambda: check_output([None, "x" * 100 * MIB]), "omitted"),
    ("an output of 10,000 levels", lambda: check_output(build_nested_list(10_000)), "omitted"),
]


def main():
    # RLIMIT_AS is unusable, because orjson reserves far more address space than it uses.
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_DATA, (4 * _MAX_MEMORY_BYTES, 4 * _MAX_MEMORY_BYTES))
    failed = False
    for name, run_case, expected in CASES:
        start_time = time.process_time()
        actual, seconds = run_case(), time.process_time() - start_time
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        is_failure = actual != expected or seconds > _MAX_CPU_SECONDS_PER_CASE or peak > _MAX_MEMORY_BYTES
        status = "WRONG" if is_failure else "ok"
        print(f"{status:5} {name}: {actual}, {seconds:.2f} s, peak so far {peak // MIB} MiB")
        failed |= is_failure
    return failed


if __name__ == "__main__":
    sys.exit(main())
