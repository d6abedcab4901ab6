"""Read typed cells: Parquet, ARFF and LIBSVM files, DataFrames and Python objects."""

import datetime
import io
import re
from calendar import timegm
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy from pyarrow.parquet import ParquetFile
lazy from scipy.io.arff import loadarff
lazy from scipy.sparse import csr_array
lazy from sklearn.datasets import load_svmlight_file

from svmflow.errors import InputError, quote_text
from svmflow.io.cells import SECONDS_PER_DAY, Cells, CellType, RawColumn, to_mask
from svmflow.io.header import Header, MissingColumnError, ReadOptions, find_header
from svmflow.utils.types import FloatArray

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SCALAR_TYPES = frozenset({str, float, int, type(None)})
_MAX_LIBSVM_CELLS = 2**28
_LIBSVM_NAME = re.compile(r"feature_([0-9]{1,10})")
# What the libraries raise for a damaged file. scipy's ArffError is an OSError.
_PARSE_ERRORS = (
    *(pa.ArrowException, OSError, ValueError, OverflowError),
    *(LookupError, TypeError, StopIteration, RuntimeError),
)


class Percent(float):
    """A workbook's number that is shown as a percentage."""


@contextmanager
def report_parse_errors(options: ReadOptions, format_name: str, hint: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        cause = f": {quote_text(error, 160)}" if str(error) else ""
        raise InputError(
            f"{options.source} is a damaged {format_name} file{cause}. {hint}"
        ) from None


def read_parquet(content: bytes, options: ReadOptions) -> Cells:
    pa.array(pd.array([], "period[D]"))  # Makes pandas register its Arrow type for periods.
    with report_parse_errors(options, "Parquet", "Export it again."):
        file = ParquetFile(pa.BufferReader(content))
        schema, metadata = file.schema_arrow, file.metadata
        build_header(schema.names, options)
        options.validate_row_count(metadata.num_rows)
        # A small file can hold a huge table, since Parquet compresses runs of equal values.
        options.validate_cell_count(metadata.num_rows * metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        options.validate_size(sum(group.total_byte_size for group in groups))
        file = ParquetFile(
            pa.BufferReader(content),
            metadata=metadata,
            read_dictionary=[
                field.name for field in schema if field.type in (pa.string(), pa.large_string())
            ],
            # In nanoseconds, which are the default, Spark's dates wrap around after the year 2262.
            coerce_int96_timestamp_unit="us",
        )
        return _read_arrow_table(file.read(), options)


def read_arff(content: bytes, options: ReadOptions) -> Cells:
    hint = (
        "svmflow reads dense ARFF with numeric, date and ASCII nominal attributes. "
        "Save any other as CSV."
    )
    with report_parse_errors(options, "or unsupported ARFF", hint):
        records, _ = loadarff(io.StringIO(content.decode("utf-8-sig", "replace"), newline=None))
        return _read_arrow_table(
            pa.table({name: records[name] for name in records.dtype.names}), options
        )


def read_libsvm(content: bytes, options: ReadOptions) -> Cells:
    """Read the columns label, feature_1, feature_2 and so on. An omitted index has the value 0."""
    hint = "Each line must hold one label, then index:value pairs in increasing order."
    with report_parse_errors(options, "LIBSVM", hint):
        matrix, labels = load_svmlight_file(io.BytesIO(content), zero_based=True)
    options.validate_row_count(len(labels))
    # A feature of the model may be 0 in every row of this file.
    matches = filter(None, map(_LIBSVM_NAME.fullmatch, options.required_columns))
    indices = np.union1d(matrix.indices, np.array([int(match[1]) for match in matches], np.int64))
    try:
        header = build_header(["label", *(f"feature_{index}" for index in indices)], options)
    except MissingColumnError as error:
        message = (
            f"{options.source} has no column {quote_text(error.names[0])}. The columns of a "
            'LIBSVM file are the target "label", then "feature_1", "feature_2" and so on.'
        )
        raise MissingColumnError(message, error.names) from None
    if len(labels) * len(indices) > _MAX_LIBSVM_CELLS:
        raise InputError(
            f"{options.source} has {len(labels):,} rows of {len(indices):,} features, past the "
            f"limit of {_MAX_LIBSVM_CELLS:,} cells. Use fewer rows, or fit svmflow.SVC on the "
            "sparse matrix."
        )
    parts = matrix.data, np.searchsorted(indices, matrix.indices), matrix.indptr
    by_column = csr_array(parts, (len(labels), len(indices))).tocsc()
    columns = [read_arrow("label", pa.array(labels))] + [
        read_arrow(name, pa.array(by_column[:, [index]].toarray().ravel()))
        for index, name in enumerate(header.names[1:])
    ]
    return Cells(options.source, "row", header.raw_names, columns, np.arange(len(labels)) + 1)


def _read_arrow_table(table: Any, options: ReadOptions, first_row_number: int = 1) -> Cells:
    header = build_header(table.column_names, options)
    options.validate_row_count(len(table))
    columns = list(map(read_arrow, header.names, table.columns, strict=True))
    row_numbers = np.arange(len(table)) + first_row_number
    return Cells(options.source, "row", header.raw_names, columns, row_numbers)


def is_data_frame(value: object) -> bool:
    """Whether `value` is a pandas DataFrame or exports an Arrow table, as Polars does."""
    return hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")


def read_frame(frame: Any, required_columns: list[str]) -> Cells:
    """Read a pandas or Polars DataFrame. Its rows are numbered from 0, as in `iloc`."""
    options = ReadOptions("the DataFrame", required_columns)
    if not isinstance(frame, pd.DataFrame):
        return _read_arrow_table(pa.table(frame), options, first_row_number=0)
    frame = _reset_time_index(frame)
    header = build_header([str(name) for name in frame.columns], options)
    columns = [read_series(name, frame.iloc[:, index]) for index, name in enumerate(header.names)]
    return Cells(options.source, "row", header.raw_names, columns, np.arange(len(frame)))


def _reset_time_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Make columns of an index that holds times, or a time series would be split at random."""
    index = frame.index
    levels = index.levels if isinstance(index, pd.MultiIndex) else [index]
    if not any(isinstance(level, pd.DatetimeIndex | pd.PeriodIndex) for level in levels):
        return frame
    columns = index.to_frame(index=False).rename(columns={0: "index"})
    is_new = ~columns.columns.isin(frame.columns)  # As after `set_index(drop=False)`.
    return pd.concat([columns.loc[:, is_new], frame.reset_index(drop=True)], axis=1)


def build_header(names: list[str], options: ReadOptions) -> Header:
    return find_header([Header(0, names)] if names else [], options, "row")


def read_series(name: str, series: pd.Series) -> RawColumn:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype.kind in "biufmM" or isinstance(series.dtype, pd.StringDtype | pd.ArrowDtype):
        return read_arrow(name, pa.array(series))
    return read_objects(name, series.astype(object).where(series.notna(), None))


def read_arrow(name: str, array: Any) -> RawColumn:
    if getattr(array.type, "extension_name", None) == "pandas.period":
        return read_series(name, array.to_pandas())
    if pa.types.is_dictionary(array.type):
        return _read_arrow_dictionary(name, array)
    if pa.types.is_float16(array.type):
        array = array.cast(pa.float32())
    try:
        combined = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        encoded = combined.dictionary_encode(null_encoding="encode")
        strings, typed_values = _convert_arrow_values(encoded.dictionary)
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:  # Lists, structs and raw bytes.
        return read_objects(name, array.to_pylist())
    return RawColumn(name, strings.fill_null(""), encoded.indices.to_numpy(), typed_values)


def _read_arrow_dictionary(name: str, array: Any) -> RawColumn:
    """Convert only the distinct values, since decoding would copy a string for each of its rows."""
    value_type = array.type.value_type
    if pa.types.is_string_view(value_type):  # Arrow cannot take from these.
        value_type = pa.string()
    array = array.cast(pa.dictionary(pa.int32(), value_type))
    combined = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    encoded = combined.indices.dictionary_encode(null_encoding="encode")
    distinct = read_arrow(name, combined.dictionary.take(encoded.dictionary))
    return replace(distinct, codes=distinct.codes[encoded.indices.to_numpy()])


def _convert_arrow_values(values: Any) -> tuple[Any, dict[CellType, FloatArray]]:
    arrow_type = values.type
    if (
        pa.types.is_decimal(arrow_type)
        or pa.types.is_time(arrow_type)
        or pa.types.is_date(arrow_type)
    ):
        return values.cast(pa.string()), _convert_objects(values.to_pylist())
    if pa.types.is_timestamp(arrow_type) or pa.types.is_duration(arrow_type):
        ticks = values.cast(pa.int64()).fill_null(0).to_numpy()
        per_second, nan_if_null = (
            _TICKS_PER_SECOND[arrow_type.unit],
            np.where(values.is_null(), np.nan, 0),
        )
        if pa.types.is_timestamp(arrow_type):
            days = ticks // per_second / SECONDS_PER_DAY + nan_if_null
            return values.cast(pa.string()), {"date": days}
        seconds = ticks // per_second + ticks % per_second / per_second + nan_if_null
        strings = pa.array(values.to_pandas().astype("str"), pa.string())
        return strings, {"duration": seconds, "ticks": ticks + nan_if_null}
    strings = values.cast(pa.string())
    if not (pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)):
        return strings, {}
    numbers = values.to_numpy(zero_copy_only=False).astype(float)
    # Arrow writes 40123456789.0 with an exponent, where a CSV file has its digits.
    has_exponent = to_mask(pc.match_substring(strings, "e+").fill_null(False))
    expanded = pa.array(map(format_cell, numbers[has_exponent].tolist()), pa.string())
    strings = pc.replace_with_mask(strings, pa.array(has_exponent), expanded)
    return pc.if_else(np.isnan(numbers), "", strings), {"number": numbers}


def read_objects(name: str, cells: Iterable[object]) -> RawColumn:
    """Read Python objects, which may have mixed types."""
    indices: dict[tuple[type, object], int] = {}
    hashable = (cell if type(cell) in _SCALAR_TYPES else _to_hashable(cell) for cell in cells)
    codes = [indices.setdefault((type(cell), cell), len(indices)) for cell in hashable]
    values = [value for _, value in indices]
    strings = pa.array(map(format_cell, values), pa.string())
    return RawColumn(name, strings, np.array(codes, np.int32), _convert_objects(values))


def _to_hashable(cell: object) -> object:
    """Spell every collection as a list. pandas holds the lists of a Parquet file as arrays."""
    match cell:
        case np.ndarray():
            return str(cell.tolist())
        case set() | frozenset():
            return str(sorted(cell, key=str))
        case tuple():
            return str(list(cell))
    return cell if isinstance(cell, Hashable) else str(cell)


def format_cell(value: object) -> str:
    if value is None:
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _convert_objects(values: list[Any]) -> dict[CellType, FloatArray]:
    typed_values: dict[CellType, FloatArray] = defaultdict(lambda: np.full(len(values), np.nan))
    for index, value in enumerate(values):
        if typed := _convert_object(value):
            typed_values[typed[0]][index] = typed[1]
        if isinstance(value, pd.Period):
            typed_values["ordinal"][index] = value.ordinal
    return dict(typed_values)


def _convert_object(value: Any) -> tuple[CellType, float] | None:
    match value:
        case str() | bool():
            return None
        case Percent():
            return "percent", value
        case np.timedelta64():
            return "duration", float(value / np.timedelta64(1, "s"))
        case datetime.timedelta():
            return "duration", value / datetime.timedelta(seconds=1)
        case int():
            return "number", float(value) if value.bit_length() < 1000 else np.inf
        case Real() | Decimal():
            return "number", float(value)
        case pd.Period():
            return _convert_object(value.start_time)
        case datetime.datetime():
            return "date", timegm(value.utctimetuple()) / SECONDS_PER_DAY
        case datetime.date():
            return "date", timegm(value.timetuple()) / SECONDS_PER_DAY
        case datetime.time(hour=hour, minute=minute, second=second, microsecond=microsecond):
            return "duration", hour * 3600 + minute * 60 + second + microsecond / 1e6
    return None
