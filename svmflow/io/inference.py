"""Infer the schema of a column: its kind, and the values that stand for missing or zero."""

import re
from dataclasses import replace
from enum import Enum

import numpy as np
import pyarrow.compute as pc

from svmflow.data.columns import ColumnSchema, has_round_number_peaks, split_tags, split_words
from svmflow.errors import quote_text
from svmflow.io.categories import MAX_EXACT_INTEGER, infer_category_schema, is_boolean
from svmflow.io.cells import DASHES, Cells, RawColumn, match_pattern, to_mask
from svmflow.io.datetimes import (
    COMPACT_DATE,
    COMPACT_TIME,
    DateFields,
    find_dates,
    find_durations,
    infer_date_schema,
    infer_duration_schema,
)
from svmflow.io.numbers import NumberParser
from svmflow.io.parsing import ParsedColumn, apply_special_values
from svmflow.io.units import normalize_unit
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

LOW_CARDINALITY = 20  # Up to this many distinct values can always be categories.
MIN_UNIQUE_FRACTION = 0.9  # Of the rows, for an identifier.

# These match lowercase names with a space between words.
_ID_NAME = r"(.* )?(id|uuid|guid)|id .*|index|idx|key|row ?(no|number)?|unnamed.*|column 1"
NUMBER_WORD = r"(id|#|no|nr|nbr|num|number|code|key|ref)"
_PERSON = r"(client|customer|member|user|patient|subject|student|employee|person|phone)"
_RECORD = r"(account|acct|cust|emp|order|invoice|ticket|policy|case|record|sample|serial|card|loan)"
_IDENTIFIER_NAME = re.compile(
    rf"{_ID_NAME}|{_PERSON} ?{NUMBER_WORD}?|{_RECORD} ?{NUMBER_WORD}|#|no|nr|s no|ssn"
)
_EPOCH_NANOSECONDS = (9e17, 2.2e18)  # From 1998 to 2039.
_CODE_NAME = re.compile(r"(.* )?(id|code|zip|(zip|post|postal|pin)code|plz|fips|sku)( .*)?")
_LIST_SEPARATORS = "|;,"
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces between words.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_MAX_SAMPLE_SIZE = 2000  # Distinct strings.
_MAX_SAMPLE_LENGTH = 1000  # Characters of one string.
_MAX_YEAR = 2100  # Counts and years have peaks too.
_MIN_CODE_DISPERSION = 2.0  # It is 1 for a smooth density.
_ZERO_WORDS = ("none", "nil", *DASHES)
_NINES = re.compile(r"9{2,}(\.9+)?|214748364[78]")  # Or the limits of a 32-bit integer.
_MIN_DATE_GAP_DAYS = 20 * 365
# 0001-01-01 and 9999-12-31, the limits of SQL dates, are missing in any file.
_DATE_LIMITS = [-719_162.0, 2_932_896.0]


class ExclusionReason(Enum):
    """Why a column is not a feature. The value completes the note "Left out, as ..."."""

    DROPPED = "data.drop asks"
    GROUP = "split.group names it"
    TIME = "split.time names it"
    EMPTY = "empty"
    CONSTANT = "constant"
    IDENTIFIER = "an id"
    ROW_COUNTER = "a row counter"
    STORED_INDEX = "pandas' row index"
    TARGET_COPY = "a copy of the target"


def infer_schema(
    cells: Cells, column: RawColumn, numbers: NumberParser
) -> ColumnSchema | ExclusionReason:
    if not column.distinct_count:
        return ExclusionReason.EMPTY
    if column.distinct_count <= 2 * LOW_CARDINALITY and is_boolean(column):
        return infer_category_schema(column)
    is_number = numbers.find_numbers(column)
    if is_numeric_column(column, is_number) and not _has_compact_dates(column, is_number):
        if _has_long_identifiers(column, numbers):
            is_unique = _is_unique(column)
            return ExclusionReason.IDENTIFIER if is_unique else infer_category_schema(column)
        return infer_numeric_schema(column, numbers)
    if _is_mostly(column, find_dates(column, dates := DateFields.from_column(column))):
        return infer_date_schema(cells, column, dates)
    if _is_mostly(column, find_durations(column)):
        return infer_duration_schema(column)
    if schema := _infer_text_schema(column):
        return schema
    return ExclusionReason.IDENTIFIER if _is_unique(column) else infer_category_schema(column)


