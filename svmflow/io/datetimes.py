"""Parse dates as days since 1970 in UTC, and times of day and durations as seconds."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svmflow.data.columns import ColumnSchema
from svmflow.io.cells import (
    MIN_ROWS_TO_OVERRIDE,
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
from svmflow.io.units import get_seconds_per_unit
from svmflow.utils.types import BoolArray, FloatArray

_TIME_PATTERN = (
    r"(?P<first>[0-9]{1,4}):(?P<second>[0-5][0-9])(?::(?P<third>[0-5]?[0-9]|60))?"
    r"(?:[.,](?P<fraction>[0-9]+))?(?:[\s\pZ]*(?P<meridiem>[ap])\.? ?m\.?)?"
)
_DURATION_PATTERN = rf"(?:(?P<days>-?[0-9]+) days?,? ?\+?)?(?:(?P<minus>-)?{_TIME_PATTERN})?"
_HOUR_REWRITES = ((r"(?i)^(1[0-2]|0?[1-9]) ?([ap]\.?m\.?)$", r"\1:00 \2"),)
_DURATION_TERM = r"([0-9]+(?:\.[0-9]+)?) ?([ywdhms][a-z]{0,11})\.?"
_WORDED_DURATION = rf"(?i)(?:{_DURATION_TERM},? ?(?:and )?)+"
_ISO_DURATION = (
    r"P(?:(?P<day>[0-9]{1,5})D)?T(?:(?P<hour>[0-9]{1,5})H)?(?:(?P<minute>[0-9]{1,6})M)?"
    r"(?:(?P<second>[0-9]{1,8}(?:\.[0-9]{1,9})?)S)?"
)
_SECONDS_PER_FIELD = {"day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NAMES = "|".join([*_MONTHS, "sept", *(name[:3] for name in _MONTHS)])
_MONTH_NAME, _MONTH = rf"(?P<name>{_MONTH_NAMES})\.?", r"(?P<month>[0-9]{1,2})"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th|\.)?"
_YEAR, _FULL_YEAR = r"(?P<year>[0-9]{4}|[0-9]{2})", r"(?P<year>[0-9]{4})"
_MODERN_YEAR = r"(?P<year>(?:19|20)[0-9]{2})"  # Where a code could have the same layout.
_WEEKDAY = r"(?:[a-z]+\.?,? )?"
# The first number is captured as the day until the order of the column is inferred.
_EITHER_ORDER = rf"(?P<day>[0-9]{{1,2}})[-/.]{_MONTH}[-/.]{_YEAR}"
_MONTH_AND_SHORT_YEAR = rf"{_MONTH_NAME}(?:[-/]| ?')(?P<year>[0-9]{{2}})"
_LAYOUTS = (
    rf"{_FULL_YEAR}[-/.]{_MONTH}[-/.](?P<day>[0-9]{{1,2}})",
    _EITHER_ORDER,
    rf"{_WEEKDAY}{_DAY}[ /-]?{_MONTH_NAME},?[ /-]?{_YEAR}",
    rf"{_WEEKDAY}{_MONTH_NAME}[ /-](?:{_DAY}(?:, ?|[ /-])){_YEAR}",
    rf"{_MONTH_NAME},?[ /-]{_FULL_YEAR}",
    rf"{_FULL_YEAR}[ /-]{_MONTH_NAME}[ /-]{_DAY}",
    _MONTH_AND_SHORT_YEAR,
    rf"{_MODERN_YEAR}[-/m]{_MONTH}",
    rf"{_MONTH}[-/]{_MODERN_YEAR}",
)
COMPACT_DATE = r"((?:19|20)[0-9]{2}|9999)(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])"
COMPACT_TIME = r"([01][0-9]|2[0-3])([0-5][0-9])([0-5][0-9])"
_DATE_REWRITES = (
    (rf"^{COMPACT_DATE}[T _]?{COMPACT_TIME}(\D.*)?$", r"\1-\2-\3 \4:\5:\6\7"),
    (rf"^{COMPACT_DATE}([T ].*)?$", r"\1-\2-\3\4"),
    # C's asctime: Wed Oct 10 20:19:24 +0000 2018.
    (r"^(?:[A-Za-z]{3} )?([A-Za-z]{3}) +([0-9]{1,2}) ([0-9]+:.*) ([0-9]{4})$", r"\1 \2 \4 \3"),
    (r"^([0-9]{2}/[A-Za-z]{3}/[0-9]{4}):", r"\1 "),  # Web server logs: 10/Oct/2000:13:55:36.
    (r"(?i)^q([1-4])[ /-]?([0-9]{4})$", r"\2q\1"),
)
_QUARTER_OR_WEEK = re.compile(r"((?:19|20)[0-9]{2})[ /-]?(?:q([1-4])|w([0-9]{1,2}))")
_DATE_AND_TIME = (
    r"(?P<date>[^:]*?[0-9])(?:(?:[T_]|,? at | [-@] |[ ,]+)(?P<time>[0-9]{1,2}:[0-9]{2}.*))?"
)
_ZONE = (
    r"\s*(?P<zone>[a-z]{1,5})?\s*"
    r"(?:(?P<hours>[+-][0-9]{1,2}?):?(?P<minutes>[0-9]{2})??)?(?: \(.*\)| [a-z]{3,5}|\[.*\])?"
)
# Hours east of UTC. A stored model must not depend on the machine's tz database, which also
# lacks names such as SGT. Any other name is an error.
_ZONE_OFFSETS = {
    **dict.fromkeys(("", "z", "ut", "utc", "gmt", "wet", "h", "hrs", "uhr"), 0),
    "hst": -10, "akst": -9, "akdt": -8, "pst": -8, "pdt": -7, "mst": -7, "mdt": -6, "cst": -6,
    "cdt": -5, "est": -5, "edt": -4, "ast": -4, "nst": -3.5, "adt": -3, "brt": -3, "art": -3,
    "ndt": -2.5, "west": 1, "bst": 1, "cet": 1, "wat": 1, "cest": 2, "eet": 2, "cat": 2, "sast": 2,
    "eest": 3, "msk": 3, "eat": 3, "idt": 3, "pkt": 5, "ist": 5.5, "npt": 5.75, "ict": 7, "wib": 7,
    "sgt": 8, "hkt": 8, "myt": 8, "pht": 8, "awst": 8, "jst": 9, "kst": 9, "acst": 9.5, "aest": 10,
    "acdt": 10.5, "aedt": 11, "nzst": 12, "nzdt": 13,
}  # fmt: skip
_SERIAL_NUMBER = r"[1-6][0-9]{4}([.,][0-9]+)?"  # A spreadsheet's day, from 1927 to 2091.
_MIN_SHORT_YEAR = 1940
_ISO_HINT = "\nWrite dates as 2024-02-01."


@dataclass(frozen=True)
class _TimeFields:
    """The fields of times such as 16:07:30. An absent field is NaN."""

    first: FloatArray
    second: FloatArray
    third: FloatArray
    fraction: FloatArray

    @classmethod
    def from_groups(cls, groups: dict[str, Any]) -> _TimeFields:
        first, second, third = (to_floats(groups[name]) for name in ("first", "second", "third"))
        is_am, is_pm = (to_mask(pc.equal(groups["meridiem"], letter)) for letter in "ap")
        first = first - 12 * (is_am & (first == 12)) + 12 * (is_pm & (first < 12))
        fraction = to_floats(apply_rewrites(groups["fraction"], [("^(.)", r"0.\1")]))
        return cls(first, second, third, fraction)

    def to_seconds(self, starts_with_minutes: bool = False) -> FloatArray:
        """`starts_with_minutes` applies to times with two fields."""
        leading = self.first * 60 + self.second
        two_fields = leading if starts_with_minutes else leading * 60
        seconds = np.where(np.isnan(self.third), two_fields, leading * 60 + self.third)
        return seconds + np.nan_to_num(self.fraction)


def find_durations(column: RawColumn) -> BoolArray:
    """Return which distinct values are times of day or durations."""
    # Two values such as 2D and 3D, or a few among other words, are categories.
    worded_count = match_pattern(column.texts, _WORDED_DURATION).sum()
    has_words = bool(worded_count > max(2, column.distinct_count / 2))
    return ~np.isnan(_compute_seconds(column, starts_with_minutes=False, parse_words=has_words))


def infer_duration_schema(column: RawColumn) -> ColumnSchema:
    """Two fields are hours and minutes, except in 1:23.4, and in 59:30 beside 1:02:03."""
    time_fields = _TimeFields.from_groups(extract_groups(column.texts, _DURATION_PATTERN))
    has_three_fields = ~np.isnan(time_fields.third)
    has_minutes = ~np.isnan(time_fields.fraction) | (
        has_three_fields.any() & (time_fields.first > 24)
    )
    starts_with_minutes = (has_minutes & ~has_three_fields).any()
    return ColumnSchema(column.name, "number", time_format="m:s" if starts_with_minutes else "h:m")


def parse_durations(column: RawColumn, schema: ColumnSchema) -> ParseResult:
    seconds = _compute_seconds(column, schema.time_format == "m:s", parse_words=True)
    message = "is not a time or a duration, like 16:07:30 or 2h 50m"
    return ParseResult(seconds, {message: ~np.isfinite(seconds) & ~column.is_missing})


def _compute_seconds(column: RawColumn, starts_with_minutes: bool, parse_words: bool) -> FloatArray:
    texts = apply_rewrites(column.texts, _HOUR_REWRITES)
    groups = extract_groups(texts, _DURATION_PATTERN)
    days = to_floats(groups["days"]) * SECONDS_PER_DAY
    seconds = _TimeFields.from_groups(groups).to_seconds(starts_with_minutes)
    seconds[to_mask(pc.equal(groups["minus"], "-"))] *= -1
    seconds = np.where(np.isnan(days), seconds, days + np.nan_to_num(seconds))
    if np.isnan(seconds).any():
        is_iso = match_pattern(texts, _ISO_DURATION) & match_pattern(texts, ".*[HMS]")
        fields = extract_groups(texts.filter(is_iso), _ISO_DURATION)
        seconds[is_iso] = sum(
            size * np.nan_to_num(to_floats(fields[name]))
            for name, size in _SECONDS_PER_FIELD.items()
        )
        if parse_words:
            is_worded = np.isnan(seconds) & match_pattern(texts, _WORDED_DURATION)
            seconds[is_worded] = list(map(_sum_duration_terms, texts.filter(is_worded).to_pylist()))
    return np.fmax(seconds, column.get_typed_values("duration"))


def _sum_duration_terms(text: str) -> float:
    terms = re.findall(_DURATION_TERM, text.lower())
    return sum(float(number) * (get_seconds_per_unit(unit) or np.nan) for number, unit in terms)


@dataclass(frozen=True)
class DateFields:
    """The fields of a column's distinct values. They are NaN where a value is not a date."""

    times: Any  # The text after the date.
    year: FloatArray
    month: FloatArray
    day: FloatArray
    has_short_year: BoolArray
    has_either_order: BoolArray
    is_dotted: BoolArray
    is_unpadded: BoolArray  # A field before a dot has one digit.
    may_lack_year: BoolArray  # The 20 of Sep-20 could be a day.

    @classmethod
    def from_column(cls, column: RawColumn) -> DateFields:
        # A typed number may be a compact date, such as 20240213.
        is_number = ~np.isnan(column.get_typed_values("number"))
        texts = pc.if_else(is_number, column.values, column.texts)
        halves = extract_groups(apply_rewrites(texts, _DATE_REWRITES), _DATE_AND_TIME)
        encoded = halves["date"].dictionary_encode()  # Many timestamps share a date.
        dates = _expand_periods(encoded.dictionary)
        year, month, day = numbers = np.full((3, len(dates)), np.nan)
        flags = np.zeros((5, len(dates)), bool)
        has_short_year, has_either_order, is_dotted, is_unpadded, may_lack_year = flags
        for layout in _LAYOUTS:
            if not (mask := np.isnan(year) & match_pattern(dates, layout)).any():
                continue
            groups = extract_groups(dates.filter(mask), layout)
            year[mask] = to_floats(groups["year"])
            month[mask] = (
                to_floats(groups["month"]) if "month" in groups else _parse_months(groups["name"])
            )
            day[mask] = to_floats(groups["day"]) if "day" in groups else 1
            has_short_year[mask] = pc.binary_length(groups["year"]).to_numpy() == 2
            has_either_order[mask] = layout == _EITHER_ORDER
            may_lack_year[mask] = layout == _MONTH_AND_SHORT_YEAR
        is_dotted[:] = match_pattern(dates, r"[0-9]+\.[0-9]+\.[0-9]+")
        is_unpadded[:] = match_pattern(dates, r"(.*\.)?[0-9]\..*")
        indices = encoded.indices.to_numpy()
        return cls(halves["time"], *numbers[:, indices], *flags[:, indices])

    @property
    def order_evidence(self) -> tuple[BoolArray, BoolArray]:
        """The values that parse only with the day first, and only with the month first."""
        return self.has_either_order & (self.day > 12), self.has_either_order & (self.month > 12)


@dataclass(frozen=True)
class TimeFields:
    """The time of day and the time zone of a column's distinct values."""

    seconds: FloatArray  # Whole seconds since local midnight: 0 with no time, NaN if invalid.
    zones: Any  # Lowercase names, as Arrow strings.
    offsets: FloatArray  # Hours east of UTC, or NaN if no offset is written.

    @classmethod
    def from_strings(cls, times: Any) -> TimeFields:
        encoded = times.dictionary_encode()
        groups = extract_groups(encoded.dictionary, _TIME_PATTERN + _ZONE)
        seconds = np.floor(_TimeFields.from_groups(groups).to_seconds())
        seconds[seconds > SECONDS_PER_DAY] = np.nan
        seconds[to_mask(pc.equal(encoded.dictionary, ""))] = 0
        hours = to_floats(groups["hours"])
        offsets = hours + np.copysign(np.nan_to_num(to_floats(groups["minutes"])) / 60, hours)
        indices = encoded.indices.to_numpy()
        return cls(seconds[indices], groups["zone"].take(indices), offsets[indices])

    def resolve_offsets(self) -> FloatArray:
        """Return the hours east of UTC, or NaN for an unknown or ambiguous zone name."""
        encoded = self.zones.dictionary_encode()
        names = encoded.dictionary.to_pylist()
        by_name = _ZONE_OFFSETS
        if not {"gmt", "idt"}.isdisjoint(names):  # Then IST may be Ireland's or Israel's.
            by_name = by_name | {"ist": np.nan}
        named = np.array([by_name.get(name, np.nan) for name in names], float)
        return np.where(np.isnan(self.offsets), named[encoded.indices.to_numpy()], self.offsets)


