"""Find the header, and the other rows that are not data: empty rows, totals and footers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import numpy as np

from svmflow.data.columns import match_names, normalize_name
from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.io.cells import Cells, RawColumn, match_pattern
from svmflow.io.numbers import NumberCandidates
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

MAX_HEADER_ROW = 200
MAX_COLUMNS = 10_000
MAX_BYTES = 2**31
MAX_CELLS = MAX_BYTES // 2  # As many as a CSV file can fill.
_MAX_EXTRA_HEADERS = 3
_MAX_CLOSING_ROWS = 5
_MAX_LABEL_COLUMNS = 5  # A subtotal's label is in one of the first columns.
_TOTAL_WORD = (
    r"((grand|sub|overall)[ -]?)?(totals?|sum)( (g[eé]n[eé]ral|geral))?"
    r"|(zwischen|gesamt)?summe|gesamt(ergebnis)?|totale|totaal|итого|всего|合计|总计|小计|合計|小計"
)
_TOTAL = re.compile(rf"(?i)({_TOTAL_WORD})( ?\(.*\))?\W*")
_SUBTOTAL = rf"(?i)(.*[ :-])?({_TOTAL_WORD})([ :(-].*)?"
_MEAN = re.compile(r"(?i)(average|avg|mean)\W*")
_RULER = r"[-=_+|:*\x{2013}\x{2014} ]*"
_ROW_COUNT = re.compile(r"(?i)[(\[]?[0-9,]+ (row|record)(s|\(s\))?\b.*")


class MissingColumnError(InputError):
    """No row holds all the required names."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True)
class ReadOptions:
    source: str  # The name of the file in messages.
    required_columns: Sequence[str]
    encoding: str = "auto"
    max_rows: int | None = None

    def is_within_limit(self, row_count: int) -> bool:
        return self.max_rows is None or row_count <= self.max_rows

    def validate_row_count(self, row_count: int) -> None:
        if not self.is_within_limit(row_count):
            raise InputError(
                f"{self.source} is past the limit of {self.max_rows:,} rows. Train on a sample."
            )

    def validate_cell_count(self, cell_count: int) -> None:
        if cell_count > MAX_CELLS:
            raise InputError(
                f"{self.source} has {cell_count:,} cells, past the limit of {MAX_CELLS:,}. "
                "Use fewer rows or columns."
            )

    def validate_size(self, byte_count: int) -> None:
        if byte_count > MAX_BYTES:
            raise InputError(
                f"{self.source} is past the limit of {MAX_BYTES / 2**30:g} GiB, unpacked. "
                "Use fewer rows or columns."
            )


@dataclass(frozen=True)
class Header:
    """A row that could be the header, as one separator splits it."""

    line: int  # The line on which the row ends.
    cells: list[str]
    separator: str = ""
    body_width: int = 0  # The median width of the next rows.

    @cached_property
    def raw_names(self) -> list[str]:
        return [cell.strip() or f"column {number}" for number, cell in enumerate(self.cells, 1)]

    @cached_property
    def names(self) -> list[str]:
        """A unique name for each column. Duplicates are numbered, as in pandas."""
        names, used_names = [], set(self.raw_names)
        duplicate_counts: dict[str, int] = {}
        for raw_name in self.raw_names:
            name = raw_name
            while raw_name in duplicate_counts and name in used_names:
                duplicate_counts[raw_name] += 1
                name = f"{raw_name}.{duplicate_counts[raw_name]}"
            duplicate_counts.setdefault(raw_name, 0)
            used_names.add(name)
            names.append(name)
        return names


def build_candidates(
    rows: Sequence[tuple[int, Sequence[str]]], separator: str = ""
) -> list[Header]:
    non_empty = [
        (line, trimmed) for line, cells in rows if (trimmed := trim_trailing_blanks(cells))
    ]
    widths = [len(cells) for _, cells in non_empty]
    return [
        Header(line, cells, separator, median_low(widths[index + 1 : index + 22] or [len(cells)]))
        for index, (line, cells) in enumerate(non_empty)
    ]


def trim_trailing_blanks(cells: Sequence[str]) -> list[str]:
    trimmed = list(cells)
    while trimmed and not trimmed[-1].strip():
        trimmed.pop()
    return trimmed


