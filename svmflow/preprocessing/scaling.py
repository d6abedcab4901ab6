"""Scaling and optional PCA of the dense block, and the typical distance between its rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
lazy from sklearn.decomposition import PCA

from svmflow.config import Scaling
from svmflow.data.dataset import is_constant
from svmflow.data.profile import compute_inlier_range
from svmflow.data.robust import (
    compute_clipped_z_scores,
    compute_doubled_ranks,
    find_distinct_values,
    take_quantiles,
)
from svmflow.errors import InputError
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray

_SEGMENT_COUNT = 96
_UNIFORM_RANGE = math.sqrt(12)  # The range of a uniform distribution with unit variance.


@dataclass(frozen=True)
class Projection:
    """A fitted PCA."""

    mean: FloatArray
    components: FloatArray  # Shape (n_features, n_components).

    def transform(self, X: FloatArray) -> FloatArray:
        # Unlike BLAS, einsum is bitwise reproducible for any batch size and thread count.
        return np.einsum("ij,jk->ik", X - self.mean, self.components)


@dataclass(frozen=True)
class PiecewiseLinearTransform:
    """Monotonic piecewise linear functions of some columns, constant outside their knots."""

    columns: IndexArray
    end_offsets: IndexArray  # Each column's end offset into the next two arrays.
    knots: FloatArray
    knot_values: FloatArray

    @classmethod
    def from_columns(
        cls, transforms: Mapping[int, tuple[FloatArray, FloatArray]]
    ) -> PiecewiseLinearTransform:
        knots, knot_values = (
            [transform[index] for transform in transforms.values()] for index in (0, 1)
        )
        return cls(
            np.array(list(transforms), np.int64),
            np.cumsum([len(column_knots) for column_knots in knots], dtype=np.int64),
            np.concatenate([np.empty(0), *knots]),
            np.concatenate([np.empty(0), *knot_values]),
        )

    def __iter__(self) -> Iterator[tuple[int, FloatArray, FloatArray]]:
        start = 0
        for column, stop in zip(self.columns.tolist(), self.end_offsets.tolist(), strict=True):
            yield column, self.knots[start:stop], self.knot_values[start:stop]
            start = stop

    def transform(self, X: FloatArray) -> FloatArray:
        """Return the transformed columns alone, in the order of `columns`."""
        return np.column_stack(
            [np.interp(X[:, column], knots, values) for column, knots, values in self]
        )


@dataclass(frozen=True)
class Contrasts:
    """Features that show how far two correlated columns disagree: a difference of their ranks."""

    ranks: PiecewiseLinearTransform  # Of scaled columns.
    pairs: IndexArray  # Shape (n_contrasts, 2): positions in `ranks.columns`.
    signs: FloatArray  # Of each pair's correlation.
    warps: PiecewiseLinearTransform  # Of every difference, in order.

    def transform(self, scaled: FloatArray) -> FloatArray:
        """Return `scaled` with the contrasts appended."""
        differences = subtract_ranks(self.ranks.transform(scaled), self.pairs, self.signs)
        return np.hstack([scaled, self.warps.transform(differences)])


def subtract_ranks(ranks: FloatArray, pairs: IndexArray, signs: FloatArray) -> FloatArray:
    return ranks[:, pairs[:, 0]] - signs * ranks[:, pairs[:, 1]]


@dataclass(frozen=True)
class Scaler:
    """Applies each column's piecewise linear transform, offset and factor.

    Then it applies PCA or appends contrasts, which both mix the columns.
    """

    means: FloatArray
    factors: FloatArray  # Zero for a constant column, which removes it from distances.
    projection: Projection | None = None
    piecewise_transform: PiecewiseLinearTransform | None = None
    contrasts: Contrasts | None = None

    @classmethod
    def fit(
        cls, encoded: FloatArray, is_one_hot: BoolArray, scaling: Scaling = "standard"
    ) -> Scaler:
        # One-hot columns are not scaled: rare categories would become outliers.
        means, factors = np.zeros(len(is_one_hot)), is_one_hot.astype(float)
        numeric = encoded.compress(~is_one_hot, axis=1)
        stds = numeric.std(axis=0)
        # A constant's standard deviation is rounding error, and must not be scaled to 1.
        has_variance = ~is_constant(numeric) & (stds > 1e-100)
        columns, transforms = np.flatnonzero(~is_one_hot)[has_variance], None
        if scaling == "robust":
            factors[columns] = 1
            transforms = PiecewiseLinearTransform.from_columns(
                {column: _fit_robust_transform(encoded[:, column]) for column in columns}
            )
        else:
            means[~is_one_hot], factors[columns] = numeric.mean(axis=0), 1 / stds[has_variance]
        return cls(means, factors, None, transforms)

    def fit_pca(self, encoded: FloatArray, component_count: int | None) -> Scaler:
        if component_count is None:
            return self
        return replace(self, projection=_fit_projection(self.transform(encoded), component_count))

    def transform(self, encoded: FloatArray) -> FloatArray:
        scaled = encoded - self.means
        for column, knots, knot_values in self.piecewise_transform or ():
            scaled[:, column] = (
                np.interp(encoded[:, column], knots, knot_values) - self.means[column]
            )
        scaled *= self.factors
        mixing = self.projection or self.contrasts
        return mixing.transform(scaled) if mixing else scaled


def select_knots(sorted_values: FloatArray) -> FloatArray:
    """Return knots at quantiles of the rows and, for long tails, of the unique values."""
    unique = find_distinct_values(sorted_values)
    if len(unique) <= _SEGMENT_COUNT:
        return unique
    by_rows = take_quantiles(sorted_values, _SEGMENT_COUNT)
    by_values = take_quantiles(unique, _SEGMENT_COUNT // 2)
    return find_distinct_values([*by_rows, *by_values, *compute_inlier_range(sorted_values)])


def _fit_robust_transform(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return knots, and at each the mean of its scaled rank and soft-clipped z-score.

    The rank removes skew, and the z-score preserves gaps between clusters.
    """
    sorted_values = np.sort(values)
    knots = select_knots(sorted_values)
    ranks = compute_doubled_ranks(sorted_values, knots)
    scaled_ranks = (ranks / len(values) - 1) / 2 * _UNIFORM_RANGE
    return knots, (scaled_ranks + compute_clipped_z_scores(sorted_values, knots)) / 2


