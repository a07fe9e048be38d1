"""Wrap text and tables to the terminal's width. A wide character, such as a CJK one, counts as two columns."""

from collections.abc import Sequence

import wcwidth
from tabulate import tabulate

TERMINAL_WIDTH = 100
COLUMN_GAP = 2  # the spaces between columns in tabulate's "plain" format
HEADING_WIDTH = 9  # a column heading wraps at this width, unless the column is wider


def wrap_text(text: str, width: int = TERMINAL_WIDTH) -> str:
    return "\n".join(wcwidth.wrap(text, width, break_on_hyphens=False))


def compute_column_widths(
    header: Sequence[str], rows: Sequence[Sequence[str]], min_widths: dict[str, int]
) -> list[int]:
    """Return each column's width, after shrinking those in `min_widths`, in that order, until the table fits."""
    widths = [
        max(map(wcwidth.width, [*heading.split(), *wrap_text(heading, HEADING_WIDTH).splitlines(), *cells]))
        for heading, *cells in zip(header, *rows, strict=True)
    ]
    for heading, min_width in min_widths.items():
        if heading in header and (excess_width := compute_total_width(widths) - TERMINAL_WIDTH) > 0:
            column_index = header.index(heading)
            widths[column_index] = max(widths[column_index] - excess_width, min(min_width, widths[column_index]))
    return widths


def compute_total_width(widths: Sequence[int]) -> int:
    return sum(widths) + COLUMN_GAP * (len(widths) - 1)


def format_grid(header: Sequence[str], rows: Sequence[Sequence[str]], widths: Sequence[int]) -> str:
    # The header is passed as a row, because tabulate adds two spaces to each column that has a header.
    wrapped_rows = [list(map(wrap_text, row, widths)) for row in (header, ["-" * width for width in widths], *rows)]
    return tabulate(wrapped_rows, tablefmt="plain", disable_numparse=True)
