import os
import pty
import sys

import pytest
import typer

from gateline.cli import verdict_prompt
from gateline.core.errors import GatelineError


def test_a_yes_typed_before_the_evidence_is_shown_signs_nothing(monkeypatch):
    master_fd, slave_fd = pty.openpty()
    confirm = typer.confirm

    def answer_no_at_the_prompt(*arguments, **options):
        os.write(master_fd, b"n\n")
        return confirm(*arguments, **options)

    with os.fdopen(slave_fd) as stdin, os.fdopen(master_fd, "rb", buffering=0) as terminal_output:
        os.write(master_fd, b"y\n")
        assert terminal_output.read(1) == b"y"  # The echo shows that the terminal has queued it.
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(typer, "confirm", answer_no_at_the_prompt)
        monkeypatch.setattr(verdict_prompt, "format_evidence", lambda request: ["evidence"])
        with pytest.raises(GatelineError, match="nothing was signed"):
            verdict_prompt.confirm_request(None, "Approve this call?")