def _fit_projection(scaled: FloatArray, component_count: int) -> Projection:
    if component_count > min(scaled.shape):
        raise InputError(
            f"pca is {component_count}, but {len(scaled):,} rows of {scaled.shape[1]:,} encoded "
            f"columns have at most {min(scaled.shape):,} components. "
            "Lower pca, or set it to none."
        )
    solver = "covariance_eigh" if len(scaled) > scaled.shape[1] else "full"
    with np.errstate(invalid="ignore"):
        pca = PCA(component_count, svd_solver=solver).fit(scaled)
    return Projection(pca.mean_, np.ascontiguousarray(pca.components_.T))


_PAIR_COUNT = 1000


def get_evenly_spaced_indices(row_count: int, max_count: int) -> IndexArray:
    """Return at most `max_count` row indices, evenly spaced because the table may be sorted."""
    count = min(row_count, max_count)
    return np.arange(count) * row_count // count


def sample_pairwise_differences(X: FeatureMatrix) -> FeatureMatrix:
    """Return the absolute feature differences of `_PAIR_COUNT` pairs of distinct rows."""
    row_count = X.shape[0]
    first_indices = np.arange(_PAIR_COUNT) * row_count // _PAIR_COUNT
    offsets = 1 + (np.arange(_PAIR_COUNT) * 0.6180339887498949 % 1 * (row_count - 1)).astype(
        np.int64
    )
    return abs(X[first_indices] - X[(first_indices + offsets) % row_count])


def compute_median_distance(X: FeatureMatrix, is_l1: bool) -> float:
    """Return the median nonzero L1 or L2 distance between rows, which is robust to outliers."""
    deltas = sample_pairwise_differences(X)
    sums = (deltas if is_l1 else deltas**2).sum(axis=1)
    median = float(np.median(sums[sums > 0])) if sums.any() else 1.0
    return median if is_l1 else math.sqrt(median)
