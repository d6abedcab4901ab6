"""Parse cells into features by a known schema, for both training and prediction."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svmflow.data.columns import ColumnSchema, get_input_names, match_names
from svmflow.data.dataset import Categories, Features
from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.io import legacy
from svmflow.io.categories import encode_categories
from svmflow.io.cells import (
    PADDING,
    PLAIN_NUMBER,
    Cells,
    ParseResult,
    RawColumn,
    apply_rewrites,
    iterate_decodings,
    match_pattern,
    to_floats,
    to_mask,
)
from svmflow.io.datetimes import DateFields, TimeFields, parse_dates, parse_durations
from svmflow.io.expressions import FeatureError, parse_expression
from svmflow.io.numbers import NumberParser
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

INVALID = "invalid"  # In data.missing_values, every cell that does not parse.
MAX_TEXT_LENGTH = 100_000  # Characters in one cell.
_MAX_LISTED_VALUES = 10  # For each column and error message.
_MAX_LISTED_LINES = 60
_MIDNIGHT_REWRITES = ((r" 00:00:00(\.0+)?Z?$", ""),)


@dataclass(frozen=True)
class ParsedColumn:
    schema: ColumnSchema
    distinct_values: FloatArray  # The number or category index of each distinct value.
    categories: Categories
    codes: IndexArray  # Each row's index into `distinct_values`.

    def get_values(self, rows: slice) -> FloatArray:
        return self.distinct_values[self.codes[rows]]


class Parser:
    """Parses the columns of one table, and collects their invalid cells into one error."""

    def __init__(self, cells: Cells, numbers: NumberParser | None = None) -> None:
        self.cells, self.numbers = cells, numbers or NumberParser(cells)
        self.notes: list[str] = []
        self._error_lines: list[str] = []

    def parse(
        self, column: RawColumn, schema: ColumnSchema, training_keys: Sequence[str] = ()
    ) -> ParsedColumn:
        """Invalid cells become NaN, so call `raise_if_invalid` before using the result."""
        column = clear_missing_values(column, schema.missing_values)
        if legacy.is_legacy(schema):
            column = legacy.convert_periods(column, schema, training_keys)
        if schema.is_text:
            lengths = pc.utf8_length(column.values).to_numpy().astype(float)
            errors = {f"is longer than {MAX_TEXT_LENGTH:,} characters": lengths > MAX_TEXT_LENGTH}
            lengths = self._record_errors(column, schema, ParseResult(lengths, errors))
            column = column.clear_values(np.isnan(lengths))
        if schema.is_categorical:
            keys = self._compute_keys(column, schema, training_keys)
            return ParsedColumn(
                schema, *encode_categories(column, keys, training_keys), column.codes
            )
        result = self._parse_values(column, schema)
        values = self._record_errors(column, schema, result)
        return ParsedColumn(
            schema, apply_special_values(values, column, schema), Categories(), column.codes
        )

    def select_rows(self, rows: IndexArray) -> None:
        """Continue with a subset of the rows, and keep the errors and notes so far."""
        if len(rows) < len(self.cells):
            self.cells = self.cells.take(rows)
            self.numbers = NumberParser(self.cells)

    def raise_if_invalid(self, hint: str, parameter: str | None = None) -> None:
        unique_lines = list(dict.fromkeys(self._error_lines))  # Several features share a column.
        if lines := unique_lines[:_MAX_LISTED_LINES]:
            if omitted_count := len(unique_lines) - len(lines):
                lines.append(f"{omitted_count:,} more line(s) of errors are omitted.")
            raise InputError("\n".join([*lines, hint]), parameter)

    def _parse_values(self, column: RawColumn, schema: ColumnSchema) -> ParseResult:
        if schema.kind == "date":
            dates = DateFields.from_column(column)
            times = TimeFields.from_strings(dates.times)
            if legacy.is_legacy(schema):
                dates, times = legacy.adjust_dates(dates, times, schema)
            return parse_dates(self.cells, column, schema, dates, times)
        if schema.time_format:
            return parse_durations(column, schema)
        if legacy.is_legacy(schema):
            return legacy.parse_numbers(self.numbers, column, schema)
        return self.numbers.parse(column, schema)

    def _compute_keys(
        self, column: RawColumn, schema: ColumnSchema, training_keys: Sequence[str]
    ) -> list[str | None]:
        values = column.values.to_pylist()
        keys = [legacy.compute_key(value, schema) for value in values]
        non_ascii = [index for index, value in enumerate(values) if not value.isascii()]
        known_keys = set(training_keys) if non_ascii else set()
        for index in non_ascii if known_keys else ():
            forms = chain(
                [values[index]],
                legacy.iterate_garbled_forms(values[index], schema),
                iterate_decodings(values[index], self.cells.encoding),
            )
            form_keys = (legacy.compute_key(form, schema) for form in forms)
            keys[index] = next((key for key in form_keys if key in known_keys), keys[index])
        return keys

    def _record_errors(
        self, column: RawColumn, schema: ColumnSchema, result: ParseResult
    ) -> FloatArray:
        """Return the values with NaN for the invalid ones. Each is reported once."""
        is_invalid = np.zeros(len(result.values), bool)
        is_accepted = INVALID in map(str.casefold, schema.missing_values)
        for message, mask in result.errors.items():
            if not is_accepted and (mask & ~is_invalid).any():
                self._error_lines += self._describe_errors(column, mask & ~is_invalid, message)
            is_invalid |= mask
        if not is_invalid.any():
            return result.values
        if is_accepted:
            rows = np.flatnonzero(is_invalid[column.codes])
            self.notes.append(
                f"Read {len(rows):,} invalid cell(s) of {quote_text(column.name)} as missing, "
                f"first on {self.cells.row_noun} {self.cells.lines[rows[0]]}."
            )
        return np.where(is_invalid, np.nan, result.values)

    def _describe_errors(self, column: RawColumn, mask: BoolArray, message: str) -> list[str]:
        rows = np.flatnonzero(mask[column.codes])
        first_rows = np.sort(rows[np.unique(column.codes[rows], return_index=True)[1]])
        lines = []
        for row in first_rows[:_MAX_LISTED_VALUES]:
            count = column.counts[column.codes[row]]
            repeats = f" ({count:,} rows)" if count > 1 else ""
            lines.append(f"{self.cells.describe_cell(column, row)} {message}{repeats}.")
        if omitted_count := len(first_rows) - len(lines):
            lines.append(
                f"Column {quote_text(column.name)} has {omitted_count:,} more such value(s)."
            )
        return lines


def clear_missing_values(column: RawColumn, missing_values: Sequence[str]) -> RawColumn:
    """Empty the cells that data.missing_values lists. Numbers match by value."""
    markers = [value.strip(PADDING).lower() for value in missing_values]
    if not (markers := [marker for marker in markers if marker != INVALID]):
        return column
    values = column.values
    if "date" in column.typed_values:
        values = apply_rewrites(values, _MIDNIGHT_REWRITES)
    mask = to_mask(pc.is_in(pc.utf8_lower(values), pa.array(markers)))
    if numbers := parse_numeric_markers(markers):
        mask |= np.isin(to_floats(values, match_pattern(values, PLAIN_NUMBER)), numbers)
    return column.clear_values(mask)


def parse_numeric_markers(missing_values: Sequence[str]) -> list[float]:
    return [float(value) for value in missing_values if re.fullmatch(PLAIN_NUMBER, value.strip())]


def apply_special_values(values: FloatArray, column: RawColumn, schema: ColumnSchema) -> FloatArray:
    """Replace the schema's sentinels with NaN, and its words for zero with 0."""
    if schema.sentinels:
        comparable = np.floor(values) if schema.kind == "date" else values
        values = np.where(np.isin(comparable, schema.sentinels), np.nan, values)
    return np.where(column.is_in(schema.literal), 0.0, values) if schema.literal else values


