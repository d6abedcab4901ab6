"""Parse a column of numbers with one decimal separator, one currency and one unit."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svmflow.data.columns import ColumnSchema
from svmflow.io import units
from svmflow.io.cells import (
    FULL_WIDTH_TO_ASCII,
    MIN_ROWS_TO_OVERRIDE,
    PLAIN_NUMBER,
    SECONDS_PER_DAY,
    Cells,
    ParseResult,
    RawColumn,
    apply_rewrites,
    extract_groups,
    match_pattern,
    to_floats,
    to_mask,
)
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

MAX_MAGNITUDE = 1e100  # Sums of its squares still fit a float.
_AMBIGUOUS_NUMBER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_GROUP_SPACES = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
# Arrow compiles a pattern on every call, which takes many milliseconds with \pL.
_LETTERS = r"A-Za-z°µ\x{c0}-\x{7ff}\x{3040}-\x{d7ff}"
_MAX_SUFFIX_LENGTH = 16
_SPACE = r"[\s\pZ]*"
_CURRENCY = r"(?-i:[A-Z]{0,2}\p{Sc}|[A-Z]{3}|(?:Rs|Rp|kr)\.?)"
_FORMATTED_NUMBER = (
    rf"(?P<sign>[+-]?)(?:(?P<prefix>{_CURRENCY}){_SPACE})?"
    rf"(?P<number>[+-]?[0-9.,][0-9.,{_GROUP_SPACES}]*?(?:e[+-]?[0-9]+)?-?)\+?{_SPACE}"
    rf"(?P<suffix>(?-i:[{_LETTERS}][{_LETTERS}/. ]*?[²³]?|[a-z/]*m[23]))??\+?{_SPACE}"
    r"(?P<symbol>[\p{Sc}%])?"
)
_MAY_BE_NUMBER = r"\D{0,7}[0-9][^:]*|\D{0,5}-\D{0,2}"  # A fast filter.
_ACCOUNTING_REWRITES = (
    ("\N{MINUS SIGN}", "-"),
    (rf"^({_CURRENCY}){_SPACE}\((.*)\)$", r"-\1\2"),
    (r"^\((.*)\)$", r"-\1"),
    (rf"^({_CURRENCY}){_SPACE}-$", r"\1 0"),
    (rf"^-{_SPACE}(\p{{Sc}})$", r"0\1"),
)
# After an integer, a trailing minus may be a grade or an open range.
_TRAILING_MINUS_REWRITES = ((r"^(.*[.,][0-9]+)-$", r"-\1"),)
_DEFAULT_DECIMAL_SEPARATORS = {"": ".", ",": ".", ";": ","}  # By field separator.
_AMBIGUOUS_SEPARATOR_MESSAGE = (
    "is ambiguous: its separator could be a decimal or a thousands separator.\n"
    "Save the file without thousands separators, or with another number of decimals."
)


@dataclass(frozen=True)
class Affixes:
    """A dictionary-encoded prefix or suffix for each distinct value. Index 0 is none."""

    names: list[str]
    indices: IndexArray

    @classmethod
    def from_strings(cls, strings: Any, mask: BoolArray) -> Affixes:
        """`strings` has an entry for each value selected by `mask`."""
        encoded = pa.concat_arrays([pa.array([""]), strings]).dictionary_encode()
        indices: Any = np.zeros(len(mask), np.int32)
        indices[mask] = encoded.indices.to_numpy()[1:]
        return cls(encoded.dictionary.to_pylist(), indices)

    def expand(self, entries: list[Any]) -> NDArray[Any]:
        """Repeat one entry for each name into one for each value."""
        return np.array(entries)[self.indices]

    def is_equal(self, name: str) -> BoolArray:
        return self.expand([other == name for other in self.names])

    def sum_weights(self, weights: Any) -> dict[str, int]:
        totals = np.bincount(self.indices, weights, len(self.names))
        return {name: int(total) for name, total in zip(self.names, totals, strict=True) if total}


@dataclass(frozen=True)
class NumberCandidates:
    """What each distinct value means with a decimal point, and with a decimal comma."""

    with_point: FloatArray  # NaN if it does not parse that way.
    with_comma: FloatArray
    symbols: Affixes  # A currency or "%".
    suffixes: Affixes  # A magnitude, a unit, or both.

    @classmethod
    def from_column(cls, column: RawColumn) -> NumberCandidates:
        texts = _convert_full_width(column.texts)
        is_plain = match_pattern(texts, PLAIN_NUMBER)
        with_point = to_floats(texts, is_plain)
        has_point = to_mask(pc.match_substring(texts, "."))
        with_comma = np.where(has_point, np.nan, with_point)
        is_ambiguous = _find_ambiguous_numbers(texts, with_point, has_point)
        if is_ambiguous.any():
            with_comma[is_ambiguous] = _parse_digits(texts.filter(is_ambiguous), ",", ".")

        is_formatted = ~is_plain & ~column.is_missing
        is_formatted[is_formatted] = match_pattern(texts.filter(is_formatted), _MAY_BE_NUMBER)
        symbols = suffixes = Affixes([""], np.zeros(len(texts), np.int8))
        if is_formatted.any():
            digits, symbol, suffix = _split_affixes(texts.filter(is_formatted))
            symbols = Affixes.from_strings(symbol, is_formatted)
            suffixes = Affixes.from_strings(suffix, is_formatted)
            divisors = np.where(symbols.is_equal("%")[is_formatted], 100, 1)
            with_point[is_formatted] = _parse_digits(digits, ".", ",") / divisors
            with_comma[is_formatted] = _parse_digits(digits, ",", ".") / divisors
        if not column.typed_values:
            return cls(with_point, with_comma, symbols, suffixes)

        percentages = column.get_typed_values("percent")
        if not np.isnan(percentages).all():
            names = list(dict.fromkeys([*symbols.names, "%"]))
            indices = np.where(np.isnan(percentages), symbols.indices, names.index("%"))
            symbols = Affixes(names, indices)
        typed = np.fmax(column.get_typed_values("number"), percentages)
        return cls(np.fmax(with_point, typed), np.fmax(with_comma, typed), symbols, suffixes)

    @cached_property
    def has_number(self) -> BoolArray:
        return ~(np.isnan(self.with_point) & np.isnan(self.with_comma))

    @property
    def is_number(self) -> BoolArray:
        """Which values are numbers with no suffix."""
        return self.has_number & (self.suffixes.indices == 0)

    @property
    def is_ambiguous(self) -> BoolArray:
        """Which values parse both ways with different results, as 1,234 does."""
        return (self.with_point < self.with_comma) | (self.with_point > self.with_comma)

    @property
    def separator_evidence(self) -> dict[str, BoolArray]:
        """For each decimal separator, the values that parse with it alone, if there are any."""
        fails_point, fails_comma = np.isnan(self.with_point), np.isnan(self.with_comma)
        evidence = {".": fails_comma & ~fails_point, ",": fails_point & ~fails_comma}
        return {separator: mask for separator, mask in evidence.items() if mask.any()}

    def select_values(self, decimal_comma: bool | None = None) -> FloatArray:
        preferred, fallback = self.with_point, self.with_comma
        if decimal_comma:
            preferred, fallback = fallback, preferred
        return np.where(np.isnan(preferred), fallback, preferred)


def _convert_full_width(texts: Any) -> Any:
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    if not (mask := match_pattern(texts, r".*[\x{ff10}-\x{ff19}].*")).any():
        return texts
    converted = [text.translate(FULL_WIDTH_TO_ASCII) for text in texts.filter(mask).to_pylist()]
    return pc.replace_with_mask(texts, pa.array(mask), pa.array(converted, texts.type))


def _split_affixes(texts: Any) -> tuple[Any, Any, Any]:
    """Return the signed digits, the currency or "%", and the suffix of each string."""
    groups = extract_groups(
        apply_rewrites(texts, _ACCOUNTING_REWRITES), _FORMATTED_NUMBER, lowercase=False
    )
    prefixes = groups["prefix"]
    codes = prefixes.unique()
    codes = codes.filter(match_pattern(codes, "[A-Z]{3}")).to_pylist()
    other_words = [code for code in codes if not units.is_currency_code(code)]
    digits = pc.binary_join_element_wise(groups["sign"], groups["number"], "")
    is_text = pc.or_(
        pc.is_in(prefixes, pa.array(other_words, pa.string())),
        pc.greater(pc.utf8_length(groups["suffix"]), _MAX_SUFFIX_LENGTH),
    )
    digits = pc.if_else(is_text, "", digits)
    symbols = pc.if_else(pc.equal(prefixes, ""), groups["symbol"], pc.utf8_rtrim(prefixes, "."))
    digits = apply_rewrites(pc.utf8_rtrim(digits, _GROUP_SPACES), _TRAILING_MINUS_REWRITES)
    return digits, symbols, pc.if_else(is_text, "", pc.utf8_rtrim(groups["suffix"], " "))


def _find_ambiguous_numbers(texts: Any, numbers: FloatArray, has_point: BoolArray) -> BoolArray:
    """Find plain numbers such as 1.234, whose point could be a thousands separator."""
    mask = has_point & (pc.binary_length(texts).to_numpy() <= 8) & (np.abs(numbers) >= 1)
    mask[mask] = match_pattern(texts.filter(mask), _AMBIGUOUS_NUMBER)
    return mask


def _parse_digits(texts: Any, decimal: str, thousands: str) -> FloatArray:
    group = f"[{thousands}{_GROUP_SPACES}]"
    lakhs = f"({group}[0-9]{{2}})*" if decimal == "." else ""  # Indian grouping: 12,34,567.
    integer = f"[1-9][0-9]{{0,2}}{lakhs}({group}[0-9]{{3}})+|[0-9]+"
    pattern = f"[+-]?(({integer})([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?"
    ungrouped = apply_rewrites(texts, [(group, "")])
    return to_floats(pc.replace_substring(ungrouped, decimal, "."), match_pattern(texts, pattern))


class NumberParser:
    """Parses the numeric columns of one table, and caches their candidates."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        # By the column's id(). Holding the column keeps that id from being reused.
        self._cache: dict[int, tuple[RawColumn, NumberCandidates]] = {}

    def get_candidates(self, column: RawColumn) -> NumberCandidates:
        if id(column) not in self._cache:
            self._cache[id(column)] = column, NumberCandidates.from_column(column)
        return self._cache[id(column)][1]

    def clear_cache(self) -> None:
        self._cache.clear()

    @cached_property
    def table_separators(self) -> set[str]:
        """The decimal separators for which the table's numeric columns have evidence."""
        return {
            separator
            for column in self._cells.columns
            if ((candidates := self.get_candidates(column)).is_number | column.is_missing).all()
            for separator in candidates.separator_evidence
        }

    def find_numbers(self, column: RawColumn) -> BoolArray:
        """Return which distinct values are numbers in the column's inferred unit."""
        candidates = self.get_candidates(column)
        if len(candidates.suffixes.names) == 1:
            return candidates.has_number
        schema = self._infer_suffixes(column)
        factors, _ = _compute_conversions(candidates.suffixes, schema)
        return candidates.is_number | (candidates.has_number & ~np.isnan(factors))

    def infer_schema(self, column: RawColumn) -> ColumnSchema:
        schema, candidates = self._infer_suffixes(column), self.get_candidates(column)
        decimal_comma = self._has_decimal_comma(column, schema)
        has_groups = to_mask(pc.match_substring(column.texts, "." if decimal_comma else ","))
        is_grouped = bool((has_groups & candidates.has_number).any())
        schema = replace(schema, decimal_comma=decimal_comma, grouped=is_grouped)
        if np.isnan(fractions := column.get_typed_values("percent")).all():
            return replace(schema, symbol=_select_symbol(column, candidates))
        return replace(schema, symbol="%", fractions_up_to=max(1.0, 2 * np.nanmax(abs(fractions))))

    def parse(
        self, column: RawColumn, schema: ColumnSchema, check_symbols: bool = True
    ) -> ParseResult:
        candidates = self.get_candidates(column)
        numbers = candidates.select_values(self._has_decimal_comma(column, schema))
        errors = {}
        if len(candidates.suffixes.names) > 1 or schema.unit:
            factors, offsets = _compute_conversions(candidates.suffixes, schema)
            factors[(numbers == 0) & candidates.is_number] = 1  # Zero needs no suffix.
            if schema.unit:
                message = f"is not a number in {schema.unit}, the unit of the column"
                errors[message] = candidates.has_number & np.isnan(factors)
            with np.errstate(over="ignore"):
                numbers = numbers * factors + offsets
        if "duration" in column.typed_values and schema.unit == "days":  # As pandas writes them.
            numbers = np.fmax(numbers, column.typed_values["duration"] / SECONDS_PER_DAY)
        errors["is not a number"] = np.isnan(numbers) & ~column.is_missing
        errors["is too large"] = np.abs(numbers) > MAX_MAGNITUDE
        if check_symbols:
            errors |= _find_symbol_errors(candidates.symbols, np.abs(numbers), schema)
        return ParseResult(numbers, errors)

    def _infer_suffixes(self, column: RawColumn) -> ColumnSchema:
        """Return a schema with only the unit and `has_magnitudes` inferred."""
        candidates = self.get_candidates(column)
        counts = candidates.suffixes.sum_weights(candidates.has_number)
        has_magnitudes = _has_magnitudes(candidates)
        unit_counts: Counter[str] = Counter()
        for suffix, count in counts.items():
            unit_counts[units.split_magnitude(suffix)[1] if has_magnitudes else suffix] += count
        unit = units.select_unit(unit_counts, column.distinct_count)
        return ColumnSchema(column.name, "number", unit=unit, has_magnitudes=has_magnitudes)

    def _has_decimal_comma(self, column: RawColumn, schema: ColumnSchema) -> bool | None:
        """Return None if the column has evidence for neither separator, or for both."""
        candidates = self.get_candidates(column)
        evidence, is_ambiguous = candidates.separator_evidence, candidates.is_ambiguous
        separator = next(iter(evidence), None)
        if is_ambiguous.any() and not (separator := self._resolve_separator(column, schema)):
            self._cells.raise_if_any(column, is_ambiguous, _AMBIGUOUS_SEPARATOR_MESSAGE)
        return None if separator is None or len(evidence) == 2 else separator == ","

    def _resolve_separator(self, column: RawColumn, schema: ColumnSchema) -> str | None:
        """Return the decimal separator of training, unless the cells contradict it."""
        candidates = self.get_candidates(column)
        texts, evidence = (
            column.texts.filter(candidates.is_ambiguous),
            candidates.separator_evidence,
        )
        used = "".join(
            separator
            for separator in ".,"
            if match_pattern(texts, f".*[0-9][{separator}][0-9].*").any()
        )
        trained = None if schema.decimal_comma is None else ".,"[schema.decimal_comma]
        # 1.234 in a comma-separated file, and 1,234 in a semicolon-separated one, are decimals.
        default = used if used == _DEFAULT_DECIMAL_SEPARATORS.get(self._cells.separator) else None
        if len(evidence) == 2:
            return "." if default == "." and not trained else None
        if evidence:
            ((separator, mask),) = evidence.items()
            is_expected = (trained or default) in (None, separator)
            is_common = column.counts[mask].sum() >= MIN_ROWS_TO_OVERRIDE
            return separator if is_expected or is_common else None
        if trained and (default in (None, trained) or schema.grouped):
            return trained
        return self._infer_separator(column, used) if len(used) == 1 else None

    def _infer_separator(self, column: RawColumn, used: str) -> str | None:
        """Decide for a column whose only separator, `used`, always precedes three digits."""
        field_separator = self._cells.separator
        has_hundreds = match_pattern(column.texts, r"[^0-9.,]*[0-9]{3}[^0-9.,]*").any()
        if used == "." and (field_separator == "," or not (field_separator == ";" or has_hundreds)):
            return "."
        # No decimal format pads 2,500 with zeros and leaves 950 without decimals.
        if has_hundreds and match_pattern(column.texts, r".*[.,][0-9]{2}0\D*").any():
            return "," if used == "." else "."
        # Other columns may confirm the conventional interpretation, but never select another.
        conventional = used if field_separator == ";" else "."
        return conventional if self.table_separators == {conventional} else None


