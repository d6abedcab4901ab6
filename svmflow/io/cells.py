"""The raw cells of a table, with the line number of each row, and Arrow string helpers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svmflow.data.columns import match_names
from svmflow.errors import InputError, quote_text
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

DASHES = ("-", "--", "\N{EN DASH}", "\N{EM DASH}")
# Stored models depend on this list: a new entry changes their input.
MISSING_MARKERS = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "none", "nil", "missing", "\\n"),
    *("?", ".", *DASHES),
    *("#n/a", "#na", "#null!", "#div/0!", "#value!", "#ref!", "#num!"),
)
PADDING = " \t\n\r\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\ufeff\"'"
PLAIN_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
SECONDS_PER_DAY = 86_400
# A later file needs this many contradicting rows to override a trained decimal separator or
# day order. Fewer are more likely typos.
MIN_ROWS_TO_OVERRIDE = 3
_CODE_PAGES = ("cp1252", "cp1251", "cp1250", *(f"cp{number}" for number in range(1253, 1259)))

# "percent" is a number with a workbook's percent format, "date" is in days since 1970, and
# "duration" in seconds. "ticks" and "ordinal" are the integers that store a duration and a
# pandas Period; only legacy models read them.
CellType = Literal["number", "percent", "date", "duration", "ticks", "ordinal"]


@dataclass(frozen=True)
class RawColumn:
    """A dictionary-encoded column. All parsing works on its distinct values."""

    name: str
    raw_values: Any  # The distinct values, as an Arrow string array.
    codes: IndexArray  # Each row's index into them.
    typed_values: Mapping[CellType, FloatArray] = field(
        default_factory=dict
    )  # NaN for other types.

    @classmethod
    def from_strings(cls, name: str, arrays: Sequence[Any]) -> RawColumn:
        """Concatenate Arrow string arrays, which may be chunked or dictionary-encoded."""
        chunks = [chunk for array in arrays for chunk in getattr(array, "chunks", [array])]
        chunks = chunks or [pa.array([], pa.string())]
        encoded = pa.concat_arrays([chunk.dictionary_encode() for chunk in chunks])
        return cls(name, encoded.dictionary, encoded.indices.to_numpy())

    @cached_property
    def values(self) -> Any:
        """The distinct values, without surrounding spaces and quotes."""
        trimmed = pc.utf8_trim(self.raw_values, PADDING)
        return (
            self.raw_values if trimmed.equals(self.raw_values) else trimmed
        )  # Avoid a second copy.

    @cached_property
    def texts(self) -> Any:
        """The values to parse as text. Those of typed cells are empty."""
        if not self.typed_values:
            return self.values
        return pc.if_else(np.isnan(list(self.typed_values.values())).all(axis=0), self.values, "")

    @cached_property
    def counts(self) -> IndexArray:
        return np.bincount(self.codes, minlength=len(self.raw_values))

    @cached_property
    def is_missing(self) -> BoolArray:
        return self.is_in(MISSING_MARKERS)

    @property
    def distinct_count(self) -> int:
        """The number of distinct non-missing values."""
        return int(np.count_nonzero(~self.is_missing))

    def is_in(self, lowercase_values: Sequence[str]) -> BoolArray:
        value_set = pa.array(lowercase_values, pa.string())
        return to_mask(pc.is_in(pc.ascii_lower(self.values), value_set))

    def get_typed_values(self, cell_type: CellType) -> FloatArray:
        return self.typed_values.get(cell_type, np.full(len(self.raw_values), np.nan))

    def get_value(self, row: int) -> str:
        return self.values[self.codes[row]].as_py()

    def take(self, rows: IndexArray | slice) -> RawColumn:
        codes = self.codes[rows]
        is_used = np.zeros(len(self.raw_values), bool)
        is_used[codes] = True
        typed_values = {name: values[is_used] for name, values in self.typed_values.items()}
        new_codes: Any = np.cumsum(is_used, dtype=np.int32) - 1
        return RawColumn(self.name, self.raw_values.filter(is_used), new_codes[codes], typed_values)

    def clear_values(self, mask: BoolArray) -> RawColumn:
        """Return a copy in which the distinct values selected by `mask` are empty."""
        if not mask.any():
            return self
        typed_values = {
            name: np.where(mask, np.nan, values) for name, values in self.typed_values.items()
        }
        return RawColumn(self.name, pc.if_else(mask, "", self.raw_values), self.codes, typed_values)


@dataclass(frozen=True)
class Cells:
    source: str  # The name of the file in messages.
    row_noun: str  # "line" or "row".
    header: list[str]  # May repeat a name. The names of `columns` are unique.
    columns: list[RawColumn]
    lines: IndexArray
    separator: str = ""
    notes: list[str] = field(default_factory=list)  # Decisions made while opening the file.
    encoding: str = "utf-8"

    def __len__(self) -> int:
        return len(self.lines)

    def get_columns(self, names: Sequence[str]) -> list[RawColumn]:
        """Return the columns with these names, which must exist."""
        indices = match_names(names, [column.name for column in self.columns])
        return [self.columns[indices[name]] for name in names]

    def has_duplicate_name(self, column: RawColumn) -> bool:
        return self.header.count(column.name) > 1

    def take(self, rows: IndexArray) -> Cells:
        if len(rows) == len(self):
            return self
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[rows])

    def find_rows(self, values: Sequence[str]) -> IndexArray:
        """Return the indices of the rows whose cells equal `values`."""
        rows = np.arange(len(self))
        for column, value in zip(self.columns, values, strict=True):
            is_equal = to_mask(pc.equal(column.values, value.strip(PADDING)))
            if not is_equal.any():
                return rows[:0]
            rows = rows[is_equal[column.codes[rows]]]
        return rows

    def find_empty_rows(self) -> IndexArray:
        return self.find_rows([""] * len(self.columns))

    def describe_row(self, row: int) -> str:
        return f"{self.source}, {self.row_noun} {self.lines[row]}"

    def describe_cell(self, column: RawColumn, row: int) -> str:
        return (
            f"{self.describe_row(row)}, column {quote_text(column.name)}: "
            f"{quote_text(column.get_value(row))}"
        )

    def raise_if_any(self, column: RawColumn, mask: BoolArray, message: str) -> None:
        """Raise an error at the first row that holds a distinct value selected by `mask`."""
        if mask.any():
            row = int(mask[column.codes].argmax())
            raise InputError(f"{self.describe_cell(column, row)} {message}")


@dataclass(frozen=True)
class ParseResult:
    """The number that each distinct value of a column stands for."""

    values: FloatArray
    errors: dict[str, BoolArray]  # For each error message, the distinct values that it applies to.


def iterate_decodings(text: str, encoding: str) -> Iterator[str]:
    """Yield the bytes of `text` as the Windows code pages decode them.

    The encoding of a file with few non-ASCII words is ambiguous, so a training file and a later
    one can be decoded differently. The names and categories of training resolve that.
    """
    if not text.isascii() and not encoding.lower().startswith("utf"):
        content = text.encode(encoding, "replace")
        yield from (content.decode(code_page, "replace") for code_page in _CODE_PAGES)


def to_mask(booleans: Any) -> BoolArray:
    return booleans.to_numpy(zero_copy_only=False)


def to_floats(strings: Any, is_valid: BoolArray | None = None) -> FloatArray:
    """Cast Arrow strings to floats. The result is NaN where not `is_valid`, by default if empty."""
    if is_valid is None:
        is_valid = to_mask(pc.not_equal(strings, ""))
    numbers = np.full(len(strings), np.nan)
    numbers[is_valid] = strings.filter(is_valid).cast(pa.float64()).to_numpy()
    return numbers


def match_pattern(strings: Any, pattern: str) -> BoolArray:
    """Return which Arrow strings match the whole of `pattern`."""
    return to_mask(pc.match_substring_regex(strings, f"^(?:{pattern})$"))


def extract_groups(strings: Any, pattern: str, lowercase: bool = True) -> dict[str, Any]:
    """Return the named groups of a case-insensitive `pattern`; empty where it does not match."""
    # Matching is many times faster than extraction, so it filters first.
    matching = pc.if_else(match_pattern(strings, f"(?i){pattern}"), strings, None)
    extracted = pc.extract_regex(matching, f"(?i)^(?:{pattern})$")
    groups = {
        group.name: values.fill_null("")
        for group, values in zip(extracted.type, extracted.flatten(), strict=True)
    }
    return (
        {name: pc.ascii_lower(values) for name, values in groups.items()} if lowercase else groups
    )


def apply_rewrites(strings: Any, rewrites: Sequence[tuple[str, str]]) -> Any:
    """Apply each (pattern, replacement) pair to the Arrow strings, in order."""
    for pattern, replacement in rewrites:
        if pc.any(pc.match_substring_regex(strings, pattern)).as_py():  # Faster than replacing.
            strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings
