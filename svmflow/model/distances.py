"""The distance between rows of the scaled dense block, which prediction intervals depend on."""

import math
from dataclasses import dataclass

import numpy as np

from svmflow.kernels.definitions import Kernel
from svmflow.model.terms import compute_feature_distances, get_learned_weights
from svmflow.utils.types import FloatArray, IndexArray

DISTANCE_RESOLUTION = 2.0**-24  # Of a squared distance. The trees must not split on rounding error.


@dataclass(frozen=True)
class RowMetric:
    """A weighted Euclidean distance, in which two category codes differ by 0 or 1."""

    scales: FloatArray  # By feature. Zero for a code.
    code_indices: IndexArray
    code_weights: FloatArray  # What each unequal code adds to the squared distance.

    @classmethod
    def from_kernel(cls, kernel: Kernel, feature_count: int) -> RowMetric:
        """A learned `kernel` weights a feature by its distance at a difference of 1."""
        weights, is_code = np.ones(feature_count), np.zeros(feature_count, bool)
        if learned := get_learned_weights(kernel):
            # Contrasts follow the first `feature_count` features, and are left out.
            weights = compute_feature_distances(learned, np.ones(1))[:feature_count]
            is_code = np.array(learned.is_category[:feature_count])
            weights /= weights.mean() or 1
        return cls(np.sqrt(weights) * ~is_code, np.flatnonzero(is_code), weights[is_code])

    def compute_nearest_distances(self, X: FloatArray, X_reference: FloatArray) -> FloatArray:
        """Return the distance from each row of `X` to the nearest of `X_reference`."""
        scaled, reference = np.multiply(X, self.scales, order="C"), X_reference * self.scales
        # Unlike BLAS, einsum gives a row the same bits in any batch and on any processor.
        squares = np.einsum("ij,kj->ik", scaled, -2 * reference, order="C")
        squares += np.square(reference).sum(axis=1)
        self._add_code_distances(squares, X, X_reference)
        minimums = np.maximum(squares.min(axis=1) + np.square(scaled).sum(axis=1), 0)
        return np.sqrt(np.rint(minimums / DISTANCE_RESOLUTION) * DISTANCE_RESOLUTION)

    def compute_radius(self, X: FloatArray) -> float:
        """Return the root of the total variance: half the mean squared distance within `X`."""
        squares = np.zeros((len(X), len(X)))
        self._add_code_distances(squares, X, X)
        return math.sqrt((X * self.scales).var(axis=0).sum() + squares.mean() / 2)

    def _add_code_distances(
        self, squares: FloatArray, X: FloatArray, X_reference: FloatArray
    ) -> None:
        for index, weight in zip(self.code_indices, self.code_weights, strict=True):
            squares += weight * (X[:, index, None] != X_reference[:, index])