def _has_magnitudes(candidates: NumberCandidates) -> bool:
    """Whether suffixes such as K and M are multipliers rather than units."""
    suffixes, has_currency = candidates.suffixes, {*candidates.symbols.names} - {"", "%"}
    if has_currency or len(suffixes.names) == 1:
        return bool(has_currency)
    magnitudes = suffixes.expand([units.split_magnitude(name)[0] for name in suffixes.names])
    numbers = np.abs(candidates.select_values())
    is_scaled, is_unscaled = (numbers > 0) & (magnitudes > 1), (numbers > 0) & (magnitudes == 1)
    if not is_scaled.any():
        return False
    scaled_names = [name for name in suffixes.names if units.split_magnitude(name)[0] > 1]
    if any(len(name.partition(" ")[0]) > 2 for name in scaled_names):  # "million" is no unit.
        return True
    # "5 m" beside "300 cm" has two units; "5 m views" beside "300 views" has one.
    unit_names = {units.normalize_unit(units.split_magnitude(name)[1]) for name in suffixes.names}
    if len(unit_names - {""}) > 1 or not (
        unit_names == {""} or any(" " in name for name in scaled_names)
    ):
        return False
    if len(np.unique(magnitudes[is_scaled])) > 1:
        return True
    # As a multiplier, 1.2K continues the range of 825. As a unit, 300K lies among 295 and 310.
    magnitude = magnitudes[is_scaled][0]
    return bool(
        is_unscaled.any() and numbers[is_scaled].min() * magnitude**0.5 < numbers[is_unscaled].max()
    )