def find_dates(column: RawColumn, dates: DateFields) -> BoolArray:
    low, high = np.minimum(dates.day, dates.month), np.maximum(dates.day, dates.month)
    is_date = (low >= 1) & (low <= 12) & (high <= 31)
    # 2.1.10 is a version, unless its first number has more distinct values than versions do.
    is_short = dates.is_dotted & dates.has_short_year & to_mask(pc.equal(dates.times, ""))
    if (is_short & dates.is_unpadded).any() and len(np.unique(dates.day[is_short])) <= 12:
        is_date &= ~is_short
    # The numbers in Sep-20 are days if they end where months do.
    years = dates.year[dates.may_lack_year]
    if len(years) and years.min() >= 1 and 28 <= years.max() <= 31 and np.ptp(years) > 20:
        is_date &= ~dates.may_lack_year
    return is_date | ~np.isnan(column.get_typed_values("date"))


def infer_date_schema(cells: Cells, column: RawColumn, dates: DateFields) -> ColumnSchema:
    _validate_year_position(cells, column, dates, min_margin=0)
    return ColumnSchema(column.name, "date", day_first=_is_day_first(cells, column, dates, None))


def parse_dates(
    cells: Cells, column: RawColumn, schema: ColumnSchema, dates: DateFields, times: TimeFields
) -> ParseResult:
    if schema.day_first is None:
        _validate_year_position(cells, column, dates, min_margin=1)
    is_swapped = dates.has_either_order & (
        not _is_day_first(cells, column, dates, schema.day_first)
    )
    month, day = np.where(is_swapped, (dates.day, dates.month), (dates.month, dates.day))
    midnights = _compute_days(_expand_years(cells, column, dates), month, day) * SECONDS_PER_DAY
    offsets = times.resolve_offsets()
    days = (midnights + times.seconds - np.round(offsets * 3600)) / SECONDS_PER_DAY
    days = np.fmax(days, column.get_typed_values("date"))
    is_invalid = np.isnan(days) & ~column.is_missing
    zone_message = "has an unknown or ambiguous time zone; write its offset, like +05:30"
    date_message = "is not a date, or not in the day order of the column"
    # Its day cannot be computed, since spreadsheets count from either 1900 or 1904.
    serial_message = "is a number, not a date; in the spreadsheet, format the column as dates"
    errors = {
        zone_message: is_invalid & np.isnan(offsets),
        serial_message: is_invalid & match_pattern(column.values, _SERIAL_NUMBER),
        date_message: is_invalid,
    }
    return ParseResult(days, errors)


