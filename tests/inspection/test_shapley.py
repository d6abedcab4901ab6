"""Compare each SHAP algorithm with brute-force enumeration of all coalitions."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svmflow.data.dataset import Dataset
from svmflow.inspection.explainer import explain_rows
from svmflow.inspection.importance import compute_permutation_importance
from svmflow.metrics.scores import METRICS
from svmflow.model.files import read_model
from svmflow.model.inference import read_rows
from svmflow.model.table_model import TableModel, transform_without_projection
from svmflow.monitoring.summary import BACKGROUND_ROW_COUNT, select_background_rows
from svmflow.project import paths
from svmflow.svm.multiclass import get_class_pairs
from svmflow.utils.storage import load_record
from tests.models import (
    add_correlated_columns,
    make_plant_table,
    make_review_table,
    make_store_table,
    train_model_file,
)
from tests.projects import SAMPLE


def compute_exact_shapley(predict, row, background):
    column_count = len(row)
    coalitions = np.array(list(itertools.product([False, True], repeat=column_count)))
    mixed = np.where(coalitions[:, None, :], row, background)
    coalition_values = (
        predict(mixed.reshape(-1, column_count)).reshape(len(coalitions), -1).mean(axis=1)
    )
    shap_values = np.zeros(column_count)
    for index, members in enumerate(coalitions):
        for column in np.flatnonzero(~members):
            gain = (
                coalition_values[index + 2 ** (column_count - 1 - column)] - coalition_values[index]
            )
            shap_values[column] += gain / (
                column_count * math.comb(column_count - 1, members.sum())
            )
    return coalition_values[0], shap_values


def assert_matches_exact_shapley(model: TableModel, table, row_count, tolerance):
    """Explain the first `row_count` rows of `table`, using its last rows as the background."""
    features = read_rows(model, table).get_features()
    background = features.take(slice(-24, None))
    X = transform_without_projection(model.preprocessor, background)
    means = model.preprocessor.linear.transform(background).sum(axis=0) / len(X)
    model = replace(model, training=replace(model.training, background=X, linear_means=means))
    explanations = explain_rows(model, features.take(slice(row_count)))
    pairs = list(zip(*get_class_pairs(len(model.classes)), strict=True))
    for row in range(row_count):
        output, sign = 0, 1
        if len(model.classes) > 2:
            class_pair = explanations.y_pred[row], explanations.runner_up_classes[row]
            output, sign = (
                pairs.index(tuple(sorted(class_pair))),
                np.sign(class_pair[0] - class_pair[1]),
            )

        def predict(values, output=output, sign=sign):
            X = model.preprocessor.transform(replace(features, values=values))
            if not model.classes:
                return model.regressor.predict_values(X)
            return sign * model.svm.compute_decision_values(X)[:, output]

        baseline, shap_values = compute_exact_shapley(
            predict, features.values[row], background.values
        )
        largest = np.abs(shap_values).max()
        assert np.abs(explanations.shap_values[row] - shap_values).max() <= tolerance * largest
        assert explanations.baselines[row] == pytest.approx(baseline, abs=1e-3 * largest)
        total = explanations.baselines[row] + explanations.shap_values[row].sum()
        assert total == pytest.approx(predict(features.values[row : row + 1])[0], abs=1e-9)


@pytest.mark.parametrize(
    ("target", "params", "tolerance"),
    [
        ("two", {"kernel": "rbf"}, 1e-4),
        ("four", {"kernel": "laplace", "sigma": 5}, 1e-4),
        ("continuous", {"kernel": "rbf", "sigma": 0.7}, 1e-4),
        ("two", {"kernel": "laplace", "scaling": "robust", "column_weights": "learned"}, 1e-4),
        ("four", {"kernel": "linear", "pca": 3}, 1e-4),
        ("continuous", {"kernel": "linear"}, 1e-4),
        ("four", {"kernel": "poly", "coef0": 1}, 0.02),
        ("two", {"kernel": "sigmoid"}, 0.02),
        ("continuous", {"kernel": "laplace", "pca": 4}, 0.02),
    ],
)
def test_shap_values_match_definition(tmp_path, target, params, tolerance):
    model = read_model(
        train_model_file(tmp_path, make_plant_table(200, target=target), cv__folds=0, **params)
    )
    assert_matches_exact_shapley(model, make_plant_table(40, seed=1), 4, tolerance)


@pytest.mark.parametrize(("target", "has_contrasts"), [("continuous", True), ("four", False)])
def test_learned_kernel_matches_definition(tmp_path, target, has_contrasts):
    table = make_store_table(340, target).assign(review=make_review_table(340).review)
    if has_contrasts:
        table = add_correlated_columns(table).drop(columns="open")
    params = {"kernel": "learned", "linear_term": True, "missing_indicator": True}
    model = read_model(train_model_file(tmp_path, table[:300], cv__folds=0, **params))
    assert model.preprocessor.encoder.get_code_mask().any() and model.svm.kernel.is_sum
    assert bool(model.preprocessor.scaler.contrasts) == has_contrasts
    rows = table[300:].reset_index(drop=True)
    rows.loc[0, "region"], rows.loc[1, "region"], rows.loc[2, "branch"] = "abroad", None, 101
    model = replace(model, svm=replace(model.svm, tol=0.0))  # No float32.
    assert_matches_exact_shapley(model, rows, 3, 1e-8)


def make_mixed_table(row_count, seed, target):
    """Add text, tags and a date that depend on the target, and a high-cardinality category."""
    table = make_plant_table(row_count, seed, target)[["height", "noise", "y"]]
    rng, ranks = np.random.default_rng(seed), table.y.rank(pct=True).to_numpy()
    words = np.array(
        [f"{first}{second}" for first in ("ka", "lo", "mi", "nu") for second in "bdfgrst"]
    )
    indices = (20 * ranks[:, None] + rng.integers(0, 8, (row_count, 7))).astype(int)
    hours = 5000 * ranks + rng.integers(0, 3000, row_count)
    return table.assign(
        review=[" ".join(row) for row in words[indices]],
        tags=[";".join(set(row)) for row in words[indices[:, :3]]],
        shop=[f"s{number}" for number in rng.integers(0, 150, row_count)],
        sold=pd.Timestamp("2024-01-01") + pd.to_timedelta(hours.round(), unit="h"),
    )


@pytest.mark.parametrize(
    ("target", "params", "tolerance"),
    [
        ("two", {"kernel": "rbf"}, 1e-4),
        ("four", {"kernel": "laplace", "sigma": 9, "column_weights": "learned"}, 1e-4),
        ("continuous", {"kernel": "linear", "linear_term": True}, 1e-4),
        ("continuous", {"kernel": "rbf", "pca": 4, "linear_term": True}, 0.02),
    ],
)
def test_shap_values_match_definition_for_a_sum_of_kernels(tmp_path, target, params, tolerance):
    table = make_mixed_table(400, 0, target)
    params |= {"missing_indicator": True, "split__time": "none", "split__group": "none"}
    model = read_model(train_model_file(tmp_path, table, cv__folds=0, **params))
    analyzers = {item.analyzer for item in model.preprocessor.linear.vocabularies}
    assert {"words", "characters", "tags"} <= analyzers
    assert model.feature_names == list(table.columns.drop("y"))
    assert_matches_exact_shapley(model, make_mixed_table(40, 1, target), 3, tolerance)


def test_log_target_rescales_shap_values_of_the_logarithm(tmp_path):
    table = make_plant_table(200, target="continuous")
    table["y"] *= np.exp((table.height - 50) / 8)  # A trend of the logarithm.
    params = {"cv__folds": 0, "linear_term": True, "tol": 1e-9}
    model = read_model(train_model_file(tmp_path / "a", table, target_transform="log", **params))
    log_model = read_model(
        train_model_file(tmp_path / "b", table.assign(y=np.log(table.y)), **params)
    )
    assert model.preprocessor.linear.trends
    new_data = make_plant_table(40, seed=1)
    assert_matches_exact_shapley(log_model, new_data, 3, 1e-4)
    features = read_rows(model, new_data).get_features()
    actual, logs = explain_rows(model, features), explain_rows(log_model, features)
    assert actual.baselines == pytest.approx(np.exp(logs.baselines))
    factors = (np.exp(logs.y_pred) - np.exp(logs.baselines)) / (logs.y_pred - logs.baselines)
    assert actual.shap_values == pytest.approx(
        logs.shap_values * factors[:, None], rel=1e-4, abs=1e-3
    )
    assert actual.baselines + actual.shap_values.sum(axis=1) == pytest.approx(actual.y_pred)


def test_permutation_importance_shuffles_a_text_column_whole(tmp_path):
    table = make_mixed_table(500, 0, "two")[["noise", "review", "y"]]
    model = read_model(train_model_file(tmp_path, table, cv__folds=3))
    test = load_record(tmp_path / paths.TEST, Dataset)
    for name in "accuracy", "log_loss":
        noise, review = compute_permutation_importance(
            model, test, METRICS[name], 0, lambda _: None
        )
        assert abs(noise) < 0.05 and review > 0.3


@pytest.mark.parametrize(("params", "tolerance"), [({}, 1e-4), ({"pca": 6}, 0.02)])
def test_shap_values_match_definition_for_ten_columns(tmp_path, params, tolerance):
    table = pd.read_csv(SAMPLE).rename(columns={"is_fit": "y"})
    model = read_model(train_model_file(tmp_path, table[:400], cv__folds=0, **params))
    assert_matches_exact_shapley(model, table[400:500], 3, tolerance)


def test_quadrature_adapts_to_narrow_kernel(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 13))).add_prefix("x")
    table["y"] = (table.x0 * table.x1 + table.x2).round(3)
    model = read_model(train_model_file(tmp_path, table, sigma=1, cv__folds=0))
    assert_matches_exact_shapley(model, table, 1, 1e-4)


def test_shap_values_are_independent_of_batch(tmp_path):
    for params in {}, {"pca": 3}:
        model = read_model(train_model_file(tmp_path, make_plant_table(200), cv__folds=0, **params))
        features = read_rows(model, make_plant_table(23, seed=1)).get_features()
        single_row_values = explain_rows(model, features.take(slice(21, 22))).shap_values[0]
        assert (explain_rows(model, features).shap_values[21] == single_row_values).all()


def test_background_represents_training_distribution(tmp_path):
    table = make_plant_table(3000).sort_values("height")
    model = read_model(train_model_file(tmp_path, table[::10], cv__folds=0))
    features = read_rows(model, table).get_features()
    row_indices = select_background_rows(features)
    assert len(set(row_indices)) == BACKGROUND_ROW_COUNT == len(model.training.background)
    X = model.preprocessor.transform(features)
    # A simple random sample's means would have a standard error of 0.09 standard deviations.
    assert (np.abs(X[row_indices].mean(0) - X.mean(0)) < 0.06 * X.std(0)).all()
    vectors = {tuple(vector) for vector in model.svm.support_vectors}
    assert sum(tuple(point) not in vectors for point in model.training.background) > 30
