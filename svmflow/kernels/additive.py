"""The kernel matrix and the decision function of a weighted sum of kernels.

All linear terms are merged into one `LinearMatrix`, which multiplies in the primal form
X (Xᵀ c), in time proportional to the nonzero values. Every other term has the matrix that its
columns would have alone, on the same device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_loop, make_readonly_type, make_writable_type
from svmflow.kernels.computed import CORRELATED_ERROR_FRACTION, ComputedMatrix
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.kernels.dense import DenseBlock, DenseMatrix, compute_block_entries
from svmflow.kernels.formula import build_kernel_params, raise_if_overflowing
from svmflow.kernels.matrix import (
    BLOCK_TYPES,
    NO_RIDGE,
    Block,
    KernelMatrix,
    Product,
    Ridge,
    build_stored_block,
    register_block,
)
from svmflow.kernels.simd import get_width, multiply_add, store
from svmflow.parallel.threads import parallel_for
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, is_sparse

_UNIT_ROUNDOFF = float(np.finfo(np.float64).eps) / 2
_LINEAR_PARAMS = build_kernel_params(Kernel("linear"))
# From this fraction of nonzero values, a matrix is faster in the dense loops.
_MIN_DENSE_FRACTION = 0.1
_MAX_FLOAT32_WEIGHT = 1e4
_SPARSE_VALUE_WORK = 30  # The cost of one indirect multiply-add, in SIMD multiply-adds.
_MAX_PRIMAL_COEFFICIENTS = 2**24
_MAX_BATCH_ENTRIES = 2**22

# The indptr, indices and data of a CSR or CSC matrix.
_CompressedArrays = tuple[IndexArray, NDArray[np.uint32], FloatArray]


class LinearMatrix:
    """The matrix X Xᵀ of the linear terms, with the roots of their weights multiplied into X."""

    def __init__(self, terms: Sequence[KernelTerm], X: FeatureMatrix) -> None:
        feature_weights = _sum_feature_weights(terms, X.shape[1])
        features = np.flatnonzero(feature_weights)
        self._X = _build_csr(X[:, features])
        self._X.data *= np.sqrt(feature_weights[features])[self._X.indices]
        with np.errstate(over="ignore"):
            squares = _build_csr((self._X.data**2, self._X.indices, self._X.indptr), self._X.shape)
        self._norms = np.sqrt(squares @ np.ones(len(features)))
        raise_if_overflowing(_LINEAR_PARAMS, float(self._norms.max(initial=0.0)) ** 2)
        self.dense_matrix = None  # Computes the rows of a `DenseSumBlock`.
        if self._X.nnz >= _MIN_DENSE_FRACTION * math.prod(self._X.shape):
            self.dense_matrix = DenseMatrix(_LINEAR_PARAMS, self._X)
        # The errors of Xᵀ c grow with its partial sums, so they must be covered by the fraction
        # of the absolute sum that the solver allows for.
        summand_count = X.shape[0] + np.diff(self._X.indptr).max(initial=0)
        self._rounding_count = (8 + math.sqrt(summand_count)) / CORRELATED_ERROR_FRACTION

    def prepare_product(self, rows: IndexArray) -> Product:
        arrays = _get_compressed_arrays(self._X)
        work = _SPARSE_VALUE_WORK * len(rows) * self._X.nnz / self._X.shape[0]

        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            primal_coefficients, sums = np.zeros(self._X.shape[1]), np.empty(len(rows))
            _add_weighted_rows(arrays, columns, weights, primal_coefficients)

            def multiply_chunk(chunk: range) -> None:
                span = slice(chunk.start, chunk.stop)
                _multiply_rows(arrays, rows[span], primal_coefficients, sums[span])

            parallel_for(multiply_chunk, len(rows), work)
            return sums

        return multiply

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self._norms[columns]

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return _UNIT_ROUNDOFF * self._rounding_count * self._norms[rows]

    def compute_padded_gram(self, rows: IndexArray) -> FloatArray:
        """Return K[rows, rows], padded to whole panels."""
        return self.computed_matrix.compute_padded_gram(rows)

    @cached_property
    def computed_matrix(self) -> ComputedMatrix:
        """The same matrix, entry by entry."""
        from svmflow.kernels.sparse import SparseMatrix  # Deferred, as in `_build_csr`.

        return self.dense_matrix or SparseMatrix(_LINEAR_PARAMS, self._X)


class DenseSumBlock(NamedTuple):
    """The `Block` weight * nonlinear + linear, whose rows are computed when they are read."""

    diagonal: NDArray[Any]
    weight: float
    nonlinear: DenseBlock
    linear: DenseBlock
    ridge: Ridge = NO_RIDGE


def _write_dense_sum_row(block: DenseSumBlock, row: int, first: int, out: NDArray[Any]) -> None:
    for start in range(0, len(out), get_width(out)):
        panel = (first + start) // get_width(out)
        nonlinear = compute_block_entries(block.nonlinear, panel, row)
        linear = compute_block_entries(block.linear, panel, row)
        store(out, start, multiply_add(nonlinear, block.weight, linear))


register_block(
    DenseSumBlock,
    lambda float_type: [types.float64, *[BLOCK_TYPES[DenseBlock, float_type.bitwidth // 8]] * 2],
    _write_dense_sum_row,
)


@dataclass(frozen=True)
class WeightedMatrix:
    weight: float
    host: ComputedMatrix  # Computes Gram matrices, on the CPU and in float64.
    provider: KernelMatrix  # Computes the products: `host`, or a form of it.


@dataclass(frozen=True)
class SumMatrix:
    """A `KernelMatrix` that is the sum of `linear` and of the `nonlinear` terms."""

    row_count: int
    linear: LinearMatrix | None
    nonlinear: list[WeightedMatrix]
    # The nonlinear and the linear matrix of a `DenseSumBlock`. None if blocks must be stored.
    dense_pair: tuple[DenseMatrix, DenseMatrix] | None

    @classmethod
    def from_terms(
        cls, row_count: int, linear: LinearMatrix | None, nonlinear: list[WeightedMatrix]
    ) -> "SumMatrix":
        dense_pair = None
        if linear and linear.dense_matrix and len(nonlinear) == 1:
            host = nonlinear[0].host
            dense_pair = (host, linear.dense_matrix) if isinstance(host, DenseMatrix) else None
        return cls(row_count, linear, nonlinear, dense_pair)

    def map_providers(self, convert: Callable[[KernelMatrix], KernelMatrix]) -> "SumMatrix":
        """Convert the provider of each nonlinear term. Returns `self` if none changes."""
        terms = [replace(term, provider=convert(term.provider)) for term in self.nonlinear]
        if all(
            new.provider is old.provider for new, old in zip(terms, self.nonlinear, strict=True)
        ):
            return self
        return replace(self, nonlinear=terms)

    def to_float32(self) -> "SumMatrix":
        matrix = self.map_providers(lambda provider: provider.to_float32())
        if self.dense_pair is None or matrix is self:
            return matrix
        nonlinear, linear = (term.to_float32() for term in self.dense_pair)
        is_usable = linear.dtype is np.float32 and self.nonlinear[0].weight < _MAX_FLOAT32_WEIGHT
        return replace(matrix, dense_pair=(nonlinear, linear)) if is_usable else matrix

    def build_block(self, rows: IndexArray) -> Block:
        if self.dense_pair is not None:
            nonlinear, linear = (term.build_block(rows) for term in self.dense_pair)
            weight = float(self.nonlinear[0].weight)
            diagonal = weight * nonlinear.diagonal + linear.diagonal
            return DenseSumBlock(diagonal, weight, nonlinear, linear)
        if self.linear is not None and not self.nonlinear:
            return self.linear.computed_matrix.build_block(rows)
        unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
        return build_stored_block(self.compute_padded_gram(unique_rows), inverse_indices)

    def prepare_product(self, rows: IndexArray) -> Product:
        products = [
            (weight, matrix.prepare_product(rows)) for weight, matrix in self._list_providers()
        ]

        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            sums = np.zeros(len(rows))
            for weight, product in products:
                sums += weight * product(columns, weights)
            return sums

        return multiply

    # Both bounds follow from those of the terms, by the Cauchy-Schwarz inequality.
    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self._compute_weighted_norm(lambda matrix: matrix.get_magnitude_bounds(columns))

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        errors = self._compute_weighted_norm(lambda matrix: matrix.estimate_errors(rows))
        errors += 2 * len(self._list_providers()) * _UNIT_ROUNDOFF * self.get_magnitude_bounds(rows)
        if self.dense_pair is not None:  # Unlike a product, a block may have a float32 linear term.
            errors += self.dense_pair[1].estimate_errors(rows)
        return errors

    def compute_padded_gram(
        self, rows: IndexArray, linear_gram: FloatArray | None = None
    ) -> FloatArray:
        """Return K[rows, rows], padded to whole panels. `linear_gram` is that of `linear`."""
        gram = linear_gram
        if gram is None and self.linear is not None:
            gram = self.linear.compute_padded_gram(rows)
        for term in self.nonlinear:
            term_gram = term.host.compute_padded_gram(rows)
            if term.weight != 1:
                term_gram *= term.weight
            gram = term_gram if gram is None else np.add(term_gram, gram, out=term_gram)
        assert gram is not None
        return gram

    def _list_providers(self) -> list[tuple[float, Any]]:
        providers: list[tuple[float, Any]] = [(t.weight, t.provider) for t in self.nonlinear]
        return providers if self.linear is None else [*providers, (1.0, self.linear)]

    def _compute_weighted_norm(self, get_values: Callable[[Any], FloatArray]) -> FloatArray:
        squares = (weight * get_values(matrix) ** 2 for weight, matrix in self._list_providers())
        return np.sqrt(sum(squares, np.zeros(1)))


class LinearExpansion:
    """The part of the decision function that the linear `terms` give.

    `dual_coefficients` is sparse, of shape (n_outputs, n_SV).
    """

    def __init__(
        self, terms: Sequence[KernelTerm], support_vectors: FeatureMatrix, dual_coefficients: Any
    ) -> None:
        feature_weights = _sum_feature_weights(terms, support_vectors.shape[1])
        self._features = np.flatnonzero(feature_weights)
        vectors = _build_csr(support_vectors, copy=True)
        vectors.data *= feature_weights[vectors.indices]
        vectors.eliminate_zeros()
        self._dual_coefficients = dual_coefficients
        self._is_primal = vectors.shape[1] * dual_coefficients.shape[0] <= _MAX_PRIMAL_COEFFICIENTS
        # A row per feature, and a column per output or, with too many outputs, per support vector.
        self._by_feature = (
            (dual_coefficients @ vectors).T.toarray("C") if self._is_primal else vectors.T.tocsr()
        )

    def evaluate(self, X: FeatureMatrix) -> FloatArray:
        """Return values of shape (n_outputs, n_samples)."""
        if not is_sparse(X):
            width = len(self._features)
            indices, starts = np.tile(self._features, len(X)), np.arange(len(X) + 1) * width
            X = _build_csr((X[:, self._features].ravel(), indices, starts), X.shape)
        if self._is_primal:
            return np.asarray(X @ self._by_feature).T
        batch_size = _MAX_BATCH_ENTRIES // (self._by_feature.shape[1] + 1) + 1
        values = np.empty((self._dual_coefficients.shape[0], X.shape[0]))
        for start in range(0, X.shape[0], batch_size):
            batch = slice(start, start + batch_size)
            values[:, batch] = self._dual_coefficients @ (X[batch] @ self._by_feature).toarray().T
        return values


def _build_csr(*arguments: Any, copy: bool = False) -> Any:
    from scipy.sparse import csr_array  # Deferred: a single dense kernel needs no scipy.

    return csr_array(*arguments, copy=copy)


def _sum_feature_weights(terms: Sequence[KernelTerm], feature_count: int) -> FloatArray:
    feature_weights = np.zeros(feature_count)
    for term in terms:
        feature_weights[term.columns] += term.weight
    return feature_weights


def _get_compressed_arrays(matrix: Any) -> _CompressedArrays:
    indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return matrix.indptr.astype(np.int64), indices, matrix.data


_INDICES_TYPE, _VALUES_TYPE = make_readonly_type(types.int64), make_readonly_type(types.float64)
_OUTPUT_TYPE = make_writable_type(types.float64)
_COMPRESSED_TYPE = types.Tuple([_INDICES_TYPE, make_readonly_type(types.uint32), _VALUES_TYPE])


@compile_loop((_COMPRESSED_TYPE, _INDICES_TYPE, _VALUES_TYPE, _OUTPUT_TYPE))
def _add_weighted_rows(
    X: _CompressedArrays, rows: IndexArray, weights: FloatArray, out: FloatArray
) -> None:
    starts, features, values = X
    for index in range(len(rows)):
        row, weight = rows[index], weights[index]
        for entry in range(types.uint64(starts[row]), types.uint64(starts[row + 1])):
            out[features[entry]] += weight * values[entry]


@compile_loop((_COMPRESSED_TYPE, _INDICES_TYPE, _VALUES_TYPE, _OUTPUT_TYPE))
def _multiply_rows(
    X: _CompressedArrays, rows: IndexArray, vector: FloatArray, out: FloatArray
) -> None:
    starts, features, values = X
    for index in range(len(rows)):
        row, total = rows[index], 0.0
        for entry in range(types.uint64(starts[row]), types.uint64(starts[row + 1])):
            total += values[entry] * vector[features[entry]]
        out[index] = total
