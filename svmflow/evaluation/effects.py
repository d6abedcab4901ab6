"""What a learned kernel has learned: its terms' shares, its columns' weights, and their effects."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from svmflow.data.dataset import Features
from svmflow.data.profile import format_cell
from svmflow.model.table_model import TableModel
from svmflow.model.terms import (
    TermName,
    compute_feature_distances,
    extract_terms,
    get_contrast_columns,
    get_learned_weights,
)
from svmflow.monitoring.summary import select_background_rows
from svmflow.preprocessing.column_encoders import NumberEncoder
from svmflow.preprocessing.cycles import CYCLE_DAYS, Cycle, compute_period, round_to_periods
from svmflow.preprocessing.linear import get_dense_block
from svmflow.preprocessing.scaling import get_evenly_spaced_indices, sample_pairwise_differences
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, Task

_SAMPLE_ROWS = 256  # For the shares and the weights.
_DEPENDENCE_ROWS = 64
_MAX_COLUMNS = 9
_MAX_CATEGORIES = 8
_GRID_QUANTILES = np.linspace(0.025, 0.975, 16)
_MIN_GRID_SIZE = 6
_PHASE_LABELS: dict[Cycle, list[str]] = {
    "hour": [f"{hour}:00" for hour in range(24)],
    "weekday": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
    "time of year": [
        *("Jan", "Feb", "Mar", "Apr", "May", "Jun"),
        *("Jul", "Aug", "Sep", "Oct", "Nov", "Dec"),
    ],
}


@dataclass(frozen=True)
class PartialDependence:
    """The mean output over a sample of rows, with one column set to each of `values`."""

    column_index: int
    kind: Literal["curve", "categories"]
    values: FloatArray
    labels: list[str]  # Of `values`. A missing value has an empty one.
    means: FloatArray  # Shape (n_values, n_classes), with one column for regression.
    cycle: str = ""  # If set, `values` are phases of this cycle of a date, such as weekdays.


@dataclass(frozen=True)
class LearnedEffects:
    term_names: list[str]
    term_shares: FloatArray  # Each term's variance over the sum of those variances.
    column_weights: FloatArray  # Each column's fraction of the kernel distance.
    baseline: FloatArray  # The mean output of the unchanged sample.
    dependences: list[PartialDependence]


def compute_learned_effects(
    model: TableModel, train: Features, importances: FloatArray
) -> LearnedEffects | None:
    """Return None unless the kernel is learned.

    The columns with the largest `importances` or, if those are empty, weights get a dependence.
    """
    if not get_learned_weights(model.svm.kernel):
        return None
    sample = train.take(get_evenly_spaced_indices(len(train.values), _SAMPLE_ROWS))
    X = model.preprocessor.transform(sample)
    variances, distances = _compute_term_variances(model, X), _compute_column_distances(model, X)
    order = np.argsort(-(importances if len(importances) else distances), kind="stable").tolist()
    rows = train.take(select_background_rows(train, _DEPENDENCE_ROWS))
    dependences = []
    for index in _select_columns(model, order):
        values = train.values[:, index]
        dependences.append(_compute_dependence(model, rows, index, values))
        dependences += [
            _compute_cycle_dependence(model, rows, index, values, cycle)
            for cycle in model.preprocessor.encoder.get_cycles(index)
        ]
    return LearnedEffects(
        list(variances),
        np.array(list(variances.values())) / (sum(variances.values()) or 1),
        distances / (distances.sum() or 1),
        _predict_outputs(model, rows).mean(axis=0),
        [item for item in dependences if len(item.values) > 1 or not item.cycle],
    )


def _select_columns(model: TableModel, order: list[int]) -> list[int]:
    """Return the first columns in `order` that have several values, and are no text or list."""
    summaries = model.summaries
    indices = [
        index for index in order if summaries[index].bounds or len(summaries[index].keys) > 1
    ]
    return indices[:_MAX_COLUMNS]


def _compute_term_variances(model: TableModel, X: FeatureMatrix) -> dict[str, float]:
    """Return each term's variance over the rows `X`, summed over the decision functions."""
    linear = model.preprocessor.linear
    (dense_term, dense), *linear_terms = model.svm.split_terms()
    dense = replace(dense, support_vectors=get_dense_block(dense.support_vectors, 0))
    X_dense = get_dense_block(X, linear.width)
    parts = {
        name: extract_terms(dense, name).compute_decision_values(X_dense)
        for name in get_args(TermName.__value__)
    }
    for term, svm in linear_terms:
        name = "linear" if term.stop <= dense_term.stop + len(linear.trends) else "text"
        parts[name] = parts.get(name, 0) + svm.compute_decision_values(X[:, term.columns])
    return {name: float(values.var(axis=0).sum()) for name, values in parts.items()}


