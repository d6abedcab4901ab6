"""Select the implementation of the kernel matrix for each fit and prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from svmflow.kernels.additive import LinearMatrix, SumMatrix, WeightedMatrix
from svmflow.kernels.computed import ComputedMatrix
from svmflow.kernels.definitions import Device, Kernel, KernelTerm, LearnedWeights
from svmflow.kernels.dense import DenseMatrix, precompile_products
from svmflow.kernels.formula import (
    EXPONENTIAL,
    POWER,
    apply_nonlinearity_to_array,
    build_kernel_params,
)
from svmflow.kernels.learned import LearnedMatrix
from svmflow.kernels.matrix import CachedMatrix, KernelMatrix, StoredMatrix
from svmflow.utils.types import FeatureMatrix, FloatArray, is_sparse

# Sparse input is converted to dense if that takes at most this many cells per nonzero value.
_MAX_CELLS_PER_NONZERO = 10
_MIN_SPARSE_CELLS = 2**16
# The nonzero features per row from which storing the matrix is faster. With fewer than 64,
# recomputing an entry is faster than reading it, however often it is needed.
_MIN_FEATURES_FOR_ONE_FIT = 200
_MIN_FEATURES_FOR_FLOAT32 = 100
_MIN_FEATURES_FOR_SEARCH = 64
_MIN_FLOAT32_ROWS_PER_FEATURE = 6  # With fewer, about half of the variables are free.
# Up to this size, the stored blocks of one fit of a sum would cost more than its whole matrix.
_MAX_STORED_SUM_ROWS = 4096
_MIN_ROWS_WITH_PRODUCTS = 513  # A smaller fit is one working set.


def _is_worth_keeping_sparse(X: FeatureMatrix) -> bool:
    cell_count = math.prod(X.shape)
    return is_sparse(X) and cell_count > max(_MAX_CELLS_PER_NONZERO * X.nnz, _MIN_SPARSE_CELLS)


def select_columns(X: FeatureMatrix, term: KernelTerm) -> FeatureMatrix:
    """Return the columns of `term`, as a dense array unless they are mostly zero."""
    if term.stop > X.shape[1]:
        raise ValueError(f"expected at least {term.stop} features, got {X.shape[1]}")
    X = X[:, term.columns]
    if _is_worth_keeping_sparse(X):
        return X
    return np.ascontiguousarray(X.toarray() if is_sparse(X) else X)


def build_computed_matrix(kernel: Kernel, X: FeatureMatrix) -> ComputedMatrix:
    if kernel.learned:
        return LearnedMatrix(kernel.learned, X)
    if _is_worth_keeping_sparse(X):
        from svmflow.kernels.sparse import SparseMatrix  # Deferred: dense input needs no scipy.

        return SparseMatrix(build_kernel_params(kernel), X)
    return DenseMatrix(build_kernel_params(kernel), X)


def _build_sum_matrix(
    kernel: Kernel, X: FeatureMatrix, linear: LinearMatrix | None = None
) -> SumMatrix:
    """`linear` is the matrix of the linear terms, if it is already built."""
    nonlinear = []
    for term in kernel.terms:
        if not term.kernel.is_linear:
            matrix = build_computed_matrix(term.kernel, select_columns(X, term))
            nonlinear.append(WeightedMatrix(term.weight, matrix, matrix))
    if linear is None and kernel.linear_terms:
        linear = LinearMatrix(kernel.linear_terms, X)
    return SumMatrix.from_terms(X.shape[0], linear, nonlinear)


def _build_unstored_matrix(kernel: Kernel, X: FeatureMatrix) -> ComputedMatrix | SumMatrix:
    kernel = merge_linear_term(kernel, X)
    return _build_sum_matrix(kernel, X) if kernel.is_sum else build_computed_matrix(kernel, X)


def merge_linear_term(kernel: Kernel, X: FeatureMatrix) -> Kernel:
    """Return a learned kernel plus a dense linear term as one kernel, which is faster."""
    match kernel.terms:
        case [
            KernelTerm(Kernel(learned=LearnedWeights() as weights), 1.0, 0, stop),
            KernelTerm(Kernel("linear"), weight, start, end),
        ] if not is_sparse(X) and (start, end) == (stop, X.shape[1]):
            return Kernel("learned", learned=weights.append_linear_features(end - start, weight))
    return kernel


def build_kernel_matrix(
    kernel: Kernel, X: FeatureMatrix, max_megabytes: float, has_few_free_variables: bool = False
) -> KernelMatrix:
    """Return the matrix for one fit. It is stored only if it takes at most `max_megabytes`.

    The rows of free variables are verified in float64. Only with `has_few_free_variables` does
    that cost less than a float32 matrix saves.
    """
    if kernel.is_linear and _is_worth_keeping_sparse(X) and X.shape[1] <= X.nnz:
        # Products in the primal form take time in proportion to the nonzero values.
        linear = LinearMatrix(kernel.list_terms(X.shape[1]), X)
        return SumMatrix.from_terms(X.shape[0], linear, [])
    matrix = _build_unstored_matrix(kernel, X)
    if (
        has_few_free_variables
        and isinstance(matrix, DenseMatrix)
        and matrix.row_count >= _MIN_FLOAT32_ROWS_PER_FEATURE * matrix.X.shape[1]
        and matrix.count_nonzero_features() >= _MIN_FEATURES_FOR_FLOAT32
        and CachedMatrix.can_store(matrix, max_megabytes)
    ):
        return CachedMatrix(matrix)
    if _is_worth_storing(matrix, max_megabytes, is_reused=False):
        return StoredMatrix(matrix.compute_padded_gram(np.arange(matrix.row_count)), matrix)
    if isinstance(matrix, DenseMatrix) and matrix.row_count >= _MIN_ROWS_WITH_PRODUCTS:
        precompile_products()
    return matrix


def move_to_device(matrix: KernelMatrix, device: Device) -> KernelMatrix:
    """Return `matrix` with its products on `device`, unless it is sparse, stored or small."""
    if isinstance(matrix, SumMatrix):
        return matrix.map_providers(lambda provider: move_to_device(provider, device))
    if device == "cpu" or not isinstance(matrix, DenseMatrix | LearnedMatrix):
        return matrix
    from svmflow.kernels.cuda.matrix import CudaMatrix, is_worth_fitting

    return CudaMatrix(matrix) if is_worth_fitting(matrix) else matrix


def build_kernel_matrices(
    kernels: Sequence[Kernel], X: FeatureMatrix, max_megabytes: float
) -> Iterator[KernelMatrix]:
    """Yield a matrix for each of `kernels`, which differ in gamma. Each invalidates the last."""
    kernels = [merge_linear_term(kernel, X) for kernel in kernels]
    if kernels[0].learned:
        for kernel in kernels:
            computed = build_computed_matrix(kernel, X)
            is_stored = CachedMatrix.can_store(computed, max_megabytes)
            yield CachedMatrix(computed) if is_stored else computed
        return
    if kernels[0].is_sum:
        yield from _build_sum_matrices(kernels, X, max_megabytes)
        return
    matrices = (build_computed_matrix(kernel, X) for kernel in kernels)
    if not can_share_distances(kernels[0], X, max_megabytes):
        yield from matrices
        return
    exponent_matrix = build_computed_matrix(kernels[0], X)
    params = exponent_matrix.params
    exponent_matrix.params = params._replace(nonlinearity=POWER)
    exponents = exponent_matrix.compute_padded_gram(np.arange(X.shape[0]))
    np.fill_diagonal(exponents, 0)
    entries = np.empty_like(exponents)
    for kernel, matrix in zip(kernels, matrices, strict=True):
        apply_nonlinearity_to_array(
            params, exponents.ravel(), kernel.gamma / kernels[0].gamma, entries.ravel()
        )
        yield StoredMatrix(entries, matrix)


def _build_sum_matrices(
    kernels: Sequence[Kernel], X: FeatureMatrix, max_megabytes: float
) -> Iterator[KernelMatrix]:
    """Consecutive kernels with equal linear terms share the matrix of those terms."""
    rows = np.arange(X.shape[0])
    for _, group in groupby(kernels, lambda kernel: kernel.linear_terms):
        linear = linear_gram = None
        for kernel in group:
            matrix = _build_sum_matrix(kernel, X, linear)
            linear = matrix.linear
            if not _is_worth_storing(matrix, max_megabytes, is_reused=True):
                yield matrix
                continue
            if linear is not None and linear_gram is None:
                linear_gram = linear.compute_padded_gram(rows)
            yield StoredMatrix(matrix.compute_padded_gram(rows, linear_gram), matrix)


def can_share_distances(kernel: Kernel, X: FeatureMatrix, max_megabytes: float) -> bool:
    """Whether `build_kernel_matrices` stores distances or linear terms once, for every gamma."""
    if (kernel := merge_linear_term(kernel, X)).is_sum:
        if not (kernel.linear_terms and _is_within_limit(X.shape[0], max_megabytes)):
            return False
        sum_matrix = _build_sum_matrix(kernel, X)
        return _is_worth_storing(sum_matrix, max_megabytes, is_reused=True)
    matrix = build_computed_matrix(kernel, X)
    is_distance = matrix.params.nonlinearity == EXPONENTIAL
    if not isinstance(matrix, DenseMatrix):  # Each fit would recompute large blocks.
        return is_distance and _is_within_limit(matrix.row_count, max_megabytes)
    return is_distance and _is_worth_storing(matrix, max_megabytes, is_reused=True)


@dataclass(frozen=True)
class TrainingKernel:
    """The output of the `kernel` stage: the kernel, and its Gram matrix if that is stored."""

    kernel: Kernel
    entries: FloatArray | None

    @classmethod
    def from_data(cls, kernel: Kernel, X: FeatureMatrix, max_megabytes: float) -> "TrainingKernel":
        matrix, size = _build_unstored_matrix(kernel, X), X.shape[0]
        if isinstance(matrix, SumMatrix):
            is_stored = _is_worth_storing(matrix, max_megabytes, is_reused=False)
        else:
            is_stored = isinstance(matrix, DenseMatrix) and _is_within_limit(size, max_megabytes)
        if not is_stored:
            return cls(kernel, None)
        return cls(kernel, matrix.compute_padded_gram(np.arange(size))[:size, :size])

    def to_matrix(self, X: FeatureMatrix) -> KernelMatrix | None:
        if self.entries is None:
            return None
        return StoredMatrix(self.entries, _build_unstored_matrix(self.kernel, X))


def _is_worth_storing(
    matrix: ComputedMatrix | SumMatrix, max_megabytes: float, is_reused: bool
) -> bool:
    """`is_reused` says whether many fits will read the matrix, as in a grid search."""
    if not _is_within_limit(matrix.row_count, max_megabytes):
        return False
    if isinstance(matrix, SumMatrix):
        if matrix.dense_pair is None:
            return is_reused or matrix.row_count <= _MAX_STORED_SUM_ROWS
        return any(_is_worth_storing(term, max_megabytes, is_reused) for term in matrix.dense_pair)
    min_feature_count = _MIN_FEATURES_FOR_SEARCH if is_reused else _MIN_FEATURES_FOR_ONE_FIT
    return (
        isinstance(matrix, DenseMatrix)
        and matrix.X.shape[1] >= min_feature_count
        and matrix.count_nonzero_features() >= min_feature_count
    )


def _is_within_limit(row_count: int, max_megabytes: float) -> bool:
    return 0 < 8 * row_count**2 <= max_megabytes * 2**20
