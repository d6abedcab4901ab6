"""Minimize the leave-one-out loss of batches by Adam, under a Gaussian prior on each parameter.

The prior's weight falls with the number of rows, so a small table gets a nearly isotropic kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svmflow.kernel_learning.batches import BatchSampler
from svmflow.kernel_learning.leave_one_out import (
    CrossEntropyGradient,
    LeaveOneOut,
    compute_regression_gradient,
)
from svmflow.kernel_learning.warps import BASIS_COUNT, SECTION_COUNT, SEGMENT_COUNT, Warps
from svmflow.kernels.definitions import LearnedWeights
from svmflow.kernels.learned_gradients import BatchMatrix
from svmflow.kernels.linalg import round_up_size
from svmflow.parallel.threads import hold_interpreter, raise_if_cancelled
from svmflow.utils.math import exp, log
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray

_STEP_COUNT = 64
_LEARNING_RATE = 0.25
_MOMENTUM, _SQUARE_MOMENTUM = 0.8, 0.95
_MIN_RIDGE_FRACTION = 1e-3  # Of the matrix's diagonal, so that float32 can invert it.


class Parameters(NamedTuple):
    """Logarithms, except `intercepts`. A weight is its term's times its column's times its own."""

    term_weights: Any
    column_weights: Any
    weights: Any
    amplitudes: Any  # Of the Laplace and RBF terms.
    gram_amplitudes: Any  # Of the terms that are given as Gram matrices.
    ridge: Any
    mixtures: Any
    section_factors: Any
    segment_factors: Any
    slope: Any  # This and the next map a classifier's predictions to logits.
    intercepts: Any


_PRIOR_VARIANCES = Parameters(0.4, 0.5, 0.25, 0.4, 0.4, 0.4, 0.05, 0.1, 0.3, math.inf, math.inf)
_RELATIVE_RATES = Parameters(1, 1, 1, 1, 1, 1, 1, 0.5, 0.5, 1, 0.5)
_INITIAL_TERM_WEIGHTS = 0.0, -0.7, -1.2, -2.0  # Summed over the columns.


@dataclass(frozen=True)
class LearnedKernel:
    """Scaled so that the learned ridge corresponds to the squared loss with C = 1."""

    weights: LearnedWeights
    curves: list[tuple[FloatArray, FloatArray]]  # The knots and values of each number's warp.
    gram_amplitudes: list[float]
    scale: float  # The amplitude of a term whose variance is that of the standardized target.


@hold_interpreter()
def learn_kernel(
    X: FloatArray,
    is_category: BoolArray,
    y: TargetArray,
    class_count: int,
    groups: IndexArray,
    gram_matrices: Sequence[NDArray[Any]] = (),
) -> LearnedKernel:
    """Learn the kernel of the encoded rows `X`, and an amplitude for each of `gram_matrices`.

    For regression, `class_count` is 0 and `y` is standardized.
    """
    objective = _Objective(X, is_category, y, class_count, groups, gram_matrices)
    prior_means = objective.get_initial_parameters()
    prior_weights = 1 / objective.flatten(_PRIOR_VARIANCES) / objective.sampler.effective_row_count
    rates = _LEARNING_RATE * objective.flatten(_RELATIVE_RATES)
    parameters = prior_means.copy()
    mean, mean_square = np.zeros((2, len(parameters)))
    mean_weight = square_weight = 0.0
    for step in range(_STEP_COUNT):
        raise_if_cancelled()
        # A batch with a constant target, or a single row, has no gradient.
        with np.errstate(all="ignore"):
            gradient = np.nan_to_num(objective.compute_gradient(parameters), posinf=0, neginf=0)
        gradient += prior_weights * (parameters - prior_means)
        mean += (1 - _MOMENTUM) * (gradient - mean)
        mean_weight += (1 - _MOMENTUM) * (1 - mean_weight)
        mean_square += (1 - _SQUARE_MOMENTUM) * (gradient * gradient - mean_square)
        square_weight += (1 - _SQUARE_MOMENTUM) * (1 - square_weight)
        progress = step / _STEP_COUNT
        decay = 1 - progress * progress * (3 - 2 * progress)
        direction = mean / mean_weight / (np.sqrt(mean_square / square_weight) + 1e-8)
        parameters -= decay * rates * direction
    return objective.build_kernel(parameters)


class _Objective:
    def __init__(
        self,
        X: FloatArray,
        is_category: BoolArray,
        y: TargetArray,
        class_count: int,
        groups: IndexArray,
        gram_matrices: Sequence[NDArray[Any]],
    ) -> None:
        self._X, self._is_category, self._y, self._class_count = X, is_category, y, class_count
        self._numbers, self._gram_matrices = np.flatnonzero(~is_category), gram_matrices
        self._warps, self._groups = Warps(X[:, self._numbers]), groups
        self.sampler = BatchSampler(groups, y if class_count else None)
        self._size = round_up_size(self.sampler.batch_size)
        self._matrix = BatchMatrix(self._size, is_category)
        self._leave_one_out = LeaveOneOut(self._size)
        column_count, number_count = X.shape[1], len(self._numbers)
        self._shapes = Parameters(
            term_weights=(4, 1),
            column_weights=(column_count,),
            weights=(4, column_count),
            amplitudes=(2,),
            gram_amplitudes=(len(gram_matrices),),
            ridge=(),
            mixtures=(BASIS_COUNT, number_count),
            section_factors=(number_count * SECTION_COUNT,),
            segment_factors=(number_count, SEGMENT_COUNT),
            slope=(),
            intercepts=(class_count,),
        )
        self._stops = np.cumsum(list(map(math.prod, self._shapes))).tolist()
        self._min_ridge = 0.0

    def flatten(self, parameters: Parameters) -> FloatArray:
        vector = np.empty(self._stops[-1])
        for view, values in zip(self._unflatten(vector), parameters, strict=True):
            view[...] = values
        return vector

    def get_initial_parameters(self) -> FloatArray:
        term_weights = np.array(_INITIAL_TERM_WEIGHTS)[:, None] - log(self._X.shape[1])
        # With two classes, the logit is the difference of two opposite predictions.
        slope = 0.3 if self._class_count == 2 else 1.0
        return self.flatten(Parameters(term_weights, 0, 0, -0.7, 0, -1.2, 0, 0, 0, slope, 0))

    def compute_gradient(self, vector: FloatArray) -> FloatArray:
        """Return the gradient of a new batch's loss."""
        values, weights = self._apply_parameters(vector)
        rows = self.sampler.sample(
            lambda anchors: self._matrix.compute_similarities(
                self._transform(np.arange(len(self._X))), anchors, weights, values.amplitudes
            )
        )
        padded_rows, entries = np.resize(rows, self._size), self._matrix.entries
        self._matrix.compute_entries(self._transform(padded_rows), weights, values.amplitudes)
        gram_terms = [
            matrix.take(padded_rows, 0).take(padded_rows, 1) * np.float32(amplitude)
            for matrix, amplitude in zip(self._gram_matrices, values.gram_amplitudes, strict=True)
        ]
        for term in gram_terms:
            entries += term
        self._min_ridge = _MIN_RIDGE_FRACTION * float(entries.diagonal().mean())
        ridge, y = float(values.ridge) + self._min_ridge, self._y[rows]
        groups = self._groups[rows] if self.sampler.repeats_groups else None
        if self._class_count:
            targets = np.where(y == np.arange(self._class_count)[:, None], 1.0, -1.0)
            residuals = self._leave_one_out.compute_residuals(entries, ridge, targets, groups)
            predictions = targets - residuals
            intercepts = self._unflatten(vector).intercepts
            loss = CrossEntropyGradient.compute(predictions, y, float(values.slope), intercepts)
            self.sampler.record_errors(rows, np.abs(loss.by_residuals).sum(axis=0))
        else:
            residuals = self._leave_one_out.compute_residuals(entries, ridge, y[None], groups)
            loss = CrossEntropyGradient(compute_regression_gradient(residuals), 0, np.empty(0))
        by_entries = self._leave_one_out.compute_gradient(loss.by_residuals)
        by_X, by_weights, by_amplitudes = self._matrix.compute_gradients(by_entries)
        return self.flatten(
            Parameters(
                by_weights.sum(axis=1, keepdims=True),
                by_weights.sum(axis=0),
                by_weights,
                by_amplitudes,
                [(term * by_entries).sum() for term in gram_terms],
                by_entries.diagonal().sum() * values.ridge,
                *self._warps.compute_gradients(padded_rows, by_X[:, self._numbers]),
                loss.by_log_slope,
                loss.by_intercepts,
            )
        )

    def build_kernel(self, vector: FloatArray) -> LearnedKernel:
        values, weights = self._apply_parameters(vector)
        scale = 0.5 / (float(values.ridge) + self._min_ridge)  # The solver's ridge is 0.5 / C.
        # Even with its neighbors, a batch is sparser than a large table, which resolves more.
        density = max(self.sampler.group_count / (2 * self.sampler.batch_size), 1)
        narrowing = math.sqrt(math.sqrt(math.sqrt(density)))
        weights *= [[narrowing], [narrowing * narrowing], [scale], [scale]]
        laplace, rbf, additive, linear = weights.tolist()
        amplitudes = (scale * values.amplitudes).tolist()
        return LearnedKernel(
            LearnedWeights(self._is_category.tolist(), laplace, rbf, additive, linear, *amplitudes),
            self._warps.list_curves(),
            (scale * values.gram_amplitudes).tolist(),
            scale,
        )

    def _unflatten(self, vector: FloatArray) -> Parameters:
        spans = zip([0, *self._stops], self._stops, self._shapes, strict=False)
        return Parameters(*(vector[start:stop].reshape(shape) for start, stop, shape in spans))

    def _apply_parameters(self, vector: FloatArray) -> tuple[Parameters, FloatArray]:
        """Update the warps. Return the exponential of `vector`, and each term's weights."""
        values = self._unflatten(exp(vector))
        self._warps.set_parameters(values.mixtures, values.section_factors, values.segment_factors)
        weights = values.term_weights * values.column_weights * values.weights
        weights[3, self._is_category] = 0
        return values, weights

    def _transform(self, rows: IndexArray) -> FloatArray:
        X = self._X[rows]
        X[:, self._numbers] = self._warps.transform(rows)
        return X
