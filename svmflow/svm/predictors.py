"""Convert decision values to labels, probabilities or predictions in the target's unit."""

from dataclasses import dataclass, replace

import numpy as np

from svmflow.errors import InputError
from svmflow.parallel.workers import Workers
from svmflow.svm.calibration import Calibration, fit_calibration
from svmflow.svm.model import LOCAL_WORKERS, SupportVectorModel
from svmflow.svm.multiclass import (
    compute_class_scores,
    count_votes,
    infer_class_count,
    select_true_class_decisions,
)
from svmflow.utils.math import exp, log
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray, TargetArray

_LOG_SHIFT_QUANTILE = 0.1  # The minimum would make zeros outliers whenever one target is tiny.
_MIN_LOG_STEP = 1e-8
_MAX_ABS_LOG = 300  # Keeps an extrapolated prediction, and its square, finite and nonzero.


@dataclass(frozen=True)
class Classifier:
    model: SupportVectorModel
    calibration: Calibration | None = None
    break_ties: bool = False  # If False, a tied vote goes to the first class, as in LIBSVM.
    threshold: float = 0.0  # With two classes, predict the second above this decision value.

    @property
    def class_count(self) -> int:
        return infer_class_count(len(self.model.solution.biases))

    def predict_labels(self, X: FeatureMatrix) -> IndexArray:
        signs_only = not self.threshold if self.class_count == 2 else not self.break_ties
        return self.model.map_decision_values(self._decide_labels, X, signs_only=signs_only)

    def compute_scores(self, X: FeatureMatrix) -> FloatArray:
        """Return a column per class. With two classes, column 1 is the decision value."""
        return self.model.map_decision_values(self._compute_class_scores, X)

    def predict_with_scores(
        self, X: FeatureMatrix, workers: Workers = LOCAL_WORKERS
    ) -> tuple[IndexArray, FloatArray]:
        return self.model.map_decision_values(
            lambda batch: (self._decide_labels(batch), self._compute_class_scores(batch)),
            X,
            workers=workers,
        )

    def predict_all(
        self, X: FeatureMatrix, workers: Workers = LOCAL_WORKERS
    ) -> tuple[IndexArray, FloatArray, FloatArray | None]:
        """Return labels, scores and probabilities. The last are None without a calibration."""
        if (calibration := self.calibration) is None:
            return *self.predict_with_scores(X, workers), None
        return self.model.map_decision_values(
            lambda batch: (
                self._decide_labels(batch),
                self._compute_class_scores(batch),
                calibration.compute_probabilities(batch),
            ),
            X,
            workers=workers,
        )

    def calibrate_on(self, X: FeatureMatrix, y_true: IndexArray) -> "Classifier":
        """Return this classifier with a calibration fitted on the validation rows `X`."""
        decisions = self.predict_for_validation(X, y_true)[2]
        return replace(self, calibration=fit_calibration(decisions, y_true, np.ones(len(y_true))))

    def predict_probabilities(self, X: FeatureMatrix) -> FloatArray:
        """Return a column per class. The most probable class can differ from the label."""
        return self.predict_with_probabilities(X)[1]

    def predict_with_probabilities(self, X: FeatureMatrix) -> tuple[IndexArray, FloatArray]:
        calibration = self.calibration
        if calibration is None:
            raise ValueError("this classifier has no calibration")
        return self.model.map_decision_values(
            lambda batch: (self._decide_labels(batch), calibration.compute_probabilities(batch)), X
        )

    def predict_for_validation(
        self, X: FeatureMatrix, y_true: IndexArray, workers: Workers = LOCAL_WORKERS
    ) -> tuple[IndexArray, FloatArray, FloatArray]:
        """Return the labels, scores and calibration inputs of validation rows."""
        return self.model.map_decision_values(
            lambda batch, batch_y: (
                self._decide_labels(batch),
                self._compute_class_scores(batch),
                select_true_class_decisions(batch, batch_y),
            ),
            X,
            y_true,
            workers=workers,
        )

    def _decide_labels(self, decision_values: FloatArray) -> IndexArray:
        if self.class_count == 2:
            return (decision_values[0] > self.threshold).astype(np.int64)
        if self.break_ties:
            return self._compute_class_scores(decision_values).argmax(axis=1)
        return count_votes(decision_values).argmax(axis=0)

    def _compute_class_scores(self, decision_values: FloatArray) -> FloatArray:
        if self.class_count == 2:
            return decision_values.T * np.array([-1.0, 1.0])
        return compute_class_scores(decision_values).T


