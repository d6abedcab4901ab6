"""The leave-one-out loss of kernel ridge regression on a batch, and its gradient by the matrix.

With P the inverse of the ridged matrix, the coefficients are P t, and row i's leave-one-out
residual is its coefficient over P[i, i] (Rasmussen and Williams, 2006, section 5.4.2). To leave
out a whole group, its coefficients are multiplied by the inverse of its diagonal block of P.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.kernels.linalg import add_product, invert_matrix, mirror_lower_triangle
from svmflow.kernels.simd import allocate_aligned
from svmflow.utils.math import exp
from svmflow.utils.types import FloatArray, IndexArray


class LeaveOneOut:
    """Buffers for batches of up to `size` rows, a size from `round_up_size`."""

    def __init__(self, size: int) -> None:
        self._gradient, self._scaled = (allocate_aligned((size, size), np.float32) for _ in "ab")

    def compute_residuals(
        self, matrix: NDArray[Any], ridge: float, targets: FloatArray, groups: IndexArray | None
    ) -> FloatArray:
        """Return the residuals of `targets`, of shape (n_outputs, n_rows). `matrix` is consumed.

        With `groups`, a row is left out together with the other rows of its group.
        """
        count = targets.shape[1]
        matrix[count:], matrix[:, count:] = 0, 0
        matrix.ravel()[:: len(matrix) + 1] += np.float32(ridge)
        invert_matrix(matrix)
        matrix[count:] = 0
        # An unpenalized bias removes the constant vector from the inverse's range.
        sums = matrix.sum(axis=1)
        add_product(matrix, (sums / -sums.sum())[:, None], sums[None])
        self._inverse, self._diagonal = matrix, matrix.diagonal()[:count].astype(np.float64)
        self._coefficients = _multiply(targets, matrix)
        self._is_same_group = None if groups is None else groups[:, None] == groups
        if self._is_same_group is not None:
            self._block_inverse = np.eye(len(matrix), dtype=np.float32)
            self._block_inverse[:count, :count] = matrix[:count, :count] * self._is_same_group
            invert_matrix(self._block_inverse)
        self._residuals = self._divide_by_blocks(self._coefficients[:, :count])
        return self._residuals

    def compute_gradient(self, upstream: FloatArray) -> NDArray[Any]:
        """Return the gradient by the matrix, given `upstream`, the gradient by the residuals."""
        inverse, gradient, count = self._inverse, self._gradient, len(self._diagonal)
        by_coefficients = self._divide_by_blocks(upstream)
        if self._is_same_group is None:
            weights = np.zeros(len(inverse), np.float32)
            weights[:count] = (upstream * self._residuals).sum(axis=0) / self._diagonal
            np.multiply(inverse, weights, self._scaled)
        else:
            blocks = np.einsum("ki,kj->ij", by_coefficients, self._residuals) * self._is_same_group
            self._scaled.fill(0)
            self._scaled[:, :count] = _multiply((blocks + blocks.T) / 2, inverse).T
        gradient.fill(0)
        add_product(gradient, self._scaled, inverse, True)
        pair = _multiply(by_coefficients, inverse) / -2, self._coefficients
        add_product(gradient, np.vstack(pair).T.copy(), np.vstack(pair[::-1]), True)
        mirror_lower_triangle(gradient)
        return gradient

    def _divide_by_blocks(self, vectors: NDArray[Any]) -> FloatArray:
        """Multiply by the inverse of P's diagonal, or of its groups' diagonal blocks."""
        if self._is_same_group is None:
            return vectors / self._diagonal
        return _multiply(vectors, self._block_inverse)[:, : vectors.shape[1]].astype(np.float64)


def _multiply(vectors: FloatArray, matrix: NDArray[Any]) -> NDArray[Any]:
    """Return the float32 product of `vectors`, padded with zeros, and the square `matrix`."""
    vector_count, count = vectors.shape
    left, product = np.zeros((2, vector_count + vector_count % 2, len(matrix)), "f4")
    left[:vector_count, :count] = vectors
    add_product(product, left, matrix)
    return product[:vector_count]


def compute_regression_gradient(residuals: FloatArray) -> FloatArray:
    """Return the gradient of the log of a pseudo-Huber loss, which few rows cannot dominate."""
    losses = np.sqrt(np.square(np.abs(residuals).mean()) + np.square(residuals))
    return residuals / losses / losses.sum()


@dataclass(frozen=True)
class CrossEntropyGradient:
    """The gradient of the log loss of softmax(slope * predictions + intercepts)."""

    by_residuals: FloatArray
    by_log_slope: float
    by_intercepts: FloatArray

    @classmethod
    def compute(
        cls, predictions: FloatArray, labels: IndexArray, slope: float, intercepts: FloatArray
    ) -> CrossEntropyGradient:
        logits = slope * predictions + intercepts[:, None]
        errors = exp(logits - logits.max(axis=0))
        errors /= errors.sum(axis=0)
        errors[labels, np.arange(len(labels))] -= 1
        errors /= len(labels)
        return cls(-slope * errors, slope * (errors * predictions).sum(), errors.sum(axis=1))
