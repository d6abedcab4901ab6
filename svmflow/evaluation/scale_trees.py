"""Fit the `ScaleTrees` of prediction intervals, by gradient boosting.

Only comparisons, ordered sums and `utils.math` are used, so the trees have the same bytes on any
processor.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.data.robust import take_quantiles
from svmflow.kernels.compiling import compile_loop, make_readonly_type, make_writable_type
from svmflow.model.intervals import TREE_DEPTH, ScaleTrees
from svmflow.utils.math import exp, log
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_BIN_COUNT = 16
_MAX_INPUTS = 32
_MAX_TREES = 60
_EARLY_STOPPING_ROUNDS = 10
_LEARNING_RATE = 1.0
_PRIOR_ROWS = 20  # L2 regularization of each leaf, in rows.
# The loss is a pinball loss on log(score), smoothed by a logistic function of this steepness.
_STEEPNESS = 4
_TAIL_FRACTION = 0.12
_SUBGROUP_BIN_COUNT = 5
_MIN_SUBGROUP_ROWS = 20
_MAX_SUBGROUPS = 20
_SUBGROUP_TOLERANCE = 0.02  # How far a subgroup's coverage may fall short, and not be widened.

_NO_TREES = ScaleTrees(
    np.empty((0, TREE_DEPTH), np.int64), np.empty((0, TREE_DEPTH)), np.empty((0, 2**TREE_DEPTH))
)


def fit_scale_trees(
    inputs: FloatArray, scores: FloatArray, fold_indices: IndexArray
) -> tuple[ScaleTrees, FloatArray]:
    """Fit an upper quantile of the non-negative `scores`, up to a constant factor.

    Return the trees, and each row's scale from trees that did not see its fold. Those out-of-fold
    scales choose the number of trees.
    """
    scores = scores.clip(1e-6, 1e6) / _fit_constant_scale(scores.clip(1e-6, 1e6))
    binned = _BinnedInputs.from_inputs(inputs, _BIN_COUNT)
    boosters = [_Booster(binned, scores, fold_indices != fold) for fold in np.unique(fold_indices)]
    tree_count, best_scales = 0, np.ones(len(scores))
    for round_count in range(1, _MAX_TREES + 1):
        scales = np.empty(len(scores))
        for booster in boosters:
            booster.add_tree()
            np.copyto(scales, booster.scales, where=~booster.is_training)
        if _compute_loss(scores, scales) < _compute_loss(scores, best_scales):
            tree_count, best_scales = round_count, scales
        if round_count - tree_count >= _EARLY_STOPPING_ROUNDS:
            break
    booster = _Booster(binned, scores, np.ones(len(scores), bool))
    input_indices = np.empty((tree_count, TREE_DEPTH), np.int64)
    thresholds, leaf_factors = np.empty(input_indices.shape), np.empty((tree_count, 2**TREE_DEPTH))
    for tree in range(tree_count):
        columns, bins, leaf_factors[tree] = booster.add_tree()
        input_indices[tree] = booster.binned.indices[columns]
        thresholds[tree] = booster.binned.edges[columns, bins]
    return ScaleTrees(input_indices, thresholds, leaf_factors), best_scales


def widen_subgroups(
    trees: ScaleTrees,
    inputs: FloatArray,
    ratios: FloatArray,
    fold_indices: IndexArray,
    coverage: float,
) -> tuple[ScaleTrees, float]:
    """Add a tree for each quintile or value of an input in which too few rows are covered.

    `ratios` are scores over out-of-fold scales, and a row is covered up to their `coverage`
    quantile. Return the trees, and that quantile after the widening: the conformal factor.
    """
    binned, widened = _BinnedInputs.from_inputs(inputs, _SUBGROUP_BIN_COUNT), ratios.copy()
    # Among many subgroups some fall short by chance, so the factor must also hold out of fold.
    for fold in np.unique(fold_indices):
        in_fold = fold_indices == fold
        others = replace(binned, bins=binned.bins[:, ~in_fold])
        fold_trees, _ = _add_subgroup_trees(_NO_TREES, others, ratios[~in_fold], coverage)
        widened[in_fold] /= fold_trees.predict(inputs[in_fold])
    trees, factor = _add_subgroup_trees(trees, binned, ratios, coverage)
    return trees, max(factor, _compute_conformal_quantile(widened, coverage))


def _add_subgroup_trees(
    trees: ScaleTrees, binned: _BinnedInputs, ratios: FloatArray, coverage: float
) -> tuple[ScaleTrees, float]:
    ratios = ratios.copy()
    cells = binned.bins + _BIN_COUNT * binned.indices[:, None]
    counts = np.bincount(cells.ravel(), minlength=binned.edges.size)
    is_eligible = (counts >= _MIN_SUBGROUP_ROWS) & (counts <= len(ratios) / 2)
    for _ in range(_MAX_SUBGROUPS):
        limit = _compute_conformal_quantile(ratios, coverage)
        misses = np.bincount(cells[:, ratios > limit].ravel(), minlength=len(counts))
        deficits = misses - (1 - coverage + _SUBGROUP_TOLERANCE) * counts
        z_scores = np.where(is_eligible, deficits / np.sqrt(counts + 1), 0)
        if z_scores.max() <= 0:
            break
        column, bin_index = divmod(int(z_scores.argmax()), _BIN_COUNT)
        is_member = binned.bins[column] == bin_index
        factor = np.quantile(ratios[is_member], coverage, method="higher") / limit
        ratios[is_member] /= factor
        # The outer bins are unbounded, for inputs beyond those seen here.
        edges, largest = binned.edges[column], np.finfo(float).max
        edges = np.append(-largest, np.where(edges < edges[-1], edges, largest))
        trees = ScaleTrees(
            np.vstack([trees.input_indices, [column, column]]),
            np.vstack([trees.thresholds, edges[bin_index : bin_index + 2]]),
            np.vstack([trees.leaf_factors, [1, factor, 1, 1]]),
        )
    return trees, _compute_conformal_quantile(ratios, coverage)


def _compute_conformal_quantile(ratios: FloatArray, coverage: float) -> float:
    """Return the value that a new, exchangeable ratio is at most with probability `coverage`."""
    ordered = np.sort(ratios)
    rank = min(math.ceil(coverage * (len(ordered) + 1)), len(ordered))
    # Clipping predicts zeros exactly. However many those are, the other rows keep an interval.
    positive = ordered[ordered > 0]
    return float(max(ordered[rank - 1], np.median(positive))) if len(positive) else 0.0


@dataclass(frozen=True)
class _BinnedInputs:
    indices: IndexArray  # Of the inputs.
    edges: FloatArray  # For each input, `_BIN_COUNT` upper edges. The last is its maximum.
    bins: IndexArray  # For each input, each row's bin.

    @classmethod
    def from_inputs(cls, inputs: FloatArray, bin_count: int) -> _BinnedInputs:
        """Give each value its own bin or, above `_BIN_COUNT` values, use `bin_count` quantiles."""
        edges = np.empty((inputs.shape[1], _BIN_COUNT))
        for index, values in enumerate(inputs.T):
            if len(upper_edges := np.unique(values)) > _BIN_COUNT:
                upper_edges = take_quantiles(np.sort(values), bin_count)[1:]
            edges[index] = upper_edges.take(np.arange(_BIN_COUNT), mode="clip")
        bins = np.array(list(map(np.searchsorted, edges, inputs.T, strict=True)))
        return cls(np.arange(len(edges)), edges, bins)

    def pack_rows(self, is_selected: BoolArray) -> NDArray[np.uint8]:
        """Return the bins of the selected rows, with shape (n_rows, n_inputs)."""
        return self.bins.T[is_selected].astype(np.uint8, "C")

    def select_best(self, gradients: FloatArray, is_training: BoolArray) -> _BinnedInputs:
        """Retain the `_MAX_INPUTS` inputs with the best first split of the training rows."""
        leaves = np.zeros(np.count_nonzero(is_training), np.int64)
        gains = _compute_gains(self.pack_rows(is_training), gradients[is_training], leaves)
        best = np.argsort(-gains.max(axis=1), kind="stable")[:_MAX_INPUTS]
        return _BinnedInputs(self.indices[best], self.edges[best], self.bins[best])


class _Booster:
    def __init__(self, binned: _BinnedInputs, scores: FloatArray, is_training: BoolArray) -> None:
        self.is_training, self.scales = is_training, np.ones(len(scores))
        self.binned = binned.select_best(_compute_gradients(scores), is_training)
        self._training_bins = self.binned.pack_rows(is_training)
        self._scores = scores

    def add_tree(self) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Update `scales`. Return each level's column and bin, and the leaf factors."""
        gradients = _compute_gradients((self._scores / self.scales)[self.is_training])
        leaves = np.zeros(len(self.scales), np.int64)
        columns, bins = np.empty((2, TREE_DEPTH), np.int64)
        for level in range(TREE_DEPTH):
            gains = _compute_gains(self._training_bins, gradients, leaves[self.is_training])
            columns[level], bins[level] = divmod(gains.argmax(), _BIN_COUNT)
            leaves += (self.binned.bins[columns[level]] > bins[level]) << level
        sums, counts = (
            np.bincount(leaves[self.is_training], weights, 2**TREE_DEPTH)
            for weights in (gradients, None)
        )
        leaf_factors = exp(_LEARNING_RATE * sums / (counts + _PRIOR_ROWS))
        self.scales *= leaf_factors[leaves]
        return columns, bins, leaf_factors