@dataclass(frozen=True)
class TargetScale:
    """The solver sees a standardized target, so that C, epsilon and tol suit any unit.

    With `target_transform: log`, what is standardized is log(target + log_shift).
    """

    mean: float = 0.0
    deviation: float = 1.0
    sign: int = 0  # 1 if no training target is negative, -1 if none is positive, else 0.
    log_shift: float | None = None  # None without the log. 0 unless a training target is 0.

    @classmethod
    def from_targets(cls, targets: TargetArray, target_transform: str = "none") -> "TargetScale":
        if targets.dtype.kind == "i":  # Class indices.
            return cls()
        sign = int(targets.min() >= 0) - int(targets.max() <= 0)
        log_shift = _select_log_shift(targets) if target_transform == "log" else None
        values = cls(log_shift=log_shift).apply_log(targets)
        return cls(float(values.mean()), float(values.std()) or 1.0, sign, log_shift)

    def transform(self, targets: TargetArray) -> TargetArray:
        if targets.dtype.kind == "i":
            return targets
        return (self.apply_log(targets) - self.mean) / self.deviation

    def inverse_transform(self, values: FloatArray) -> FloatArray:
        return self.invert_log(values * self.deviation + self.mean)

    def apply_log(self, targets: FloatArray) -> FloatArray:
        """Return `targets` in the unit of `mean` and `deviation`: unchanged without the log."""
        return targets if self.log_shift is None else log(targets + self.log_shift)

    def invert_log(self, values: FloatArray) -> FloatArray:
        if self.log_shift is None:
            return values
        return exp(np.clip(values, -_MAX_ABS_LOG, _MAX_ABS_LOG)) - self.log_shift

    def compute_secant_slopes(self, starts: FloatArray, stops: FloatArray) -> FloatArray:
        """Return the mean slope of `inverse_transform` from each of `starts` to its stop."""
        if self.log_shift is None:
            return np.full(len(starts), self.deviation)
        # A shorter step would lose the slope to cancellation.
        min_step = _MIN_LOG_STEP / self.deviation
        stops = np.where(np.abs(stops - starts) < min_step, starts + min_step, stops)
        return (self.inverse_transform(stops) - self.inverse_transform(starts)) / (stops - starts)

    def clip(self, values: FloatArray) -> FloatArray:
        """Replace with 0 each restored value whose sign no training target has."""
        return np.where(values * self.sign < 0, 0.0, values)


def _select_log_shift(targets: FloatArray) -> float:
    """Return 0 for positive targets, else a small positive one, so that the unit has no effect."""
    if targets.min() < 0:
        raise InputError(
            "target_transform log needs targets of 0 or more, and a training target is negative. "
            "Set target_transform to none.",
            "target_transform",
        )
    positive = targets[targets > 0]
    if len(positive) == len(targets):
        return 0.0
    if not len(positive):
        return 1.0
    return float(np.quantile(positive, _LOG_SHIFT_QUANTILE, method="lower"))


@dataclass(frozen=True)
class PredictionIntervals:
    """The bounds of each row's 90% prediction interval."""

    lower: FloatArray
    upper: FloatArray

    def contains(self, y_true: FloatArray) -> BoolArray:
        return (self.lower <= y_true) & (y_true <= self.upper)


@dataclass(frozen=True)
class ResidualQuantiles:
    """Offsets from a prediction down and up to its bounds, interpolated between `knots`."""

    knots: FloatArray  # Ascending predictions. Format 2 has up to ten, and later formats have one.
    below: FloatArray
    above: FloatArray

    def compute_offsets(self, predicted: FloatArray) -> FloatArray:
        """Return a row of offsets below `predicted`, and a row of offsets above it."""
        return np.array(
            [np.interp(predicted, self.knots, offsets) for offsets in (self.below, self.above)]
        )


@dataclass(frozen=True)
class Regressor:
    model: SupportVectorModel
    scale: TargetScale

    def predict_values(self, X: FeatureMatrix, workers: Workers = LOCAL_WORKERS) -> FloatArray:
        decision_values = self.model.compute_decision_values(X, workers)[:, 0]
        return self.scale.clip(self.scale.inverse_transform(decision_values))
