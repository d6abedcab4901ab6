"""Test rows are paired by their values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from svmflow.project import paths
from svmflow.project.pairing import ScoredRows, pair_rows
from tests.projects import SAMPLE, get_upstream_stages

TABLE = pd.read_csv(SAMPLE).assign(town=np.resize(["=a", "b", None], 2000))


def score_rows(project, rows, **params):
    TABLE[:300].to_csv(project / "table.csv", index=False)
    rows.to_csv(project / "test.csv", index=False)
    project.set({"data.path": "table.csv", "split.test_path": "test.csv", "sigma": 4} | params)
    project.call(*get_upstream_stages("evaluate"), "evaluate")
    return ScoredRows.from_files(project / paths.TEST_ROWS, project / paths.PREDICTIONS)


def test_pairing_is_invariant_to_row_order_and_positive_class(project):
    rows = pd.concat([TABLE[300:400], TABLE[300:310]])
    first = score_rows(project, rows, **{"tune.metric": "log_loss"})
    second = score_rows(project, rows.sample(frac=1, random_state=0), **{"data.positive": "0"})
    assert not np.array_equal(first.predictions.y_true, second.predictions.y_true)
    paired = pair_rows(first, second).predictions
    assert np.array_equal(paired.y_pred, first.predictions.y_pred)
    assert paired.scores == pytest.approx(first.predictions.scores, abs=0.01)
    assert paired.probabilities == pytest.approx(first.predictions.probabilities, abs=0.01)
    expected = project.read_metrics("scores")["test"]["log_loss"]
    assert log_loss(paired.y_true, paired.probabilities) == pytest.approx(expected, abs=1e-6)


def test_runs_with_and_without_log_target_are_paired_in_target_unit(project):
    rows = TABLE[300:400]
    params = {"task": "regression", "data.target": "weight_kg", "tune.metric": "mape"}
    plain = score_rows(project, rows, **params)
    transformed = score_rows(project, rows[::-1], **params, target_transform="log")
    paired = pair_rows(plain, transformed).predictions
    assert paired.y_true.tolist() == rows.weight_kg.tolist()
    assert paired.y_pred == pytest.approx(plain.predictions.y_pred, rel=0.2)
    assert not np.array_equal(paired.y_pred, plain.predictions.y_pred)


def test_pairing_ignores_dropped_columns_but_not_changed_values(project):
    rows = TABLE[300:400]
    first = score_rows(project, rows)
    modified = score_rows(project, rows.assign(age=rows.age + (np.arange(100) < 30)))
    assert (pair_rows(first, modified).shared_count, pair_rows(first, modified).predictions) == (
        70,
        None,
    )
    assert (
        pair_rows(first, score_rows(project, rows, **{"data.drop": ["age"]})).predictions
        is not None
    )
