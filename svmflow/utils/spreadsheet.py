"""Write CSV that is safe from formula injection and terminal escape sequences."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
# A sign followed by digits alone is a number, however they are grouped.
_SIGNED_NUMBER = re.compile(r"\s*[+-][$€£]?[0-9.,' ]*([eE][+-]?[0-9]+)?[%€]?\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line feed.


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    is_formula = _FORMULA_START.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return "'" + cell if is_formula else cell


def escape_for_terminal(cell: str) -> str:
    """Escape formulas and control characters in `cell`."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", escape_formula(cell))


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV. The caller must escape formulas in user-supplied text."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()
