"""The `gateline` command, with a schema gate that kills its process on any call for the order `fatal`."""

import os
import signal
from pathlib import Path

from gateline.cli import main
from gateline.stages import schema

_check_call = schema.check_call


def check_call_or_die(envelope, context):
    if envelope.parse_request()["arguments"].get("order") == "fatal":
        with Path("deaths").open("a") as file:
            file.write("x")
        os.kill(os.getpid(), signal.SIGKILL)
    return _check_call(envelope, context)


if __name__ == "__main__":
    schema.check_call = check_call_or_die
    main()
