"""Plain-text table formatting. Cells are wrapped, never truncated.

Rich's table measures and styles each cell, which takes seconds for a long list of requests.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from gateline.core.untrusted import escape_nonprintable

_COLUMN_SEPARATOR = "  "
_MAX_UNWRAPPED_WIDTH = 200
"""Without wrapping, a longer cell overflows its column instead of widening it for every row."""


def format_table(rows: Iterable[Sequence[object]], max_width: int | None) -> Iterator[str]:
    """Yield the table's lines. If `max_width` is None, as for a pipe, each row is one line."""
    escaped_rows = [["" if cell is None else escape_nonprintable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_measure_width, column)) for column in zip(*escaped_rows, strict=True)]
    widths = (
        [min(width, _MAX_UNWRAPPED_WIDTH) for width in widths]
        if max_width is None
        else _clamp_widths(widths, max_width)
    )
    for row in escaped_rows:
        for cells in (
            [row]
            if max_width is None
            else zip_longest(*map(_wrap_cell, row, widths, strict=True), fillvalue="")
        ):
            padded_cells = (
                cell + " " * (width - _measure_width(cell)) for cell, width in zip(cells, widths, strict=True)
            )
            yield _COLUMN_SEPARATOR.join(padded_cells).rstrip()


def _clamp_widths(widths: list[int], max_width: int) -> list[int]:
    """Shrink the widest columns until the table fits in `max_width`.

    The first column may use 3/5 of the width, so that its id or name stays on one line for copying.
    """
    first_width, other_widths = widths[0], widths[1:]
    max_width -= len(_COLUMN_SEPARATOR) * len(other_widths)
    first_width = min(first_width, max(max_width - sum(other_widths), max_width * 3 // 5, 2))
    fitting_limits = (
        limit
        for limit in range(max_width, 2, -1)
        if first_width + sum(min(w, limit) for w in other_widths) <= max_width
    )
    limit = next(fitting_limits, 2)
    return [first_width, *(min(width, limit) for width in other_widths)]


def _wrap_cell(text: str, width: int) -> list[str]:
    if _measure_width(text) <= width:
        return [text]
    # textwrap counts characters rather than terminal cells, and is quadratic in the length of a word.
    if text.isascii() and len(text) < 1000:
        return textwrap.wrap(text, width, break_on_hyphens=False, drop_whitespace=False)
    return chop_cells(text, width)


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
