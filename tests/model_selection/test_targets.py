"""The log-transformed target, and tuning by MAPE, RMSLE and log loss."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from svmflow import AutoSVC, AutoSVR, load_model
from svmflow.errors import InputError
from svmflow.svm.predictors import TargetScale
from tests.models import make_plant_table

PLAIN = {"scaling": "standard", "column_weights": "none", "kernel": "rbf", "loss": "hinge"}
FIXED = PLAIN | {"sigma": 2, "C": 1, "cv.folds": 3, "linear_term": False}
LOG = FIXED | {"target_transform": "log"}


def make_lognormal_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    return X, np.exp(5 + X.a + X.b / 2 + rng.normal(0, 0.2, row_count))


def test_log_target_matches_scikit_learn_after_saving(tmp_path):
    (X, y), (X_new, y_new) = make_lognormal_table(400), make_lognormal_table(2000, 1)
    AutoSVR(params=LOG | {"tol": 1e-8}).fit(X, y).save(tmp_path / "model.npz")
    model = load_model(tmp_path / "model.npz")
    reference = TransformedTargetRegressor(
        make_pipeline(StandardScaler(), SVR(gamma=1 / 8, tol=1e-8)), transformer=StandardScaler()
    ).fit(X, np.log(y))
    y_pred = model.predict(X_new)
    assert y_pred == pytest.approx(np.exp(reference.predict(X_new)), rel=1e-4)
    lower, upper = model.predict_interval(X_new).T
    assert ((lower > 0) & (lower <= y_pred) & (y_pred <= upper)).all()
    for is_in_half in y_pred < np.median(y_pred), y_pred >= np.median(y_pred):
        assert 0.86 < y_new.between(lower, upper)[is_in_half].mean() < 0.96


def test_log_target_with_zeros_is_invariant_to_unit():
    counts = np.random.default_rng(0).poisson(2, 200).astype(float)
    scale, small_scale = (TargetScale.from_targets(counts * unit, "log") for unit in (1, 1e-6))
    assert scale.apply_log(counts) == pytest.approx(np.log1p(counts))
    assert small_scale.transform(counts * 1e-6) == pytest.approx(scale.transform(counts))
    assert scale.inverse_transform(scale.transform(counts)) == pytest.approx(counts)
    extremes = scale.clip(scale.inverse_transform(np.array([-1e9, 1e9])))
    assert extremes[0] == 0 and np.isfinite(extremes[1] ** 2)


def test_invalid_targets_raise_input_error():
    X, y = make_lognormal_table(60)
    with pytest.raises(InputError, match="a training target is negative"):
        AutoSVR(params=LOG).fit(X, y.mask(y.index == 7, -1))
    with pytest.raises(InputError, match="mape is undefined where the target is 0, as in 1 of 60"):
        AutoSVR(metric="mape").fit(X, y.mask(y.index == 7, 0))
    with pytest.raises(InputError, match="target_transform is for regression"):
        AutoSVC(params=LOG).fit(X, y > 100)


@pytest.mark.parametrize(
    ("params", "first_target", "expected"),
    [
        ({}, 100, "log"),
        ({"target_transform": "none"}, 100, "none"),
        ({"tune.max_rows": 100}, -1, "none"),
    ],
)
def test_log_is_selected_unless_fixed_or_undefined(params, first_target, expected):
    X, y = make_lognormal_table(250)
    X.loc[::25, "c"], y[0] = np.nan, first_target
    model = AutoSVR(metric="mae", params={"cv.folds": 3, "sigma": 4, "C": 1} | params).fit(X, y)
    assert model.params_["target_transform"] == expected
    assert model.params_["missing_indicator"]


def test_log_is_not_selected_for_additive_noise():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.exponential(size=(200, 2)), columns=list("ab"))
    params = {"kernel": "linear", "scaling": "standard", "column_weights": "none", "C": 1}
    model = AutoSVR(params=params).fit(X, 1 + X.a + X.b + rng.normal(0, 0.1, 200))
    assert model.params_["target_transform"] == "none"
    assert not model.params_["missing_indicator"]


@pytest.mark.parametrize("target", ["two", "four"])
def test_cross_validated_log_loss_estimates_new_rows(target):
    table, new_data = (make_plant_table(600, seed, target) for seed in (0, 1))
    model = AutoSVC(metric="log_loss", params=PLAIN).fit(table.drop(columns="y"), table.y)
    expected = metrics.log_loss(new_data.y, model.predict_proba(new_data))
    assert model.model_.training.cv_scores["log_loss"] == pytest.approx(expected, rel=0.2)
    assert expected < 0.6 * np.log(table.y.nunique())
