"""Statistical tests of a column's effect on the target, which decide how it is encoded."""

import math
from dataclasses import dataclass

import numpy as np

from svmflow.data.columns import ColumnSchema, has_round_number_peaks
from svmflow.data.dataset import Dataset, Features, is_constant
from svmflow.utils.types import FloatArray, IndexArray, TargetArray, Task

_TREND_WEIGHT = 1.0
_MAX_Z_SCORE = 30  # Limits the effect of a corrupt value.
_MAX_REGRESSORS, _MAX_ROWS = 32, 10_000
_TAIL_FRACTION = 0.2
_MIN_SLOPE_RATIO = 0.5  # Of the slope in each tail to the slope between the tails.
_MIN_Z_SCORE = 4  # Of a trend's slope, and of the roughness of integer codes.
_MIN_CODE_COUNT = 20  # The nonlinear term resolves fewer values by itself.
_MIN_ROUGHNESS = 0.3
_MIN_ANOVA_Z_SCORE = 3


@dataclass(frozen=True)
class Trend:
    """A number or date as (value - mean) * factor, clipped to +-`limit`. Missing is 0."""

    column_index: int
    mean: float
    factor: float
    limit: float

    def transform(self, values: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            return np.nan_to_num((values - self.mean) * self.factor).clip(-self.limit, self.limit)


def get_numeric_target(train: Dataset) -> FloatArray:
    """Return the targets or, for classification, the indicator of the largest class."""
    if train.task is Task.REGRESSION:
        return train.targets
    return (train.targets == train.count_classes().argmax()).astype(float)


def estimate_prior_rows(indices: IndexArray, y: TargetArray) -> float | None:
    """Return the within-group over the between-group variance of `y`, as for random effects.

    Return None unless one-way ANOVA finds that the groups in `indices` differ.
    """
    counts = np.bincount(indices)
    group_count = int(np.count_nonzero(counts))
    if not 2 <= group_count <= len(y) / 2 or not y.std():
        return None
    sums = np.bincount(indices, (y - y.mean()) / y.std())
    explained = float((sums**2 / np.maximum(counts, 1)).sum())
    between, within = explained / (group_count - 1), (len(y) - explained) / (len(y) - group_count)
    if between <= within * (1 + _MIN_ANOVA_Z_SCORE * math.sqrt(2 / (group_count - 1))):
        return None
    return max(within / (between - within) * len(y) / group_count, 1e-9)


def has_integer_codes(column: ColumnSchema, values: FloatArray, y: FloatArray) -> bool:
    """Return whether a column of numbers also acts as a category."""
    return column.is_code or is_integer_code(values, y)


def is_integer_code(values: FloatArray, y: FloatArray) -> bool:
    """Return whether the target's mean jumps between adjacent integers, as for postcodes."""
    is_present = ~np.isnan(values)
    values, y = values[is_present], y[is_present]
    if (values != np.rint(values)).any():
        return False
    unique, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if not _MIN_CODE_COUNT <= len(counts) <= len(values) / 1.5:
        return False
    if has_round_number_peaks(unique, counts):  # Neighbors share a lot size, and their prices.
        return False
    y = np.searchsorted(np.sort(y), y).astype(float)  # Ranks, whose variance is more uniform.
    means = np.bincount(indices, y) / counts
    within_variance = np.square(y - means[indices]).sum() / (len(y) - len(counts))
    # Each mean square estimates `within_variance` if the means are all equal.
    adjacent_variance = (np.square(np.diff(means)) / (1 / counts[1:] + 1 / counts[:-1])).mean()
    between_variance = (counts * np.square(means - y.mean())).sum() / (len(counts) - 1)
    standard_error = within_variance * math.sqrt(3 / len(counts) + 2 / (len(y) - len(counts)))
    return bool(
        adjacent_variance - within_variance
        > max(_MIN_Z_SCORE * standard_error, _MIN_ROUGHNESS * (between_variance - within_variance))
    )


def fit_trends(features: Features, y: FloatArray) -> list[Trend]:
    """Return a trend for each number or date whose effect continues into both of its tails."""
    regression = SegmentRegression.fit(features, y)
    slopes, errors = regression.slopes, regression.standard_errors
    has_rows = np.isfinite(errors)
    continues = slopes * np.sign(slopes[1]) >= _MIN_SLOPE_RATIO * np.abs(slopes[1])
    is_linear = (continues | ~has_rows).all(axis=0) & (has_rows[0] | has_rows[2])
    is_linear &= np.abs(slopes[1]) > _MIN_Z_SCORE * errors[1]
    return [regression.trends[index] for index in np.flatnonzero(is_linear)]


@dataclass(frozen=True)
class SegmentRegression:
    """A least-squares fit with three slopes for each number or date: two tails and the middle."""

    trends: list[Trend]
    slopes: FloatArray  # Shape (3, len(trends)), from the lower tail to the upper.
    standard_errors: FloatArray  # Infinite for a segment without rows.
    row_indices: IndexArray  # The sample that was fitted.
    residuals: FloatArray

    @classmethod
    def fit(cls, features: Features, y: FloatArray) -> SegmentRegression:
        # Evenly spaced rows could alias with a cycle.
        row_indices = np.sort(np.random.default_rng(0).permutation(len(y))[:_MAX_ROWS])
        sample, y = features.take(row_indices), y[row_indices] - y[row_indices].mean()
        trends, rows = [], []
        for index, (column, _, values) in enumerate(sample.iterate_columns()):
            present = values[~np.isnan(values)]
            if not column.is_categorical and len(present) and not is_constant(present):
                factor = _TREND_WEIGHT / max(float(present.std()), 1e-100)
                trends.append(
                    Trend(index, float(present.mean()), factor, _TREND_WEIGHT * _MAX_Z_SCORE)
                )
                rows.append(trends[-1].transform(values))
        X = np.reshape(rows, (len(rows), len(y)))
        ranking = np.argsort(-np.abs((X * y).sum(axis=1)), kind="stable")
        selected = np.sort(ranking[: min(_MAX_REGRESSORS, len(y) // 10)])
        X = X[selected]
        low, high = np.quantile(X, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=1, keepdims=True)
        segments = np.concatenate(
            [np.minimum(X - low, 0), X.clip(low, high), np.maximum(X - high, 0)]
        )
        slopes, errors, residuals = _fit_least_squares(segments, y)
        errors[np.ptp(segments, axis=1) == 0] = np.inf
        trends, shape = [trends[index] for index in selected], (3, len(selected))
        return cls(trends, slopes.reshape(shape), errors.reshape(shape), row_indices, residuals)


def _fit_least_squares(
    inputs: FloatArray, y: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Regress the centered `y` on the rows of `inputs`. Return slopes, their errors, residuals."""
    inputs, count = inputs - inputs.mean(axis=1, keepdims=True), len(inputs)
    gram = np.einsum("ik,jk->ij", inputs, inputs) + 1e-6 * len(y) * np.eye(count)
    system = np.column_stack([gram, np.eye(count), (inputs * y).sum(axis=1)])
    for index in range(count):  # Gauss-Jordan elimination: LAPACK's bits depend on the processor.
        pivot_row = system[index] / system[index, index]
        system -= np.outer(system[:, index], pivot_row)
        system[index] = pivot_row
    slopes, inverse_diagonal = system[:, -1], system[:, count:].diagonal()
    residuals = y - (inputs * slopes[:, None]).sum(axis=0)
    return (
        slopes,
        np.sqrt(np.square(residuals).sum() / (len(y) - count) * inverse_diagonal),
        residuals,
    )
