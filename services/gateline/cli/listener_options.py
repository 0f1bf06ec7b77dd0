"""Listen address and TLS options of `serve` and `mcp --http`, and every process's health port."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.telemetry.health import HealthAddress

Host = Annotated[str, typer.Option(help="The listen address. A non-loopback address requires TLS.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 selects any free port.")]
Url = Annotated[str | None, typer.Option(help="The public URL, if it differs from the listen address.")]
TlsCert = Annotated[Path | None, typer.Option(help="A PEM certificate chain.")]
TlsKey = Annotated[Path | None, typer.Option(help="The certificate's PEM private key.")]
HealthPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Serve /livez, /readyz and /metrics on this port.")
]
HealthHost = Annotated[str | None, typer.Option(help="The health port's listen address. Default: 127.0.0.1.")]


def parse_health_address(host: str | None, port: int | None) -> HealthAddress | None:
    from gateline.telemetry.health import DEFAULT_HEALTH_HOST, HealthAddress

    if port is None and host is not None:
        raise ConfigError("--health-host needs --health-port")
    return None if port is None else HealthAddress(host or DEFAULT_HEALTH_HOST, port)
