"""The ONNX counterpart of `io.parsing`: missing values, and the spellings of a category.

ONNX cannot normalize a string, so each key becomes a regular expression of its spellings. The
patterns are valid both in RE2, which ONNX specifies, and in the reference evaluator's `re`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property

import numpy as np

from svmflow.data.columns import NO, YES, ColumnSchema
from svmflow.io import legacy
from svmflow.io.cells import (
    FULL_WIDTH_TO_ASCII,
    MISSING_MARKERS,
    PADDING,
    PLAIN_NUMBER,
    SECONDS_PER_DAY,
)
from svmflow.io.numbers import MAX_MAGNITUDE
from svmflow.io.parsing import INVALID, parse_numeric_markers
from svmflow.model.onnx_graph import Tensor

_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_MAX_PATTERN_LENGTH = 50_000  # RE2 limits the size of a compiled pattern.
_MAX_SEGMENT_LENGTH = 8  # The spellings of "ssss…" with ß grow exponentially.
_DATE_RANGE = -62_135_596_800.0, 253_402_300_800.0  # The years 1 to 9999, in seconds.


def read_numbers(values: Tensor, schema: ColumnSchema) -> Tensor:
    """Return numbers, or days since 1970, with NaN for sentinels and data.missing_values."""
    is_date = schema.kind == "date"
    for marker in list_missing_numbers(schema):
        values = values.is_equal(marker).where(np.nan, values)
    low, high = _DATE_RANGE if is_date else (-MAX_MAGNITUDE, MAX_MAGNITUDE)
    is_invalid = (values < low) | (values > high)
    if INVALID in map(str.casefold, schema.missing_values):
        values = is_invalid.where(np.nan, values)
    else:  # ONNX has no assertion. An index out of bounds fails the run, and names the node.
        indices = is_invalid.to_index()
        name = f"{schema.name} is out of range (node {indices.name})"
        values += values.graph.add_node("Gather", [0.0], indices, name=name)
    if is_date:
        values = values.floor() / float(SECONDS_PER_DAY)
    for sentinel in schema.sentinels:
        is_sentinel = (values.floor() if is_date else values).is_equal(float(sentinel))
        values = is_sentinel.where(np.nan, values)
    return values


def list_missing_numbers(schema: ColumnSchema) -> list[float]:
    """Return the inputs that data.missing_values lists. Dates are in seconds."""
    markers = [marker.strip(PADDING) for marker in schema.missing_values]
    if schema.kind != "date":
        return parse_numeric_markers(markers)
    seconds = []
    for marker in markers:
        with suppress(ValueError):
            time = datetime.fromisoformat(marker)
            if marker in (str(time), str(time.date())):
                seconds.append(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
    return seconds


@dataclass(frozen=True)
class StringInput:
    strings: Tensor  # Shape (n_rows, 1), as are the results.
    schema: ColumnSchema

    @cached_property
    def is_missing(self) -> Tensor:
        markers = [marker for marker in MISSING_MARKERS if marker not in self.schema.literal]
        patterns = [self._pad(_join(self._spell(marker) for marker in markers))]
        listed = [value.strip(PADDING).lower() for value in self.schema.missing_values]
        literals = [
            "".join(_match_any_case(character) for character in value)
            for value in listed
            if value != INVALID
        ]
        literals += map(_spell_number, parse_numeric_markers(listed))
        patterns += [f"{_match_any(PADDING)}*{text}{_match_any(PADDING)}*" for text in literals]
        return self._match(_join(patterns))

    def has_key(self, key: str | None) -> Tensor:
        """Return which strings normalize to `key`. The result for a missing value is arbitrary."""
        return self.is_missing if key is None else self._match(self._pad(self._spell_key(key)))

    def has_substring(self, substring: str) -> Tensor:
        """Return which strings' case-folded keys contain `substring`."""
        # A character that folds to several, as ß does, may straddle either end.
        folds = [fold for fold in _get_spellings(True, True) if len(fold) > 1]
        splits = [(fold[:index], fold[index:]) for fold in folds for index in range(1, len(fold))]
        heads = sorted({"", *(head for head, tail in splits if substring.startswith(tail))})
        tails = sorted({"", *(tail for head, tail in splits if substring.endswith(head))})
        pattern = _join(self._spell(head + substring + tail) for head in heads for tail in tails)
        return self._match(f"(?s).*{pattern}.*")

    def find_indices(self, keys: Sequence[str]) -> Tensor:
        """Return indices into `keys`: `len(keys)` if unseen, and one more if missing."""
        codes = self.strings.apply(
            "LabelEncoder",
            domain="ai.onnx.ml",
            keys_strings=[*keys, ""],
            values_int64s=[*range(1, len(keys) + 1), 0],
            default_int64=0,
        )
        # Other spellings: a pattern for each bit of a key's position in its group.
        is_unmatched, offset = codes.is_equal(0), 0
        strings = is_unmatched.where(self.strings, "")
        for group in _group_patterns(map(self._spell_key, keys)):
            positions = self.strings.graph.add_constant(0)
            for bit in range(len(group).bit_length()):
                members = (text for position, text in enumerate(group, 1) if position >> bit & 1)
                is_member = strings.apply("RegexFullMatch", pattern=self._pad(_join(members)))
                positions += is_member.to_index() * (1 << bit)
            codes = (positions > 0).where(positions + offset, codes)
            offset += len(group)
        return self.is_missing.where(len(keys) + 1, (codes > 0).where(codes - 1, len(keys)))

    def _match(self, pattern: str) -> Tensor:
        return self.strings.apply("RegexFullMatch", pattern=pattern)

    def _pad(self, pattern: str) -> str:
        padding, spaces = _match_any(PADDING), _match_any(_WHITESPACE)
        return f"{padding}*{spaces}*{pattern}{spaces}*{padding}*"

    def _spell_key(self, key: str) -> str:
        """Return a pattern of the strings that `legacy.compute_key` maps to `key`, unpadded."""
        words = sorted({"1": YES, "0": NO}.get(key, {key})) if self.schema.yes_no else [key]
        patterns, spell = [], self._spell
        for word in words:
            pattern = spell(word, not self.schema.case_sensitive)
            prefixes = [""]
            if re.fullmatch(PLAIN_NUMBER, f"+{word}") and self.schema.legacy_format != 1:
                prefixes.append(spell("+"))
            patterns += [prefix + pattern for prefix in prefixes]
            if re.fullmatch(r"-?\d+", word):
                zeros = f"(?:{spell('0')}{{1,2}}|{spell('0')}{{4,}})"
                patterns += [prefix + pattern + spell(".") + zeros for prefix in prefixes]
                patterns.append(pattern + spell(",") + zeros)
        return _join(patterns)

    def _spell(self, text: str, ignore_case: bool = True) -> str:
        """Return a pattern of `text` in any Unicode form, width, spacing and, optionally, case."""
        spellings = _get_spellings(ignore_case, not legacy.is_legacy(self.schema))

        def spell_segment(segment: str) -> str:
            if segment == " ":
                return f"{_match_any(_WHITESPACE)}+"
            options = []
            for length in range(1, min(len(segment), 3) + 1):
                head, tail = segment[:length], segment[length:]
                if characters := spellings.get(head, "") + head * (length == 1):
                    options.append(_match_forms(characters) + (tail and spell_segment(tail)))
            return _join(options)

        # A segment ends wherever no single character spells both sides of the boundary.
        pattern, start = "", 0
        for stop in range(1, len(text) + 1):
            spans = (stop - 1, stop + 1), (stop - 1, stop + 2), (max(stop - 2, 0), stop + 1)
            is_spanned = stop < len(text) and any(text[i:j] in spellings for i, j in spans)
            if not is_spanned or stop - start == _MAX_SEGMENT_LENGTH:
                pattern, start = pattern + spell_segment(text[start:stop]), stop
        return pattern


