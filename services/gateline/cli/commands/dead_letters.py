"""`gateline dead-letters`."""

from typing import Annotated

import typer

from gateline.cli.operator_commands import read_as_oncall, run_as_operator
from gateline.cli.options import CredentialFile, JsonOption
from gateline.cli.output import print_result, print_rows

app = typer.Typer()


@app.command("dead-letters")
def show_dead_letters(
    entry_id: Annotated[
        str | None, typer.Option("--redeliver", metavar="ID", help="Deliver this entry to its stage again.")
    ] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the messages that stages could not decode or process, without their content."""
    from gateline.oncall.dead_letters import list_dead_letters, redeliver_message

    if entry_id is None:
        rows = read_as_oncall(credential, list_dead_letters, lambda client: client.list_dead_letters())
        columns = ["id", "kind", "time", "stage", "topic", "partition", "count", "cause"]
        print_rows(rows, columns, as_json=as_json)
    else:
        result = run_as_operator(credential, lambda operator: redeliver_message(operator, entry_id))
        print_result(result, {"id": entry_id, "result": result}, as_json=as_json)
