"""The stages' results, compared with reference values from scikit-learn 1.9.1's SVC at tol=1e-8."""

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmflow import load_model
from svmflow.data.dataset import Dataset
from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.utils.storage import load_record
from tests.projects import SAMPLE, get_public_table_path, get_upstream_stages

TO_EVALUATE = (*get_upstream_stages("evaluate"), "evaluate")


@pytest.mark.parametrize(
    ("params", "train", "confusion", "objective", "bias", "cv"),
    [
        ({"sigma": 0.1}, 1.0, [360, 0, 240, 0], -652.7206, -0.3353, 0.6007),
        ({"sigma": 0.5}, 1.0, [360, 0, 240, 0], -645.6250, -0.3287, 0.6000),
        ({"sigma": 1}, 0.9686, [319, 41, 116, 124], -533.7802, -0.2937, 0.7350),
        (
            {"sigma": 1, "kernel_matrix_mb": 0},
            0.9686,
            [319, 41, 116, 124],
            -533.7802,
            -0.2937,
            0.7350,
        ),
        ({"sigma": 2}, 0.8564, [313, 47, 87, 153], -593.4386, -0.3961, 0.7707),
        ({"sigma": 5}, 0.8000, [317, 43, 86, 154], -704.7527, -0.6350, 0.7807),
        ({"class_weight": "balanced"}, 0.9679, [298, 62, 82, 158], -542.6979, -0.2063, 0.7421),
        ({"pca": 5}, 0.8286, [287, 73, 80, 160], -627.3787, -0.2455, 0.7186),
    ],
)
def test_public_fitness_table_matches_reference_values(
    project, params, train, confusion, objective, bias, cv
):
    project.set({"data.path": str(get_public_table_path("fitness_dataset.csv"))} | params)
    project.call(*TO_EVALUATE)
    predictions = pd.read_csv(project / paths.PREDICTIONS)
    assert (
        np.abs(
            np.bincount(2 * predictions.actual + predictions.predicted, minlength=4) - confusion
        ).sum()
        <= 4
    )
    assert project.read_metrics("solver")["objective"] == pytest.approx(objective, abs=0.01)
    assert project.read_metrics("solver")["bias"] == pytest.approx(bias, abs=0.002)
    assert project.read_metrics("scores")["train"]["accuracy"] == pytest.approx(train, abs=2 / 1400)
    assert project.read_metrics("cv")["cv"]["accuracy"] == pytest.approx(cv, abs=2 / 1400)


def test_public_fitness_table_baselines_and_best_candidate(project):
    project.set(
        {"data.path": str(get_public_table_path("fitness_dataset.csv")), "sigma": 20, "C": 100}
    )
    project.call(*TO_EVALUATE, "choose", "tune", "baselines")
    best = project.read_metrics("tuning")["best"]
    assert (best["sigma"], best["C"]) == (20, 100)
    assert project.read_metrics("scores")["test"]["accuracy"] == pytest.approx(0.7883, abs=2 / 600)
    accuracies = {
        name: scores["accuracy"] for name, scores in project.read_metrics("baselines").items()
    }
    assert 0.72 < accuracies.pop("Gradient boosting") < 0.79
    assert list(accuracies.values()) == pytest.approx(
        [0.6, 0.7817, 0.7683, 0.725, 0.78], abs=2 / 600
    )


def test_sample_matches_scikit_learn_pipeline(project):
    project.call(*TO_EVALUATE)
    raw = pd.read_csv(SAMPLE)
    table = raw.assign(smokes=raw.smokes.isin(["yes", "1"]), gender=raw.gender == "M").astype(float)
    labels = table.pop("is_fit")
    train, test = train_test_split(table, test_size=0.3, stratify=labels, random_state=42)
    reference = make_pipeline(
        SimpleImputer(strategy="median"), StandardScaler(), sklearn.svm.SVC(gamma=0.5)
    )
    reference.fit(train, labels[train.index])
    predictions = pd.read_csv(project / paths.PREDICTIONS)
    assert list(predictions.row) == sorted(test.index)
    np.testing.assert_allclose(
        predictions.score, reference.decision_function(table.loc[predictions.row]), atol=3e-3
    )
    assert (
        load_model(project / paths.MODEL).predict(raw.loc[predictions.row]) == predictions.predicted
    ).all()


def test_test_rows_do_not_leak_into_training(project):
    table = pd.read_csv(SAMPLE).assign(town=np.resize(list("abc"), 2000))
    project.set({"data.path": "table.csv", "pca": 6, "tune.C": [1]})
    fitted_paths = [
        paths.ENCODER,
        paths.PREPROCESSOR,
        paths.SOLUTION,
        paths.CV_METRICS,
        paths.TUNING_METRICS,
        paths.GRID,
        paths.MODEL,
    ]

    def run_stages():
        table.to_csv(project / "table.csv", index=False)
        project.call(*TO_EVALUATE, "choose", "tune")
        return [(project / path).read_bytes() for path in fitted_paths], project.read_metrics(
            "scores"
        )["test"]

    before, scores_before = run_stages()
    test_indices = load_record(project / paths.TEST, Dataset).row_indices
    table.loc[test_indices, ["age", "sleep_hours", "smokes", "gender", "town"]] = [
        300,
        np.nan,
        "yes",
        "M",
        "A new town",
    ]
    after, scores_after = run_stages()
    assert after == before
    assert scores_after != scores_before


@pytest.mark.parametrize(
    ("params", "expected_phrases"),
    [
        ({"sigma": 0.2}, ["predicts one class only", "raise sigma"]),
        ({"sigma": 0.5}, ["predicts one class only", "raise sigma"]),
        ({"sigma": 1000}, ["predicts one class only", "lower sigma"]),
        ({"sigma": 1}, ["overfits", "raise sigma"]),
    ],
)
def test_diagnostics_follow_the_search(project, capsys, params, expected_phrases):
    project.set(params | {"tune.max_rows": 300})
    project.call()
    printed = capsys.readouterr().out
    assert all(phrase in printed for phrase in expected_phrases)


@pytest.mark.parametrize(
    "params",
    [
        {"solver": "slsqp"},
        {"kernel": "laplace", "sigma": 9},
        {"kernel": "linear"},
        {"kernel": "poly", "sigma": 3},
        {"kernel": "sigmoid", "sigma": 9},
    ],
)
def test_other_solvers_and_kernels_converge_and_produce_report(project, params):
    pd.read_csv(SAMPLE)[:150].to_csv(project / "table.csv", index=False)
    project.set({"data.path": "table.csv", "tune.sigma": [2, 5], "tune.C": [1]} | params)
    project.call()
    assert project.read_metrics("solver")["kkt_gap"] <= 1e-3


def test_test_rows_of_one_class_have_no_roc_auc(project, capsys):
    table = pd.read_csv(SAMPLE)[:100].assign(is_fit=np.arange(100) < 2)
    table.to_csv(project / "table.csv", index=False)
    project.set({"data.path": "table.csv", "test_size": 0.1, "tune.metric": "roc_auc"})
    project.call()
    assert project.read_metrics("scores")["test"]["roc_auc"] is None
    assert "Test ROC AUC none" in capsys.readouterr().out
    assert "give no ROC curve" in (project / paths.REPORT).read_text()


def test_zero_folds_disable_search_and_probabilities(project):
    project.set({"cv.folds": 0})
    project.call()
    assert project.read_metrics("cv") == {"cv": {}} and project.read_metrics("tuning") == {
        "best": {}
    }
    with pytest.raises(InputError, match="no probabilities"):
        load_model(project / paths.MODEL).predict_proba(pd.read_csv(SAMPLE))
