"""Compute SHAP values with the fastest algorithm for the model's kernel, and format them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from svmflow.data.dataset import Features
from svmflow.errors import quote_text
from svmflow.inspection.learned import LearnedExplainer, is_enumerable
from svmflow.inspection.shapley import (
    LinearExplainer,
    LinearTerm,
    PermutationExplainer,
    ProductExplainer,
    ValueFunction,
    extract_output_model,
)
from svmflow.io.cells import Cells
from svmflow.model.inference import format_row
from svmflow.model.table_model import TableModel, transform_without_projection
from svmflow.model.terms import compute_primal_weights
from svmflow.parallel.threads import parallel_map
from svmflow.preprocessing.linear import extract_dense_model, get_linear_block
from svmflow.svm.multiclass import build_pair_index_matrix
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, TargetArray, Task


class Explainer(Protocol):
    batch_size: int

    def __call__(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the SHAP values of each row, and an estimate of their error."""


@dataclass(frozen=True)
class Explanations:
    """SHAP values. For multiclass, of the predicted class's decision against the runner-up."""

    y_pred: TargetArray
    runner_up_classes: IndexArray  # Empty unless there are more than two classes.
    baselines: FloatArray
    shap_values: FloatArray  # Shape (n_samples, n_input_columns).
    errors: FloatArray


