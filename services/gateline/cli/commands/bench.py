"""`gateline bench`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import (
    ContextOption,
    CredentialFile,
    GrantFile,
    GrantToken,
    JsonOption,
    TenantOption,
    create_grant_reader,
    parse_json_object,
)
from gateline.cli.output import print_json, print_table
from gateline.core.errors import ConfigError, UnavailableError

app = typer.Typer()

_FIRST_CALL_TIMEOUT = 15


@app.command("bench")
def run_benchmark(
    tenant: TenantOption = None,
    grant: GrantToken = None,
    grant_file: GrantFile = None,
    in_flight: Annotated[
        list[int] | None, typer.Option(min=1, max=65_536, help="Repeatable. Default: 1, 16, 256 and 2048.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="The duration of each --in-flight level.")] = 5,
    size: Annotated[int, typer.Option(min=0, max=10**6, help="Bytes of arguments in each call.")] = 0,
    context: ContextOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a running deployment with governed no-op WRITE calls.

    It needs `bench = "gateline.bench:registry"` under [tools], and a policy that allows the tool
    gateline_noop. Every call stays in the tenant's audit chain, so use a dedicated tenant. If no grant is
    given, one is issued with the operator's credential.
    """
    token = create_grant_reader(grant, grant_file)() if grant or grant_file else None
    levels, context_values = in_flight or [1, 16, 256, 2048], parse_json_object(context, "--context")
    rows = run_coroutine(
        _measure_levels(
            tenant, credential, token, context_values, size, levels, seconds, print_json if as_json else id
        )
    )
    if not as_json:
        columns = {
            "in_flight": "in flight",
            "ok_per_s": "OK/s",
            "p50_ms": "p50 ms",
            "p99_ms": "p99 ms",
            "failed": "not OK",
        }
        print_table(list(columns.values()), ([row[name] for name in columns] for row in rows))
    if any(row["failed"] for row in rows):
        raise typer.Exit(1)


async def _measure_levels(
    tenant: str | None,
    credential: Path | None,
    token: str | None,
    context: dict[str, Any],
    padding_size: int,
    levels: list[int],
    seconds: float,
    report_row: Callable[[dict[str, Any]], object],
) -> list[dict[str, Any]]:
    import secrets

    from gateline import Gateway, Operator
    from gateline.bench import CAPABILITY, OK, TOOL_NAME, measure_load

    async with Gateway.connect(tenant, credential=credential) as gateway:
        if token is None:
            async with Operator.connect() as operator:
                ttl = 600 + 2 * seconds * len(levels)
                token = await operator.issue_grant(
                    gateway.tenant, "bench", [CAPABILITY], ceiling="WRITE", ttl=ttl
                )
        grant, arguments = token, {"padding": "x" * padding_size}

        async def call_noop(_: int, **options: Any) -> str:
            result = await gateway.call(
                TOOL_NAME,
                arguments,
                grant=grant,
                context=context,
                idempotency_key=secrets.token_hex(16),
                **options,
            )
            return str(result.code or result.status)

        if (first_outcome := await call_noop(0, timeout=_FIRST_CALL_TIMEOUT)) == "unknown_tool":
            raise ConfigError('add bench = "gateline.bench:registry" under [tools], and start its executor')
        if first_outcome == "PENDING":
            raise UnavailableError(
                f"the first call to {TOOL_NAME} timed out after {_FIRST_CALL_TIMEOUT} s:"
                " start its executor, or"
                " restart `gateline up`. `gateline status` shows each stage"
            )
        if first_outcome != OK:
            raise ConfigError(
                f"the first call to {TOOL_NAME} returned {first_outcome}; the benchmark requires OK"
            )
        rows = []
        for level in levels:
            rows.append(await measure_load(call_noop, level, seconds))
            report_row(rows[-1])
        return rows
