import datetime
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import PartialDependenceDisplay, permutation_importance
from sklearn.model_selection import cross_val_score

from svmflow import load_model
from svmflow.errors import InputError
from svmflow.io.columnar import read_frame
from svmflow.model.files import read_model
from svmflow.model.inference import InferenceData, read_rows
from tests.models import FIXTURES, make_plant_table, train_model_file
from tests.projects import ROOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OLD_MODEL = read_model(FIXTURES / "format_1/two_rbf.npz")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        target: load_model(
            train_model_file(tmp_path_factory.mktemp(target), make_plant_table(300, target=target))
        )
        for target in ("two", "four", "continuous")
    }


def make_new_data(target):
    table = make_plant_table(120, seed=1, target=target)
    return table.drop(columns="y"), table.y


@pytest.mark.parametrize("target", ["two", "four", "continuous"])
def test_scikit_learn_tools_accept_loaded_model(models, target):
    model, (X, y) = pickle.loads(pickle.dumps(models[target])), make_new_data(target)
    assert (is_regressor if target == "continuous" else is_classifier)(model)
    assert list(model.feature_names_in_) == list(X.columns)
    score = metrics.r2_score if target == "continuous" else metrics.accuracy_score
    assert model.score(X, y) == score(y, models[target].predict(X)) > 0.6
    importances = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert min(importances[:2]) > 2 * abs(importances[4])
    options = {"target": "D"} if target == "four" else {}
    display = PartialDependenceDisplay.from_estimator(
        model,
        X,
        ["height", "soil"],
        categorical_features=["soil"],
        grid_resolution=4,
        ax=Figure().subplots(1, 2),
        **options,
    )
    sign = -1 if target == "two" else 1  # The curve is that of classes_[1], which is "usual".
    assert (sign * np.diff(display.lines_[0].get_ydata()) > 0).all()


def test_classes_are_sorted_whichever_is_positive(models):
    model, (X, y) = models["two"], make_new_data("two")
    assert (list(model.classes_), model.positive_class_) == (["tall", "usual"], "tall")
    is_tall, probabilities = y == "tall", model.predict_proba(X)[:, 0]
    decisions = -model.decision_function(X)
    assert ((decisions > 0) == (model.predict(X) == "tall")).all()
    assert metrics.roc_auc_score(y, model.predict_proba(X)[:, 1]) > 0.9
    voting = VotingClassifier([("svm", FrozenEstimator(model))], voting="soft")
    for wrapper in voting, CalibratedClassifierCV(FrozenEstimator(model)):
        assert wrapper.fit(X, y).score(X, y) > 0.8
    expected = {
        "roc_auc": metrics.roc_auc_score(is_tall, decisions),
        "neg_log_loss": -metrics.log_loss(is_tall, probabilities),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, model.predict(X)),
    }
    assert expected["roc_auc"] > 0.9
    for estimator in model, FrozenEstimator(model):
        assert metrics.check_scoring(model, list(expected))(estimator, X, y) == pytest.approx(
            expected
        )
    precision = metrics.make_scorer(
        metrics.average_precision_score, response_method="decision_function", pos_label="tall"
    )
    assert precision(model, X, y) == metrics.average_precision_score(is_tall, decisions)


def test_many_classes_are_sorted_as_the_scorers_expect(models):
    model, (X, y) = models["four"], make_new_data("four")
    assert list(model.classes_) == ["B", "D", "a", "c"]
    probabilities = model.predict_proba(X).T
    areas = [
        metrics.roc_auc_score(y == name, column)
        for name, column in zip("BDac", probabilities, strict=True)
    ]
    assert metrics.get_scorer("roc_auc_ovr")(model, X, y) == pytest.approx(np.mean(areas))
    assert min(areas) > 0.7
    assert (model.classes_[model.decision_function(X).argmax(1)] == model.predict(X)).mean() > 0.95


def test_score_reads_the_target_as_training_did(models):
    model, (X, y) = models["two"], make_new_data("two")
    assert model.score(X, y.str.upper().where(y.index > 9)) == model.score(X[10:], list(y[10:]))
    with pytest.raises(InputError, match='"giant" is a class that training never saw'):
        model.score(X, y.replace("tall", "giant"))


