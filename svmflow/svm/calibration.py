"""Probability calibration: Platt scaling of each class pair, then pairwise coupling."""

from dataclasses import dataclass

import numpy as np

from svmflow.svm.multiclass import ClassPairs
from svmflow.utils.math import exp, log
from svmflow.utils.types import FloatArray, IndexArray

_MIN_SLOPE = 0.01
_BATCH_ROW_COUNT = 2**14


@dataclass(frozen=True)
class Calibration:
    """For each pair, P(second class) = 1 / (1 + exp(-(slope * decision + intercept)))."""

    slopes: FloatArray
    intercepts: FloatArray

    def compute_probabilities(self, decision_values: FloatArray) -> FloatArray:
        """Map decision values of shape (n_pairs, n_samples) to (n_samples, n_classes)."""
        pair_probabilities = 1 / (
            1 + exp(-np.clip(self.slopes * decision_values.T + self.intercepts, -30, 30))
        )
        if len(decision_values) == 1:
            return np.hstack([1 - pair_probabilities, pair_probabilities])
        from svmflow.svm.coupling import couple_pairwise_probabilities  # Lazy: it imports numba.

        return couple_pairwise_probabilities(pair_probabilities)


def fit_calibration(
    out_of_fold_decisions: FloatArray, y: IndexArray, sample_weight: FloatArray
) -> Calibration:
    """Fit a sigmoid per class pair, from the out-of-fold `select_true_class_decisions`."""
    pairs = ClassPairs.from_labels(y, out_of_fold_decisions.shape[1])
    log_totals = log(np.bincount(y, sample_weight, len(pairs.class_sizes)) + 1e-9)
    prior_log_odds = log_totals[pairs.second_classes] - log_totals[pairs.first_classes]
    slopes, intercepts = np.full(len(prior_log_odds), _MIN_SLOPE), prior_log_odds.copy()
    for batch in pairs.split_into_batches(_BATCH_ROW_COUNT):
        row_indices, signs, starts = pairs.gather_rows(batch)
        pair_indices = batch.repeat(np.diff(starts))
        row_classes, first, second = (
            y[row_indices],
            pairs.first_classes[pair_indices],
            pairs.second_classes[pair_indices],
        )
        label_smoothing = 1 / (pairs.class_sizes[row_classes] + 2)  # Platt's smoothed targets.
        targets = np.where(signs > 0, 1 - label_smoothing, label_smoothing)
        decision_values = out_of_fold_decisions[row_indices, first + second - row_classes]
        parameters = _fit_sigmoids(
            decision_values,
            targets,
            sample_weight[row_indices],
            _Segments(starts),
            prior_log_odds[batch],
        )
        slopes[batch], intercepts[batch] = parameters
    return Calibration(slopes, intercepts)


class _Segments:
    """Contiguous segments of rows, one per class pair."""

    def __init__(self, starts: IndexArray) -> None:
        self._starts, self.sizes = starts[:-1], np.diff(starts)

    def sum_rows(self, row_values: FloatArray) -> FloatArray:
        return np.add.reduceat(row_values, self._starts)

    def broadcast(self, segment_values: FloatArray) -> FloatArray:
        return segment_values.repeat(self.sizes)


def _fit_sigmoids(
    decision_values: FloatArray,
    targets: FloatArray,
    sample_weight: FloatArray,
    segments: _Segments,
    prior_log_odds: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    means = segments.sum_rows(decision_values) / segments.sizes
    inputs = decision_values - segments.broadcast(means)
    deviations = np.sqrt(segments.sum_rows(inputs * inputs) / segments.sizes)
    deviations[deviations < 1e-12] = np.inf
    normalized_weights = sample_weight / segments.broadcast(
        np.maximum(segments.sum_rows(sample_weight), 1e-300)
    )
    slopes, intercepts = _fit_logistic_regressions(
        inputs / segments.broadcast(deviations),
        targets,
        normalized_weights,
        segments,
        prior_log_odds,
    )
    slopes = slopes / deviations
    # A few noisy rows can give a negative slope, which would invert the ranking.
    is_flat = slopes < _MIN_SLOPE
    slopes[is_flat] = _MIN_SLOPE
    return slopes, np.where(is_flat, prior_log_odds, intercepts) - slopes * means


def _fit_logistic_regressions(
    inputs: FloatArray,
    targets: FloatArray,
    normalized_weights: FloatArray,
    segments: _Segments,
    prior_log_odds: FloatArray,
) -> FloatArray:
    """Fit one logistic regression per segment by Newton's method with step halving."""
    parameters = np.stack([np.zeros_like(prior_log_odds), prior_log_odds])
    steps, min_losses = np.zeros_like(parameters), np.full_like(prior_log_odds, np.inf)
    for _ in range(200):
        candidate = parameters - steps
        logits = segments.broadcast(candidate[0]) * inputs + segments.broadcast(candidate[1])
        exp_neg_abs = exp(-np.abs(logits))
        softplus = np.maximum(logits, 0) + log(1 + exp_neg_abs)
        losses = segments.sum_rows(normalized_weights * (softplus - targets * logits))
        probabilities = np.where(logits > 0, 1, exp_neg_abs) / (1 + exp_neg_abs)
        errors, curvatures = (
            normalized_weights * (probabilities - targets),
            normalized_weights * probabilities * (1 - probabilities),
        )
        slope_gradient, intercept_gradient = (
            segments.sum_rows(errors * inputs),
            segments.sum_rows(errors),
        )
        slope_hessian, cross_hessian = (
            segments.sum_rows(curvatures * inputs * inputs) + 1e-12,
            segments.sum_rows(curvatures * inputs),
        )
        intercept_hessian = segments.sum_rows(curvatures) + 1e-12
        newton_step = np.stack(
            [
                intercept_hessian * slope_gradient - cross_hessian * intercept_gradient,
                slope_hessian * intercept_gradient - cross_hessian * slope_gradient,
            ]
        )
        is_better = losses <= min_losses + 1e-14
        parameters = np.where(is_better, candidate, parameters)
        min_losses = np.where(is_better, losses, min_losses)
        newton_step *= np.maximum(np.abs(slope_gradient), np.abs(intercept_gradient)) >= 1e-8
        steps = np.where(
            is_better,
            newton_step / (slope_hessian * intercept_hessian - cross_hessian * cross_hessian),
            steps / 2,
        )
        if not steps.any():
            break
    return parameters