@cache
def _get_spellings(ignore_case: bool, ignore_width: bool) -> dict[str, str]:
    """Map each normalized string to the other single characters that normalize to it."""
    spellings: dict[str, str] = defaultdict(str)
    for character in map(chr, range(0x30000)):  # Later planes have no case or decomposition.
        narrow = character.translate(FULL_WIDTH_TO_ASCII) if ignore_width else character
        normalized = unicodedata.normalize("NFC", narrow)
        normalized = normalized.casefold() if ignore_case else normalized
        if normalized != character:
            spellings[normalized] += character
    return dict(spellings)


def _escape(text: str) -> str:
    return "".join(
        f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character
        for character in text
    )


def _match_any(characters: str) -> str:
    return f"[{_escape(characters)}]"


def _match_any_case(character: str) -> str:
    return _match_any(character + character.upper()[0] * (character.upper().lower() == character))


@cache
def _match_forms(characters: str) -> str:
    """Match any of `characters`, composed or decomposed."""
    forms = {unicodedata.normalize("NFD", character) for character in characters}
    return _join([_match_any(characters), *map(_escape, sorted(forms - set(characters)))])


def _join(patterns: Iterable[str]) -> str:
    options = list(patterns)
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _spell_number(number: float) -> str:
    """Return a pattern of `number` with no exponent, and any leading and trailing zeros."""
    whole, fraction = np.format_float_positional(abs(number), trim=".").split(".")
    sign = "-" if number < 0 else r"\+?" if number else "[+-]?"
    if fraction:
        return rf"{sign}0*{whole.lstrip('0')}\.{fraction}0*"
    return rf"{sign}0*{whole}(?:\.0*)?"


def _group_patterns(patterns: Iterable[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    length = _MAX_PATTERN_LENGTH
    for pattern in patterns:
        if length + len(pattern) > _MAX_PATTERN_LENGTH:
            groups.append([])
            length = 0
        groups[-1].append(pattern)
        length += len(pattern)
    return groups
