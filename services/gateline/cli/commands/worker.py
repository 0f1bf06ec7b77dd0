"""`gateline worker`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.listener_options import HealthHost, HealthPort, parse_health_address
from gateline.cli.options import ConfigFile, Insecure, JsonOption
from gateline.cli.output import print_json, print_text
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.runtime.replica_identity import ReplicaIdentity

app = typer.Typer()


@app.command("worker")
def start_worker(
    stages: Annotated[
        list[str],
        typer.Argument(
            metavar="STAGE...", help="As in `gateline topology`; or executor.TOOLSET, gates, all or views."
        ),
    ],
    config_file: ConfigFile = None,
    credentials: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Contains STAGE.json. Default: .gateline/credentials/stages/."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="This replica's stable name. It must be unique among replicas.")
    ] = None,
    insecure: Insecure = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="With views: drop them, and rebuild them from the journal.")
    ] = False,
    health_port: HealthPort = None,
    health_host: HealthHost = None,
    hold: Annotated[Path | None, typer.Option(hidden=True)] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the given stages against a Kafka cluster, until SIGTERM or Ctrl-C."""
    from gateline import telemetry

    telemetry.configure(f"gateline.{'+'.join(stages)}")

    from gateline.config import load_config, locate_config, parse_config
    from gateline.pipeline import select_stage_instances
    from gateline.runtime.process import remove_secrets_from_environment
    from gateline.runtime.worker import Worker
    from gateline.stream.topology import VIEWS

    # A worker reads the policy and tenants from Kafka, so a gate needs no project directory.
    config = (
        load_config(config_file, check_files=False)
        if locate_config(config_file)
        else parse_config({}, Path.cwd())
    )
    remove_secrets_from_environment(config)
    if VIEWS in stages and len(stages) > 1:
        raise ConfigError("views need a process of their own: run `gateline worker views`")
    if rebuild and VIEWS not in stages:
        raise ConfigError("only views can be rebuilt: run `gateline worker views --rebuild`")
    stage_instances = stages if VIEWS in stages else select_stage_instances(config, stages)
    if not stage_instances:
        raise ConfigError("there is no executor to run: gateline.toml has no [tools]")

    def print_ready(identity: ReplicaIdentity) -> None:
        if as_json:
            print_json({"ready": True, "stages": stage_instances, "name": identity.name})
        else:
            print_text(f"ready: {', '.join(stage_instances)} as {identity.name}")

    health_address = parse_health_address(health_host, health_port)
    worker = Worker(config, stage_instances, credentials, name, insecure, hold, rebuild, health_address)
    run_coroutine(worker.serve_stages(print_ready))
