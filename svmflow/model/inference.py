"""Rows for inference, from cells, a DataFrame or dicts, parsed with the model's column schemas."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from svmflow.data.columns import ColumnSchema, get_input_names
from svmflow.data.dataset import Categories, Features
from svmflow.errors import InputError, quote_text
from svmflow.io.cells import Cells
from svmflow.io.columnar import is_data_frame, read_frame, read_objects, read_series
from svmflow.io.header import Header, ReadOptions, find_header
from svmflow.io.parsing import (
    ParsedColumn,
    assemble_features,
    compute_feature,
    parse_as_trained,
    parse_numeric_markers,
)
from svmflow.io.target import read_labelled_target
from svmflow.io.units import is_unit_optional
from svmflow.model.table_model import TableModel
from svmflow.monitoring.drift import ColumnComparison
from svmflow.utils.types import FloatArray, IndexArray, TargetArray

_MAX_BATCH_CELLS = 2**21
_MAX_BATCH_ROWS = 2**16  # As Python strings, cells take far more memory than numbers.


def format_row(model: TableModel, cells: Cells, row_index: int) -> list[str]:
    """Return each feature's cell as written, or the value of its expression. "" is missing."""
    row, texts = cells.take(np.array([row_index])), []
    for schema in model.columns:
        if schema.expression:
            (value,) = parse_as_trained(row, [schema], [()])[0].get_values(slice(None))
            texts.append("" if np.isnan(value) else schema.format_value(value))
        else:
            texts.append(row.get_columns([schema.name])[0].get_value(0))
    return texts


@dataclass(frozen=True)
class InferenceData:
    model: TableModel
    parsed: list[ParsedColumn]

    @classmethod
    def from_cells(cls, model: TableModel, cells: Cells) -> InferenceData:
        return cls(model, parse_as_trained(cells, model.columns, model.categories))

    def __len__(self) -> int:
        return len(self.parsed[0].codes)

    def take(self, row_indices: IndexArray) -> InferenceData:
        parsed = [replace(column, codes=column.codes[row_indices]) for column in self.parsed]
        return InferenceData(self.model, parsed)

    def get_features(self, rows: slice = slice(None)) -> Features:
        return assemble_features(self.parsed, rows)

    def transform(self, rows: slice = slice(None)) -> FloatArray:
        return self.model.preprocessor.transform(self.get_features(rows))

    def iter_batches(self, row_count: int | None = None, min_width: int = 1) -> Iterator[slice]:
        """Yield slices that are small enough to bound the memory of their encoded columns."""
        width = max(
            self.model.preprocessor.encoder.output_count, len(self.model.classes), min_width
        )
        step = min(_MAX_BATCH_CELLS // width + 1, _MAX_BATCH_ROWS)
        row_count = len(self) if row_count is None else row_count
        return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))

    def compare_columns(self) -> Iterator[ColumnComparison]:
        columns = zip(self.parsed, self.model.summaries, self.model.categories, strict=True)
        for parsed, summary, categories in columns:
            values = parsed.get_values(slice(None))
            yield ColumnComparison(
                parsed.schema, parsed.categories, values, summary, categories, len(self.parsed)
            )

    def collect_diagnostics(self) -> tuple[list[str], list[str]]:
        """Return a note for each column with unseen categories, and a warning for each drift."""
        notes, warnings = [], []
        for comparison in self.compare_columns():
            if count := comparison.unseen_row_count:
                name = quote_text(comparison.column.name)
                notes.append(f"{count:,} row(s) have a value of {name} that training never saw.")
            if warning := comparison.get_warning():
                warnings.append(warning)
        return notes, warnings


_RECORDS_SOURCE = "the input"
_MAX_FAST_PATH_ROWS = 16
_NUMBER_TYPES = (int, float, np.int64, np.float64)
_PLAIN = re.compile(r"-?[0-9]{1,15}(\.(?P<decimals>[0-9]{1,20}))?")


