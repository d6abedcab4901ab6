"""The cycles of a date column: its hour, weekday and time of year."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from svmflow.preprocessing.screening import estimate_prior_rows
from svmflow.utils.types import FloatArray

Cycle = Literal["hour", "weekday", "time of year"]
CYCLE_DAYS: dict[Cycle, float] = {"hour": 1, "weekday": 7, "time of year": 365.2425}
_CYCLE_BIN_COUNTS: dict[Cycle, int] = {"hour": 24, "weekday": 7, "time of year": 12}
_MIN_PERIOD_COUNT = 1.5  # In a shorter span, a cycle is confounded with the trend.
SINE_SERIES = [(-1) ** power / math.factorial(2 * power + 1) for power in range(14)]


def count_turns(days: FloatArray, cycle: Cycle) -> FloatArray:
    return (np.floor(days) if cycle == "weekday" else days) / CYCLE_DAYS[cycle]


def has_effect(cycle: Cycle, days: FloatArray, residuals: FloatArray) -> bool:
    is_present, bin_count = ~np.isnan(days), _CYCLE_BIN_COUNTS[cycle]
    bins = np.rint(count_turns(days[is_present], cycle) % 1 * bin_count) % bin_count
    return estimate_prior_rows(bins.astype(np.int64), residuals[is_present]) is not None


def select_cycles(unique_days: FloatArray) -> list[Cycle]:
    """Return the cycles that the dates both span and sample at least twice per period."""
    if len(unique_days) < 2:
        return []
    span, min_step = np.ptp(unique_days), np.diff(unique_days).min()
    is_intraday = len(np.unique(np.rint(unique_days % 1 * 1440))) > 1
    return [
        cycle
        for cycle, period in CYCLE_DAYS.items()
        if span >= _MIN_PERIOD_COUNT * period
        and (is_intraday if cycle == "hour" else min_step <= period / 2)
    ]


def compute_sine(turns: FloatArray) -> FloatArray:
    """Return sin(2 pi `turns`). The last bits of `np.sin` depend on the processor."""
    angles = 2 * math.pi * (turns - np.rint(turns))
    return angles * np.polynomial.polynomial.polyval(angles * angles, SINE_SERIES)


def compute_period(cycles: Sequence[Cycle]) -> float:
    """Return the days after which all `cycles` recur, or 0. With weekdays, a year is 52 weeks."""
    longest, *others = sorted((CYCLE_DAYS[cycle] for cycle in cycles), reverse=True) or [0.0]
    return longest // others[0] * others[0] if others else longest


def round_to_periods(days: FloatArray, period: float) -> FloatArray:
    """Return the multiples of `period` nearest to `days`. A `period` of 0 changes nothing."""
    return np.rint(days / period) * period if period else days
