import pytest
from rich.cells import cell_len

from gateline.cli.table import format_table

ID = "0194b3a1-7c2e-7000-8000-0123456789ab"


def test_in_a_pipe_each_row_is_one_escaped_line():
    rows = [("name", "note", "n"), ("東京", "[bold]a\n\x1b[2K", 1), ("b", None, 0)]
    assert list(format_table(rows, None)) == [
        "name  note              n",
        "東京  [bold]a\\n\\x1b[2K  1",
        "b                       0",
    ]


def test_in_a_pipe_a_huge_cell_is_not_truncated_and_does_not_widen_other_rows():
    huge, other = format_table([("x" * 10**6, "end"), ("y", "end")], None)
    assert (huge, len(other) < 300) == ("x" * 10**6 + "  end", True)


@pytest.mark.parametrize("text", ["some words to fold " * 20, "x" * 5000, "東京" * 99])
def test_on_a_terminal_a_cell_wraps_within_its_column_and_an_id_stays_on_one_line(text):
    first, *rest = lines = list(format_table([(ID, "pay", text)], 80))
    margin = len(f"{ID}  pay  ")
    assert first.startswith(f"{ID}  pay  ") and all(line[:margin].isspace() for line in rest)
    assert max(map(cell_len, lines)) <= 80
    assert "".join(line[margin:] for line in lines).replace(" ", "") == text.replace(" ", "")


def test_a_terminal_too_narrow_for_the_columns_still_gets_every_character():
    row = ["abcdef", "ghijkl", "東京都"]
    assert sorted("".join(format_table([row], 1)).replace(" ", "")) == sorted("".join(row))