def _is_day_first(
    cells: Cells, column: RawColumn, dates: DateFields, trained: bool | None
) -> bool | None:
    """Return one order for the whole column: `trained`, unless the cells contradict it."""
    day_first_rows, month_first_rows = (
        int(column.counts[mask].sum()) for mask in dates.order_evidence
    )
    if day_first_rows or month_first_rows:
        order: bool | None = day_first_rows >= month_first_rows
        is_common = max(day_first_rows, month_first_rows) >= MIN_ROWS_TO_OVERRIDE
        is_resolved = trained in (None, order) or is_common
    elif (dates.is_dotted & dates.has_either_order).any():  # By convention, the day is first.
        order, is_resolved = True, trained is not False
    else:
        order, is_resolved = trained, trained is not None
    if not is_resolved:
        has_evidence = np.logical_or(*dates.order_evidence)
        is_ambiguous = dates.has_either_order & ~has_evidence & (dates.day != dates.month)
        message = f"is ambiguous: the day or the month could be first.{_ISO_HINT}"
        cells.raise_if_any(column, is_ambiguous, message)
    return order


def _validate_year_position(
    cells: Cells, column: RawColumn, dates: DateFields, min_margin: int
) -> None:
    """20/05/01 may start with its year, unless the first field's range is wider by `min_margin`."""
    mask = dates.has_either_order & dates.has_short_year
    first, middle, last = dates.day[mask], dates.month[mask], dates.year[mask]
    is_possible = mask.any() and (middle <= 12).all() and ((last >= 1) & (last <= 31)).all()
    if is_possible and (np.ptp(first) - np.ptp(last) < min_margin or first.max() > 31):
        message = f"is ambiguous: the year could be first or last.{_ISO_HINT}"
        cells.raise_if_any(column, mask, message)


