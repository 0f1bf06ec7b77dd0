"""`gateline kubernetes`."""

import os
from functools import partial
from typing import Annotated

import typer

from gateline.core.errors import ConfigError

app = typer.Typer()


@app.command("kubernetes", context_settings={"allow_interspersed_args": False})
def run_with_secrets(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="An operator's command, such as apply.")
    ],
    release_name: Annotated[
        str, typer.Option("--release", envvar="GATELINE_RELEASE", help="The Helm release.")
    ] = "gateline",
    namespace: Annotated[
        str | None, typer.Option(help="Default: that of the kubeconfig's context, or of the pod.")
    ] = None,
) -> None:
    """Run a command with the credentials in a Helm release's Secrets, and store those that it changes."""
    from gateline.cli import build_app
    from gateline.client.credentials import find_home
    from gateline.client.operator.pending_change import write_ahead_listener
    from gateline.config import load_config, locate_config
    from gateline.runtime.apply import ensure_gitignore
    from gateline.runtime.kubernetes.synchronization import synchronize_credentials

    try:
        from gateline.runtime.kubernetes.api import KubernetesApi
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is missing: run pip install '.[kubernetes]' in Gateline's clone"
        ) from None
    if any(argument.partition("=")[0] == "--config" for argument in command):
        raise ConfigError("--config would select other credentials than the release's: set GATELINE_CONFIG")

    # `apply` saves credentials beside `gateline.toml`, so every command must use that directory.
    home = config_file.parent / ".gateline" if (config_file := locate_config()) else find_home()
    os.environ["GATELINE_HOME"] = str(home)
    api = KubernetesApi(namespace)
    release = api.read_release(release_name)
    if command[0] == "apply":
        release.check_config(load_config(check_files=False))
    ensure_gitignore(home)
    synchronize = partial(synchronize_credentials, home, release, api)
    synchronize()
    try:
        with write_ahead_listener.set(synchronize):
            build_app(command[0])(command, prog_name="gateline")
    finally:
        synchronize()