def explain_rows(
    model: TableModel,
    features: Features,
    on_batch: Callable[[int], None] = lambda row_count: None,
) -> Explanations:
    """Return the SHAP values of `features`. `on_batch` receives each finished batch's size.

    The output is the sum of a kernel term on the dense block and a linear term, and so are its
    SHAP values.
    """
    assert model.training is not None
    preprocessor, row_count = model.preprocessor, len(features.values)
    X = transform_without_projection(preprocessor, features)
    projected = preprocessor.transform(features)
    y_pred, runner_ups, outputs, signs = _select_outputs(model, projected)
    baselines, errors = np.empty(row_count), np.empty(row_count)
    shap_values = np.empty(features.values.shape)

    def explain_batch(explainer: Explainer, row_indices: IndexArray) -> None:
        shap_values[row_indices], errors[row_indices] = explainer(X[row_indices])
        on_batch(len(row_indices))

    linear_width, linear_sources = (
        preprocessor.linear.width,
        preprocessor.linear.get_source_columns(),
    )
    for output in np.unique(outputs).tolist():
        svm = extract_output_model(model.svm, output)
        value_function = ValueFunction(
            extract_dense_model(svm, linear_width),
            preprocessor.scaler.projection,
            preprocessor.encoder.get_source_columns(),
            model.training.background,
            preprocessor.scaler.contrasts,
        )
        row_indices, explainer = np.flatnonzero(outputs == output), _build_explainer(value_function)
        baselines[row_indices] = value_function.baseline
        batches = np.array_split(row_indices, -(-len(row_indices) // explainer.batch_size))
        parallel_map(partial(explain_batch, explainer), batches)
        if linear_width:
            weights = compute_primal_weights(svm)[-linear_width:, 0]
            term = LinearTerm(weights, linear_sources, len(model.columns))
            background_sums = term.sum_by_column(model.training.linear_means[None])
            block = get_linear_block(projected[row_indices], linear_width)
            shap_values[row_indices] += term.sum_by_column(block) - background_sums
            baselines[row_indices] += background_sums.sum()
    # Distribute the residual over the SHAP values, so that they sum exactly to the prediction.
    # It comes from rounding, and from clipping a regression prediction at 0.
    scale = preprocessor.target_scale
    totals = (
        scale.transform(y_pred)
        if model.task is Task.REGRESSION
        else model.svm.map_decision_values(_take_outputs, projected, outputs)
    )
    residuals = totals - baselines - shap_values.sum(axis=1)
    magnitudes = np.abs(shap_values)
    shap_values += magnitudes * (residuals / np.maximum(magnitudes.sum(axis=1), 1e-9))[:, None]
    # With a log target the values are those of the logarithm, rescaled to the target's unit.
    slopes = scale.compute_secant_slopes(baselines, totals)
    return Explanations(
        y_pred,
        runner_ups,
        scale.inverse_transform(signs * baselines),
        shap_values * (signs * slopes)[:, None],
        errors * slopes,
    )


def _build_explainer(value_function: ValueFunction) -> Explainer:
    kernel = value_function.svm.kernel
    if kernel.learned and is_enumerable(value_function):
        return LearnedExplainer(value_function)
    if kernel.is_linear:
        return LinearExplainer(value_function)
    # PCA mixes the columns, so the kernel no longer factorizes over them.
    if kernel.is_distance_based and value_function.projection is None:
        return ProductExplainer(value_function)
    return PermutationExplainer(value_function)


def _select_outputs(
    model: TableModel, X: FeatureMatrix
) -> tuple[TargetArray, IndexArray, IndexArray, FloatArray]:
    """Return each row's prediction, runner-up class, output to explain, and that output's sign."""
    row_count = X.shape[0]
    first_output = np.zeros(row_count, np.int64)
    if model.task is Task.REGRESSION:
        return model.regressor.predict_values(X), first_output[:0], first_output, np.ones(row_count)
    if (class_count := len(model.classes)) == 2:
        labels = model.classifier.predict_labels(X)
        return labels, first_output[:0], first_output, np.ones(row_count)
    labels, scores = model.classifier.predict_with_scores(X)
    scores[np.arange(len(labels)), labels] = -np.inf
    runner_ups = scores.argmax(axis=1)
    outputs = build_pair_index_matrix(class_count)[labels, runner_ups]
    return labels, runner_ups, outputs, np.sign(labels - runner_ups).astype(float)


def _take_outputs(decisions: FloatArray, outputs: IndexArray) -> FloatArray:
    return decisions[outputs, np.arange(len(outputs))]


_MAX_LISTED_COLUMNS = 5
_MIN_LISTED_FRACTION = 0.05  # Of the largest absolute SHAP value.


@dataclass(frozen=True)
class RowExplanation:
    title: str
    quantity: str  # The name of the output that the SHAP values sum to.
    baseline: float
    names: list[str]
    values: list[str]  # Raw cell text.
    shap_values: FloatArray
    threshold: float | None  # The decision threshold; None for regression.

    @classmethod
    def from_explanations(
        cls, model: TableModel, cells: Cells, row: int, explanations: Explanations, index: int
    ) -> RowExplanation:
        prediction, shap_values = explanations.y_pred[index], explanations.shap_values[index]
        threshold: float | None = model.threshold
        if model.task is Task.REGRESSION:
            threshold, label, quantity = (
                None,
                _format_number(prediction, np.abs(shap_values).max()),
                "prediction",
            )
        else:
            label = quote_text(model.classes[prediction], 20)
            class_pair = (
                (prediction, explanations.runner_up_classes[index])
                if len(explanations.runner_up_classes)
                else (1, 0)
            )
            positive, negative = (
                quote_text(model.classes[class_index], 20) for class_index in class_pair
            )
            quantity = f"decision for {positive} against {negative}"
        values = [text or "(missing)" for text in format_row(model, cells, row)]
        title = f"Row {row}: predicted {_truncate_text(model.target)} {label}"
        baseline = float(explanations.baselines[index])
        return cls(title, quantity, baseline, model.feature_names, values, shap_values, threshold)

    def format_value(self, number: float, sign: str = "") -> str:
        return _format_number(number, np.abs(self.shap_values).max(), sign)

    def format_lines(self) -> list[str]:
        top_columns = _select_top_columns(np.abs(self.shap_values))
        contributions = [
            (
                self.shap_values[column],
                f"{_truncate_text(self.names[column])} = {_truncate_text(self.values[column])}",
            )
            for column in top_columns
        ]
        if len(remaining := np.delete(self.shap_values, top_columns)):
            contributions.append((remaining.sum(), f"{len(remaining):,} other column(s)"))
        threshold_note = (
            f", where the threshold is {self.format_value(self.threshold)}"
            if self.threshold
            else ""
        )
        table = [
            (self.format_value(self.baseline), "baseline"),
            *((self.format_value(value, "+"), label) for value, label in contributions),
            (
                f"= {self.format_value(self.baseline + self.shap_values.sum())}",
                self.quantity + threshold_note,
            ),
        ]
        return [self.title, *_align_table(table), ""]


def format_mean_shap_values(model: TableModel, magnitudes: FloatArray, row_count: int) -> list[str]:
    table = [
        (
            _format_number(magnitudes[column], magnitudes.max()),
            _truncate_text(model.feature_names[column]),
        )
        for column in _select_top_columns(magnitudes)
    ]
    return [f"Mean absolute SHAP value, over all {row_count:,} rows", *_align_table(table), ""]


def _select_top_columns(magnitudes: FloatArray) -> list[int]:
    order = np.argsort(-magnitudes, kind="stable")[:_MAX_LISTED_COLUMNS]
    return order[magnitudes[order] >= _MIN_LISTED_FRACTION * magnitudes.max()].tolist()


def _align_table(table: list[tuple[str, str]]) -> list[str]:
    width = max(len(number) for number, _ in table)
    return [f"  {number:>{width}}  {label}" for number, label in table]


def _format_number(number: float, largest: float, sign: str = "") -> str:
    """Format `number` with the decimals that give `largest` three significant digits."""
    if not 1e-6 < largest < 1e12:
        return f"{number:{sign}.4g}"
    return f"{number:{sign}z,.{max(2 - math.floor(math.log10(largest)), 0)}f}"


def _truncate_text(text: str) -> str:
    return quote_text(text, 32)[1:-1]
