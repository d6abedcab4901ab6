"""Learn each column's weight in the distance between rows (supervised metric learning).

Fit an SVM, scale each column by the square root of the root mean square gradient along it, and
refit. This is the diagonal form of Radhakrishnan, Beaglehole, Pandit and Belkin (Science, 2024),
with half steps. The Laplace kernel can model a step, so with it each segment of a column is also
scaled by its own gradient.
"""

from dataclasses import replace

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import TransformedData
from svmflow.kernels.definitions import Kernel, sigma_to_gamma
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.encoding import compress_if_sparse
from svmflow.preprocessing.linear import (
    add_linear_term,
    extract_dense_model,
    get_dense_block,
    get_linear_block,
    join_blocks,
)
from svmflow.preprocessing.scaling import (
    PiecewiseLinearTransform,
    Scaler,
    compute_median_distance,
    get_evenly_spaced_indices,
    select_knots,
)
from svmflow.solver.problem import StoppingCriteria
from svmflow.svm.formulations import CSvc, EpsilonSvr, TrainingSpec
from svmflow.svm.gradients import compute_squared_gradients
from svmflow.svm.predictors import TargetScale
from svmflow.svm.training import train_svm
from svmflow.utils.types import BoolArray, FloatArray

_ITERATION_COUNT = 3
_MAX_FIT_ROWS = 8000
_GRADIENT_ROW_BOUNDS = 150, 600  # Wider tables use fewer rows.
_GRADIENT_ENTRIES = 200_000
# Pseudo-count that shrinks a segment's mean squared gradient toward its column's.
_PRIOR_ROWS = 10
_LOOSE_STOPPING = StoppingCriteria(tol=0.05)


def fit_weighted_scaler(
    scaler: Scaler, data: TransformedData, is_one_hot: BoolArray, config: Config
) -> Scaler:
    """Return `scaler` with column weights. The median distance, and so sigma's scale, is kept."""
    row_indices = get_evenly_spaced_indices(len(data.y), _MAX_FIT_ROWS)
    dense, linear_width = get_dense_block(data.X, data.linear_width), data.linear_width
    encoded, y = dense[row_indices], data.y[row_indices]
    # The fits include the linear term, so that the weights serve what it leaves unexplained.
    linear_block = get_linear_block(data.X[row_indices], linear_width)
    y = TargetScale.from_targets(y, config.target_transform).transform(y)
    by_segment = Kernel(config.kernel).uses_l1
    if by_segment and scaler.piecewise_transform is None:
        scaler = _add_linear_transforms(scaler, dense, is_one_hot)
    X = compress_if_sparse(scaler.transform(encoded))
    median_distance = compute_median_distance(X, is_l1=True)
    kernel = Kernel("laplace", sigma_to_gamma("laplace", median_distance))
    spec = TrainingSpec(
        CSvc(1, "squared_hinge") if data.class_count else EpsilonSvr(1, 0.1, "squared_hinge"),
        add_linear_term(kernel, data.X.shape[1], linear_width),
        data.class_count or None,
        config.class_weight if data.class_count else None,
        _LOOSE_STOPPING,
    )
    min_rows, max_rows = _GRADIENT_ROW_BOUNDS
    sample_count = min(max(_GRADIENT_ENTRIES // encoded.shape[1], min_rows), max_rows)
    sample_points = encoded[get_evenly_spaced_indices(len(encoded), sample_count)]
    is_below_max, is_above_min = (
        (sample_points < encoded.max(axis=0)).T,
        (sample_points > encoded.min(axis=0)).T,
    )
    initial_solution = None
    for _ in range(_ITERATION_COUNT):
        model = train_svm(
            spec, join_blocks(X, linear_block), y, np.ones(len(y)), Workers(), initial_solution
        )
        initial_solution = model.solution
        right_squares, left_squares = compute_squared_gradients(
            extract_dense_model(model, linear_width), scaler.transform(sample_points)
        )
        # Exclude one-sided gradients that point outside the column's range.
        totals = (right_squares * is_below_max + left_squares * is_above_min).sum(axis=1)
        mean_squares = totals / np.maximum(is_below_max.sum(axis=1) + is_above_min.sum(axis=1), 1)
        if not (mean_squares * scaler.factors).any():
            break
        if by_segment:
            scaler = replace(
                scaler,
                piecewise_transform=_reweight_segments(
                    scaler, sample_points, right_squares, left_squares, mean_squares
                ),
            )
        scaler = replace(scaler, factors=scaler.factors * _compute_fourth_root(mean_squares))
        X = compress_if_sparse(scaler.transform(encoded))
        correction = median_distance / compute_median_distance(X, is_l1=True)
        scaler = replace(scaler, factors=scaler.factors * correction)
        X *= correction
    return scaler


def _add_linear_transforms(scaler: Scaler, encoded: FloatArray, is_one_hot: BoolArray) -> Scaler:
    columns = np.flatnonzero(~is_one_hot & (scaler.factors > 0)).tolist()
    knots = {column: select_knots(np.sort(encoded[:, column])) for column in columns}
    transforms = {
        column: (values, values - scaler.means[column]) for column, values in knots.items()
    }
    return replace(
        scaler,
        means=np.zeros_like(scaler.means),
        piecewise_transform=PiecewiseLinearTransform.from_columns(transforms),
    )


def _reweight_segments(
    scaler: Scaler,
    sample_points: FloatArray,
    right_squares: FloatArray,
    left_squares: FloatArray,
    mean_squares: FloatArray,
) -> PiecewiseLinearTransform:
    """Return the piecewise linear transform with each segment's slope scaled by its weight."""
    transforms = {}
    for column, knots, knot_values in scaler.piecewise_transform or ():
        # Bins 0 and len(knots) hold the gradients that point outside the range.
        bins = np.concatenate(
            [np.searchsorted(knots, sample_points[:, column], side) for side in ("right", "left")]
        )
        relative = np.concatenate([right_squares[column], left_squares[column]]) / (
            mean_squares[column] or 1
        )
        totals, counts = (
            np.bincount(bins, bin_weights, len(knots) + 1)[1:-1] for bin_weights in (relative, None)
        )
        weights = _compute_fourth_root((totals + _PRIOR_ROWS) / (counts + _PRIOR_ROWS))
        new_values = np.concatenate([[0], np.cumsum(np.diff(knot_values) * weights)])
        transforms[column] = knots, new_values - new_values[np.abs(knot_values).argmin()]
    return PiecewiseLinearTransform.from_columns(transforms)


def _compute_fourth_root(values: FloatArray) -> FloatArray:
    return np.sqrt(np.sqrt(values))
