"""Renders the demo's progress for a terminal, or as JSON lines."""

import asyncio
import json
from dataclasses import asdict
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gateline.auditor.call_history import list_gates
from gateline.client.result import Result
from gateline.demo.audit_reader import CallProgress

_TITLE_WIDTH = 34
_SECONDS_PER_GATE = 0.05
_EVENT_STYLES = {
    "finished": ("●", "green", "ran"),
    "replayed": ("↺", "cyan", "replayed, not run"),
    "parked": ("◆", "yellow", "parked for approval"),
    "refused": ("✗", "red", "refused"),
}


class DemoRenderer(Protocol):
    def print_section(self, title: str, *, with_gates: bool = False) -> None: ...

    def print_check(self, text: str) -> None:
        """Print a statement that the demo has verified."""

    async def print_call(self, title: str, result: Result, progress: CallProgress) -> None: ...


class JsonRenderer:
    def print_section(self, title: str, *, with_gates: bool = False) -> None:
        print(json.dumps({"section": title}), flush=True)

    def print_check(self, text: str) -> None:
        print(json.dumps({"fact": text}), flush=True)

    async def print_call(self, title: str, result: Result, progress: CallProgress) -> None:
        print(
            json.dumps({"call": title, "id": result.id, "status": result.status, **asdict(progress)}),
            flush=True,
        )


class TerminalRenderer:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False)

    def print_section(self, title: str, *, with_gates: bool = False) -> None:
        self.console.print()
        for index, gate in enumerate(list_gates() if with_gates else ()):
            self.console.print(" " * (_TITLE_WIDTH + 2), ("│  " * index) + gate, sep="", style="dim")
        column_lines = "  ".join("│" * len(list_gates())) if with_gates else ""
        self.console.print(
            Text.assemble(
                (title.ljust(_TITLE_WIDTH + 2 if column_lines else 0), "bold"), (column_lines, "dim")
            )
        )

    def print_check(self, text: str) -> None:
        self.console.print(Text.assemble(("  ✓ ", "green"), text))

    async def print_call(self, title: str, result: Result, progress: CallProgress) -> None:
        if self.console.is_terminal:
            with Live(console=self.console, auto_refresh=False, transient=True) as live:
                for passed_gate_count in range(progress.passed_gate_count + 1):
                    live.update(_render_progress(title, passed_gate_count, "○", "bold"), refresh=True)
                    await asyncio.sleep(_SECONDS_PER_GATE)
        symbol, color, label = _EVENT_STYLES[progress.event]
        self.console.print(
            _render_progress(title, progress.passed_gate_count, symbol, color).append(
                f"  {progress.code or label}", color
            )
        )


def _render_progress(title: str, passed_gate_count: int, symbol: str, style: str) -> Text:
    remaining_gate_count = len(list_gates()) - passed_gate_count - 1
    return Text.assemble(
        f"  {title:<{_TITLE_WIDTH}}",
        ("●──" * passed_gate_count, "green"),
        (symbol, style),
        ("  ·" * remaining_gate_count, "dim"),
    )
