"""The metric and the decision threshold, from params.yaml to the verdict and the predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from svmflow import load_model
from svmflow.errors import InputError
from svmflow.project import paths

FAST_PARAMS = {
    "data.path": "table.csv",
    "data.target": "y",
    "tune.sigma": [3],
    "tune.C": [1],
    "sigma": 3,
}
THRESHOLD_STAGES = "baselines", "export", "evaluate", "plot"


def make_imbalanced_table(row_count, signal=1.0, class_count=2):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((row_count, 4)), columns=list("abcd"))
    risk = signal * (table.a + table.b / 2) + rng.standard_normal(row_count)
    return table.assign(
        y=(risk > np.quantile(risk, 0.88)) * (1 + (table.c > 0) * (class_count - 2))
    )


def test_verdict_uses_tune_metric(project, capsys):
    make_imbalanced_table(1500).to_csv(project / "table.csv", index=False)
    project.set(FAST_PARAMS | {"class_weight": "balanced", "tune.metric": "balanced_accuracy"})
    project.call()
    scores, baselines = project.read_metrics("scores")["test"], project.read_metrics("baselines")
    assert baselines["Majority class"]["accuracy"] > scores["accuracy"] + 0.05
    assert baselines["Logistic regression"]["balanced_accuracy"] > 0.7  # It is weighted too.
    assert "Gradient boosting" in baselines
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert verdict.startswith("By balanced accuracy") and "Majority" not in verdict
    assert "balanced_accuracy" in project.read_metrics("cv")["cv"]
    assert "cv_balanced_accuracy" in project.read_metrics("tuning")["best"]


@pytest.mark.parametrize(("signal", "has_no_skill"), [(0, True), (1, False)])
def test_verdict_reports_no_skill_only_for_random_labels(project, capsys, signal, has_no_skill):
    make_imbalanced_table(600, signal).to_csv(project / "table.csv", index=False)
    project.set(FAST_PARAMS | {"C": 0.1})  # Every label is then the majority class.
    project.call()
    assert ("not significantly better than a constant" in capsys.readouterr().out) == has_no_skill


def test_threshold_applies_to_all_outputs_without_refitting(project):
    table = make_imbalanced_table(3000)
    table.to_csv(project / "table.csv", index=False)
    project.set(FAST_PARAMS | {"tune.metric": "f1"})
    project.call()
    at_margin = project.read_metrics("scores")["test"]
    project.set({"threshold": "recall 0.8"})
    project.call(*THRESHOLD_STAGES)

    scores, predictions = (
        project.read_metrics("scores")["test"],
        pd.read_csv(project / paths.PREDICTIONS),
    )
    assert at_margin["recall"] < 0.5 and scores["recall"] == pytest.approx(0.8, abs=0.08)
    assert scores["roc_auc"] == at_margin["roc_auc"]
    assert scores["f1"] == pytest.approx(
        metrics.f1_score(predictions.actual, predictions.predicted), abs=1e-6
    )
    assert project.read_metrics("cv")["cv"]["f1"] == pytest.approx(scores["f1"], abs=0.06)
    assert project.read_metrics("baselines")["Logistic regression"]["recall"] > 0.7
    assert (
        load_model(project / paths.MODEL).predict(table.loc[predictions.row])
        == predictions.predicted
    ).all()
    project.run("svmflow", "predict", "table.csv", "-o", "out.csv")
    assert list(pd.read_csv(project / "out.csv").predicted[predictions.row]) == list(
        predictions.predicted
    )

    project.set({"threshold": 0.3})
    project.call("export")
    model = load_model(project / paths.MODEL)
    assert (model.predict(table) == (model.predict_proba(table)[:, 1] > 0.3)).all()


@pytest.mark.parametrize(
    ("class_count", "params", "message"),
    [
        (3, {"threshold": "best"}, "threshold needs two classes, and there are 3"),
        (2, {"threshold": "best", "cv.folds": 0}, "Set cv.folds to 2 or more"),
        (2, {"threshold": "often"}, "threshold must be margin, best, a probability"),
        (2, {"tune.metric": "rmse"}, "rmse does not suit classification"),
        (2, {"task": "regression"}, "accuracy does not suit regression. Use rmse, mae"),
        (2, {"task": "regression", "tune.metric": "r2", "threshold": 0.5}, "is for classes"),
    ],
)
def test_parameter_incompatible_with_task_raises(project, class_count, params, message):
    make_imbalanced_table(200, class_count=class_count).to_csv(project / "table.csv", index=False)
    project.set(FAST_PARAMS | params)
    with pytest.raises(InputError, match=message):
        project.call()


def test_log_loss_ranks_baselines_and_is_reproducible_from_predictions_file(project, capsys):
    make_imbalanced_table(300, class_count=3).to_csv(project / "table.csv", index=False)
    project.set(FAST_PARAMS | {"tune.metric": "log_loss", "cv.folds": 2, "sigma": 0.7, "C": 30})
    project.call()
    predictions = pd.read_csv(project / paths.PREDICTIONS)
    expected = metrics.log_loss(predictions.actual, predictions.filter(like="probability_"))
    assert project.read_metrics("scores")["test"]["log_loss"] == pytest.approx(expected, abs=1e-5)
    assert all(scores["log_loss"] > 0 for scores in project.read_metrics("baselines").values())
    assert "By log loss, significantly better than this SVM" in capsys.readouterr().out
