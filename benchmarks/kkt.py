"""A float64 KKT check for every solver, independent of svmflow's solver and kernels."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils import gen_batches
from threadpoolctl import threadpool_limits

from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray

_BLOCK_SIZE = 1024  # A square block of this size fits in the CPU cache.
_AT_BOUND = 1 - 1e-7  # A float32 solver's bound is C rounded to float32.

# (X, coefficients) -> K @ coefficients, up to an additive constant.
KernelProduct = Callable[[FeatureMatrix, FloatArray], FloatArray]


def compute_kkt_gap(
    model: Any,
    X: FeatureMatrix,
    targets: Any,
    gamma: float,
    weights: FloatArray | None = None,
    sums: KernelProduct | None = None,
) -> float:
    """Return the maximum KKT gap over the subproblems, from the scikit-learn attributes."""
    weights = np.ones(X.shape[0]) if weights is None else weights
    sums = sums or partial(compute_kernel_sums, model, gamma)
    return max(
        _compute_subproblem_gap(
            model,
            subproblem_targets,
            weights[row_indices],
            coefficients,
            sums(X[row_indices], coefficients),
        )
        for row_indices, subproblem_targets, coefficients in iterate_subproblems(
            model, targets, weights
        )
    )


def iterate_subproblems(
    model: Any, targets: Any, weights: FloatArray
) -> Iterator[tuple[IndexArray, FloatArray, FloatArray]]:
    """Yield each subproblem's row indices, targets (-1 or +1 for classes) and coefficients."""
    support, dual = np.asarray(model.support_), model.dual_coef_
    dual = np.asarray(dual.toarray() if issparse(dual) else dual, np.float64)
    if not hasattr(model, "classes_"):
        row_indices = np.flatnonzero(weights > 0)
        yield (
            row_indices,
            targets[row_indices],
            np.bincount(support, dual[0], len(weights))[row_indices].astype(float),
        )
        return
    for first, second in combinations(range(targets.max() + 1), 2):
        alphas = np.zeros(len(targets))
        for label, dual_row in (first, second - 1), (second, first):
            is_class_member = targets[support] == label
            alphas[support[is_class_member]] = np.abs(dual[dual_row, is_class_member])
        row_indices = np.flatnonzero(((targets == first) | (targets == second)) & (weights > 0))
        signs = np.where(targets[row_indices] == second, 1.0, -1.0)
        yield row_indices, signs, alphas[row_indices] * signs


def compute_nu_scale(model: Any, coefficients: FloatArray, weights: FloatArray) -> float:
    """Return the factor by which NuSVC rescaled its dual coefficients."""
    return float(np.abs(coefficients).sum() / (model.nu * weights.sum()))


def _compute_subproblem_gap(
    model: Any, targets: FloatArray, weights: FloatArray, c: FloatArray, sums: FloatArray
) -> float:
    estimator_name = type(model).__name__
    scale = (
        compute_nu_scale(model, c, weights)
        if estimator_name == "NuSVC"
        else getattr(model, "C", 1) or 1
    )
    if getattr(model, "loss", "hinge") == "squared_hinge":
        sums, scale = sums + c / (2 * scale * weights), np.inf
    is_below_upper, is_above_lower = (
        c < scale * weights * _AT_BOUND,
        c > -scale * weights * _AT_BOUND,
    )
    # The masks (I_up, I_low) of each coefficient's positive part and of its negative part.
    positive, negative = (is_below_upper, c > 0), (c < 0, is_above_lower)
    if estimator_name in ("SVC", "NuSVC"):
        positive = positive[0] & (targets > 0), positive[1]
        negative = negative[0], negative[1] & (targets < 0)
    if estimator_name == "OneClassSVM":
        return _compute_max_violation((-sums, *positive))
    if estimator_name in ("NuSVC", "NuSVR"):
        negative_gradient = -sums if estimator_name == "NuSVC" else targets - sums
        return max(
            _compute_max_violation((negative_gradient, *positive)),
            _compute_max_violation((negative_gradient, *negative)),
        )
    epsilon = model.epsilon if estimator_name == "SVR" else 0
    return _compute_max_violation(
        (targets - sums - epsilon, *positive), (targets - sums + epsilon, *negative)
    )


def _compute_max_violation(*variable_sets: tuple[FloatArray, BoolArray, BoolArray]) -> float:
    max_up = max(
        negative_gradient[is_up].max(initial=-np.inf)
        for negative_gradient, is_up, _ in variable_sets
    )
    min_low = min(
        negative_gradient[is_low].min(initial=np.inf)
        for negative_gradient, _, is_low in variable_sets
    )
    return float(max_up - min_low)


def compute_kernel_sums(
    model: Any, gamma: float, X: FeatureMatrix, coefficients: FloatArray
) -> FloatArray:
    support = np.flatnonzero(coefficients)
    if not len(support):
        return np.zeros(len(coefficients))
    return compute_expansion(model, gamma, X, X[support], coefficients[support])


def compute_expansion(
    model: Any, gamma: float, X: FeatureMatrix, vectors: FeatureMatrix, weights: FloatArray
) -> FloatArray:
    """Return K(X, vectors) @ weights."""
    name = "laplacian" if model.kernel == "laplace" else model.kernel
    kernel_params = {
        "gamma": gamma,
        "degree": model.degree,
        "coef0": model.coef0,
        "filter_params": True,
    }

    def compute_block_sums(row_indices: slice) -> FloatArray:
        blocks = (
            pairwise_kernels(X[row_indices], vectors[block], name, **kernel_params) @ weights[block]
            for block in gen_batches(len(weights), _BLOCK_SIZE)
        )
        return np.sum(list(blocks), axis=0)

    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.concatenate(
            list(pool.map(compute_block_sums, gen_batches(X.shape[0], _BLOCK_SIZE)))
        )
