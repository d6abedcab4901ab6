"""Regression through the pipeline's stages."""

import re

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import KFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmflow import load_model
from svmflow.evaluation.results import EvaluationResult
from svmflow.project import paths
from svmflow.utils.storage import load_record
from tests.projects import STAGES, get_public_table_path, get_upstream_stages

REGRESSION = {"task": "regression", "tune.metric": "rmse", "data.path": "table.csv"}
REGRESSION_FIGURES = [
    *("Actual vs. predicted", "Distribution of predictions", "Residuals vs. predicted"),
    *("Distribution of residuals", "Calibration of the prediction intervals"),
    *("Grid search", "Score vs. sigma"),
]


def read_page_text(project):
    return re.sub('src="[^"]*"', "", (project / paths.REPORT).read_text())


def get_figure_titles(project):
    return re.findall('alt="([^"]*)"', read_page_text(project))


def make_price_table(row_count):
    """The noise is proportional to the price."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=list("abc"))
    logarithm = 0.6 * table.a + 0.2 * table.b + 0.15 * rng.standard_normal(row_count)
    return table.assign(price=(250_000 * np.exp(logarithm)).round(2))


def compute_coverage_by_tercile(project):
    predictions = pd.read_csv(project / paths.PREDICTIONS)
    is_covered = predictions.actual.between(predictions.lower, predictions.upper)
    assert project.read_metrics("scores")["test"]["coverage"] == pytest.approx(
        is_covered.mean(), 1e-5
    )
    return is_covered.groupby(pd.qcut(predictions.predicted, 3)).mean()


def test_regression_matches_scikit_learn_pipeline(project):
    table = make_price_table(2400)
    table.to_csv(project / "table.csv", index=False)
    # At the default tol, the path of the solver moves a few rows across their intervals.
    params = {"data.target": "price", "sigma": 2, "C": 3, "epsilon": 0.05, "tol": 1e-6}
    project.set(REGRESSION | params | {"tune.sigma": [0.1, 2], "tune.C": [3]})
    project.call()

    train, test = train_test_split(table, test_size=0.3, random_state=42)
    reference = TransformedTargetRegressor(
        make_pipeline(StandardScaler(), sklearn.svm.SVR(gamma=1 / 8, C=3, epsilon=0.05)),
        transformer=StandardScaler(),
    )
    features, folds = list("abc"), KFold(5, shuffle=True, random_state=42)
    cv = -cross_val_score(
        reference, train[features], train.price, cv=folds, scoring="neg_root_mean_squared_error"
    )
    reference.fit(train[features], train.price)
    predictions = pd.read_csv(project / paths.PREDICTIONS)
    assert list(predictions.row) == sorted(test.index) and list(predictions.actual) == list(
        table.price[predictions.row]
    )
    expected = reference.predict(table.loc[predictions.row, features])
    np.testing.assert_allclose(predictions.predicted, expected, atol=0.005 * table.price.std())
    scores = project.read_metrics("scores")
    assert scores["test"]["r2"] == pytest.approx(
        reference.score(test[features], test.price), abs=1e-3
    )
    assert {"rmse", "mae", "r2"} <= scores["test"].keys() and "rmse" in scores["train"]
    assert project.read_metrics("cv")["cv"]["rmse"] == pytest.approx(cv.mean(), rel=2e-3)
    assert project.read_metrics("tuning")["best"]["sigma"] == 2
    assert project.read_metrics("baselines")["The mean"]["rmse"] > 2 * scores["test"]["rmse"]
    assert compute_coverage_by_tercile(project).between(0.84, 0.95).all()

    project.run("svmflow", "predict", "table.csv", "-o", "out.csv")
    predicted = pd.read_csv(project / "out.csv").iloc[predictions.row, -4:-1]
    np.testing.assert_allclose(
        predicted, predictions[["predicted", "lower", "upper"]], rtol=1e-5, atol=1
    )
    model = load_model(project / paths.MODEL)
    np.testing.assert_allclose(
        model.predict(table.loc[predictions.row]), predictions.predicted, 1e-5, 1
    )

    tracked_outputs = [
        name
        for stage in STAGES.values()
        for kind in ("outs", "metrics", "plots")
        for entry in stage.get(kind, [])
        if isinstance(entry, dict)
        for name in entry
    ]
    assert not {str(paths.COMPARISON_FIGURE), str(paths.DECISION_FIGURE)} & set(tracked_outputs)
    text = "".join(
        (project / name).read_text() for name in tracked_outputs if name.endswith(("csv", "json"))
    )
    for path in paths.CONFUSION, paths.ROC, paths.PRECISION_RECALL, paths.CLASSIFICATION_REPORT:
        assert len((project / path).read_text().splitlines()) == 1
    assert get_figure_titles(project) == REGRESSION_FIGURES
    assert not re.search("Confusion|ROC|Recall", read_page_text(project))
    assert "rmse" in text and not any(f"{price:.2f}" in text for price in table.price)


@pytest.mark.parametrize(
    ("name", "sigma", "C"), [("concrete", 2, 30), ("insurance", 3, 10), ("house", 10, 10)]
)
def test_intervals_cover_the_public_tables(project, name, sigma, C):
    table = get_public_table_path(f"{name}.csv")
    target = pd.read_csv(table, nrows=1).columns[-1]
    project.set(
        REGRESSION | {"data.path": str(table), "data.target": target, "sigma": sigma, "C": C}
    )
    project.call(*get_upstream_stages("evaluate"), "evaluate")
    terciles = compute_coverage_by_tercile(project)
    assert 0.85 <= terciles.mean() <= 0.95 and min(terciles.iloc[[0, 2]]) >= 0.8


@pytest.mark.parametrize("params", [{"cv.folds": 0}, {"epsilon": 10}, {"test_size": 0.03}])
def test_degenerate_regression_produces_report(project, params):
    make_price_table(30).to_csv(project / "table.csv", index=False)
    project.set(REGRESSION | {"data.target": "price", "tune.sigma": [2], "tune.C": [1]} | params)
    project.call()
    assert "Test RMSE" in (project / paths.REPORT).read_text()


def test_time_series_report_plots_target_over_time(project):
    rng, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=100)
    table = pd.DataFrame({"day": dates.repeat(2), "x": rng.normal(size=200)})
    table["sales"] = (np.arange(200) / 10 + table.x).round(2)
    table.to_csv(project / "table.csv", index=False)
    project.set(REGRESSION | {"data.target": "sales", "split.time": "day", "cv.folds": 2})
    project.set({"tune.sigma": [2], "tune.C": [1]})
    project.call()
    assert get_figure_titles(project) == ["Target over time", *REGRESSION_FIGURES]
    timeline = load_record(project / paths.EVALUATION, EvaluationResult).timeline
    days = np.append(timeline.train.x, timeline.actual.x).astype("datetime64[D]")
    assert list(days) == list(dates)
    means = np.append(timeline.train.y, timeline.actual.y)
    np.testing.assert_allclose(means, table.groupby("day").sales.mean())
