"""One module per command or group. A named Typer is a group; an unnamed one adds top-level commands."""
