"""Interventional Shapley (SHAP) values of one model output.

The value of a coalition of columns is the mean output over the background rows, with those columns
set to the explained row's values. Inputs are scaled but not projected by PCA, so each feature
belongs to one input column.

`LinearExplainer`: a Shapley value is the weight times the deviation from the background's mean.

`ProductExplainer`: the RBF and Laplace kernels are products of one factor per column. Take one
support vector and one background row. If column j's factor is a_j for the explained row and b_j for
the background row, its Shapley value is Owen's integral over t from 0 to 1 of

    (a_j - b_j) * product over the other columns l of (b_l + t * (a_l - b_l)).

For d columns that is a polynomial of degree d - 1, so Gauss-Legendre quadrature is exact with
d / 2 nodes. No coalition is enumerated or sampled.

`PermutationExplainer`: any other model, by antithetic permutation sampling. Each background row is
changed into the explained row one column at a time, in a random order and in its reverse. One such
pair is exact without third-order interactions, and the marginal contributions always sum to the
total change. All coalitions are enumerated if that costs no more.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.polynomial.legendre import leggauss
lazy from scipy.sparse import csr_array

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.definitions import Kernel
from svmflow.kernels.simd import (
    allocate_aligned,
    broadcast,
    compute_abs,
    exp2,
    get_lane_count,
    get_width,
    load,
    load_scalar,
    multiply_add,
    select_if_greater,
    store,
)
from svmflow.model.terms import get_contrast_columns
from svmflow.parallel.threads import raise_if_cancelled
from svmflow.preprocessing.scaling import Contrasts, Projection, subtract_ranks
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.math import LOG_2
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray, is_sparse


@dataclass(frozen=True)
class ValueFunction:
    svm: SupportVectorModel  # Has one output, and one coefficient per support vector.
    projection: Projection | None
    source_columns: IndexArray  # Each feature's input column, in ascending order.
    background: FloatArray
    contrasts: Contrasts | None = None

    @property
    def column_count(self) -> int:
        return int(self.source_columns[-1]) + 1

    @property
    def column_starts(self) -> IndexArray:
        """Each column's first feature, and finally the number of features."""
        return np.searchsorted(self.source_columns, np.arange(self.column_count + 1))

    @cached_property
    def baseline(self) -> float:
        return float(self.predict(self.background).mean())

    @property
    def contrast_columns(self) -> IndexArray:
        return get_contrast_columns(self.contrasts, self.source_columns)

    def transform(self, X: FloatArray) -> FloatArray:
        mixing = self.projection or self.contrasts
        return mixing.transform(X) if mixing else X

    def mix_contrasts(self, X: FloatArray) -> FloatArray:
        """Return each contrast with one column from `X`, and the other from the background.

        The shape is (n_rows, n_background_rows, 2, n_contrasts), and axis 2 is the side from `X`.
        """
        contrasts = self.contrasts
        assert contrasts
        ranks, background = map(contrasts.ranks.transform, (X, self.background))
        joined = np.hstack([ranks.repeat(len(background), 0), np.tile(background, (len(X), 1))])
        sides = [
            subtract_ranks(joined, contrasts.pairs + offsets, contrasts.signs)
            for offsets in ([0, ranks.shape[1]], [ranks.shape[1], 0])
        ]
        mixed = np.hstack(list(map(contrasts.warps.transform, sides)))
        return mixed.reshape(len(X), len(background), 2, -1)

    def predict(self, X: FloatArray) -> FloatArray:
        return self.svm.compute_decision_values(self.transform(X))[:, 0]


def extract_output_model(svm: SupportVectorModel, output: int) -> SupportVectorModel:
    """Return the submodel that computes `output` alone, in full precision."""
    solution, output_slice = svm.solution, slice(output, output + 1)
    term_indices = np.flatnonzero(solution.output_indices == output)
    indices = np.arange(len(term_indices))
    output_solution = replace(
        solution,
        support=solution.support[solution.support_vector_indices[term_indices]],
        support_vector_indices=indices,
        output_indices=np.zeros_like(indices),
        coefficients=solution.coefficients[term_indices],
        biases=solution.biases[output_slice],
    )
    return replace(
        svm,
        support_vectors=svm.support_vectors[solution.support_vector_indices[term_indices]],
        solution=output_solution,
        tol=0.0,
    )


