"""Decide which columns are not features, and parse those that the split may still use."""

import re
from contextlib import suppress

import numpy as np

from svmflow.data.columns import ColumnSchema, match_names, split_words
from svmflow.data.dataset import Features, is_constant
from svmflow.errors import InputError
from svmflow.io.categories import infer_category_schema
from svmflow.io.cells import Cells, RawColumn
from svmflow.io.inference import (
    LOW_CARDINALITY,
    MIN_UNIQUE_FRACTION,
    NUMBER_WORD,
    ExclusionReason,
    has_identifier_name,
    infer_schema,
    infer_special_values,
)
from svmflow.io.parsing import ParsedColumn, Parser, read_as_trained
from svmflow.utils.types import FloatArray, IndexArray, TargetArray

ROLES = {"group": ExclusionReason.GROUP, "time": ExclusionReason.TIME}
_MIN_REPEAT_FRACTION = 0.01  # An id that repeats in fewer rows defines no groups.
_MIN_EXPECTED_TIES = 10
_BATCH_SIZE = 10_000
_STORED_INDEX = re.compile(r"__index_level_\d+__")
# These match lowercase names with a space between words.
_NUMBER_NAME = re.compile(rf".*(num|number|nbr)|(.* )?{NUMBER_WORD}")
_TIME_NAME = re.compile(r"(.* )?(age|year|yr|month|week|day|hour|hr|minute|second|time)s?( .*)?")


def find_exclusion_reason(column: ParsedColumn, targets: TargetArray) -> ExclusionReason | None:
    """Return a reason only for an identifier, a constant or a copy of the target."""
    schema = column.schema
    if _STORED_INDEX.fullmatch(schema.name):
        return ExclusionReason.STORED_INDEX
    is_missing = np.isnan(column.distinct_values)
    unique = np.unique(column.distinct_values[~is_missing])
    if not len(unique):
        return ExclusionReason.EMPTY
    if is_constant(unique):
        is_checkbox = is_missing.any() and schema.is_categorical
        return None if is_checkbox else ExclusionReason.CONSTANT
    is_copy = _is_class_copy if targets.dtype.kind == "i" else _is_monotonic_copy
    if is_copy(column, targets, len(unique)):
        return ExclusionReason.TARGET_COPY
    is_plain = schema.kind == "number" and not (schema.unit or schema.symbol or schema.time_format)
    if not is_plain or (unique % 1).any():
        return None
    name, has_id_name = split_words(schema.name), has_identifier_name(schema.name)
    if _TIME_NAME.fullmatch(name) and not has_id_name:
        return None
    if _is_row_counter(column, unique, has_id_name):
        return ExclusionReason.ROW_COUNTER
    # Codes have a fixed length, which counts and amounts seldom do.
    is_code = unique[0] >= 10**4 and len(f"{unique[0]:.0f}") == len(f"{unique[-1]:.0f}")
    is_unique = len(unique) > MIN_UNIQUE_FRACTION * len(targets)
    is_identifier = is_unique and (has_id_name or (is_code and _NUMBER_NAME.fullmatch(name)))
    return ExclusionReason.IDENTIFIER if is_identifier else None


def _is_row_counter(column: ParsedColumn, unique: FloatArray, has_id_name: bool) -> bool:
    """Whether the values number the rows, possibly before a shuffle or a sample."""
    if len(unique) == len(column.codes) and _is_sample_of_counter(unique):
        return True
    if not has_id_name and unique[0] not in (0, 1):  # A sweep of a parameter, such as 20 to 319.
        return False
    row_count = len(column.codes)
    if len(unique) == row_count >= LOW_CARDINALITY and np.ptp(unique) == row_count - 1:
        return True
    # A counter that restarts, as hours do, numbers the rows only under the name of an id.
    min_length = (
        min(LOW_CARDINALITY, row_count / 2) if has_id_name else MIN_UNIQUE_FRACTION * row_count
    )
    steps = np.diff(column.get_values(slice(_BATCH_SIZE)))
    is_long = row_count >= 10 and len(unique) > min_length
    return is_long and bool(np.mean(steps == 1) > MIN_UNIQUE_FRACTION)


