"""Prediction: weighted sums of the kernel between new samples and the support vectors."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from svmflow.kernels.additive import LinearExpansion
from svmflow.kernels.computed import ComputedMatrix, SparseCoefficients, compute_error_growth
from svmflow.kernels.definitions import Device, Kernel, validate_device
from svmflow.kernels.dense import DenseMatrix
from svmflow.kernels.factory import build_computed_matrix, select_columns
from svmflow.kernels.learned import LearnedMatrix
from svmflow.kernels.unique_rows import find_unique_rows
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, is_sparse

if TYPE_CHECKING:
    from svmflow.kernels.cuda.matrix import CudaMatrix

# Up to this error, float32 determines most signs, so it is tried first.
_MAX_SIGN_ERROR = 0.2
_MIN_FLOAT32_TOL = 1e-25  # Terms that matter at a smaller tolerance underflow in float32.
_SPARSE_VALUES_PER_SAMPLE = 256  # The most that the dense block of frequent features takes.
_MAX_FLOAT64_VECTORS = 128  # Up to this count, float32 saves little time.


class Expansion:
    """Entry t adds weights[t] * K(vectors[vector_indices[t]], x) to output output_indices[t].

    Entries are sorted by output, and each output starts at its bias. A kernel value is computed
    once for all outputs.
    """

    def __init__(
        self,
        kernel: Kernel,
        vectors: FeatureMatrix,
        vector_indices: IndexArray,
        output_indices: IndexArray,
        weights: FloatArray,
        biases: FloatArray,
        device: Device = "cpu",
    ) -> None:
        validate_device(device)
        output_count = len(biases)
        build_matrix: Callable[..., ComputedMatrix] = partial(build_computed_matrix, kernel)
        if kernel.is_linear and output_count < vectors.shape[0]:
            # New samples resemble the support vectors, so those decide between dense and sparse.
            matrix = build_matrix(vectors)
            build_matrix, vectors = partial(type(matrix), matrix.params), matrix.X
            vectors = _compute_primal_coefficients(
                vectors, vector_indices, output_indices, weights, output_count
            )
            vector_indices = output_indices = np.arange(output_count)
            weights = np.ones(output_count)
        # Merge duplicate vectors, which cost time and have correlated rounding errors.
        unique_indices, inverse_indices = find_unique_rows(vectors)
        keys, key_indices = np.unique(
            inverse_indices[vector_indices] * output_count + output_indices, return_inverse=True
        )
        vector_indices, output_indices = np.divmod(keys, output_count)
        weights = np.bincount(key_indices, weights, len(keys)).astype(np.float64)
        self._coefficients = SparseCoefficients(
            np.searchsorted(vector_indices, np.arange(len(unique_indices) + 2)),
            output_indices,
            weights,
        )
        self._biases = biases[:, None]
        self._packed: dict[tuple[Any, bool], Any] = {}
        self._float64_matrix = build_matrix(vectors[unique_indices])
        is_one_vector = output_count == 1 and np.array_equal(weights, [1])
        self._is_dot_product = (
            kernel.is_linear and is_one_vector and isinstance(self._float64_matrix, DenseMatrix)
        )
        self._float32_matrix = (
            self._float64_matrix.to_float32()
            if len(unique_indices) > _MAX_FLOAT64_VECTORS
            else self._float64_matrix
        )
        self._cuda_matrices: dict[Any, CudaMatrix] = {}  # By dtype.
        if device == "cuda" and isinstance(self._float64_matrix, DenseMatrix | LearnedMatrix):
            from svmflow.kernels.cuda import matrix as cuda

            float64_matrix = cuda.CudaMatrix(self._float64_matrix)
            matrices = float64_matrix, float64_matrix.to_float32()
            self._cuda_matrices = {matrix.host.dtype: matrix for matrix in matrices}
        magnitudes = np.abs(weights) * self._float64_matrix.get_magnitude_bounds(vector_indices)
        squares = np.bincount(output_indices, magnitudes**2, output_count)
        self._error_growth = compute_error_growth(
            squares, np.bincount(output_indices, magnitudes, output_count)
        ).max()

    @property
    def values_per_sample(self) -> int:
        """The approximate number of floats that evaluating one sample allocates."""
        vectors = self._float64_matrix.X
        features = _SPARSE_VALUES_PER_SAMPLE if is_sparse(vectors) else vectors.shape[1]
        return int(max(features, len(self._biases)))

    def evaluate(self, X: FeatureMatrix, tol: float, signs_only: bool = False) -> FloatArray:
        """Return values of shape (n_outputs, n_samples), each within `tol` of the float64 sum.

        With `signs_only`, the error may be larger where the sign is certain.
        """
        # The compiled loops have no bounds checks.
        if X.shape[1] != (width := self._float64_matrix.X.shape[1]):
            raise ValueError(f"expected {width} features, got {X.shape[1]}")
        X, all_rows = self._float64_matrix.convert_format(X), np.arange(X.shape[0])
        if self._is_dot_product:  # Faster than packing X.
            return np.einsum("ij,j->i", X, self._float64_matrix.X[0]) + self._biases
        norms = self._float64_matrix.compute_norms(X)
        if self._float32_matrix is self._float64_matrix or tol < _MIN_FLOAT32_TOL:
            return self._compute_sums(self._float64_matrix, X, norms, all_rows)
        float32_provider = self._cuda_matrices.get(np.float32, self._float32_matrix)
        errors = float32_provider.estimate_errors_at_norms(norms) * self._error_growth
        is_accurate = errors <= tol
        uses_float32 = is_accurate | (signs_only & (errors * len(self._biases) < _MAX_SIGN_ERROR))
        if is_accurate.all() or not uses_float32.any():
            matrix = self._float32_matrix if is_accurate.all() else self._float64_matrix
            return self._compute_sums(matrix, X, norms, all_rows)

        sums = np.zeros((len(self._biases), len(all_rows)))
        float32_rows = np.flatnonzero(uses_float32)
        sums[:, float32_rows] = self._compute_sums(self._float32_matrix, X, norms, float32_rows)
        is_final = is_accurate | (np.abs(sums) > errors).all(axis=0)
        if len(float64_rows := np.flatnonzero(~is_final)):
            sums[:, float64_rows] = self._compute_sums(self._float64_matrix, X, norms, float64_rows)
        return sums

    def warm_up(self) -> None:
        """Compile and pack for one sample and for several, in each precision."""
        if self._is_dot_product or not self._float64_matrix.row_count:
            return
        X = self._float64_matrix.X[[0, 0]]
        norms = self._float64_matrix.compute_norms(X)
        for matrix, count in product((self._float32_matrix, self._float64_matrix), (1, 2)):
            self._compute_sums(matrix, X[:count], norms[:count], np.arange(count))

    def _compute_sums(
        self, matrix: ComputedMatrix, X: FeatureMatrix, norms: FloatArray, rows: IndexArray
    ) -> FloatArray:
        count, cuda_matrix = len(self._biases), self._cuda_matrices.get(matrix.dtype)
        if cuda_matrix is not None and cuda_matrix.is_worth_predicting(len(rows)):
            if len(rows) < len(norms):
                X, norms = X[rows], norms[rows]
            return cuda_matrix.multiply_samples(X, norms, self._coefficients, count) + self._biases
        if len(norms) == 1 and matrix.can_pack_samples:
            vectors = self._get_packed_vectors(matrix, as_rows=True)
            column = matrix.pack_samples(X, norms, rows)
            return matrix.multiply_column(vectors, column, self._coefficients, count) + self._biases
        vectors = self._get_packed_vectors(matrix, as_rows=False)
        sums = matrix.multiply(matrix.pack_rows(X, norms, rows), vectors, self._coefficients, count)
        return sums[:, : len(rows)] + self._biases

    def _get_packed_vectors(self, matrix: ComputedMatrix, as_rows: bool) -> Any:
        if (key := (matrix.dtype, as_rows)) not in self._packed:
            all_indices = np.arange(len(matrix.norms))
            self._packed[key] = (
                matrix.pack_rows(matrix.X, matrix.norms, all_indices)
                if as_rows
                else matrix.pack_columns(all_indices)
            )
        return self._packed[key]


class SumExpansion:
    """The `Expansion` of a sum of kernels. `coefficients` is sparse: (n_outputs, n_SV)."""

    def __init__(
        self,
        kernel: Kernel,
        vectors: FeatureMatrix,
        coefficients: Any,
        biases: FloatArray,
        device: Device = "cpu",
    ) -> None:
        validate_device(device)
        self._feature_count, self._biases = vectors.shape[1], biases[:, None]
        linear_terms, entries = kernel.linear_terms, coefficients.tocoo()
        self._linear = (
            LinearExpansion(linear_terms, vectors, coefficients) if linear_terms else None
        )
        indices = entries.col.astype(np.int64), entries.row.astype(np.int64)
        self._nonlinear = [
            (
                term.columns,
                Expansion(
                    term.kernel,
                    select_columns(vectors, term),
                    *indices,
                    term.weight * entries.data,
                    np.zeros_like(biases),
                    device,
                ),
            )
            for term in kernel.terms
            if not term.kernel.is_linear
        ]
        self.values_per_sample = max(
            [len(biases), *(expansion.values_per_sample for _, expansion in self._nonlinear)]
        )

    def warm_up(self) -> None:
        for _, expansion in self._nonlinear:
            expansion.warm_up()

    def evaluate(self, X: FeatureMatrix, tol: float, signs_only: bool = False) -> FloatArray:
        """As `Expansion.evaluate`. No term decides the sign alone, so `signs_only` is ignored."""
        if X.shape[1] != self._feature_count:
            raise ValueError(f"expected {self._feature_count} features, got {X.shape[1]}")
        values = self._biases.repeat(X.shape[0], axis=1)
        for columns, expansion in self._nonlinear:
            values += expansion.evaluate(X[:, columns], tol / len(self._nonlinear))
        if self._linear is not None:
            values += self._linear.evaluate(X)
        return values


def _compute_primal_coefficients(
    vectors: FeatureMatrix,
    vector_indices: IndexArray,
    output_indices: IndexArray,
    weights: FloatArray,
    output_count: int,
) -> FeatureMatrix:
    """Return each output's weighted sum of its support vectors."""
    if is_sparse(vectors):  # scipy's product allocates memory for unused features too.
        values = vectors[vector_indices].tocoo()
        coordinates = output_indices[values.row], values.col
        return type(vectors)(
            (values.data * weights[values.row], coordinates), (output_count, vectors.shape[1])
        )
    output_entries = np.split(
        np.arange(len(vector_indices)), np.searchsorted(output_indices, np.arange(1, output_count))
    )
    return np.array(
        [
            (vectors[vector_indices[entries]] * weights[entries, None]).sum(axis=0)
            for entries in output_entries
        ]
    )