def read_rows(model: TableModel, rows: Any) -> InferenceData:
    names = get_input_names(model.columns)
    if isinstance(rows, pd.Series):
        rows = rows.to_frame() if names == [rows.name] else rows.to_dict()  # A column, or a row.
    if isinstance(rows, Mapping):
        holds_columns = any(map(pd.api.types.is_list_like, rows.values()))
        rows = _build_frame(rows) if holds_columns and not _is_record(rows, names) else [rows]
    is_small_frame = isinstance(rows, pd.DataFrame) and len(rows) <= _MAX_FAST_PATH_ROWS
    if is_small_frame and rows.columns.is_unique and set(names) <= set(rows.columns):
        by_name = dict(zip(rows.columns, rows.to_numpy(object).T.tolist(), strict=True))
        return _read_small_batch(model, by_name, "the DataFrame")
    if is_data_frame(rows):
        return InferenceData.from_cells(model, read_frame(rows, names))
    if not (isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)):
        raise InputError(
            "expected rows with named columns: a DataFrame, a dict or a list of dicts, "
            f"not {type(rows).__name__}."
        )
    if len(rows) <= _MAX_FAST_PATH_ROWS and all(name in row for row in rows for name in names):
        return _read_small_batch(
            model, {name: [row[name] for row in rows] for name in names}, _RECORDS_SOURCE
        )
    # A key that only some records lack is missing in those.
    keys = list(dict.fromkeys(key for row in rows for key in row))
    header = find_header(
        [Header(0, list(map(str, keys)))], ReadOptions(_RECORDS_SOURCE, names), "row"
    )
    columns = [
        read_objects(name, _replace_missing([row.get(key) for row in rows]))
        for name, key in zip(header.names, keys, strict=True)
    ]
    return InferenceData.from_cells(
        model, Cells(_RECORDS_SOURCE, "row", header.raw_names, columns, np.arange(len(rows)))
    )


def read_targets(model: TableModel, targets: Any) -> TargetArray:
    column = read_series(model.target, pd.DataFrame(targets).squeeze(axis=1))
    cells = Cells("y", "row", [model.target], [column], np.arange(len(column.codes)))
    return read_labelled_target(cells, model.target_schema, model.classes)


def _is_record(row: Mapping[Any, Any], names: list[str]) -> bool:
    """A record may hold a list too, under a key that the model does not read."""
    return all(name in row and not pd.api.types.is_list_like(row[name]) for name in names)


def _build_frame(columns: Mapping[Any, Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(columns)
    except ValueError:
        raise InputError(
            "the dict's columns differ in length. Give each one value per row."
        ) from None


def _replace_missing(values: list[Any]) -> list[Any]:
    return [None if pd.isna(value) is True else value for value in values]


def _read_small_batch(
    model: TableModel, columns: dict[str, list[Any]], source: str
) -> InferenceData:
    """A call to Arrow costs more than a row's prediction, so plain numbers bypass it."""
    row_indices = np.arange(len(next(iter(columns.values()))))

    def parse_column(schema: ColumnSchema, training_keys: Sequence[str] = ()) -> ParsedColumn:
        if schema.expression:
            return compute_feature(schema, list(map(parse_column, schema.inputs)))
        values = _replace_missing(columns[schema.name])
        if (numbers := _parse_plain_numbers(values, schema)) is not None:
            return ParsedColumn(schema, np.array(numbers, float), Categories(), row_indices)
        column = read_objects(schema.name, values)
        cells = Cells(source, "row", [schema.name], [column], row_indices)
        return parse_as_trained(cells, [schema], [training_keys])[0]

    parsed = map(parse_column, model.columns, model.categories, strict=True)
    return InferenceData(model, list(parsed))


def _parse_plain_numbers(values: Sequence[Any], schema: ColumnSchema) -> list[float] | None:
    """Return the numbers, or None if a parsing rule could interpret one of them otherwise."""
    if schema.kind != "number" or schema.time_format or schema.symbol == "%":
        return None
    if not is_unit_optional(schema.unit) and schema.legacy_format is None:
        return None
    for value in values:
        if isinstance(value, str):
            plain = _PLAIN.fullmatch(value)
            may_be_thousands = plain and len(plain["decimals"] or "") == 3
            if not plain or (may_be_thousands and schema.decimal_comma is not False):
                return None
        elif value is not None and not (type(value) in _NUMBER_TYPES and abs(value) < 1e15):
            return None
    missing = [*schema.sentinels, *parse_numeric_markers(schema.missing_values)]
    return [
        math.nan if value is None or float(value) in missing else float(value) for value in values
    ]