def _compute_conversions(suffixes: Affixes, schema: ColumnSchema) -> tuple[FloatArray, FloatArray]:
    """Return each value's factor and offset into `schema.unit`. The factor is NaN if invalid."""
    factors, offsets = [], []
    for suffix in suffixes.names:
        magnitude, unit = units.split_magnitude(suffix) if schema.has_magnitudes else (1.0, suffix)
        if not unit and units.is_unit_optional(schema.unit):
            unit = schema.unit
        factor, offset = units.get_conversion(unit, schema.unit) or (np.nan, 0.0)
        factors.append(magnitude * factor)
        offsets.append(offset)
    return suffixes.expand(factors), suffixes.expand(offsets)


def _select_symbol(column: RawColumn, candidates: NumberCandidates) -> str:
    """Return "%" if most numbers have it, or else the most common currency. Zeros do not count."""
    if len(candidates.symbols.names) == 1:
        return ""
    counts = column.counts * (candidates.has_number & (candidates.with_point != 0))
    row_counts = candidates.symbols.sum_weights(counts)
    row_counts.pop("", 0)
    if "%" in row_counts and 2 * row_counts.pop("%") >= counts.sum():
        return "%"
    return max(sorted(row_counts), key=row_counts.__getitem__, default="")


def _find_symbol_errors(
    symbols: Affixes, sizes: FloatArray, schema: ColumnSchema
) -> dict[str, BoolArray]:
    """A currency may be omitted, or added to plain numbers. A percent sign may not."""
    if schema.symbol == "%":
        message = "has no percent sign, but the column is in percent, like 45%"
        return {message: ~symbols.is_equal("%") & (sizes > schema.fractions_up_to)}
    if len(symbols.names) == 1:
        return {}
    if schema.symbol:
        is_other = ~symbols.is_equal("") & ~symbols.is_equal(schema.symbol)
        return {f"is not in {schema.symbol}, the currency of the column": is_other & (sizes > 0)}
    return {"is a percentage among plain numbers": symbols.is_equal("%") & (sizes > 0)}