@compile_loop(
    (
        make_readonly_type(types.uint8, 2),
        make_readonly_type(types.float64),
        make_readonly_type(types.int64),
        make_writable_type(types.float64, 4),
    )
)
def _fill_histograms(
    bins: NDArray[np.uint8], gradients: FloatArray, leaves: IndexArray, histograms: FloatArray
) -> None:
    """Add each row's gradient, and 1, to histograms[leaf, column, bin]."""
    for row in range(len(bins)):
        by_column, gradient = histograms[leaves[row]], gradients[row]
        for column in range(types.uint64(bins.shape[1])):
            by_column[column, bins[row, column], 0] += gradient
            by_column[column, bins[row, column], 1] += 1


def _compute_gains(
    bins: NDArray[np.uint8], gradients: FloatArray, leaves: IndexArray
) -> FloatArray:
    """Return the gain of splitting every leaf at each bin of each column."""
    histograms = np.zeros((int(leaves.max(initial=0)) + 1, bins.shape[1], _BIN_COUNT, 2))
    _fill_histograms(bins, gradients, leaves, histograms)
    sums, counts = histograms.cumsum(axis=2).transpose(3, 0, 1, 2)
    sides = (sums, counts), (sums[..., -1:] - sums, counts[..., -1:] - counts)
    left, right = (total * total / (count + _PRIOR_ROWS) for total, count in sides)
    return (left + right).sum(axis=0)


def _fit_constant_scale(scores: FloatArray) -> float:
    low, high = scores.min(), scores.max()
    for _ in range(20):  # Bisection on log(scale).
        middle = np.sqrt(low * high)
        is_too_small = _compute_gradients(scores / middle).sum() > 0
        low, high = (middle, high) if is_too_small else (low, middle)
    return float(high)


def _compute_odds(ratios: FloatArray) -> FloatArray:
    return np.prod([ratios] * _STEEPNESS, axis=0)  # The last bits of `**` depend on the processor.


def _compute_gradients(ratios: FloatArray) -> FloatArray:
    """Return the negative gradient of the loss with respect to log(scale), from score / scale."""
    return 1 - 1 / (1 + _compute_odds(ratios)) - _TAIL_FRACTION


def _compute_loss(scores: FloatArray, scales: FloatArray) -> float:
    excess = log(1 + _compute_odds(scores / scales)) / _STEEPNESS
    return float((excess + _TAIL_FRACTION * log(scales)).sum())
