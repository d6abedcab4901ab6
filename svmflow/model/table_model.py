"""A trained model with its column schemas, preprocessor and training record."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Dataset, Features, SplitStrategy
from svmflow.model.distances import RowMetric
from svmflow.model.intervals import WidthModel, build_tree_inputs
from svmflow.monitoring.summary import (
    ColumnSummary,
    DriftBounds,
    TrainingRanges,
    select_background_rows,
    summarize_columns,
)
from svmflow.monitoring.training_rows import TrainingGroups, TrainingRows
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.svm.calibration import Calibration
from svmflow.svm.model import SupportVectorModel
from svmflow.svm.predictors import Classifier, PredictionIntervals, Regressor, ResidualQuantiles
from svmflow.utils.types import BoolArray, FloatArray, TargetArray, Task


@dataclass(frozen=True)
class TrainingRecord:
    metric: str  # The value of `tune.metric`.
    cv_scores: dict[str, float]  # Empty with `cv.folds` 0.
    summaries: list[ColumnSummary]
    background: FloatArray  # `transform_without_projection` of a representative sample.
    rows: TrainingRows
    split_strategy: SplitStrategy
    split_column: str
    groups: TrainingGroups | None  # None without a group column, and in format 2.
    linear_means: FloatArray  # The mean of the same sample's linear block.

    @classmethod
    def from_dataset(
        cls, train: Dataset, preprocessor: Preprocessor, metric: str, cv_scores: dict[str, float]
    ) -> TrainingRecord:
        sample = train.features.take(select_background_rows(train.features))
        return cls(
            metric,
            cv_scores,
            summarize_columns(train.features),
            transform_without_projection(preprocessor, sample),
            TrainingRows.from_dataset(train),
            train.split_strategy,
            train.split_column,
            TrainingGroups.from_dataset(train),
            preprocessor.linear.transform(sample).sum(axis=0) / len(sample.values),
        )


def transform_without_projection(preprocessor: Preprocessor, features: Features) -> FloatArray:
    """Return the dense block without PCA or contrasts, so that each feature has one column."""
    scaler = replace(preprocessor.scaler, projection=None, contrasts=None)
    return scaler.transform(preprocessor.encoder.transform(features))


_INTERVAL_BATCH_ROWS = 4096


@dataclass(frozen=True)
class TableModel:
    target_schema: ColumnSchema
    classes: list[str]  # Empty for regression.
    columns: list[ColumnSchema]
    preprocessor: Preprocessor
    svm: SupportVectorModel
    calibration: Calibration | None
    threshold: float = 0.0  # With two classes, a decision value above it predicts the second.
    residual_quantiles: ResidualQuantiles | None = None
    training: TrainingRecord | None = None  # None in format 1.
    params: dict[str, Any] | None = None  # `Config.get_model_params()`; None in formats 1 and 2.
    width_model: WidthModel | None = None  # In format 2, `intervals` alone gives the width.

    def predict(self, features: Features) -> TargetArray:
        """Return each row's index in `classes` or, for regression, its predicted value."""
        X = self.preprocessor.transform(features)
        if self.task is Task.REGRESSION:
            return self.regressor.predict_values(X)
        return self.classifier.predict_labels(X)

    def predict_interval(
        self, features: Features, predicted: FloatArray | None = None
    ) -> PredictionIntervals | None:
        """Return 90% prediction intervals, or None for a classifier or with `cv.folds` 0.

        Pass `predicted`, the result of `predict(features)`, to avoid computing it again.
        """
        if self.residual_quantiles is None:
            return None
        if predicted is None:
            predicted = self.predict(features)
        if self.width_model is None:
            below, above = self.residual_quantiles.compute_offsets(predicted)
            return PredictionIntervals(predicted - below, predicted + above)
        bounds = np.empty((2, len(predicted)))
        for start in range(0, len(predicted), _INTERVAL_BATCH_ROWS):
            batch = slice(start, start + _INTERVAL_BATCH_ROWS)
            bounds[:, batch] = self._compute_bounds(features.take(batch), predicted[batch])
        return PredictionIntervals(*self.preprocessor.target_scale.clip(bounds))

    def is_out_of_range(self, features: Features) -> BoolArray:
        """Flag each row with a cell that is out of range."""
        return self.flag_out_of_range_cells(features).any(axis=1)

    def flag_out_of_range_cells(self, features: Features) -> BoolArray:
        """Flag each number outside its training range, and each unseen category."""
        return self.ranges.compute_excess(features) > 0

    def _compute_bounds(
        self, features: Features, predicted: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the interval of the nearest row in range, widened for the rest of the distance.

        Outside the training range a prediction reverts to the bias or stays flat, so it is no
        center for the interval, which is only extended to contain it.
        """
        width_model, quantiles = self.width_model, self.residual_quantiles
        assert width_model and quantiles and self.training
        excess, limits = self.ranges.compute_excess(features), width_model.excess_limits[:-1]
        nearest, centers = self.ranges.clip(features, limits, self.periods), predicted.copy()
        if len(clipped := np.flatnonzero((excess > limits).any(axis=1))):
            centers[clipped] = self.predict(nearest.take(clipped))
        scale = self.preprocessor.target_scale
        centers = scale.apply_log(centers)
        X = transform_without_projection(self.preprocessor, nearest)
        distances = self.row_metric.compute_nearest_distances(X, self.training.background)
        inputs = build_tree_inputs(
            self.preprocessor, nearest, centers, distances, excess, width_model.slopes
        )
        offsets = width_model.predict_scales(inputs) * quantiles.compute_offsets(centers)
        below, above = offsets + width_model.compute_margins(excess, distances)
        lower, upper = scale.invert_log(centers - below), scale.invert_log(centers + above)
        return np.minimum(lower, predicted), np.maximum(upper, predicted)

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.classes else Task.REGRESSION

    @property
    def target(self) -> str:
        return self.target_schema.name

    @property
    def feature_names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def categories(self) -> list[list[str]]:
        """For each column, the keys of all its training categories."""
        return self.preprocessor.encoder.get_categories()

    @cached_property
    def periods(self) -> FloatArray:
        """For each column, the days after which its cycles recur: 0 if it has none."""
        return self.preprocessor.encoder.compute_periods()

    @cached_property
    def row_metric(self) -> RowMetric:
        """The distance between results of `transform_without_projection`."""
        return RowMetric.from_kernel(self.svm.kernel, self.preprocessor.encoder.output_count)

    @cached_property
    def ranges(self) -> TrainingRanges:
        return TrainingRanges.from_summaries(self.summaries, self.categories)

    @cached_property
    def summaries(self) -> list[ColumnSummary]:
        if self.training:
            return self.training.summaries
        # Format 1 has each column's mean and deviation. Its support vectors bound the row count.
        encoder, scaler = self.preprocessor.encoder, self.preprocessor.scaler
        indices = np.searchsorted(
            encoder.get_source_columns(), np.arange(len(self.columns))
        ).tolist()
        summaries, row_count = [], len(self.svm.support_vectors) or 1
        for column, keys, index in zip(self.columns, self.categories, indices, strict=True):
            bounds = None
            if not column.is_categorical and scaler.factors[index]:
                mean, deviation = scaler.means[index], 1 / scaler.factors[index]
                bounds = DriftBounds.from_moments(mean, deviation, row_count)
            summaries.append(ColumnSummary(row_count, None, bounds, keys=keys))
        return summaries

    @property
    def classifier(self) -> Classifier:
        return Classifier(self.svm, self.calibration, threshold=self.threshold)

    @property
    def regressor(self) -> Regressor:
        return Regressor(self.svm, self.preprocessor.target_scale)

    @property
    def predictor(self) -> Classifier | Regressor:
        return self.regressor if self.task is Task.REGRESSION else self.classifier