def is_numeric_column(column: RawColumn, is_number: BoolArray) -> bool:
    return _is_mostly(column, is_number) and not _has_open_ended_category(column)


def infer_numeric_schema(column: RawColumn, numbers: NumberParser) -> ColumnSchema:
    """Return the schema of numbers or of durations, whichever parses more rows."""
    is_number = numbers.find_numbers(column)
    suffixes = numbers.get_candidates(column).suffixes.names
    has_mixed_units = len({normalize_unit(suffix) for suffix in suffixes} - {""}) > 1
    if has_mixed_units or not (is_number | column.is_missing).all():
        number_rows, duration_rows = (
            column.counts[mask].sum() for mask in (is_number, find_durations(column))
        )
        # In a tie, 2pm and 10am are times, not picometers and attometers.
        if duration_rows > 0 and duration_rows + has_mixed_units > number_rows:
            return infer_duration_schema(column)
    return numbers.infer_schema(column)


def has_identifier_name(name: str) -> bool:
    return _IDENTIFIER_NAME.fullmatch(split_words(name)) is not None


def _is_mostly(column: RawColumn, is_valid: BoolArray) -> bool:
    """Whether the values that are not `is_valid` are few enough to be errors, not categories."""
    is_invalid = ~is_valid & ~column.is_missing
    if not is_invalid.any():
        return True
    valid_rows, invalid_rows = column.counts[is_valid].sum(), column.counts[is_invalid].sum()
    if valid_rows <= invalid_rows:
        return False
    if is_valid.sum() <= LOW_CARDINALITY:  # "other" after 0, 1 and 2 is a category if common.
        return bool(invalid_rows < max(5, 0.02 * valid_rows))
    return bool(invalid_rows < 0.1 * valid_rows or is_invalid.sum() <= LOW_CARDINALITY)


def _has_open_ended_category(column: RawColumn) -> bool:
    """Whether a few values end in one such as "3+". In "10,000+" and "50,000+" it is a format."""
    return (
        column.distinct_count <= LOW_CARDINALITY
        and np.count_nonzero(to_mask(pc.ends_with(column.texts, "+"))) == 1
    )


def _has_compact_dates(column: RawColumn, is_number: BoolArray) -> bool:
    """Whether the numbers are dates such as 20240213, apart from zeros, which are invalid ones."""
    pattern = rf"{COMPACT_DATE}({COMPACT_TIME})?"
    for size in 16, len(is_number):  # Most columns fail on their first values.
        values = column.values[:size].filter(is_number[:size])
        if not match_pattern(values, rf"{pattern}|0+").all():
            return False
    return bool(match_pattern(values, pattern).sum() > 2) and not has_identifier_name(column.name)


def _has_long_identifiers(column: RawColumn, numbers: NumberParser) -> bool:
    """Whether the values are integer codes that a float cannot hold exactly."""
    floats = numbers.get_candidates(column).with_point
    if np.fmax.reduce(np.abs(floats), initial=0) < MAX_EXACT_INTEGER:
        return False
    digits, floats = column.values.filter(~column.is_missing), floats[~column.is_missing]
    if not match_pattern(digits, "-?[0-9]+").all():
        return False
    if has_identifier_name(column.name) or len(np.unique(floats)) < len(digits.unique()):
        return True
    # Quantities this large span many orders of magnitude, or are timestamps.
    is_timestamp = _EPOCH_NANOSECONDS[0] < floats.min() and floats.max() < _EPOCH_NANOSECONDS[1]
    return not is_timestamp and bool(np.median(np.abs(floats)) > np.abs(floats).max() / 4)


