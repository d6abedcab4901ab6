"""Confidence intervals of scores, and significance tests of their differences.

Accuracy on independent rows has closed forms. Other scores use the grouped jackknife with Student's
t. `group_indices` holds each row's group, and is empty for independent rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from svmflow.metrics.scores import Metric, Predictions
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray

_Z = 1.959964  # The 97.5th percentile of the standard normal distribution.
_ALPHA = 0.05
# Bounds on the number of jackknife partitions, which is lower if scoring is slow.
_PARTITION_COUNT_BOUNDS = (20, 200)
_MAX_TOTAL_SCORES = 10**6


class Verdict(StrEnum):
    """The values are printed, and appear in `--json`."""

    BETTER = "better"
    WORSE = "worse"
    NOT_SIGNIFICANT = "within noise"


def compute_confidence_interval(
    metric: Metric, predictions: Predictions, group_indices: IndexArray
) -> tuple[float, float]:
    """Return the 95% confidence interval of `metric`, or NaN if it cannot be estimated."""
    if is_exact(metric, group_indices):
        return _compute_wilson_interval(predictions.is_correct)
    estimate = _compute_jackknife(
        lambda mask: metric.compute(predictions.take(mask)), metric, predictions, group_indices
    )
    if math.isclose(estimate.low, estimate.high):  # No partition affects the score.
        return math.nan, math.nan
    return max(estimate.low, metric.bounds[0]), min(estimate.high, metric.bounds[1])


def is_exact(metric: Metric, group_indices: IndexArray) -> bool:
    return metric.name == "accuracy" and not len(group_indices)


@dataclass(frozen=True)
class Difference:
    """The paired difference of two scores. With too few groups, all but `value` is NaN."""

    value: float
    low: float
    high: float
    p_value: float

    @classmethod
    def from_predictions(
        cls,
        metric: Metric,
        predictions: Predictions,
        reference: Predictions,
        group_indices: IndexArray,
    ) -> Difference:
        if is_exact(metric, group_indices):
            return _compare_accuracies(predictions.is_correct, reference.is_correct)
        return _compute_jackknife(
            lambda mask: (
                metric.compute(predictions.take(mask)) - metric.compute(reference.take(mask))
            ),
            metric,
            predictions,
            group_indices,
        )

    @property
    def is_significant(self) -> bool:
        return self.p_value < _ALPHA

    def get_verdict(self, metric: Metric) -> Verdict:
        if not self.is_significant:
            return Verdict.NOT_SIGNIFICANT
        return Verdict.BETTER if metric.sign * self.value > 0 else Verdict.WORSE


def _compute_jackknife(
    statistic: Callable[[BoolArray], float],
    metric: Metric,
    predictions: Predictions,
    group_indices: IndexArray,
) -> Difference:
    value = statistic(np.ones(len(predictions), bool))
    partition_indices = _assign_jackknife_partitions(metric, predictions, group_indices)
    count = effective_count = int(partition_indices.max()) + 1
    if (
        predictions.class_count == 2 and metric.name != "accuracy"
    ):  # The minority class sets the error.
        effective_count = min(
            len(np.unique(partition_indices[predictions.y_true == label])) for label in (0, 1)
        )
    if effective_count < 2 or math.isnan(value):
        return Difference(value, math.nan, math.nan, math.nan)
    replicates = np.array([statistic(partition_indices != partition) for partition in range(count)])
    standard_error = math.sqrt((count - 1) * replicates.var())
    half_width = float(stdtrit(effective_count - 1, 1 - _ALPHA / 2)) * standard_error
    ratio = abs(value) / standard_error if standard_error else math.inf if value else 0
    # The lower bound is the minimum p-value of a two-sided sign test.
    p_value = max(2 * float(stdtr(effective_count - 1, -ratio)), 2.0 ** (1 - effective_count))
    return Difference(value, value - half_width, value + half_width, p_value)


def _assign_jackknife_partitions(
    metric: Metric, predictions: Predictions, group_indices: IndexArray
) -> IndexArray:
    group_numbers = (
        np.unique(group_indices, return_inverse=True)[1]
        if len(group_indices)
        else np.arange(len(predictions))
    )
    group_count = int(group_numbers.max()) + 1
    score_count = len(predictions) * (
        max(predictions.class_count - 1, 1) if metric.needs_scores else 1
    )
    count = min(
        int(np.clip(_MAX_TOTAL_SCORES // score_count, *_PARTITION_COUNT_BOUNDS)), group_count
    )
    return np.random.default_rng(0).permutation(group_count)[group_numbers] % count


def _compute_wilson_interval(is_correct: BoolArray) -> tuple[float, float]:
    count, fraction = len(is_correct), float(is_correct.mean())
    center = fraction + _Z**2 / (2 * count)
    half_width = _Z * math.sqrt(fraction * (1 - fraction) / count + (_Z / (2 * count)) ** 2)
    return (center - half_width) / (1 + _Z**2 / count), (center + half_width) / (1 + _Z**2 / count)


def _compare_accuracies(is_correct: BoolArray, reference_is_correct: BoolArray) -> Difference:
    gained_count = int(np.count_nonzero(is_correct & ~reference_is_correct))
    lost_count = int(np.count_nonzero(~is_correct & reference_is_correct))
    # Agresti and Min's interval: a pseudo-count of 0.5 per cell keeps coverage if few rows differ.
    count = len(is_correct) + 2
    center = (gained_count - lost_count) / count
    half_width = (
        _Z
        * math.sqrt(gained_count + lost_count + 1 - (gained_count - lost_count) ** 2 / count)
        / count
    )
    value = (gained_count - lost_count) / len(is_correct)
    return Difference(
        value,
        max(center - half_width, -1),
        min(center + half_width, 1),
        _compute_mcnemar_p_value(gained_count, lost_count),
    )


def _compute_mcnemar_p_value(gained_count: int, lost_count: int) -> float:
    """Return the exact two-sided binomial p-value of the discordant pairs."""
    discordant_count = gained_count + lost_count
    log_normalizer = math.lgamma(discordant_count + 1) - discordant_count * math.log(2)
    tail = sum(
        math.exp(
            log_normalizer
            - math.lgamma(successes + 1)
            - math.lgamma(discordant_count - successes + 1)
        )
        for successes in range(min(gained_count, lost_count) + 1)
    )
    return min(2 * tail, 1.0)


def detect_degradation(
    metric: Metric, predictions: Predictions, time_blocks: IndexArray
) -> tuple[float, float] | None:
    """Return the scores on the first and last third of a test period, if the loss has a trend."""
    count = int(time_blocks.max()) + 1
    scores = np.array(
        [metric.compute(predictions.take(time_blocks == block)) for block in range(count)]
    )
    losses = -metric.sign * scores[~np.isnan(scores)]
    # The Mann-Kendall test for a rising trend, one-sided at 1%.
    size, statistic = len(losses), np.tril(np.sign(losses[:, None] - losses)).sum()
    if size < 3 or statistic < 2.326 * math.sqrt(size * (size - 1) * (2 * size + 5) / 18):
        return None
    thirds = time_blocks * 3 // count
    return metric.compute(predictions.take(thirds == 0)), metric.compute(
        predictions.take(thirds == 2)
    )


@dataclass(frozen=True)
class ClassAlignment:
    """Maps a second model's classes to the order of the first. For regression it is a no-op."""

    indices: IndexArray  # For each class of the second model, its aligned index.
    class_count: int  # The first model's classes, then those that only the second has.

    @classmethod
    def from_keys(cls, first_keys: Sequence[str], second_keys: Sequence[str]) -> ClassAlignment:
        keys = dict.fromkeys([*first_keys, *second_keys])
        indices = {key: index for index, key in enumerate(keys)}
        return cls(np.array([indices[key] for key in second_keys], np.int64), len(keys))

    def align_labels(self, labels: TargetArray) -> TargetArray:
        return self.indices[labels] if self.class_count else labels

    def align_scores(self, scores: FloatArray | None) -> FloatArray | None:
        """Reorder scores or probabilities. A class that the second model lacks gets 0."""
        if scores is None:
            return None
        aligned = np.zeros((len(scores), self.class_count))
        aligned[:, self.indices] = scores
        return aligned

    def align_predictions(self, predictions: Predictions) -> Predictions:
        y_true, y_pred = map(self.align_labels, (predictions.y_true, predictions.y_pred))
        scores, probabilities = map(
            self.align_scores, (predictions.scores, predictions.probabilities)
        )
        return Predictions(y_true, y_pred, self.class_count, scores, probabilities)

    def to_second_labels(self, labels: TargetArray) -> TargetArray:
        """Invert `align_labels`, with -1 for a class that the second model lacks."""
        if not self.class_count:
            return labels
        lookup = np.full(self.class_count + 1, -1)
        lookup[self.indices] = np.arange(len(self.indices))
        return lookup[labels]
