"""Score a saved model on labeled new rows, apart from the rows and groups that training saw."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.data.columns import match_names, normalize_name
from svmflow.data.dataset import (
    Features,
    SplitStrategy,
    combine_hashes,
    compute_duplicate_fraction,
    hash_cells,
    hash_rows,
    sketch_rows,
)
from svmflow.errors import InputError, quote_text
from svmflow.io.categories import compute_category_key
from svmflow.io.cells import Cells
from svmflow.io.exclusion import parse_split_column
from svmflow.io.parsing import ParsedColumn
from svmflow.metrics.scores import (
    METRICS,
    Metric,
    Predictions,
    build_label_metric,
    compute_all_scores,
)
from svmflow.metrics.significance import ClassAlignment, Difference, compute_confidence_interval
from svmflow.model.inference import InferenceData
from svmflow.model.table_model import TableModel
from svmflow.model_selection.out_of_fold import compute_predictions
from svmflow.monitoring.training_rows import TrainingRows
from svmflow.parallel.workers import ProgressCallback
from svmflow.splitting.folds import assign_time_blocks, sample_stratified
from svmflow.splitting.groups import compute_groups
from svmflow.splitting.similarity import Candidate
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray, Task

_MAX_LISTED_CLASSES = 4


@dataclass(frozen=True)
class LabeledRows:
    """The same rows, parsed for the evaluated model and then for any reference model."""

    by_model: list[InferenceData]
    y_true: TargetArray  # In the evaluated model's class order.
    split_values: FloatArray | None  # Each row's group or time, from `read_split_values`.

    def __len__(self) -> int:
        return len(self.y_true)

    def take(self, is_selected: BoolArray) -> LabeledRows:
        if is_selected.all():
            return self
        indices = np.flatnonzero(is_selected)
        split_values = None if self.split_values is None else self.split_values[indices]
        by_model = [rows.take(indices) for rows in self.by_model]
        return LabeledRows(by_model, self.y_true[indices], split_values)

    def assign_groups(self) -> IndexArray:
        """Return each row's jackknife group, by the split strategy of training.

        Without `split_values`, blocks of adjacent rows are the groups.
        """
        training, values = self.by_model[0].model.training, self.split_values
        if training is None or training.split_strategy is SplitStrategy.RANDOM:
            return np.empty(0, np.int64)
        if training.split_strategy is SplitStrategy.DUPLICATES:
            return _map_batches(hash_rows, self.by_model[0], self.y_true)
        if training.split_strategy is SplitStrategy.GROUPS and values is not None:
            return compute_groups([values])
        return assign_time_blocks(np.arange(len(self), dtype=float) if values is None else values)


def find_training_rows(
    rows: InferenceData, y_true: TargetArray, row_indices: IndexArray
) -> BoolArray:
    """Return which `rows`, at `row_indices` among their file's data rows, trained their model."""
    if rows.model.training is None:
        return np.zeros(len(rows), bool)
    training_rows = rows.model.training.rows.reindex(row_indices)
    hashes, sketches = (
        _map_batches(function, rows, y_true) for function in (hash_rows, sketch_rows)
    )
    return training_rows.match(training_rows.restore_hashes(hashes, sketches))


def find_support_vectors(rows: InferenceData) -> BoolArray:
    """Return which `rows` are support vectors: the only training rows that format 1 stores."""

    def hash_matrix_rows(X: FloatArray) -> IndexArray:
        return combine_hashes(np.zeros(len(X), np.int64), map(hash_cells, X.T))

    vector_hashes = hash_matrix_rows(rows.model.svm.support_vectors)
    hashes = np.concatenate(
        [hash_matrix_rows(rows.transform(batch)) for batch in rows.iter_batches()]
    )
    unmatched_indices = np.full(len(vector_hashes), len(hashes))
    return TrainingRows(
        vector_hashes, unmatched_indices, compute_duplicate_fraction(vector_hashes)
    ).match(hashes)