def _infer_text_schema(column: RawColumn) -> ColumnSchema | None:
    """Return the schema of lists, free text or many short phrases. None for any other strings."""
    if column.distinct_count <= 5:
        return None
    step = column.distinct_count // _MAX_SAMPLE_SIZE + 1
    sample = column.values.take(np.flatnonzero(~column.is_missing)[::step])
    strings = pc.utf8_slice_codeunits(sample, 0, _MAX_SAMPLE_LENGTH).to_pylist()
    for separator in _LIST_SEPARATORS:
        if _is_list(strings, separator):
            # A later file may use another separator, unless that occurs within tags.
            unused = "".join(
                other
                for other in _LIST_SEPARATORS
                if not pc.any(pc.match_substring(column.values, other)).as_py()
            )
            return ColumnSchema(column.name, "list", separator=separator + unused)
    counts, word_count = column.counts[~column.is_missing], np.mean([*map(_count_words, strings)])
    is_varied = len(counts) > counts.sum() / 10 and (
        len(counts) > LOW_CARDINALITY or np.mean(counts == 1) > 1 / 3
    )
    has_phrases = len(counts) > 2 * LOW_CARDINALITY and not has_identifier_name(column.name)
    is_text = (is_varied and word_count >= 5) or (has_phrases and word_count >= 1.5)
    return ColumnSchema(column.name, "text") if is_text else None


def _is_list(strings: list[str], separator: str) -> bool:
    """Whether the distinct `strings` combine short tags that recur, at any position."""
    lists = [split_tags(string, separator) for string in strings]
    if 4 * sum(len(tags) > 1 for tags in lists) < len(lists):
        return False
    first_tags = {tag for tags in lists for tag in tags[:1]}
    later_tags = {tag for tags in lists for tag in tags[1:]}
    vocabulary = first_tags | later_tags
    # "Austin, TX" has fields, and no value is in both.
    is_unordered = 4 * len(first_tags & later_tags) >= min(len(first_tags), len(later_tags))
    is_short = sum(map(_count_words, vocabulary)) <= 4 * len(vocabulary)
    return is_unordered and is_short and sum(map(len, lists)) >= 2 * len(vocabulary)


def _count_words(text: str) -> float:
    spaced, letter_count = _UNSPACED_LETTER.subn(" ", text)
    return letter_count / 2 + sum(any(map(str.isalpha, word)) for word in spaced.split())


def is_integer_code(column: RawColumn, parsed: ParsedColumn) -> bool:
    """Whether the numbers are repeated integers that may be labels rather than quantities.

    A quantity has a smooth density, apart from peaks at round numbers. The frequency of a label
    says nothing about that of the next one.
    """
    schema, is_present = parsed.schema, ~np.isnan(parsed.distinct_values)
    if (
        schema.kind != "number"
        or schema.unit
        or schema.symbol
        or schema.time_format
        or schema.grouped
    ):
        return False
    values, indices = np.unique(parsed.distinct_values[is_present], return_inverse=True)
    counts = np.bincount(indices, column.counts[is_present])
    if len(values) <= 2 or values[0] < 0 or (values % 1).any():
        return False
    if _CODE_NAME.fullmatch(split_words(schema.name)):
        return True
    is_round = values % 5 == 0
    if values[-1] <= _MAX_YEAR or 2 * is_round.sum() > len(values):
        return False
    if has_round_number_peaks(values, counts):
        return False
    # Under a smooth density, the variance of a value's repeat count is about its mean.
    repeats = counts[~is_round] - 1
    sums = repeats[1:] + repeats[:-1]
    dispersions = np.diff(repeats)[sums > 0] ** 2 / sums[sums > 0]
    capped = dispersions.clip(max=len(dispersions))  # So that a single peak does not decide.
    return len(capped) > LOW_CARDINALITY and bool(capped.mean() > _MIN_CODE_DISPERSION)


def _is_unique(column: RawColumn) -> bool:
    min_count = max(MIN_UNIQUE_FRACTION * column.counts[~column.is_missing].sum(), LOW_CARDINALITY)
    return column.distinct_count > min_count or column.distinct_count == len(column.codes) >= 5


def infer_special_values(
    column: RawColumn, parsed: ParsedColumn, detect_sentinels: bool = True
) -> tuple[ParsedColumn, list[str]]:
    """Add sentinels and words for zero to the schema, apply them, and return notes on them."""
    schema, values = parsed.schema, parsed.distinct_values
    if schema.is_categorical or schema.time_format:
        return parsed, []
    sentinels = find_sentinels(values, column.counts, schema) if detect_sentinels else []
    notes = []
    for sentinel in sentinels:
        is_date = schema.kind == "date"
        count = column.counts[(np.floor(values) if is_date else values) == sentinel].sum()
        text = schema.format_value(sentinel) if is_date else f"{sentinel:.15g}"
        notes.append(f"Read {text} in {quote_text(column.name)} as missing, in {count:,} row(s).")
    if schema.kind == "date":
        schema = replace(schema, sentinels=sorted({*sentinels, *_DATE_LIMITS}))
    else:
        schema = replace(schema, sentinels=sentinels)
        if zero_words := _find_zero_words(column, values, schema):
            schema = replace(schema, literal=zero_words)
            words = ", ".join(map(quote_text, column.values.filter(column.is_in(zero_words))))
            notes.append(f"Read {words} in {quote_text(column.name)} as 0.")
    values = apply_special_values(values, column, schema)
    return replace(parsed, schema=schema, distinct_values=values), notes


