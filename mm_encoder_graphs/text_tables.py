"""Tables for the terminal."""

from collections.abc import Sequence

from tabulate import tabulate


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is aligned left, and the others right."""
    first = ["left"] if rows else None  # tabulate 0.9 cannot align the columns of an empty table
    return tabulate(rows, headers, "plain", stralign="right", colalign=first, disable_numparse=True)