def find_known_groups(model: TableModel, cells: Cells) -> BoolArray | None:
    """Return which rows belong to a training group, or None if the model or file has no groups."""
    groups = model.training and model.training.groups
    if not groups or not (parsed := _parse_column(cells, groups.column_name, "group")):
        return None
    return groups.match(parsed.categories, parsed.get_values(slice(None)))


def read_split_values(model: TableModel, cells: Cells) -> FloatArray | None:
    """Return each row's group or time, or None if the file lacks the column or some time."""
    if not (model.training and model.training.split_column):
        return None
    is_time = model.training.split_strategy is SplitStrategy.TIME
    parsed = _parse_column(cells, model.training.split_column, "time" if is_time else "group")
    if parsed is None:
        return None
    if not is_time:
        return parsed.get_values(slice(None))
    times = Candidate(parsed.schema, parsed.categories, parsed.get_values(slice(None))).to_times()
    return None if times is None or np.isnan(times).any() else times


def align_models(model: TableModel, reference: TableModel, names: list[str]) -> ClassAlignment:
    """Align the classes of `reference` with those of `model`, which must have the same target."""
    keys, reference_keys = (
        [compute_category_key(name, model.target_schema) or "" for name in classes]
        for classes in (model.classes, reference.classes)
    )
    alignment = ClassAlignment.from_keys(keys, reference_keys)
    shared_count = len(keys) + len(reference_keys) - alignment.class_count
    # Binary metrics are undefined for a reference that predicts a third class.
    is_comparable = shared_count >= 2 and (len(keys) > 2 or alignment.class_count == 2)
    if normalize_name(model.target) != normalize_name(reference.target) or (
        alignment.class_count and not is_comparable
    ):
        raise InputError(
            f"{names[0]} predicts {_describe_target(model)}, but {names[1]} predicts "
            f"{_describe_target(reference)}. Compare two models for one target."
        )
    return alignment


def _describe_target(model: TableModel) -> str:
    classes = ", ".join(quote_text(name, 20) for name in model.classes[:_MAX_LISTED_CLASSES])
    classes += " and more" * (len(model.classes) > _MAX_LISTED_CLASSES)
    return f"{quote_text(model.target)} ({classes or 'regression'})"


def _parse_column(cells: Cells, name: str, role: str) -> ParsedColumn | None:
    if not match_names([name], [column.name for column in cells.columns]):
        return None
    return parse_split_column(cells, cells.get_columns([name])[0], role)


def _map_batches(
    function: Callable[[Features, TargetArray], NDArray[Any]],
    rows: InferenceData,
    y_true: TargetArray,
) -> NDArray[Any]:
    return np.concatenate(
        [function(rows.get_features(batch), y_true[batch]) for batch in rows.iter_batches()]
    )


_MAX_CLASS_SCORES = 2**21


@dataclass(frozen=True)
class Estimate:
    metric: Metric
    value: float
    low: float  # Of the 95% confidence interval, as is `high`.
    high: float
    reference_value: float = math.nan
    difference: Difference | None = None


@dataclass(frozen=True)
class _Output:
    """A model's predictions. To bound memory, scores and probabilities cover a sample."""

    predictions: Predictions
    sample: IndexArray
    sample_scores: FloatArray | None
    sample_probabilities: FloatArray | None
    is_covered: BoolArray | None  # By the prediction intervals.

    def get_predictions(self, with_scores: bool) -> Predictions:
        if not with_scores:
            return self.predictions
        return replace(
            self.predictions.take(self.sample),
            scores=self.sample_scores,
            probabilities=self.sample_probabilities,
        )

    def align(self, alignment: ClassAlignment) -> _Output:
        y_pred = alignment.align_labels(self.predictions.y_pred)
        predictions = Predictions(self.predictions.y_true, y_pred, alignment.class_count)
        scores, probabilities = map(
            alignment.align_scores, (self.sample_scores, self.sample_probabilities)
        )
        return replace(
            self, predictions=predictions, sample_scores=scores, sample_probabilities=probabilities
        )