def parse_as_trained(
    cells: Cells, schemas: list[ColumnSchema], training_keys: Sequence[Sequence[str]]
) -> list[ParsedColumn]:
    parser, names = Parser(cells), get_input_names(schemas)
    columns = dict(zip(names, cells.get_columns(names), strict=True))

    def parse_column(schema: ColumnSchema, keys: Sequence[str] = ()) -> ParsedColumn:
        if not schema.repeated:
            validate_unique_name(cells, columns[schema.name])
        parser.numbers.clear_cache()  # Bounds the memory to one column's candidates.
        return parser.parse(columns[schema.name], schema, keys)

    parsed = [
        compute_feature(schema, list(map(parse_column, schema.inputs)))
        if schema.expression
        else parse_column(schema, keys)
        for schema, keys in zip(schemas, training_keys, strict=True)
    ]
    parser.raise_if_invalid("Correct each cell, or leave it blank.")
    return parsed


def compute_feature(schema: ColumnSchema, inputs: list[ParsedColumn]) -> ParsedColumn:
    """Evaluate `schema.expression` on the parsed columns of `schema.inputs`."""
    expression = parse_expression(schema.name, schema.expression)
    columns = list(assemble_features(inputs).iterate_columns())
    names = [column.name for column in schema.inputs]
    indices = {name: find_input_index(schema.name, name, names) for name in expression.column_names}
    values = expression.evaluate({name: columns[index] for name, index in indices.items()})
    return ParsedColumn(schema, values, Categories(), np.arange(len(values)))


def find_input_index(feature_name: str, name: str, column_names: list[str]) -> int:
    if not (indices := match_names([name], column_names)):
        matches = format_close_matches(name, column_names)
        message = f"the table has no column {quote_text(name)}. The nearest: {matches}."
        raise FeatureError(feature_name, message)
    return indices[name]


def read_as_trained(cells: Cells, training_features: Features) -> Features:
    keys = [categories.keys for categories in training_features.categories]
    return assemble_features(parse_as_trained(cells, training_features.columns, keys))


def validate_unique_name(cells: Cells, column: RawColumn) -> None:
    if cells.has_duplicate_name(column):
        raise InputError(
            f"{cells.source}: the name {quote_text(column.name)} is repeated, and either "
            "column could be meant. Rename one of them."
        )


def assemble_features(columns: list[ParsedColumn], rows: slice = slice(None)) -> Features:
    values = np.empty((len(columns), len(columns[0].codes[rows])))
    for column, out in zip(columns, values, strict=True):
        column.distinct_values.take(
            column.codes[rows], out=out, mode="clip"
        )  # "raise" would copy `out`.
    values += 0.0  # No negative zero: its position after a sort depends on the processor.
    return Features(
        [column.schema for column in columns], [column.categories for column in columns], values.T
    )