def find_header(candidates: list[Header], options: ReadOptions, row_noun: str) -> Header:
    """`row_noun` is "line" or "row", for messages."""
    if not candidates:
        raise MissingColumnError(
            f"{options.source} is empty. It needs a header, and a row for each example."
        )
    keys = {normalize_name(name) for name in options.required_columns}

    def compute_rank(row: Header) -> tuple[int, bool, int, int]:
        match_count = len(keys.intersection(map(normalize_name, row.cells)))
        # A title may hold a name too, but it is narrower than the rows below it.
        return match_count, len(row.cells) >= max(row.body_width, 2), -row.line, len(row.cells)

    header = max(candidates, key=compute_rank)
    if compute_rank(header)[0] == 0:
        header = max(candidates, key=lambda row: (min(len(row.cells), row.body_width), -row.line))
    location = f"{row_noun} {header.line}"
    if len(header.cells) > MAX_COLUMNS + 1:
        raise InputError(
            f"{options.source}, {location}: {len(header.cells):,} columns is past the "
            f"limit of {MAX_COLUMNS:,}."
        )
    indices = match_names(options.required_columns, header.names)
    if missing := [name for name in options.required_columns if name not in indices]:
        unmatched = set(header.names).difference(header.names[index] for index in indices.values())
        message = _describe_missing_columns(missing, sorted(unmatched), options, location)
        raise MissingColumnError(message, missing)
    return header


def _describe_missing_columns(
    missing: list[str], unmatched: list[str], options: ReadOptions, location: str
) -> str:
    omitted = f" and {len(missing) - 5} more" if missing[5:] else ""
    message = f"{options.source} has no column {', '.join(map(quote_text, missing[:5]))}{omitted}."
    if similar := [
        name for name in unmatched if normalize_name(name) == normalize_name(missing[0])
    ]:
        return f"{message} It could be {' or '.join(map(quote_text, similar))}: spell it exactly."
    if unmatched:
        message += (
            f" The nearest names on {location} are {format_close_matches(missing[0], unmatched)}."
        )
    if len(missing) < len(options.required_columns):
        return f"{message} Add the column, or correct its name."
    return f"{message} Correct the name or, if the header is missing, add one."


def find_data_rows(cells: Cells, verb: str) -> tuple[IndexArray, list[str]]:
    """Return the indices of the data rows, and notes on the others that begin with `verb`."""
    is_data = np.ones(len(cells), bool)
    notes = []

    def exclude(description: str, rows: IndexArray) -> None:
        is_data[rows] = False
        if len(rows):
            location = f"{cells.row_noun} {cells.lines[rows.min()]}"
            notes.append(f"{verb} {len(rows):,} {description}, first on {location}.")

    exclude("empty row(s)", _find_rulers(cells))
    exclude("repeat(s) of the header", cells.find_rows(cells.header))
    exclude("footer row(s)", _find_footers(cells, np.flatnonzero(is_data)))
    rows = np.flatnonzero(is_data)
    closing = _find_closing_totals(cells, rows)
    subtotals = _find_subtotals(cells, rows[: len(rows) - len(closing)])
    exclude("row(s) of totals", np.concatenate([subtotals, closing]))
    return np.flatnonzero(is_data), notes


def _find_rulers(cells: Cells) -> IndexArray:
    """Return the rows with only blanks and dashes. In a single column, a dash is a value."""
    if len(cells.columns) == 1:
        return cells.find_empty_rows()
    first, *others = cells.columns
    rows = np.flatnonzero(match_pattern(first.values, _RULER)[first.codes])
    for column in others:
        if not len(rows):
            break
        rows = rows[match_pattern(column.values.take(column.codes[rows]), _RULER)]
    return rows


def _find_footers(cells: Cells, rows: IndexArray) -> IndexArray:
    """Return the last rows that hold only a row count or a sentence, in their first cell."""
    first, *others = cells.columns

    def is_footer(row: int) -> bool:
        if first.counts[first.codes[row]] > 1 or any(other.get_value(row) for other in others):
            return False
        text = first.get_value(row)
        is_sentence = len(others) > 1 and re.search(r"[^\W\d]{3}(: | \S+ \S)", text)
        return bool(_ROW_COUNT.fullmatch(text) or is_sentence)

    end = len(rows)
    while end > max(0, len(rows) - _MAX_CLOSING_ROWS) and is_footer(rows[end - 1]):
        end -= 1
    return rows[end:] if end or len(rows) == 1 else rows[:0]


def _find_closing_totals(cells: Cells, rows: IndexArray) -> IndexArray:
    """Return the last rows that have a unique label such as "Total", and then only numbers."""
    end = len(rows)
    while end > max(2, len(rows) - _MAX_CLOSING_ROWS) and _get_summary_columns(
        cells, rows[end - 1]
    ):
        end -= 1
    start = end
    for index in range(end, len(rows)):
        label, *others = _get_summary_columns(cells, rows[index])
        # "Average" is also a rating, so the numbers must confirm it.
        if _MEAN.fullmatch(label.get_value(rows[index])) and not (
            others and all(_is_mean(column, rows[index], rows[:end]) for column in others)
        ):
            start = index + 1
    return rows[start:]