def select_ranking_sample(y_true: TargetArray, class_count: int) -> IndexArray:
    """Return the row indices that ROC AUC, average precision and log loss are computed on."""
    if class_count <= 2:
        return np.arange(len(y_true))
    return sample_stratified(y_true, _MAX_CLASS_SCORES // class_count, 0)


def estimate_scores(
    rows: LabeledRows, alignment: ClassAlignment | None, progress: ProgressCallback
) -> list[Estimate]:
    """Estimate every metric of the first model. With `alignment`, test it against the second."""
    step_count = 3 if alignment else 2
    sample = select_ranking_sample(rows.y_true, len(rows.by_model[0].model.classes))

    def predict_with_model(index: int) -> _Output:
        return _predict_batches(
            rows.by_model[index],
            rows.y_true,
            sample,
            lambda fraction: progress((index + fraction) / step_count),
        )

    output, group_indices = predict_with_model(0), rows.assign_groups()
    reference = predict_with_model(1).align(alignment) if alignment else None
    names, estimates = list(compute_all_scores(output.get_predictions(with_scores=True))), []
    for name in names:
        metric = METRICS.get(name) or build_label_metric(name, name)
        estimates.append(_estimate_score(metric, output, reference, group_indices))
        progress(1 - (1 - len(estimates) / len(names)) / step_count)
    if output.is_covered is not None:
        estimates.append(_estimate_coverage(output.is_covered, group_indices))
    return estimates


def _predict_batches(
    rows: InferenceData, y_true: TargetArray, sample: IndexArray, progress: ProgressCallback
) -> _Output:
    model, class_count = rows.model, len(rows.model.classes)
    y_pred = np.empty_like(y_true)
    scores, probabilities = np.empty((2, len(sample), class_count))
    is_covered = np.empty(len(y_true), bool)
    for batch in rows.iter_batches():
        features = rows.get_features(batch)
        result = compute_predictions(
            model.predictor, model.preprocessor.transform(features), y_true[batch]
        )
        y_pred[batch] = result.y_pred
        in_sample = slice(*np.searchsorted(sample, [batch.start, batch.stop]))
        sampled = result.take(sample[in_sample] - batch.start)
        if sampled.scores is not None:
            scores[in_sample] = sampled.scores
        if sampled.probabilities is not None:
            probabilities[in_sample] = sampled.probabilities
        if intervals := model.predict_interval(features, result.y_pred):
            is_covered[batch] = intervals.contains(y_true[batch])
        progress(batch.stop / len(y_true))
    return _Output(
        Predictions(y_true, y_pred, class_count),
        sample,
        scores if model.task is Task.CLASSIFICATION else None,
        probabilities if model.calibration else None,
        is_covered if model.residual_quantiles else None,
    )


def _estimate_score(
    metric: Metric, output: _Output, reference: _Output | None, group_indices: IndexArray
) -> Estimate:
    predictions = output.get_predictions(metric.needs_scores)
    if metric.needs_scores and len(group_indices):
        group_indices = group_indices[output.sample]
    estimate = Estimate(
        metric,
        metric.compute(predictions),
        *compute_confidence_interval(metric, predictions, group_indices),
    )
    if reference is None:
        return estimate
    baseline = reference.get_predictions(metric.needs_scores)
    difference = Difference.from_predictions(metric, predictions, baseline, group_indices)
    return replace(estimate, reference_value=metric.compute(baseline), difference=difference)


def _estimate_coverage(is_covered: BoolArray, group_indices: IndexArray) -> Estimate:
    """Coverage is the accuracy of always predicting that the target is inside its interval."""
    labels, accuracy = is_covered.astype(np.int64), METRICS["accuracy"]
    predictions = Predictions(labels, np.ones_like(labels), 2)
    metric = Metric("coverage", "coverage", accuracy.compute)
    return Estimate(
        metric,
        accuracy.compute(predictions),
        *compute_confidence_interval(accuracy, predictions, group_indices),
    )
