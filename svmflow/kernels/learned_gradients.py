"""The learned kernel's matrix on a batch of rows, and the gradient of a function of that matrix."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.formula import clamp
from svmflow.kernels.learned import (
    Factors,
    PackedRows,
    compute_offsets,
    compute_terms,
    make_operand_types,
    pack_panels,
    tabulate_panels,
)
from svmflow.kernels.simd import (
    allocate_aligned,
    compute_abs,
    get_lane_count,
    get_width,
    load,
    multiply_add,
    store,
)
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_CHUNK_ROWS = 32  # The weighted terms of this many rows of a panel stay in the L1 cache.
_SIGN_FACTOR = 1e20  # Clamping a difference times this gives its sign.
_TENSOR_TYPE = make_writable_type(types.float32, 3)


class BatchMatrix:
    """The float32 kernel matrix of `size` rows, a size from `round_up_size`. It is reusable."""

    def __init__(self, size: int, is_category: BoolArray) -> None:
        lanes = get_lane_count(np.float32)
        self.entries = allocate_aligned((size, size), np.float32)
        self._is_category = is_category
        self._terms = allocate_aligned((2, size // lanes, size * lanes), np.float32)
        self._sums = allocate_aligned((len(is_category) + 1, 4, size), np.float32)
        self._scratch = allocate_aligned((3, _CHUNK_ROWS, lanes), np.float32)

    def compute_entries(self, X: FloatArray, weights: FloatArray, amplitudes: FloatArray) -> None:
        """Fill `entries`. `weights` has a row for each term, in the order of `LearnedWeights`."""
        self._X, self._weights = X, weights
        offsets = compute_offsets(X, self._is_category, weights)
        self._operands = (
            Factors.from_arrays(self._is_category, weights, amplitudes, np.float32),
            pack_panels(X, offsets, np.float32),
            PackedRows(X[None].astype(np.float32, "C"), offsets.astype(np.float32)),
        )
        _tabulate_terms(*self._operands, self._terms, self.entries)

    def compute_similarities(
        self, X: FloatArray, anchors: IndexArray, weights: FloatArray, amplitudes: FloatArray
    ) -> NDArray[Any]:
        """Return the Laplace plus the RBF term between each of `anchors` and every row of `X`."""
        weights = weights * [[1], [1], [0], [0]]
        factors = Factors.from_arrays(self._is_category, weights, amplitudes, np.float32)
        rows = pack_panels(X, np.zeros(len(X)), np.float32)
        columns = PackedRows(X[None, anchors].astype(np.float32, "C"), np.zeros_like(anchors, "f4"))
        similarities = allocate_aligned((len(anchors), len(rows.offsets)), np.float32)
        tabulate_panels(factors, rows, columns, 0, len(rows.values), similarities)
        return similarities[:, : len(X)]

    def compute_gradients(self, upstream: NDArray[Any]) -> tuple[FloatArray, ...]:
        """Return the gradients by X, by the log weights and by the log amplitudes.

        `upstream` is the gradient by `entries`. It must be symmetric with rows that sum to zero,
        which makes the offsets irrelevant.
        """
        self._sums.fill(0)
        _sum_differences(*self._operands, self._terms, upstream, self._scratch, self._sums)
        sums = self._sums.astype(np.float64)
        totals = sums.sum(axis=2)
        # A term is homogeneous in the numbers, so its weight's gradient follows from theirs.
        moments = 2 * (sums[:-1] * self._X.T[:, None]).sum(axis=2)
        factors = self._weights.T * [-1, -1, -0.5, -0.5]
        log_weights = factors * np.where(self._is_category[:, None], totals[:-1], moments)
        by_X = (sums[:-1] * (factors * [2, 4, 2, 4])[:, :, None]).sum(axis=1).T
        return by_X * ~self._is_category, log_weights.T, totals[-1, :2]


@compile_loop(
    (*make_operand_types(types.float32), _TENSOR_TYPE, make_writable_type(types.float32, 2))
)
def _tabulate_terms(
    factors: Factors, rows: PackedRows, columns: PackedRows, terms: NDArray[Any], out: NDArray[Any]
) -> None:
    lanes = get_width(out)
    for panel in range(len(rows.values)):
        for column in range(len(out)):
            laplace, rbf, total = compute_terms(factors, rows, panel, columns, column)
            store(terms[0, panel], column * lanes, laplace)
            store(terms[1, panel], column * lanes, rbf)
            store(out[column], panel * lanes, total)


@compile_inline
def _add_weighted_differences(
    values: Any,
    others: NDArray[Any],
    is_category: bool,
    term: int,
    weighted: NDArray[Any],
    sums: NDArray[Any],
    start: int,
) -> None:
    """Add to the sums of exponential `term` and of the term with the same power of d."""
    first, second = load(sums[term], start), load(sums[term + 2], start)
    for index in range(len(others)):
        difference = values - others[index]
        if is_category:
            difference = compute_abs(clamp(difference, -1.0, 1.0))
        elif term == 0:
            difference = clamp(difference * _SIGN_FACTOR, -1.0, 1.0)
        first = multiply_add(difference, load(weighted[term, index], 0), first)
        second = multiply_add(difference, load(weighted[2, index], 0), second)
    store(sums[term], start, first)
    store(sums[term + 2], start, second)


@compile_loop(
    (
        *make_operand_types(types.float32),
        _TENSOR_TYPE,
        make_writable_type(types.float32, 2),
        _TENSOR_TYPE,
        _TENSOR_TYPE,
    )
)
def _sum_differences(
    factors: Factors,
    rows: PackedRows,
    columns: PackedRows,
    terms: NDArray[Any],
    upstream: NDArray[Any],
    weighted: NDArray[Any],
    sums: NDArray[Any],
) -> None:
    """Sum `upstream` times each term over the rows, weighted by a function of each difference.

    For a number it is the sign in the Laplace and additive terms, and the difference in the others.
    For a category it is d. The last item of `sums` has the unweighted sums.
    """
    lanes, feature_count = get_width(upstream), len(factors.by_feature)
    for panel in range(len(rows.values)):
        start = panel * lanes
        for first in range(0, len(upstream), _CHUNK_ROWS):
            for index in range(_CHUNK_ROWS):
                gradient = load(upstream[first + index], start)
                store(weighted[2, index], 0, gradient)
                for term in range(2):
                    product = gradient * load(terms[term, panel], (first + index) * lanes)
                    store(weighted[term, index], 0, product)
                    totals = sums[feature_count, term]
                    store(totals, start, load(totals, start) + product)
            for feature in range(feature_count):
                values = load(rows.values[panel, feature], 0)
                others = columns.values[0, first : first + _CHUNK_ROWS, feature]
                is_category = factors.by_feature[feature, 0] == 1
                for term in range(2):
                    _add_weighted_differences(
                        values, others, is_category, term, weighted, sums[feature], start
                    )
