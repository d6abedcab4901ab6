"""Permutation feature importance: the decrease in score when an input column is shuffled."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from svmflow.data.dataset import Dataset, Features
from svmflow.metrics.scores import Metric
from svmflow.model.table_model import TableModel
from svmflow.model_selection.out_of_fold import compute_predictions
from svmflow.parallel.workers import ProgressCallback
from svmflow.preprocessing.linear import LinearBlock, join_blocks
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

_BASE_ROW_COUNT = 1000
_MAX_COLUMNS = 500
_MIN_MINORITY_ROWS = 200
_MIN_TOL = 0.01  # Of a decision value. It admits float32, and is far below the noise of a shuffle.


def compute_permutation_importance(
    model: TableModel, test: Dataset, metric: Metric, seed: int, progress: ProgressCallback
) -> FloatArray:
    """Return each column's importance; empty above `_MAX_COLUMNS` or if `metric` is undefined."""
    test = test.take(np.arange(min(_get_sample_size(test, metric), len(test.targets))))
    row_count, column_count = test.features.values.shape
    model = replace(model, svm=replace(model.svm, tol=max(model.svm.tol, _MIN_TOL)))
    if not metric.needs_probabilities:
        model = replace(model, calibration=None)  # Pairwise coupling is slow.

    def compute_score(X: FeatureMatrix) -> float:
        return metric.sign * metric.compute(compute_predictions(model.predictor, X, test.targets))

    if column_count > _MAX_COLUMNS:
        return np.empty(0)
    transform_permuted = _build_permuted_transform(model.preprocessor, test.features)
    if np.isnan(baseline_score := compute_score(transform_permuted(0, np.arange(row_count)))):
        return np.empty(0)
    rng = np.random.default_rng(seed)
    decreases = np.empty((column_count, min(max(50 // column_count, 1), 5)))
    for column, repeat in np.ndindex(decreases.shape):
        X = transform_permuted(column, rng.permutation(row_count))
        decreases[column, repeat] = baseline_score - compute_score(X)
        progress(column / column_count)
    return decreases.mean(axis=1)


def _build_permuted_transform(
    preprocessor: Preprocessor, features: Features
) -> Callable[[int, IndexArray], FeatureMatrix]:
    """Return a function that transforms `features`, with one column's rows in a given order.

    Token features are slow to compute and depend on one column each, so they are computed once.
    """
    linear = preprocessor.linear
    encoder = replace(preprocessor.encoder, linear=LinearBlock(linear.trends))
    dense_preprocessor = replace(preprocessor, encoder=encoder)
    token_blocks = [
        (vocabulary.column_index, LinearBlock([], [vocabulary]).transform(features))
        for vocabulary in linear.vocabularies
    ]

    def transform_permuted(column: int, order: IndexArray) -> FeatureMatrix:
        values = features.values.copy()
        values[:, column] = values[order, column]
        return join_blocks(
            dense_preprocessor.transform(replace(features, values=values)),
            *(block[order] if index == column else block for index, block in token_blocks),
        )

    return transform_permuted


def _get_sample_size(test: Dataset, metric: Metric) -> int:
    """Return the number of rows to score: more if `metric` depends on a small minority class."""
    if len(test.classes) != 2 or metric.name == "accuracy":
        return _BASE_ROW_COUNT
    minority_fraction = max(int(test.count_classes().min()), 1) / len(test.targets)
    return int(
        np.clip(_MIN_MINORITY_ROWS / minority_fraction, _BASE_ROW_COUNT, 5 * _BASE_ROW_COUNT)
    )
