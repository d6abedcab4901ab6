"""Fit cross-conformal prediction intervals on out-of-fold residuals."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.data.dataset import Dataset, Features
from svmflow.evaluation.effects import repeat_with_values
from svmflow.model.intervals import WidthModel, build_tree_inputs, count_tree_inputs
from svmflow.model.table_model import TableModel, transform_without_projection
from svmflow.model_selection.out_of_fold import OutOfFoldResults, concatenate_predictions
from svmflow.monitoring.summary import TrainingRanges, select_background_rows
from svmflow.preprocessing.scaling import get_evenly_spaced_indices
from svmflow.svm.predictors import ResidualQuantiles
from svmflow.utils.types import FloatArray
lazy from svmflow.evaluation.scale_trees import fit_scale_trees, widen_subgroups  # Imports numba.

_COVERAGE = 0.9
_MAX_ROWS, _MAX_CELLS = 8000, 2**23  # Of the tree inputs.
_MAX_TREE_FOLDS = 5
_MIN_OFFSET_RATIO = 0.1  # Of the shorter side of an interval to the longer.
_MIN_CALIBRATION_ROWS = 30  # Out-of-fold rows that must have an excess, to calibrate it.
_SLOPE_ROWS, _MAX_SLOPE_CELLS, _SLOPE_VALUE_COUNT = 16, 2**10, 5
_SLOPE_SAFETY_FACTOR = 2  # The slope may go on rising outside the training range.
_MIN_SLOPE = 0.1  # In standard deviations of the target, over a column's range.


def add_prediction_intervals(
    model: TableModel, train: Dataset, out_of_fold: OutOfFoldResults
) -> TableModel:
    """Return the regression `model` with `residual_quantiles` and `width_model` fitted.

    With `target_transform: log` they describe the logarithm, so the bounds are multiplicative.
    """
    apply_log = model.preprocessor.target_scale.apply_log
    by_fold = [
        replace(
            predictions, y_true=apply_log(predictions.y_true), y_pred=apply_log(predictions.y_pred)
        )
        for predictions in out_of_fold.by_fold
    ]
    out_of_fold = replace(out_of_fold, by_fold=by_fold)
    quantiles = _fit_residual_quantiles(concatenate_predictions(out_of_fold.by_fold).residuals)
    slopes = _estimate_slopes(model, train.features.take(select_background_rows(train.features)))
    inputs, excess, scores, fold_indices = _collect_calibration_rows(
        model, train, out_of_fold, quantiles, slopes
    )
    trees, scales = fit_scale_trees(inputs, scores, fold_indices)
    trees, conformal_factor = widen_subgroups(
        trees, inputs, scores / scales, fold_indices, _COVERAGE
    )
    # In a time series every out-of-fold row is past its training rows, and the residuals show it.
    excess_limits = np.zeros(len(model.columns) + 1)
    if len(excess) >= _MIN_CALIBRATION_ROWS:
        excess_limits[:-1] = np.sort(excess[:, :-1], axis=0)[-_MIN_CALIBRATION_ROWS]
    excess_limits[-1] = excess[:, -1].max()
    width_model = WidthModel(trees, conformal_factor, excess_limits, slopes)
    return replace(model, residual_quantiles=quantiles, width_model=width_model)


def _fit_residual_quantiles(residuals: FloatArray) -> ResidualQuantiles:
    """Return one pair of offsets, which sets the skew of every interval."""
    nonzero = residuals[residuals != 0] if residuals.any() else residuals
    low, high = np.quantile(nonzero, [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2])
    # A positive offset on each side keeps the prediction inside, and can be scaled.
    below, above = np.maximum([[-low], [high]], _MIN_OFFSET_RATIO * max(-low, high))
    return ResidualQuantiles(np.zeros(1), below, above)


def _collect_calibration_rows(
    model: TableModel,
    train: Dataset,
    out_of_fold: OutOfFoldResults,
    quantiles: ResidualQuantiles,
    slopes: FloatArray,
) -> list[NDArray[Any]]:
    """Return tree inputs, excesses and distances, conformity scores, and fold indices.

    A conformity score is the absolute residual over the offset on its side.
    Each out-of-fold row is compared only with the rows that its fold trained on.
    """
    preprocessor, background = model.preprocessor, select_background_rows(train.features)
    row_count = min(_MAX_ROWS, _MAX_CELLS // count_tree_inputs(preprocessor.encoder))
    batches = []
    for index, (fold, predictions) in enumerate(
        zip(out_of_fold.folds, out_of_fold.by_fold, strict=True)
    ):
        sample = get_evenly_spaced_indices(
            len(predictions), row_count // len(out_of_fold.folds) + 1
        )
        features, predictions = (
            train.features.take(fold.validation_indices[sample]),
            predictions.take(sample),
        )
        references = np.intersect1d(background, fold.training_indices)
        reference_features = train.features.take(
            references if len(references) else fold.training_indices
        )
        distances = model.row_metric.compute_nearest_distances(
            transform_without_projection(preprocessor, features),
            transform_without_projection(preprocessor, reference_features),
        )
        ranges = TrainingRanges.from_features(train.features.take(fold.training_indices))
        excess = ranges.compute_excess(features)
        inputs = build_tree_inputs(
            preprocessor, features, predictions.y_pred, distances, excess, slopes
        )
        below, above = quantiles.compute_offsets(predictions.y_pred)
        offsets = np.where(predictions.residuals < 0, below, above)
        scores = np.abs(predictions.residuals) / np.where(offsets > 0, offsets, np.inf)
        batches.append(
            (
                inputs,
                np.column_stack([excess, distances]),
                scores,
                np.full(len(sample), index % _MAX_TREE_FOLDS),
            )
        )
    return list(map(np.concatenate, zip(*batches, strict=True)))


def _estimate_slopes(model: TableModel, background: Features) -> FloatArray:
    """Return how fast the target may change along each column, and with the distance.

    For a number it is the model's steepest slope between evenly spaced values of the training
    range. For a category it is the largest difference between two common categories.
    """
    scale, column_count = model.preprocessor.target_scale, len(model.columns)
    row_count = min(_SLOPE_ROWS, _MAX_SLOPE_CELLS // column_count + 1)
    rows = background.take(get_evenly_spaced_indices(len(background.values), row_count))
    slopes = np.zeros(column_count + 1)
    for index, (column, summary) in enumerate(zip(model.columns, model.summaries, strict=True)):
        if column.is_categorical and summary.keys:
            keys, span = background.categories[index].keys, 1.0
            sample_values = np.array(
                [keys.index(key) for key in summary.keys[:_SLOPE_VALUE_COUNT]], float
            )
            changes = np.ptp(_predict_with_values(model, rows, index, sample_values), axis=0)[None]
        elif summary.quantiles:
            low, high = summary.value_range
            sample_values = np.linspace(low, high, _SLOPE_VALUE_COUNT)
            span = high - low if summary.bounds else max(abs(high), 1)  # Else it is constant.
            changes = np.diff(_predict_with_values(model, rows, index, sample_values), axis=0)
            changes *= _SLOPE_SAFETY_FACTOR * (_SLOPE_VALUE_COUNT - 1)
        else:
            continue
        change = math.sqrt(np.square(changes).mean(axis=1).max())
        slopes[index] = max(change, _MIN_SLOPE) * scale.deviation / span
    radius = model.row_metric.compute_radius(
        transform_without_projection(model.preprocessor, background)
    )
    slopes[-1] = scale.deviation / radius if radius else 0
    return slopes


def _predict_with_values(
    model: TableModel, rows: Features, index: int, values: FloatArray
) -> FloatArray:
    """Return standardized predictions for `rows`, with column `index` set to each of `values`."""
    X = model.preprocessor.transform(repeat_with_values(model, rows, index, values))
    return model.svm.compute_decision_values(X).reshape(len(values), -1)