def _get_summary_columns(cells: Cells, row: int) -> list[RawColumn]:
    """Return the columns that `row` fills if it looks like a summary. The first has its label."""
    filled = [column for column in cells.columns if not column.is_missing[column.codes[row]]]
    if not filled or filled[0].counts[filled[0].codes[row]] > 1:
        return []
    label = filled[0].get_value(row)
    if not (_TOTAL.fullmatch(label) or _MEAN.fullmatch(label)):
        return []
    row_cells = (column.take(slice(row, row + 1)) for column in filled[1:])
    return filled if all(_find_numbers(cell)[0] for cell in row_cells) else []


def _is_mean(column: RawColumn, row: int, data_rows: IndexArray) -> bool:
    numbers = _parse_numbers(column)
    values = numbers[data_rows][~np.isnan(numbers[data_rows])]
    return len(values) > 1 and bool(abs(numbers[row] - values.mean()) <= 0.05 * values.std())


def _find_subtotals(cells: Cells, rows: IndexArray) -> IndexArray:
    """Return the rows labelled as totals whose numbers are sums of other rows."""
    is_candidate = np.zeros(len(rows), bool)
    for column in cells.columns[:_MAX_LABEL_COLUMNS]:
        if (is_label := match_pattern(column.texts, _SUBTOTAL)).any():
            is_candidate |= is_label[column.codes[rows]]
    if len(rows) > 2 and not cells.columns[0].get_value(rows[-1]):  # A total may have no label.
        is_candidate[-1] = True
    if not len(candidates := np.flatnonzero(is_candidate)):
        return rows[:0]
    # Block i holds the rows between candidates i - 1 and i.
    blocks = np.cumsum(is_candidate)[~is_candidate]
    sum_counts, number_counts = np.zeros((2, len(candidates)), int)
    for column in cells.columns:
        numbers = np.nan_to_num(_parse_numbers(column)[rows])
        totals, terms = numbers[candidates], numbers[~is_candidate]
        sums = np.bincount(blocks, terms, len(candidates) + 1)
        is_sum = np.zeros(len(candidates), bool)
        is_single = np.bincount(blocks, terms != 0, len(candidates) + 1) < 2
        # A sum of one term also occurs by chance, so it counts only beside longer ones.
        for expected, is_weak in (
            (sums[:-1], is_single[:-1]),
            (sums[1:], is_single[1:]),
            (sums.sum(), np.count_nonzero(terms) < 2),
        ):
            is_equal = (totals != 0) & (np.abs(totals - expected) <= 1e-4 * np.abs(totals))
            is_grand_total = np.ndim(expected) == 0
            if (is_equal & ~np.array(is_weak)).any() and (is_grand_total or is_equal.mean() >= 0.5):
                is_sum |= is_equal
        sum_counts += is_sum
        number_counts += totals != 0
    # Not every number is a sum, since a total row may hold means, but one match may be chance.
    return rows[candidates[(sum_counts > 0) & (3 * sum_counts >= number_counts)]]


def _parse_numbers(column: RawColumn) -> FloatArray:
    """Return each row's number, or NaN, without deciding on the column's format."""
    candidates = NumberCandidates.from_column(column)
    values = candidates.select_values({*candidates.separator_evidence} == {","})
    return np.where(np.abs(values) < 1e100, values, np.nan)[column.codes]


def _find_numbers(column: RawColumn) -> BoolArray:
    return NumberCandidates.from_column(column).is_number


def validate_single_header(cells: Cells, target: RawColumn) -> None:
    """Reject first rows that have an atypical target, and words where later rows have numbers."""
    head = cells.take(np.arange(min(len(cells), 20)))
    first_targets = target.take(slice(_MAX_EXTRA_HEADERS + 1))
    codes = first_targets.codes
    is_unique = target.counts[target.codes[: len(codes)]] == 1
    # Any value of a continuous target may be unique.
    is_atypical = first_targets.is_missing[codes] | (
        is_unique & ~_find_numbers(first_targets)[codes]
    )
    for column in head.columns if is_atypical[0] else []:
        is_number = _find_numbers(column)
        word_rows = np.flatnonzero((~is_number & ~column.is_missing)[column.codes])
        if not len(word_rows) or (last := word_rows[-1]) >= len(is_atypical):
            continue
        if is_atypical[: last + 1].all() and is_number[column.codes].sum() > 1:
            extent = f", as far as {cells.row_noun} {cells.lines[last]}" if last else ""
            raise InputError(
                f"{cells.describe_row(0)} looks like a row of units or an extra header "
                f"row{extent}: there "
                f"is {quote_text(column.get_value(word_rows[0]))} under {quote_text(column.name)}. "
                "Keep one header row, and remove the others."
            )