@dataclass(frozen=True)
class LinearTerm:
    weights: FloatArray
    source_columns: IndexArray  # Each feature's input column, in any order.
    column_count: int

    def sum_by_column(self, X: FeatureMatrix) -> FloatArray:
        """Return each input column's part of `X @ weights`. A sparse `X` is never densified."""
        feature_count = len(self.weights)
        by_column = csr_array(
            (self.weights, (np.arange(feature_count), self.source_columns)),
            shape=(feature_count, self.column_count),
        )
        sums = X @ by_column
        return sums.toarray() if is_sparse(sums) else sums


class LinearExplainer:
    batch_size = 1024

    def __init__(self, value_function: ValueFunction) -> None:
        svm = value_function.svm
        weights = np.einsum("i,ij->j", svm.solution.coefficients, svm.support_vectors)
        if value_function.projection:
            weights = np.einsum("jk,k->j", value_function.projection.components, weights)
        self._term = LinearTerm(weights, value_function.source_columns, value_function.column_count)
        self._mean = value_function.background.mean(axis=0)

    def __call__(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        return self._term.sum_by_column(X - self._mean), np.zeros(len(X))


_INITIAL_NODE_COUNT = 4
_MIN_EXPONENT = -80.0  # Base 2. Far below any tolerance, and it avoids slow subnormal numbers.
_RELATIVE_TOLERANCE = 1e-6  # Relative to the largest absolute SHAP value.


class ProductExplainer:
    batch_size = 10  # A batch reuses the background rows' kernel factors.

    def __init__(self, value_function: ValueFunction) -> None:
        self._value_function = value_function
        self._by_feature, amplitude = _tabulate_exponents(
            value_function.svm.kernel, value_function.svm.support_vectors.shape[1]
        )
        starts = value_function.column_starts
        self._columns = FeatureGroups(starts, np.arange(starts[-1]))
        self._vectors = _pack_panels(value_function.svm.support_vectors)
        coefficients = amplitude * value_function.svm.solution.coefficients
        self._weights = _pack_panels(coefficients[:, None] / len(value_function.background))

    def __call__(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Double the node count until each row's values sum to its output minus the baseline."""
        value_function = self._value_function
        totals = value_function.predict(X) - value_function.baseline
        shap_values, errors = np.zeros((len(X), value_function.column_count)), np.zeros(len(X))
        pending, node_count, exact_node_count = (
            np.arange(len(X)),
            _INITIAL_NODE_COUNT,
            -(-value_function.column_count // 2),
        )
        while len(pending):
            is_exact = 1.5 * node_count >= exact_node_count
            nodes, weights = leggauss(exact_node_count if is_exact else node_count)
            shap_values[pending] = self._integrate(X[pending], np.stack([nodes + 1, weights]) / 2)
            errors = np.abs(shap_values.sum(axis=1) - totals)
            is_inaccurate = errors > _RELATIVE_TOLERANCE * np.abs(shap_values).max(axis=1) + 1e-12
            pending, node_count = pending[is_inaccurate[pending] & (not is_exact)], 2 * node_count
        return shap_values, errors

    def _integrate(self, X: FloatArray, quadrature: FloatArray) -> FloatArray:
        """`quadrature` has the nodes from 0 to 1, and their weights."""
        shape = (len(X), self._value_function.column_count, get_lane_count(np.float64))
        sums, factors = (
            allocate_aligned((len(X), math.prod(shape[1:])), np.float64) for _ in range(2)
        )
        scratch = allocate_aligned((2, sums.shape[1]), np.float64)
        sums.fill(0)
        arguments = (
            self._by_feature,
            self._columns,
            quadrature,
            X,
            self._value_function.background,
        )
        for vectors, weights in zip(self._vectors, self._weights, strict=True):
            raise_if_cancelled()
            _add_panel(*arguments, vectors, weights, factors, scratch, sums)
        return sums.reshape(shape).sum(axis=2)


def _tabulate_exponents(kernel: Kernel, feature_count: int) -> tuple[FloatArray, float]:
    """Return each feature's limit of d and base-2 factors of d and d², and the amplitude.

    A learned `kernel` must have its Laplace term or its RBF term alone.
    """
    table = np.zeros((feature_count, 3))
    table[:, 0], amplitude = np.inf, 1.0
    if learned := kernel.learned:
        table[learned.is_category, 0] = 1
        table[:, 1], table[:, 2] = learned.laplace, learned.rbf
        amplitude = learned.laplace_amplitude + learned.rbf_amplitude
    else:
        table[:, 1 if kernel.uses_l1 else 2] = kernel.gamma
    table[:, 1:] /= -LOG_2
    return table, amplitude


def _pack_panels(matrix: FloatArray) -> FloatArray:
    """Pack `matrix` feature-major into zero-padded panels, with one row per SIMD lane."""
    lanes = get_lane_count(np.float64)
    padded = np.pad(matrix, ((0, -len(matrix) % lanes), (0, 0))).reshape(-1, lanes, matrix.shape[1])
    return np.ascontiguousarray(padded.transpose(0, 2, 1)).reshape(-1, matrix.shape[1] * lanes)


class FeatureGroups(NamedTuple):
    """Group g has the entries from `starts[g]` to `starts[g + 1]` of `features`."""

    starts: IndexArray
    features: IndexArray

    @classmethod
    def from_mask(cls, is_member: BoolArray) -> FeatureGroups:
        """`is_member` has shape (n_groups, n_features)."""
        starts = np.append(0, np.cumsum(is_member.sum(axis=1)))
        return cls(starts, np.nonzero(is_member)[1].copy())


@compile_inline
def write_factors(
    by_feature: FloatArray,
    groups: FeatureGroups,
    values: FloatArray,
    vectors: FloatArray,
    out: FloatArray,
) -> None:
    """Write each group's kernel factor, for a value per entry and a panel of support vectors."""
    lanes = get_width(out)
    for group in range(len(groups.starts) - 1):
        exponent = broadcast(out, 0.0)
        for entry in range(groups.starts[group], groups.starts[group + 1]):
            feature = types.uint64(load_scalar(groups.features, entry))
            limit = by_feature[feature, 0]
            distance = compute_abs(load(vectors, feature * lanes) - load_scalar(values, entry))
            distance = select_if_greater(limit, distance, distance, limit)
            slope = multiply_add(distance, by_feature[feature, 2], by_feature[feature, 1])
            exponent = multiply_add(slope, distance, exponent)
        exponent = select_if_greater(exponent, _MIN_EXPONENT, exponent, _MIN_EXPONENT)
        store(out, group * lanes, exp2(exponent))


@compile_inline
def _add_node(
    node: float,
    weights: Any,
    row_factors: FloatArray,
    background_factors: FloatArray,
    prefixes: FloatArray,
    sums: FloatArray,
) -> None:
    """Accumulate one quadrature node, using prefix and suffix products over the columns."""
    lanes, product = get_width(sums), weights
    for start in range(0, len(sums), lanes):
        base = load(background_factors, start)
        delta = load(row_factors, start) - base
        store(prefixes, start, product * delta)
        product = product * multiply_add(delta, node, base)
    product = broadcast(sums, 1.0)
    for start in range(len(sums) - lanes, -1, -lanes):
        store(sums, start, multiply_add(load(prefixes, start), product, load(sums, start)))
        base = load(background_factors, start)
        product = product * multiply_add(load(row_factors, start) - base, node, base)


VECTOR_TYPE, MATRIX_TYPE, OUTPUT_TYPE = (
    make_readonly_type(types.float64),
    make_readonly_type(types.float64, 2),
    make_writable_type(types.float64, 2),
)
GROUPS_TYPE = types.NamedUniTuple(make_writable_type(types.int64), 2, FeatureGroups)


@compile_loop(
    (
        MATRIX_TYPE,
        GROUPS_TYPE,
        *[MATRIX_TYPE] * 3,
        *[VECTOR_TYPE] * 2,
        *[OUTPUT_TYPE] * 3,
    )
)
def _add_panel(
    by_feature: FloatArray,
    columns: FeatureGroups,
    quadrature: FloatArray,
    X: FloatArray,
    background: FloatArray,
    vectors: FloatArray,
    weights: FloatArray,
    factors: FloatArray,
    scratch: FloatArray,
    sums: FloatArray,
) -> None:
    for row in range(len(X)):
        write_factors(by_feature, columns, X[row], vectors, factors[row])
    for background_row in range(len(background)):
        write_factors(by_feature, columns, background[background_row], vectors, scratch[0])
        for row in range(len(X)):
            for node in range(quadrature.shape[1]):
                weighted = load(weights, 0) * quadrature[1, node]
                _add_node(
                    quadrature[0, node], weighted, factors[row], scratch[0], scratch[1], sums[row]
                )


_TARGET_STANDARD_ERROR = 0.004  # Relative to the largest value: 2% is five standard errors.
_MIN_ROUNDS, _MAX_ROUNDS = 2, 200
_BATCH_ENTRIES = 2**20
_APPROXIMATION_TOLERANCE = 1e-3


class PermutationExplainer:
    batch_size = 1

    def __init__(self, value_function: ValueFunction) -> None:
        self._value_function, self._background_outputs = (
            value_function,
            value_function.predict(value_function.background),
        )
        # Intermediate rounding errors cancel in the sum, so only the endpoints must be exact.
        tol = _APPROXIMATION_TOLERANCE * float(self._background_outputs.std())
        self._approximation = replace(value_function, svm=replace(value_function.svm, tol=tol))

    def __call__(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        shap_values, errors = zip(*map(self._explain_row, X), strict=True)
        return np.array(shap_values), np.array(errors)

    def _explain_row(self, x: FloatArray) -> tuple[FloatArray, float]:
        """Return the SHAP values of `x`, and their maximum standard error."""
        column_count = self._value_function.column_count
        rng = np.random.default_rng(0)  # Reseeded, so results are independent of the batch.
        identity = np.tile(np.arange(column_count), (len(self._background_outputs), 1))
        total, squares = np.zeros(identity.shape), np.zeros(identity.shape)
        required_rounds = float(_MIN_ROUNDS)
        for rounds in range(1, _MAX_ROUNDS + 1):
            if column_count <= math.log2(2 * column_count * min(required_rounds, _MAX_ROUNDS)):
                return self._enumerate_coalitions(x), 0.0
            ranks = rng.permuted(identity, axis=1)
            contributions = (
                self._compute_contributions(x, ranks)
                + self._compute_contributions(x, column_count - 1 - ranks)
            ) / 2
            total += contributions
            squares += contributions * contributions
            if rounds >= _MIN_ROUNDS:
                shap_values = total.mean(axis=0) / rounds
                variances = (squares - total * total / rounds).clip(min=0) / (rounds - 1)
                error = math.sqrt(variances.sum(axis=0).max() / rounds) / len(ranks)
                target_error = _TARGET_STANDARD_ERROR * np.abs(shap_values).max() + 1e-12
                if error <= target_error:
                    break
                required_rounds = rounds * (error / target_error) ** 2
        return shap_values, error

    def _compute_contributions(self, x: FloatArray, ranks: IndexArray) -> FloatArray:
        """Return each column's marginal contribution for each background row, in `ranks` order."""
        values = self._evaluate_coalitions(
            x,
            ranks.shape[1] - 1,
            lambda background_indices, sizes: ranks[background_indices] < sizes[:, None],
        )
        return np.take_along_axis(np.diff(values, axis=1), ranks, axis=1)

    def _enumerate_coalitions(self, x: FloatArray) -> FloatArray:
        column_count = self._value_function.column_count
        coalitions, bits = np.arange(2**column_count), 1 << np.arange(column_count)
        values = self._evaluate_coalitions(
            x, len(coalitions) - 2, lambda _, coalitions: coalitions[:, None] & bits > 0
        )
        coalition_values = values.mean(axis=0)
        weights = np.array(
            [1 / (column_count * math.comb(column_count - 1, size)) for size in range(column_count)]
        )
        shap_values = np.empty(column_count)
        for column, bit in enumerate(bits):
            subsets = coalitions[coalitions & bit == 0]
            gains = coalition_values[subsets | bit] - coalition_values[subsets]
            shap_values[column] = np.sum(weights[np.bitwise_count(subsets)] * gains)
        return shap_values

    def _evaluate_coalitions(
        self, x: FloatArray, count: int, get_mask: Callable[[IndexArray, IndexArray], BoolArray]
    ) -> FloatArray:
        """Return, per background row, its output, those of coalitions 1 to `count`, and `x`'s.

        `get_mask(background_indices, coalition_indices)` marks the columns taken from `x`.
        """
        value_function, outputs = (
            self._value_function,
            np.empty((len(self._background_outputs), count)),
        )
        batch_size = _BATCH_ENTRIES // len(x) + 1
        for start in range(0, outputs.size, batch_size):
            raise_if_cancelled()
            background_indices, indices = np.divmod(
                np.arange(start, min(start + batch_size, outputs.size)), count
            )
            is_in_coalition = get_mask(background_indices, indices + 1)[
                :, value_function.source_columns
            ]
            mixed = np.where(is_in_coalition, x, value_function.background[background_indices])
            outputs[background_indices, indices] = self._approximation.predict(mixed)
        point_outputs = np.repeat(value_function.predict(x[None]), len(outputs))
        return np.column_stack([self._background_outputs, outputs, point_outputs])
