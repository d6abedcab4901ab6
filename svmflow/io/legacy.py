"""The parsing rules of model formats 1 and 2, where they differ from the current ones.

A stored model must receive the values that it was trained on, even where those were wrong. Input
that its version rejected may now be accepted. Rules that are fields of the schema, such as
sentinels and magnitudes, are turned off by the migration and need no code here.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svmflow.data.columns import ColumnSchema, normalize_text
from svmflow.io.categories import compute_category_key, compute_width_sensitive_key
from svmflow.io.cells import PLAIN_NUMBER, ParseResult, RawColumn, apply_rewrites, to_mask
from svmflow.io.columnar import read_objects
from svmflow.io.datetimes import DateFields, TimeFields
from svmflow.io.numbers import NumberParser

_FORMAT_1_MIN_SHORT_YEAR = 1977  # Only beside a month name.
_FORMAT_1_GARBLED_ENCODINGS = ("utf-8", "cp1251", "gb18030")
_KNOWN_ZONES = (
    *("hst", "akst", "akdt", "pst", "pdt", "mst", "mdt", "cst", "cdt", "est", "edt", "west"),
    *("bst", "cet", "cest", "eet", "eest", "msk", "jst", "kst", "aest", "aedt", "nzst", "nzdt"),
)


def is_legacy(schema: ColumnSchema) -> bool:
    return schema.legacy_format is not None


def convert_periods(
    column: RawColumn, schema: ColumnSchema, training_keys: Sequence[str]
) -> RawColumn:
    """A pandas Period in a Parquet file was read as its ordinal: 2020-01 as 600."""
    if "ordinal" not in column.typed_values or schema.kind == "date":
        return column
    ordinals = column.typed_values["ordinal"].tolist()
    converted = read_objects(
        column.name, [None if np.isnan(value) else value for value in ordinals]
    )
    if schema.is_categorical and set(converted.values.to_pylist()).isdisjoint(training_keys):
        return column
    return replace(converted, codes=converted.codes[column.codes])


def parse_numbers(parser: NumberParser, column: RawColumn, schema: ColumnSchema) -> ParseResult:
    if schema.unit:  # It was removed in any letter case, and even if it was a magnitude.
        pattern = rf"(?i)\s*{re.escape(schema.unit)}$"
        column = replace(column, raw_values=apply_rewrites(column.values, [(pattern, "")]))
        schema = replace(schema, unit="days" if schema.unit == "days" else "")
    if schema.legacy_format != 1:
        return parser.parse(column, schema)
    if schema.decimal_comma is not None and parser.get_candidates(column).is_ambiguous.any():
        # Thousands separators were not recorded, so the other columns of the file decided.
        schema = replace(schema, grouped=parser.table_separators == {".,"[schema.decimal_comma]})
    if "ticks" in column.typed_values and not schema.unit:
        column = replace(column, typed_values={"number": column.typed_values["ticks"]})
    return parser.parse(column, schema, check_symbols=False)


def adjust_dates(
    dates: DateFields, times: TimeFields, schema: ColumnSchema
) -> tuple[DateFields, TimeFields]:
    offsets = times.offsets
    if schema.legacy_format == 1:
        # GMT+5 was read as POSIX does, as five hours west.
        offsets = np.where(to_mask(pc.not_equal(times.zones, "")), -offsets, offsets)
        is_expanded = dates.has_short_year & ~dates.has_either_order
        full_years = _FORMAT_1_MIN_SHORT_YEAR + (dates.year - _FORMAT_1_MIN_SHORT_YEAR) % 100
        dates = replace(
            dates,
            year=np.where(is_expanded, full_years, dates.year),
            has_short_year=dates.has_short_year & ~is_expanded,
        )
    # Any other zone name was read as UTC.
    is_known = to_mask(pc.is_in(times.zones, pa.array(_KNOWN_ZONES)))
    return dates, replace(times, offsets=np.where(np.isnan(offsets) & ~is_known, 0, offsets))


def compute_key(value: str, schema: ColumnSchema) -> str | None:
    """Full-width letters were distinct from ASCII ones and, in format 1, +1 from 1."""
    if not is_legacy(schema):
        return compute_category_key(value, schema)
    spelling = normalize_text(value)
    if schema.legacy_format == 1 and spelling[:1] == "+" and re.fullmatch(PLAIN_NUMBER, spelling):
        return spelling if schema.case_sensitive else spelling.casefold()
    return compute_width_sensitive_key(value, schema)


def iterate_garbled_forms(value: str, schema: ColumnSchema) -> Iterator[str]:
    """Format 1 decoded files in other encodings as Windows-1252, and stored the garbled keys."""
    if schema.legacy_format == 1:
        for encoding in _FORMAT_1_GARBLED_ENCODINGS:
            yield value.encode(encoding, "backslashreplace").decode("cp1252", "replace")
