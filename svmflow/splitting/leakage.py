"""Find columns that leak the target, and time columns that would harm predictions of the future."""

from dataclasses import replace

import numpy as np

from svmflow.data.columns import split_words
from svmflow.data.dataset import Dataset, Features
from svmflow.preprocessing.cycles import CYCLE_DAYS
from svmflow.splitting.similarity import Candidate, Similarity, get_candidates
from svmflow.splitting.time_series import TIME_NAME
from svmflow.utils.types import FloatArray, Task

_MAX_LEAK_ROWS = 5_000
_PHASE_COUNT = 14  # Each weekday gets two phases.


def find_serial_numbers(dataset: Dataset) -> list[str]:
    """Return the columns that reveal the target only because rows were numbered after sorting."""
    return [name for name, column in get_candidates(dataset).items() if _is_serial(column, dataset)]


def find_suspected_leaks(dataset: Dataset) -> list[str]:
    """Return the features along which adjacent rows have nearly the same target."""
    if len(dataset.targets) < 2:
        return []
    sample = dataset.take(
        np.random.default_rng(0).permutation(len(dataset.targets))[:_MAX_LEAK_ROWS]
    )
    targets = replace(sample, features=Features([], [], sample.features.values[:, :0]))
    similarity = Similarity.from_dataset(targets, np.arange(len(sample.targets)), [])
    min_gain, names = 0.9 if dataset.task is Task.CLASSIFICATION else 0.97, []
    for column, _, values in sample.features.iterate_columns():
        # Sorting mostly unique strings, such as free text, pairs rows that have no value in common.
        if column.is_categorical and len(np.unique(values)) > len(values) / 2:
            continue
        rows = np.argsort(values, kind="stable")
        if similarity.compute_gains((rows[1:], rows[:-1]))[0] >= min_gain:
            names.append(column.name)
    return names


def find_harmful_time_columns(past: Dataset, time_columns: list[str]) -> list[str]:
    """Return the features that only restate `past.times`, with no trend or cycle in the target.

    A kernel uses such a column to fit short-lived fluctuations, which the future does not repeat.
    """
    past = past.take(np.argsort(past.times, kind="stable"))
    is_regression = past.task is Task.REGRESSION
    y = 1.0 * (past.targets if is_regression else past.targets == past.count_classes().argmax())
    names = []
    for column, _, values in past.features.iterate_columns():
        is_date, is_present = column.kind == "date", ~np.isnan(values)
        if not column.is_categorical and is_present.sum() > 2:
            x, times = values[is_present], past.times[is_present]
            is_time = [column.name] == time_columns or _follows_time(x, times, is_date)
            if is_time and not _improves_forecast(x, y[is_present], is_date):
                names.append(column.name)
    return names if len(names) < len(past.features.columns) else []


def _follows_time(values: FloatArray, times: FloatArray, is_date: bool) -> bool:
    """Return whether `values` are monotonic in `times`, which are sorted; dates only roughly."""
    if is_date:
        first, _, last = np.array_split(values, 3)
        return bool(np.quantile(first, 0.9) < np.quantile(last, 0.1))
    all_steps = (np.diff(signed[np.lexsort((signed, times))]) for signed in (values, -values))
    return any((steps >= 0).all() and np.count_nonzero(steps) > 1 for steps in all_steps)


def _improves_forecast(x: FloatArray, y: FloatArray, is_date: bool) -> bool:
    """Return whether a line or a cycle in `x` predicts the last third of `y` 10% better."""
    start = 2 * len(x) // 3
    offsets, y = x - x[:start].mean(), y - y[:start].mean()
    slope = (offsets * y)[:start].sum() / max(np.square(offsets[:start]).sum(), 1e-300)
    forecasts = [slope * offsets]
    for period in CYCLE_DAYS.values() if is_date else ():
        phases = (x / period % 1 * _PHASE_COUNT + 1e-6).astype(np.int64) % _PHASE_COUNT
        counts = np.bincount(phases[:start], minlength=_PHASE_COUNT).clip(min=1)
        forecasts.append((np.bincount(phases[:start], y[:start], _PHASE_COUNT) / counts)[phases])
    errors = [np.square(forecast - y)[start:].sum() for forecast in forecasts]
    return bool(min(errors) < 0.9 * np.square(y[start:]).sum())


def _is_serial(candidate: Candidate, dataset: Dataset) -> bool:
    column, values = candidate.column, candidate.values
    is_time = column.kind == "date" or bool(TIME_NAME.fullmatch(split_words(column.name)))
    if not (candidate.is_integer or is_time) or column.is_categorical or len(values) < 20:
        return False
    order = np.argsort(values, kind="stable")
    gaps, steps = np.diff(values[order]), np.diff(dataset.targets[order])
    if not np.mean(gaps > 0) >= 0.98:
        return False
    if dataset.task is Task.CLASSIFICATION:
        # A state that changes now and then is a time series, unless no class ever returns.
        tolerance = 0 if is_time else len(dataset.classes) + len(values) // 100
        is_sorted = int(np.count_nonzero(steps)) < len(dataset.classes) + tolerance
    else:
        is_sorted = not is_time and bool((steps >= 0).all() or (steps <= 0).all())
    low, high = values[order[0]], values[order[-1]]
    is_sweep = low < 1000 and np.ptp(gaps) == 0 and column in dataset.features.columns
    # Independent draws from this range would collide five times or more.
    is_unique = not is_time and len(values) ** 2 > 10 * (high - low)
    is_rising = np.mean(np.diff(values) > 0) >= 0.95
    return bool(is_sorted and not is_sweep and (is_rising or is_unique))
