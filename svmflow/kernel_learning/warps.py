"""A monotonic piecewise linear transform (warp) of each number, as a function of parameters.

A segment's rise is a mixture of its rises in three bases, times a learned factor. The bases are
the soft-clipped z-score, the rank, and the rank among the distinct values.
"""

import numpy as np

from svmflow.data.robust import (
    compute_clipped_z_scores,
    compute_doubled_ranks,
    find_distinct_values,
    take_quantiles,
)
from svmflow.utils.types import FloatArray, IndexArray

BASIS_COUNT = 3
SEGMENT_COUNT = 48  # A column with fewer segments is padded with empty ones.
SECTION_COUNT = 8  # Adjacent segments share a factor, besides having their own.


class Warps:
    """The warps of the columns of `X`, which start as the mean of the bases."""

    def __init__(self, X: FloatArray) -> None:
        row_count, column_count = X.shape
        self._knots: list[FloatArray] = []
        self._basis_rises = np.zeros((BASIS_COUNT, column_count, SEGMENT_COUNT))
        # Each value's segment, as a flat index, and the fraction of that segment below it.
        self._segments = np.tile(np.arange(column_count) * SEGMENT_COUNT, (row_count, 1))
        self._fractions = np.zeros(X.shape)
        for column, values in enumerate(X.T):
            self._fit_bases(column, values)
        rises = self._basis_rises.sum(axis=0)
        positions = (rises.cumsum(axis=1) - rises / 2) / (rises.sum(axis=1, keepdims=True) + 1e-9)
        sections = (positions * SECTION_COUNT).astype(np.int64)
        self._sections = sections + np.arange(column_count)[:, None] * SECTION_COUNT
        # The derivative of a warp's mean over the rows by each rise.
        self._mean_weights = self._backpropagate(np.arange(row_count), np.ones(X.shape)) / row_count

    def set_parameters(
        self, mixtures: FloatArray, section_factors: FloatArray, segment_factors: FloatArray
    ) -> None:
        """All three are positive. `mixtures` is normalized over the bases."""
        self._mixtures = mixtures / mixtures.sum(axis=0)
        factors = segment_factors * section_factors[self._sections]
        self._parts = self._basis_rises * self._mixtures[:, :, None] * factors
        self._rises = self._parts.sum(axis=0)
        means = (self._rises * self._mean_weights).sum(axis=1, keepdims=True)
        self._starts = self._rises.cumsum(axis=1) - self._rises - means

    def transform(self, rows: IndexArray) -> FloatArray:
        segments = self._segments[rows]
        return self._starts.take(segments) + self._fractions[rows] * self._rises.take(segments)

    def compute_gradients(
        self, rows: IndexArray, upstream: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the gradients by the logs of the arguments of `set_parameters`.

        `upstream` is the gradient by `transform(rows)`, of a function that ignores a shift.
        """
        by_part = self._parts * self._backpropagate(rows, upstream)
        by_basis, by_segment = by_part.sum(axis=2), by_part.sum(axis=0)
        section_count = len(self._knots) * SECTION_COUNT
        by_section = np.bincount(self._sections.ravel(), by_segment.ravel(), section_count)
        return by_basis - self._mixtures * by_basis.sum(axis=0), by_section, by_segment

    def list_curves(self) -> list[tuple[FloatArray, FloatArray]]:
        """Return each column's knots, and its warp's values at them."""
        heights = np.hstack([self._starts, self._starts[:, -1:] + self._rises[:, -1:]])
        return [(knots, heights[index, : len(knots)]) for index, knots in enumerate(self._knots)]

    def _backpropagate(self, rows: IndexArray, upstream: FloatArray) -> FloatArray:
        """Return the gradient by each rise: a value includes every rise below it."""
        segments, size = self._segments[rows].ravel(), len(self._knots) * SEGMENT_COUNT
        whole, partial = (
            np.bincount(segments, weights.ravel(), size).reshape(-1, SEGMENT_COUNT)
            for weights in (upstream, upstream * self._fractions[rows])
        )
        return partial + whole.sum(axis=1, keepdims=True) - whole.cumsum(axis=1)

    def _fit_bases(self, column: int, values: FloatArray) -> None:
        sorted_values = np.sort(values)
        unique = find_distinct_values(sorted_values)
        knots = _select_knots(sorted_values, unique)
        self._knots.append(knots)
        if len(knots) < 2:
            return
        segments = (np.searchsorted(knots, values, "right") - 1).clip(max=len(knots) - 2)
        fractions = (values - knots[segments]) / np.diff(knots)[segments]
        self._segments[:, column] += segments
        self._fractions[:, column] = fractions
        bases = (
            compute_clipped_z_scores(sorted_values, knots),
            compute_doubled_ranks(sorted_values, knots),
            np.searchsorted(unique, knots, "right"),
        )
        for index, heights in enumerate(bases):
            rises = np.diff(heights).clip(min=0)
            deviation = (heights[segments] + fractions * rises[segments]).std()
            self._basis_rises[index, column, : len(rises)] = rises / max(deviation, 1e-100)


def _select_knots(sorted_values: FloatArray, unique: FloatArray) -> FloatArray:
    """Return quantiles of the rows and, in the remaining segments, of the distinct values."""
    if len(unique) <= SEGMENT_COUNT + 1:
        return unique
    by_rows = find_distinct_values(take_quantiles(sorted_values, SEGMENT_COUNT // 2))
    by_values = take_quantiles(unique, SEGMENT_COUNT + 2 - len(by_rows))
    return find_distinct_values([*by_rows, *by_values])
