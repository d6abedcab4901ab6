"""Detect a time series: a column, or calendar parts, along which the target is autocorrelated."""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import combinations

import numpy as np

from svmflow.data.columns import split_words
from svmflow.splitting.groups import ID_NAME, compute_groups
from svmflow.splitting.similarity import Candidate, Certainty, Dependence, Similarity, SortedRows
from svmflow.utils.types import FloatArray, IndexArray

_PERIOD_COUNT = 8
_YEARS = range(1900, 2101)
# The values that the minimum and the maximum of each calendar part may have, coarsest first.
_CALENDAR_PARTS = (
    (_YEARS, _YEARS),
    (range(1, 12), range(2, 13)),  # Month or quarter.
    ([1], [52, 53]),  # Week.
    (range(1, 4), [*range(28, 32), *range(360, 367)]),  # Day of the month or of the year.
    ([0, 1], [23, 24]),  # Hour.
    ([0], range(30, 60)),  # Minute.
)
# A trend in time and a smooth effect of a quantity look the same, so the name decides.
TIME_NAME = re.compile(
    r"(.* )?(date|time|timestamp|datetime|at)|"
    r"((t|ts|time|step|period|wave|visit|epoch|elapsed|"
    r"(second|minute|hour|day|week|month|quarter|year)s?)"
    r"( (since start|id|no|num|number|index|s|ms|utc))? ?)+"
)
_ATTRIBUTE_NAME = re.compile(r"(.* )?(birth|dob|hire|join|sign ?up|regist|built|releas|last).*")


def detect_time_axis(similarity: Similarity, grouping: Dependence | None) -> Dependence | None:
    ids = grouping.values if grouping and grouping.is_likely and len(grouping.columns) < 2 else None
    axes = _find_axes(similarity.candidates)
    return max(filter(None, (_test_axis(axis, similarity, ids) for axis in axes)), default=None)


def compute_times(candidates: dict[str, Candidate], columns: list[str]) -> FloatArray:
    """Return numbers that sort as `columns` do, coarsest first; NaN where the time is unknown."""
    parts = (candidates[name].to_times() for name in columns)
    return reduce(lambda times, part: 400 * times + part, parts)  # A year has under 400 days.


def _find_axes(candidates: dict[str, Candidate]) -> Iterator[list[str]]:
    """Yield each numeric column, and runs of columns with the ranges of distinct calendar parts."""
    parts = []
    for name, candidate in candidates.items():
        if not candidate.column.is_categorical:
            yield [name]
        if not ((times := candidate.to_times()) % 1).any():
            for level, (minima, maxima) in enumerate(_CALENDAR_PARTS):
                if int(times.min()) in minima and int(times.max()) in maxima:
                    parts.append((level, name))
    for start, end in combinations(range(min(len(parts), 20) + 1), 2):
        if 1 < end - start == len(run := dict(sorted(parts[start:end]))):
            yield [*run.values()]


def _test_axis(axis: list[str], table: Similarity, ids: IndexArray | None) -> Dependence | None:
    times, first = compute_times(table.candidates, axis), table.candidates[axis[0]]
    rows = table.sort_rows(times)
    distinct, row_count = rows.distinct_values, len(rows.indices)
    if len(distinct) < _PERIOD_COUNT or row_count < max(0.8 * len(table.row_indices), 24):
        return None
    name, is_date = split_words(" ".join(axis)), first.column.kind == "date"
    has_time_name = bool(TIME_NAME.fullmatch(name))
    is_temporal = is_date or has_time_name or len(axis) > 1
    is_absolute = is_date or distinct[0] >= 1e7 or (is_temporal and first.to_times()[0] in _YEARS)
    is_attribute = _ATTRIBUTE_NAME.fullmatch(name) or (is_date and np.ptp(distinct) > 20 * 365)
    is_event = is_temporal and not is_attribute

    gaps, steps = np.diff(distinct), np.sign(np.diff(times[np.sort(rows.indices)]))
    is_evenly_spaced = np.mean(np.abs(gaps / np.median(gaps) - 1) <= 0.11) >= 0.7  # Months differ.
    is_regular = bool(is_evenly_spaced and np.bincount(rows.counts).max() >= 0.7 * len(distinct))
    is_ordered = bool(abs(steps.sum()) >= (0.8 if is_date else 0.99) * np.count_nonzero(steps))
    is_schedule = is_regular or is_ordered or (is_event and is_absolute and has_time_name)
    # Fewer values may be a cycle, such as hours, or the grid of an experiment.
    is_long = is_absolute or len(distinct) >= (32 if is_temporal else 100)
    if is_panel := bool(is_temporal and is_evenly_spaced and _is_panel(times, ids)):
        reason = "the same groups are observed at each time (panel data)"
    elif not (is_long and (is_schedule or (is_event and len(distinct) >= row_count / 2))):
        return None
    elif len(distinct) >= 40 and _is_autocorrelated(table, rows):
        reason = "the target is autocorrelated"
    elif is_schedule and is_event and _has_drift(table, rows.indices):
        reason = "the target drifts over time"
    else:
        return None
    # A file that is sorted by location is autocorrelated along its row number too.
    is_counter = is_regular or (first.is_integer and row_count < 1.1 * len(distinct))
    certainty = Certainty(int(is_temporal or (is_counter and not ID_NAME.fullmatch(name))))
    support = is_temporal, is_panel, is_date + is_regular + is_ordered, len(distinct)
    return Dependence(certainty, support, axis, reason, times)


def _is_panel(times: FloatArray, ids: IndexArray | None) -> bool:
    """Return whether ids and times both repeat, and together identify the rows."""
    if ids is None or len(times) < max(2 * int(ids.max()), 3 * len(np.unique(times))):
        return False
    return bool(compute_groups([ids, times]).max() >= 0.95 * len(times))


def _is_autocorrelated(similarity: Similarity, rows: SortedRows) -> bool:
    """Return whether the target's variogram rises at short lags, as no smooth function's does."""
    lag, near = max(5, len(rows.counts) // 40), rows.pair_rows(1)
    short, long = (similarity.compute_gains(near, rows.pair_rows(n), 10)[0] for n in (lag, 4 * lag))
    # From `lag` to 4 * `lag`, a random walk's variogram grows 4-fold and a smooth curve's 16-fold.
    return bool(short >= max(0.1 if similarity.is_categorical[0] else 0.02, long / 9))


def _has_drift(similarity: Similarity, rows: IndexArray) -> bool:
    """Return whether the target's mean, or its covariance with a feature, differs by period."""
    values = similarity.values[:, rows[:: 1 + len(rows) // 10_000]]
    is_median = values == np.quantile(values, 0.5, axis=1, method="lower", keepdims=True)
    values = np.where(similarity.is_categorical[:, None], is_median, values)
    values -= values.mean(axis=1, keepdims=True)
    values[1:] *= values[0]
    means = [period.mean(axis=1) for period in np.array_split(values, _PERIOD_COUNT, axis=1)]
    explained = np.var(means, axis=0) / np.maximum(values.var(axis=1), 1e-12)
    # Chi-squared with 7 degrees of freedom exceeds 26 with p = 5e-4, and 41 with p = 1e-6.
    limits = np.where(np.arange(len(values)), 41, 26) / values.shape[1]
    return bool((explained > limits.clip(min=0.01)).any())  # Under 1% cannot move a score.