def _is_sample_of_counter(unique: FloatArray) -> bool:
    """Whether distinct integers start near 0, with gaps, too densely to be distinct by chance."""
    steps = np.diff(unique)
    # The birthday problem: independent draws from the same range would have this many ties.
    expected_tie_count = len(unique) / (2 * steps.mean())
    return bool(
        expected_tie_count >= _MIN_EXPECTED_TIES
        and steps.min() == 1 < steps.max()
        and 0 <= unique[0] <= steps.max()
    )


def _is_class_copy(column: ParsedColumn, labels: IndexArray, unique_count: int) -> bool:
    """Whether the values map one-to-one to the classes."""
    if unique_count != labels.max() + 1:
        return False
    pairs: set[tuple[float, int]] = set()
    present_count = 0
    for start in range(0, len(labels), _BATCH_SIZE):  # Most columns fail in the first batch.
        rows = slice(start, start + _BATCH_SIZE)
        values = column.get_values(rows)
        is_present = ~np.isnan(values)
        present_count += int(is_present.sum())
        pairs |= set(
            zip(values[is_present].tolist(), labels[rows][is_present].tolist(), strict=True)
        )
        if len(pairs) > unique_count:
            return False
    return len({label for _, label in pairs}) == unique_count and present_count > len(labels) / 2


def _is_monotonic_copy(column: ParsedColumn, targets: FloatArray, unique_count: int) -> bool:
    """Whether the values are a strictly monotonic function of the target."""
    if column.schema.kind != "number" or unique_count < LOW_CARDINALITY:
        return False
    for rows in slice(10 * LOW_CARDINALITY), slice(None):  # Most columns fail on the first rows.
        values = column.get_values(rows)
        present = np.flatnonzero(~np.isnan(values))
        order = present[np.argsort(targets[rows][present], kind="stable")]
        signs, is_increasing = np.sign(np.diff(values[order])), np.diff(targets[order]) > 0
        if not ((signs == is_increasing).all() or (-signs == is_increasing).all()):
            return False
    return len(present) > len(targets) / 2


def parse_split_column(cells: Cells, column: RawColumn, role: str) -> ParsedColumn:
    """Parse the column of split.group or split.time. A group is text, so no digit is rounded."""
    parser = Parser(cells)
    schema = infer_schema(cells, column, parser.numbers) if role == "time" else None
    parsed = parser.parse(
        column, schema if isinstance(schema, ColumnSchema) else infer_category_schema(column)
    )
    parser.raise_if_invalid(
        "Correct each cell: split.time needs a time in every row.", "split.time"
    )
    return parsed


def parse_metadata_column(
    parser: Parser, column: RawColumn, reason: ExclusionReason
) -> ParsedColumn | None:
    """Parse an excluded column if it could identify a group or a time."""
    cells = parser.cells
    if reason in ROLES.values():
        return parse_split_column(
            cells, column, "time" if reason is ExclusionReason.TIME else "group"
        )
    if column.distinct_count <= 2 or reason is ExclusionReason.TARGET_COPY:
        return None
    with suppress(InputError):  # The user may have dropped the column because of this error.
        schema = infer_schema(cells, column, parser.numbers)
        if isinstance(schema, ColumnSchema) and not schema.is_text:
            metadata_parser = Parser(cells, parser.numbers)
            parsed = metadata_parser.parse(column, schema)
            metadata_parser.raise_if_invalid("")
            return infer_special_values(column, parsed, schema.kind == "date")[0]
    repeat_count = (column.counts[~column.is_missing] - 1).sum()
    if repeat_count >= _MIN_REPEAT_FRACTION * len(column.codes):
        return parser.parse(column, infer_category_schema(column))
    return None


def parse_metadata_as_trained(cells: Cells, training_metadata: Features | None) -> Features | None:
    """Parse the metadata columns of training that a test file has, if they are valid."""
    if training_metadata:
        names = [column.name for column in training_metadata.columns]
        if present := match_names(names, [column.name for column in cells.columns]):
            with suppress(InputError):  # No model reads them.
                return read_as_trained(cells, training_metadata.drop_columns({*names} - {*present}))
    return None