def _compute_column_distances(model: TableModel, X: FeatureMatrix) -> FloatArray:
    """Return each column's squared kernel distance, summed over pairs of the rows `X`."""
    encoder, differences = model.preprocessor.encoder, sample_pairwise_differences(X)
    dense_term, *linear_terms = model.svm.kernel.list_terms(X.shape[1])
    assert dense_term.kernel.learned
    by_feature = np.zeros(X.shape[1])
    by_feature[dense_term.columns] = compute_feature_distances(
        dense_term.kernel.learned, get_dense_block(differences, encoder.linear.width)
    ).sum(axis=0)
    for term in linear_terms:
        by_feature[term.columns] = term.weight * (differences[:, term.columns] ** 2).sum(axis=0)
    sources = encoder.get_source_columns()
    pairs = get_contrast_columns(model.preprocessor.scaler.contrasts, sources)
    # Each feature has two sources, which are equal unless it is a contrast.
    all_sources = [
        np.concatenate([sources, columns, encoder.linear.get_source_columns()])
        for columns in pairs.T
    ]
    return np.bincount(np.concatenate(all_sources), np.tile(by_feature / 2, 2))


def _compute_dependence(
    model: TableModel, rows: Features, index: int, training_values: FloatArray
) -> PartialDependence:
    column, encoder = model.columns[index], model.preprocessor.encoder.column_encoders[index]
    is_curve = isinstance(encoder, NumberEncoder) and not encoder.codes
    values = _select_grid(training_values) if is_curve else _select_frequent(training_values)
    outputs = _predict_outputs(model, repeat_with_values(model, rows, index, values))
    return PartialDependence(
        index,
        "curve" if is_curve else "categories",
        values,
        [format_cell(column, rows.categories[index], value) for value in values],
        outputs.reshape(len(values), len(rows.values), -1).mean(axis=1),
    )


def _compute_cycle_dependence(
    model: TableModel, rows: Features, index: int, training_days: FloatArray, cycle: Cycle
) -> PartialDependence:
    """Move each row to each phase of `cycle` that training has, in steps of the shorter cycles."""
    labels, days = _PHASE_LABELS[cycle], rows.values[:, index]
    days = np.where(np.isnan(days), np.nanmax(training_days), days)
    phases = np.unique(_compute_phases(training_days[~np.isnan(training_days)], cycle))
    shifts = (phases[:, None] - _compute_phases(days, cycle)) * CYCLE_DAYS[cycle] / len(labels)
    cycles = model.preprocessor.encoder.get_cycles(index)
    period = compute_period([other for other in cycles if CYCLE_DAYS[other] < CYCLE_DAYS[cycle]])
    repeated = _repeat_with_columns(rows, index, days + round_to_periods(shifts, period))
    means = _predict_outputs(model, repeated).reshape(len(phases), len(days), -1).mean(axis=1)
    return PartialDependence(
        index, "curve", phases.astype(float), [labels[phase] for phase in phases], means, cycle
    )


def _compute_phases(days: FloatArray, cycle: Cycle) -> IndexArray:
    """Return each date's index in `_PHASE_LABELS[cycle]`."""
    # The epoch is a Thursday.
    unit, first_phase = {"hour": ("h", 0), "weekday": ("D", 3), "time of year": ("M", 0)}[cycle]
    times = np.rint(days * 86400).astype("datetime64[s]").astype(f"datetime64[{unit}]")
    return (times.astype(np.int64) + first_phase) % len(_PHASE_LABELS[cycle])


def repeat_with_values(
    model: TableModel, rows: Features, index: int, values: FloatArray
) -> Features:
    """Return a copy of `rows` for each of `values`, with column `index` set to that value.

    A date with cycles becomes the nearest one with the row's own hour, weekday and time of year.
    Otherwise the difference between a Sunday and a Monday would pass for a trend.
    """
    columns, days = values[:, None], rows.values[:, index]
    if period := model.periods[index]:
        columns = days + round_to_periods(columns - days, period)
    return _repeat_with_columns(rows, index, columns)


def _repeat_with_columns(rows: Features, index: int, columns: FloatArray) -> Features:
    """Return a copy of `rows` for each row of `columns`, which replaces column `index`."""
    repeated = np.tile(rows.values, (len(columns), 1, 1))
    repeated[:, :, index] = columns
    return replace(rows, values=repeated.reshape(-1, rows.values.shape[1]))


def _select_grid(values: FloatArray) -> FloatArray:
    """Return quantiles of the rows or, if few values dominate, of the distinct values."""
    non_missing = values[~np.isnan(values)]
    grid = np.unique(np.quantile(non_missing, _GRID_QUANTILES, method="nearest"))
    if len(grid) >= _MIN_GRID_SIZE:
        return grid
    return np.unique(np.quantile(np.unique(non_missing), _GRID_QUANTILES, method="nearest"))


def _select_frequent(values: FloatArray) -> FloatArray:
    unique, counts = np.unique(values, return_counts=True)
    return unique[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]]


def _predict_outputs(model: TableModel, features: Features) -> FloatArray:
    """Return predicted values, probabilities or, without a calibration, one-hot labels."""
    if model.task is Task.REGRESSION:
        return model.predict(features)[:, None].astype(float)
    if model.calibration:
        return model.classifier.predict_probabilities(model.preprocessor.transform(features))
    return np.equal.outer(model.predict(features), np.arange(len(model.classes))).astype(float)