def _expand_years(cells: Cells, column: RawColumn, dates: DateFields) -> FloatArray:
    decades = np.where(dates.has_short_year, dates.year // 10, np.nan)
    if (decades == 4).any():  # The column spans the pivot year.
        message = f"is ambiguous: its century is unclear.{_ISO_HINT}"
        cells.raise_if_any(column, decades == 3, message)
    full_years = _MIN_SHORT_YEAR + (dates.year - _MIN_SHORT_YEAR) % 100
    return np.where(dates.has_short_year, full_years, dates.year)


def _expand_periods(dates: Any) -> Any:
    """Replace each quarter and ISO week with its first day."""

    def get_first_day(text: str) -> str:
        year, quarter, week = _QUARTER_OR_WEEK.findall(text)[0]
        try:
            if quarter:
                return f"{pd.Period(f'{year}Q{quarter}').start_time:%Y-%m-%d}"
            return datetime.date.fromisocalendar(int(year), int(week), 1).isoformat()
        except ValueError:
            return text

    if not (mask := match_pattern(dates, _QUARTER_OR_WEEK.pattern)).any():
        return dates
    first_days = pa.array(map(get_first_day, dates.filter(mask).to_pylist()), pa.string())
    return pc.replace_with_mask(dates, pa.array(mask), first_days)


def _parse_months(names: Any) -> FloatArray:
    abbreviations = pa.array([name[:3] for name in _MONTHS])
    return pc.index_in(pc.utf8_slice_codeunits(names, 0, 3), abbreviations).to_numpy() + 1


def _compute_days(year: FloatArray, month: FloatArray, day: FloatArray) -> FloatArray:
    """Return days since 1970, or NaN where the calendar has no such day."""
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = (
        boundary.astype("datetime64[D]").astype(np.int64)
        for boundary in (months, months + np.timedelta64(1, "M"))
    )
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(is_valid, start + day - 1, np.nan)