def _find_zero_words(column: RawColumn, values: FloatArray, schema: ColumnSchema) -> list[str]:
    """None, Nil and dashes are zero among counts or amounts that approach 0 but never have it."""
    if not column.is_missing.any() or not column.is_in(_ZERO_WORDS).any():
        return []
    numbers = values[~np.isnan(values) & ~np.isin(values, schema.sentinels)]
    if not len(numbers) or not 0 < numbers.min() <= max(2, np.ptp(numbers) / 10):
        return []
    if (numbers % 1).any() and schema.symbol in ("", "%"):
        return []
    return [word for word in _ZERO_WORDS if column.is_in([word]).any()]


def find_sentinels(values: FloatArray, counts: IndexArray, schema: ColumnSchema) -> list[float]:
    """Return the extreme values that are codes for missing, such as -999 or 9999-12-31."""
    is_date = schema.kind == "date"
    values = np.floor(values) if is_date else values
    is_sentinel = _is_date_sentinel if is_date else _is_number_sentinel
    sentinels: list[float] = []
    for find_extreme in np.fmin.reduce, np.fmax.reduce:
        # Codes can be nested, as -9999 and -999 are, so each is judged against the other values.
        candidates, remaining = [], values
        while len(remaining) and _is_code(extreme := float(find_extreme(remaining)), is_date):
            candidates.append(extreme)
            remaining = remaining[(remaining != extreme) & ~np.isnan(remaining)]
            if len(candidates) > 2:
                break
        if not candidates:
            continue
        others = np.unique(values[~np.isnan(values)])
        others = others[~np.isin(others, sentinels)]
        while candidates:
            inliers = others[~np.isin(others, candidates)]
            row_count = int(counts[values == candidates[-1]].sum())
            if len(inliers) and is_sentinel(candidates[-1], row_count, inliers):
                break
            candidates.pop()
        sentinels += candidates
    return sentinels


def _is_code(value: float, is_date: bool) -> bool:
    """Whether `value` is spelled as sentinels are: nines, a negative round number, a year's end."""
    if np.isnan(value):
        return False
    if is_date:
        return str(np.datetime64(int(value), "D"))[-5:] in ("01-01", "12-30", "12-31")
    return bool(_NINES.fullmatch(f"{abs(value):.15g}")) or (value <= -200 and value % 100 == 0)


def _is_number_sentinel(value: float, row_count: int, inliers: FloatArray) -> bool:
    """`inliers` are the other distinct values, sorted."""
    gap, spread = max(inliers[0] - value, value - inliers[-1]), inliers[-1] - inliers[0]
    is_nines = _NINES.fullmatch(f"{abs(value):.15g}") is not None
    if value < 0:
        is_only_negative = inliers[0] >= 0 and len(inliers) >= 10 and (is_nines or row_count > 1)
        return bool(is_only_negative or (is_nines and len(inliers) >= 2 and gap > 3 * spread))
    if row_count < 2 or len(inliers) < 3 or gap <= 3 * spread:
        return False
    # 99.99 is a price among 9.99 and 19.99.
    return bool(np.mean([f"{number:.15g}".endswith("9") for number in inliers[:100]]) < 0.5)


def _is_date_sentinel(day: float, row_count: int, inliers: FloatArray) -> bool:
    gap = max(inliers[0] - day, day - inliers[-1])
    if day in _DATE_LIMITS:
        return True
    # In a column of years, every date is the first of January.
    is_yearly = np.mean([_is_code(other, is_date=True) for other in inliers[:100]]) > 0.5
    return bool(row_count > 1 and gap > _MIN_DATE_GAP_DAYS and not is_yearly)