def test_clone_refits_the_stored_configuration(models):
    model, (X, y) = models["two"], make_new_data("two")
    refitted = clone(model).fit(X, y)
    assert model.params_.items() <= refitted.params_.items()
    assert cross_val_score(model, X, y, cv=2, error_score="raise").min() > 0.6


def test_input_formats_give_equal_decision_values(models):
    model, (X, _) = models["two"], make_new_data("two")
    expected, records = model.decision_function(X), X.to_dict("records")
    sparse = [{key: value for key, value in row.items() if value == value} for row in records]
    for rows in records, sparse, X.to_dict("list"), X.astype(str):
        assert (model.decision_function(rows) == expected).all()
    for index in 0, int(X.noise.isna().argmax()):
        texts = {f" {key.upper()}": str(value) for key, value in records[index].items()}
        for row in records[index] | {"tags": [1]}, texts, X.iloc[index], X.iloc[[index]]:
            assert list(model.decision_function(row)) == [expected[index]]
    assert model.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.zeros((2, 5)), "a DataFrame, a dict or a list of dicts, not ndarray"),
        ({"height": 1}, 'the input has no column "light"'),
        (
            make_plant_table(1).iloc[0].to_dict() | {"light": "dim"},
            'column "light": "dim" is not a number',
        ),
        (make_plant_table(1).iloc[0].to_dict() | {"light": np.inf}, "is too large"),
        ({"height": [1, 2], "light": [1]}, "differ in length"),
    ],
)
def test_invalid_rows_are_reported(models, rows, message):
    with pytest.raises(InputError, match=message):
        models["two"].predict(rows)


CELLS = st.one_of(
    st.floats(),
    st.integers(),
    st.builds(
        "{}{}".format, st.integers(-999, 999), st.sampled_from(["", ".5", ".250", ",250", "%"])
    ),
    st.sampled_from([None, pd.NA, pd.NaT, True, "", "n/a", Decimal("1.5"), np.float32(0.1)]),
)


@given(st.lists(CELLS, min_size=1, max_size=3), st.sampled_from(["size", "shade", "weight"]))
def test_record_fast_path_matches_frame_reader(cells, name):
    row = {"size": 1, "soil": "clay", "watered": True, "shade": "5%", "weight": "3 kg"}
    records = [row | {"sown": datetime.date(2024, 4, 1), name: cell} for cell in cells]

    def read_values(read):
        try:
            return read().get_features().values
        except InputError:
            return "refused"

    frame = read_frame(pd.DataFrame(records, dtype=object), OLD_MODEL.feature_names)
    expected = read_values(lambda: InferenceData.from_cells(OLD_MODEL, frame))
    np.testing.assert_equal(read_values(lambda: read_rows(OLD_MODEL, records)), expected)


def test_threads_may_share_a_model_from_its_first_call(models):
    fresh, records = (
        pickle.loads(pickle.dumps(models["four"])),
        make_new_data("four")[0].to_dict("records"),
    )
    with ThreadPoolExecutor(8) as pool:
        actual = np.concatenate(list(pool.map(fresh.predict_proba, records)))
    np.testing.assert_allclose(actual, models["four"].predict_proba(records), atol=1e-12)


def test_drift_warning_points_to_caller(models):
    X, _ = make_new_data("two")
    with warnings.catch_warnings(record=True, action="always") as caught:
        models["two"].predict(X.assign(height=X.height / 100))
    assert [(warning.filename, str(warning.message)[:24]) for warning in caught] == [
        (__file__, 'column "height" lies far')
    ]


def test_prediction_imports_no_training_or_plotting_code():
    program = f"""
import json, sys
from svmflow import load_model
import svmflow.cli.predict
with open({str(FIXTURES / "format_2/answers.json")!r}) as file:
    load_model({str(FIXTURES / "format_2/binary.npz")!r}).predict(json.load(file)["rows"])
print(sorted(sys.modules.keys() & {{"dvc", "matplotlib", "sklearn.metrics", "svmflow.solver"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[]\n"
