"""Parse a categorical column, and decide which spellings are the same category."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svmflow.data.columns import NO, YES, ColumnSchema, get_natural_sort_key, normalize_text
from svmflow.data.dataset import Categories
from svmflow.io.cells import FULL_WIDTH_TO_ASCII, MISSING_MARKERS, PLAIN_NUMBER, RawColumn
from svmflow.utils.types import FloatArray

MAX_EXACT_INTEGER = 2**53  # Larger integers can round to the same float.
_MAX_TYPO_FRACTION = 0.1
_MAX_ABBREVIATION_LENGTH = 5
# A single letter is a boolean only beside one of these spellings.
_RELATED_SPELLINGS = {"y": {"n", "yes"}, "n": {"y", "no"}, "t": {"f", "true"}, "f": {"t", "false"}}
_NUMBER = re.compile(PLAIN_NUMBER)


def infer_category_schema(column: RawColumn) -> ColumnSchema:
    if is_boolean(column):
        return ColumnSchema(column.name, "binary", yes_no=True)
    spellings: Counter[str] = Counter()
    for value, count in zip(column.values.to_pylist(), column.counts.tolist(), strict=True):
        spellings[normalize_text(value)] += count
    folded: Counter[str] = Counter()
    for spelling, count in spellings.items():
        folded[spelling.casefold()] += count
    words = {word: count for word, count in folded.items() if word not in MISSING_MARKERS}
    is_na_common = 2 * folded["na"] >= min(words.values(), default=np.inf)
    is_literal = {
        "na": _is_na_abbreviation(spellings, is_na_common),
        "-": "+" in words,
        "none": not all(get_natural_sort_key(word)[0] == 0 for word in words),
    }
    literal = [word for word, applies in is_literal.items() if applies and word in folded]
    schema = ColumnSchema(
        column.name, "category", case_sensitive=_is_case_sensitive(spellings), literal=literal
    )
    keys = {compute_category_key(spelling, schema) for spelling in spellings} - {None}
    # A binary column imputes its missing values, which would merge a common NA into a category.
    is_binary = len(keys) == 2 and ("na" in literal or not is_na_common)
    return replace(schema, kind="binary") if is_binary else schema


def is_boolean(column: RawColumn) -> bool:
    """Whether all values spell yes or no. Among T, F and N, the N is a third value."""
    words = {normalize_text(value).casefold() for value in column.values.to_pylist()} - {
        *MISSING_MARKERS
    }
    groups = words & YES, words & NO
    if not all(groups) or not words <= YES | NO:
        return False
    return all(
        len(group) == 1 or _RELATED_SPELLINGS[word] & words
        for group in groups
        for word in group & _RELATED_SPELLINGS.keys()
    )


def _is_na_abbreviation(spellings: Counter[str], is_common: bool) -> bool:
    """NA is a category among two-letter codes, and if common among abbreviations such as EMEA."""
    words = [spelling for spelling in spellings if spelling.casefold() not in MISSING_MARKERS]
    if not words or all(len(word) == 2 and word.isalpha() for word in words):
        return bool(words)
    abbreviations = [
        word for word in words if word.isupper() and 2 <= len(word) <= _MAX_ABBREVIATION_LENGTH
    ]
    return is_common and 2 * len(abbreviations) > len(words)


def _is_case_sensitive(spellings: Counter[str]) -> bool:
    """Whether short codes commonly differ in case alone, as a to Z, or AA, Aa and aa."""
    groups = defaultdict(list)
    for spelling, count in spellings.items():
        if spelling.casefold() not in MISSING_MARKERS:
            groups[spelling.casefold()].append(count)
    if len(groups) == 2 or any(len(word) > 2 for word in groups):  # m, M, f and F are binary.
        return False
    mixed_count = sum(
        sum(counts) - max(counts) > _MAX_TYPO_FRACTION * sum(counts) for counts in groups.values()
    )
    return mixed_count > 0 and 2 * mixed_count >= len(groups)


def compute_category_key(value: str, schema: ColumnSchema) -> str | None:
    """Return the normalized form that identifies a category, or None if `value` is missing."""
    narrow = value if value.isascii() else value.translate(FULL_WIDTH_TO_ASCII)
    return compute_width_sensitive_key(narrow, schema)


def compute_width_sensitive_key(value: str, schema: ColumnSchema) -> str | None:
    spelling = normalize_text(value)
    if spelling.startswith("+") and _NUMBER.fullmatch(spelling):
        spelling = normalize_text(spelling[1:])
    folded = spelling.casefold()
    if folded in MISSING_MARKERS and folded not in schema.literal:
        return None
    if schema.yes_no and folded in YES | NO:
        return "1" if folded in YES else "0"
    return spelling if schema.case_sensitive else folded


def encode_categories(
    column: RawColumn, keys: list[str | None], training_keys: Sequence[str] = ()
) -> tuple[FloatArray, Categories]:
    """Return the category index of each distinct value, given its key, and the categories."""
    if training_keys and "number" in column.typed_values:
        keys = _match_typed_numbers(keys, column.typed_values["number"], training_keys)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for key, value, count in zip(
        keys, column.values.to_pylist(), column.counts.tolist(), strict=True
    ):
        if key is not None:
            spellings[key][normalize_text(value)] += count
    sorted_keys = sorted(spellings, key=get_natural_sort_key)
    indices: dict[str | None, int] = {key: index for index, key in enumerate(sorted_keys)}
    names = [max(sorted(spellings[key]), key=spellings[key].__getitem__) for key in sorted_keys]
    return np.array([indices.get(key, np.nan) for key in keys], float), Categories(
        sorted_keys, names
    )


def _match_typed_numbers(
    keys: list[str | None], numbers: FloatArray, training_keys: Sequence[str]
) -> list[str | None]:
    """A typed number has no spelling: 7 matches the category 007, and 1.5 matches 1.50."""
    keys_by_value = defaultdict(list)
    for key in filter(_NUMBER.fullmatch, training_keys):
        if abs(float(key)) < MAX_EXACT_INTEGER:
            keys_by_value[float(key)].append(key)
    return [
        matches[0] if len(matches := keys_by_value.get(number, [])) == 1 else key
        for key, number in zip(keys, numbers.tolist(), strict=True)
    ]
