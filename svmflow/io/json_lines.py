"""Read JSON Lines: one object on each line."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from svmflow.errors import InputError
from svmflow.io.categories import MAX_EXACT_INTEGER
from svmflow.io.cells import Cells, RawColumn
from svmflow.io.columnar import build_header, read_arrow, report_parse_errors
from svmflow.io.header import MAX_COLUMNS, ReadOptions

_HINT = "Each line must hold one object in UTF-8."


class _SparseColumn:
    """The values of one key, for the rows that have it. Numbers are stored unboxed."""

    def __init__(self) -> None:
        self._number_rows, self._numbers = array("i"), array("d")
        self._other_rows, self._other_codes = array("i"), array("i")
        self._code_by_text: dict[str, int] = {}

    def append(self, row: int, value: Any) -> None:
        kind = type(value)
        if kind is float or (kind is int and abs(value) < MAX_EXACT_INTEGER):
            self._number_rows.append(row)
            self._numbers.append(value)
        elif value is not None:
            text = json.dumps(value) if kind is bool else str(value)
            self._other_rows.append(row)
            self._other_codes.append(self._code_by_text.setdefault(text, len(self._code_by_text)))

    def to_raw_column(self, name: str, row_count: int) -> RawColumn:
        numbers = read_arrow(name, pa.array(np.array(self._numbers)))
        missing_code = self._code_by_text.setdefault("", len(self._code_by_text))
        texts = pa.array(list(self._code_by_text), pa.string())
        codes: Any = np.full(row_count, missing_code, np.int32)
        codes[self._other_rows] = self._other_codes
        codes[self._number_rows] = numbers.codes + len(texts)
        padded = np.append(np.full(len(texts), np.nan), numbers.typed_values["number"])
        raw_values = pa.concat_arrays([texts, numbers.raw_values])
        column = RawColumn(name, raw_values, codes, {"number": padded} if self._numbers else {})
        return column.take(slice(None))  # Drops "" if no row is missing.


def read_json_lines(content: bytes, options: ReadOptions) -> Cells:
    """The key b of a nested object a is the column a.b. A key's values may have mixed types."""
    sparse_columns: dict[str, _SparseColumn] = defaultdict(_SparseColumn)
    lines = array("q")
    for line, items in _iterate_records(content, options):
        for name, value in items:
            sparse_columns[name].append(len(lines), value)
        lines.append(line)
        if len(sparse_columns) > MAX_COLUMNS + 1:
            raise InputError(
                f"{options.source}, line {line}: the distinct keys are past the limit of "
                f"{MAX_COLUMNS:,} columns. Use the same keys on each line."
            )
        options.validate_row_count(len(lines))
    options.validate_cell_count(len(lines) * len(sparse_columns))
    header = build_header(list(sparse_columns), options)
    with report_parse_errors(options, "JSON Lines", _HINT):  # An escape of half a character.
        columns = [
            column.to_raw_column(name, len(lines))
            for name, column in zip(header.names, sparse_columns.values(), strict=True)
        ]
    return Cells(options.source, "line", header.raw_names, columns, np.array(lines))


def _iterate_records(
    content: bytes, options: ReadOptions
) -> Iterator[tuple[int, Iterable[tuple[str, Any]]]]:
    """Yield the number of each line that is not empty, and its flattened keys and values."""
    # Python writes a missing float as NaN, which standard JSON lacks.
    decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
    for line, text in enumerate(content.splitlines(), 1):
        if not text.strip():
            continue
        try:
            if not isinstance(record := decoder.decode(text.decode()), dict):
                raise ValueError("it is not an object")
            is_nested = dict in map(type, record.values())
            items = list(_flatten_record(record)) if is_nested else record.items()
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{options.source}, line {line}: invalid JSON Lines ({cause}). {_HINT}"
            ) from None
        yield line, items


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
