"""Interpret the text around a number: currency codes, magnitude suffixes and units."""

from collections import Counter
from collections.abc import Mapping
from functools import cache, lru_cache
from math import isclose
from typing import Any, NamedTuple

_MAGNITUDES = {
    **dict.fromkeys(("k", "thousand"), 1e3),
    **dict.fromkeys(("lakh", "lakhs", "lac"), 1e5),
    **dict.fromkeys(("m", "mn", "mio", "million"), 1e6),
    **dict.fromkeys(("cr", "crore"), 1e7),
    **dict.fromkeys(("b", "bn", "billion"), 1e9),
    **dict.fromkeys(("tn", "trillion"), 1e12),
}
# Abbreviations of time units that Pint lacks or reads as other units.
_TIME_ALIASES = {
    "m": "minute", "w": "week", "wk": "week", "wks": "week",
    "mo": "month", "mos": "month", "y": "year",
}  # fmt: skip
_MAX_CONVERTED_UNITS = 12  # More distinct suffixes than this are words, not units.


class Conversion(NamedTuple):
    factor: float = 1.0
    offset: float = 0.0


def is_currency_code(code: str) -> bool:
    from iso4217 import Currency

    return code in Currency.__members__


def split_magnitude(suffix: str) -> tuple[float, str]:
    """Split "K views" into 1000 and "views". The magnitude is 1 if `suffix` starts with none."""
    word, _, unit = suffix.partition(" ")
    magnitude = _MAGNITUDES.get(word.lower().rstrip("."))
    return (magnitude, unit) if magnitude else (1.0, suffix)


def is_unit_optional(unit: str) -> bool:
    """Whether a bare number is in `unit`. It is not if the unit may be a magnitude, as K may."""
    return unit == "m" or split_magnitude(unit)[0] == 1


def select_unit(value_counts: Mapping[str, int], value_total: int) -> str:
    """Return the most common unit if most of `value_total` distinct values convert to it."""
    counts = Counter({unit: count for unit, count in value_counts.items() if unit})
    min_count = max(2, value_total / 2)
    if counts.total() <= min_count:
        return ""
    unit = min(counts, key=lambda name: (-counts[name], name))
    if counts[unit] > min_count:
        return unit
    if len(counts) > _MAX_CONVERTED_UNITS:
        return ""
    convertible_count = sum(count for name, count in counts.items() if get_conversion(name, unit))
    return unit if convertible_count > min_count else ""


def normalize_unit(unit: str) -> str:
    """Remove letter case, punctuation and the plural."""
    key = unit.casefold().replace(".", "").replace(" ", "")
    return key.removesuffix("s") if len(key) > 2 else key


@lru_cache(maxsize=4096)
def get_conversion(source: str, target: str) -> Conversion | None:
    """Return the conversion between two units, or None if there is no certain one."""
    if source == target:
        return Conversion()
    if not (source and target):
        return None
    if normalize_unit(source) != normalize_unit(target):
        return _convert_with_pint(source, target)
    # "ML" beside "mL" may be a typo, and "MW" beside "mW" a factor of 1e9.
    conversion = _convert_with_pint(source, target) if source.lower() == target.lower() else None
    return Conversion() if conversion is None or isclose(conversion.factor, 1) else None


def get_seconds_per_unit(unit: str) -> float | None:
    conversion = get_conversion(_TIME_ALIASES.get(unit, unit), "second")
    return conversion.factor if conversion else None


def _convert_with_pint(source: str, target: str) -> Conversion | None:
    registry = _load_unit_registry()
    try:
        offset, at_one = (
            registry.Quantity(value, source).to(target).magnitude for value in (0.0, 1.0)
        )
    except Exception:  # Pint's expression parser raises many unrelated types on arbitrary text.
        return None
    # Rounding removes the noise of Pint's intermediate conversions: 1 ft is exactly 12 in.
    return Conversion(float(f"{at_one - offset:.12g}"), float(f"{offset:.12g}"))


@cache
def _load_unit_registry() -> Any:
    """Loading takes 0.6 s, so only a column that mixes units does it."""
    import pint

    return pint.UnitRegistry()
