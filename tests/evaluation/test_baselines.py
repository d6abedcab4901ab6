import os
import pickle
import platform
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from svmflow import workflow
from svmflow.config import DEFAULT_CONFIG
from svmflow.evaluation import baselines
from svmflow.evaluation.baseline_features import BaselineFeatures, compute_svd_basis
from svmflow.io.columnar import read_frame
from svmflow.metrics.scores import METRICS
from tests.kernels.test_same_bits import OLDEST
from tests.models import make_review_table
from tests.projects import ROOT

REGRESSION = {"task": "regression", "tune.metric": "r2"}
BOOSTING, FOREST = "Gradient boosting", "Random forest"


def split_table(table, params=None):
    """Return the first three quarters of `table`, the last quarter, and the configuration."""
    config = DEFAULT_CONFIG.with_params({"data.target": "y"} | (params or {}))
    dataset = workflow.build_dataset(read_frame(table, ["y"]), config)
    train_indices, test_indices = np.split(np.arange(len(table)), [3 * len(table) // 4])
    return dataset.take(train_indices), dataset.take(test_indices), config


def score_baselines(table, params=None):
    train, test, config = split_table(table, params)
    models = baselines.run_baselines(train, test, config).models
    return {model.name: METRICS[config.tune.metric].compute(model.predictions) for model in models}


def test_row_limits_apply_to_all_baselines_except_boosting(monkeypatch):
    monkeypatch.setattr(baselines, "MAX_ROWS", 30)  # Too few for boosting to make one split.
    monkeypatch.setattr(baselines, "MAX_SVM_ROWS", 299)
    x = np.random.default_rng(0).normal(size=400)
    result = baselines.run_baselines(
        *split_table(pd.DataFrame({"x": x, "y": 2 * x + np.sin(50 * x) / 4}), REGRESSION)
    )
    assert [len(model.predictions) for model in result.models] == [30] * 5
    assert "SVM is skipped above 299 training rows" in result.notes[0]
    (boosting,) = (model for model in result.models if model.name == BOOSTING)
    assert METRICS["r2"].compute(boosting.predictions) > 0.8


def test_baselines_accept_sparse_one_hot_features():
    codes = np.random.default_rng(0).integers(0, 40, (400, 14))
    codes[:, 0] %= 8
    table = pd.DataFrame(codes).map("k{}".format).add_prefix("c").assign(y=codes[:, 0] % 2)
    constant_score, *scores = score_baselines(table).values()
    assert min(scores) > constant_score + 0.1


@pytest.mark.parametrize("missing_indicator", [False, True])
def test_trees_get_missing_values_and_other_models_get_the_indicator(missing_indicator):
    rng = np.random.default_rng(0)
    is_missing = rng.random(400) < 0.4
    loans = np.where(is_missing, np.nan, rng.choice([0, 1, 1, 1, 2], 400))
    table = pd.DataFrame({"loans": loans, "y": is_missing})
    scores = score_baselines(table, {"missing_indicator": missing_indicator})
    assert scores[BOOSTING] == scores[FOREST] == 1
    assert (scores["Logistic regression"] > 0.8) == missing_indicator


def test_column_with_no_training_value_is_accepted():
    x = np.random.default_rng(0).normal(size=120)
    table = pd.DataFrame({"x": x, "late": np.where(np.arange(120) >= 90, x**2, np.nan), "y": x > 0})
    assert score_baselines(table)[BOOSTING] > 0.8


def test_log_target_applies_to_all_but_the_constant_baseline():
    x = np.random.default_rng(0).uniform(0, 5, 200)
    table = pd.DataFrame({"x": x, "y": np.exp(x + np.sin(50 * x) / 20)})
    scores = score_baselines(table, REGRESSION | {"target_transform": "log", "tune.metric": "rmse"})
    train_y, test_y = table.y[:150], table.y[150:]
    assert scores["The mean"] == pytest.approx(np.sqrt(np.mean((test_y - train_y.mean()) ** 2)))
    assert scores["Ridge regression"] < 0.1 * scores["The mean"]


def test_every_baseline_has_a_log_loss():
    x = np.random.default_rng(0).normal(size=200)
    table = pd.DataFrame({"x": x, "y": x > 0.5})
    constant_loss, *losses = score_baselines(table, {"tune.metric": "log_loss"}).values()
    frequency = table.y[:150].mean()
    expected = -np.log(np.where(table.y[150:], frequency, 1 - frequency)).mean()
    assert constant_loss == pytest.approx(expected, abs=1e-3)
    assert len(losses) == 4 and all(loss < constant_loss for loss in losses)


def test_trees_learn_from_categories_beyond_the_one_hot_limit():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 250, 2000)
    table = pd.DataFrame(
        {"shop": [f"s{code}" for code in codes], "y": rng.random(250)[codes] > 0.5}
    )
    assert score_baselines(table, {"data.categorical": ["shop"]})[BOOSTING] > 0.95


@pytest.mark.parametrize(
    ("target", "params", "linear_name"),
    [
        ("two", {}, "TF-IDF + logistic regression"),
        ("continuous", REGRESSION, "TF-IDF + ridge regression"),
    ],
)
def test_baselines_learn_from_text(target, params, linear_name):
    scores = score_baselines(make_review_table(320, target), params)
    assert min(scores[linear_name], scores[BOOSTING]) > 0.85


def test_dense_learners_get_compact_text():
    train, test, config = split_table(make_review_table(200)[["review", "y"]])
    features = BaselineFeatures.fit(train, test, np.arange(150), config)
    assert features.build_scaled()[0].X.shape == features.build_ordinal()[0].X.shape == (150, 31)
    X = features.build_sparse()[0].X
    assert sparse.issparse(X) and X.shape[1] > 1000


def test_svd_basis_matches_lapack_and_tolerates_low_rank():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3)) * [100, 10, 1] @ rng.normal(size=(3, 40))
    basis = compute_svd_basis(sparse.csr_array(X), 5)
    np.testing.assert_allclose(np.abs(np.linalg.svd(X)[2][:3] @ basis[:, :3]), np.eye(3), atol=1e-6)
    assert not basis[:, 3:].any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_predictions_are_identical_on_an_older_processor():
    inputs = split_table(make_review_table(200))
    script = (
        "import pickle, sys; from svmflow import workflow; "
        "pickle.dump(workflow.run_baselines(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(inputs),
        cwd=ROOT,
        env=os.environ | OLDEST,
    )
    actual, expected = pickle.loads(output), baselines.run_baselines(*inputs)
    np.testing.assert_array_equal(actual.forest_importances, expected.forest_importances)
    for actual_model, expected_model in zip(actual.models, expected.models, strict=True):
        np.testing.assert_equal(vars(actual_model.predictions), vars(expected_model.predictions))
