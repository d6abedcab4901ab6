import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmflow import AutoSVC, AutoSVR, load_model
from svmflow.cli.new import new
from svmflow.config import load_config
from svmflow.errors import InputError
from svmflow.project import template
from tests.models import make_commuter_table, make_plant_table
from tests.projects import Project

FIXED = {"kernel": "rbf", "loss": "hinge", "scaling": "standard", "column_weights": "none"}
FIXED |= {"sigma": 2, "C": 1, "cv.folds": 3}


def make_rows(target="two", row_count=150, seed=0):
    table = make_plant_table(row_count, seed, target)
    return table.drop(columns="y"), table.y


@pytest.fixture(scope="module")
def classifier():
    return AutoSVC().fit(*make_rows())


@pytest.mark.parametrize(("estimator", "target"), [(AutoSVC, "two"), (AutoSVR, "continuous")])
def test_estimator_and_new_give_the_same_model(tmp_path, monkeypatch, estimator, target):
    """`new` runs the real stage scripts here, in this process, on the same training rows."""
    (X, y), (X_test, y_test) = make_rows(target), make_rows(target, seed=1)
    X.assign(y=y).to_parquet(tmp_path / "train.parquet")
    X_test.assign(y=y_test).to_parquet(tmp_path / "test.parquet")
    project = Project(tmp_path / "project")

    def run_stages(*arguments, directory):
        template.set_params(directory, {"split.test_path": str(tmp_path / "test.parquet")})
        if arguments[0] == "repro":
            project.call(*(["load", "split", "choose", arguments[1]] if arguments[1:] else []))

    monkeypatch.setattr("svmflow.cli.new.run_dvc", run_stages)
    monkeypatch.setattr("svmflow.cli.new.prepare_queue", lambda directory: None)
    new(project.directory, tmp_path / "train.parquet", target="y")
    model, expected = estimator().fit(X, y), load_model(project / "models/model.npz")
    assert model.params_.items() <= load_config(project / "params.yaml").to_params().items()
    model.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").read_bytes() == (project / "models/model.npz").read_bytes()
    assert model.score(X_test, y_test) == expected.score(X_test, y_test) > 0.7


def test_fit_is_silent_unless_verbose_and_writes_no_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="error"):
        AutoSVC().fit(*make_rows(row_count=60))
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    AutoSVC(verbose=True).fit(*make_rows(row_count=60))
    assert "Chose sigma" in capfd.readouterr().out


def test_scikit_learn_tools_accept_it(classifier):
    X, y = make_rows()
    assert cross_val_score(AutoSVC(params=FIXED), X, y, cv=3, scoring="roc_auc").min() > 0.8
    restored = pickle.loads(pickle.dumps(classifier))
    assert (restored.predict_proba(X) == classifier.predict_proba(X)).all()
    with pytest.raises(NotFittedError):
        clone(classifier).predict(X)
    X, y = make_rows("continuous")
    pipeline = make_pipeline(StandardScaler(), AutoSVR(params=FIXED))
    assert pipeline.fit(X[["height", "light"]], y).score(X[["height", "light"]], y) > 0.3


def test_polars_and_pandas_give_the_same_model():
    X, y = make_rows()
    expected = AutoSVC(params=FIXED).fit(X, y).decision_function(X)
    model = AutoSVC(params=FIXED).fit(pl.from_pandas(X), pl.from_pandas(y))
    assert (model.decision_function(pl.from_pandas(X)) == expected).all()


@pytest.mark.parametrize("labels", [(True, False), (10, 9), ("01", "1x"), (-1.0, 1.0), ("1", "0")])
def test_labels_keep_their_type(labels):
    X, y = make_rows()
    y = np.where(y == "tall", *labels)
    model = AutoSVC(params=FIXED).fit(X, y)
    assert model.classes_.tolist() == np.unique(y).tolist()
    assert np.mean(model.predict(X) == y) == model.score(X, y) > 0.8


def test_given_params_are_kept_and_the_rest_are_tuned():
    model = AutoSVC(metric="roc_auc", params={"kernel": "poly", "C": 0.7}).fit(*make_rows())
    assert [model.params_[key] for key in ("kernel", "C", "tune.metric")] == [
        "poly",
        0.7,
        "roc_auc",
    ]
    assert f"Chose sigma {model.params_['sigma']:g} and C 0.7." in model.notes_


def test_text_and_derived_features_survive_saving(tmp_path):
    X, y = make_rows()
    words = np.where(y == "tall", "towering", "modest")
    X["note"] = [f"plant {index} looks {word} in this bed" for index, word in enumerate(words)]
    features = {"exposure": "height * light"}
    model = AutoSVC(drop=["light"], text=["note"], features=features, params=FIXED).fit(X, y)
    model.save(tmp_path / "model.npz")
    loaded = load_model(tmp_path / "model.npz")
    raw = X[loaded.feature_names_in_]
    assert (loaded.predict_proba(raw) == model.predict_proba(X)).all()
    assert model.cv_scores_["accuracy"] > 0.95 and "support vectors" in model._repr_html_()
    assert loaded.explain(raw[:9]).iloc[:, 3:].abs().mean().idxmax() == "note"
    assert clone(loaded).fit(raw, y).params_["features"] == features


def test_groups_stay_in_one_fold():
    generator, groups = np.random.default_rng(0), np.arange(240) % 40
    X = pd.DataFrame(generator.normal(size=(40, 3))[groups] + generator.normal(0, 0.05, (240, 3)))
    y = generator.normal(size=40)[groups]
    model = AutoSVR(group="none", params=FIXED | {"sigma": 0.3})
    assert model.fit(X, y).cv_scores_["r2"] > 0.7
    assert model.fit(X, y, groups=groups).cv_scores_["r2"] < 0.2


def test_shapley_values_sum_to_the_decision_for_the_positive_class(classifier):
    X = make_rows(seed=1)[0][5:12]
    table = classifier.explain(X)
    assert list(table) == ["row", "predicted", "baseline", *X] and table.index.equals(X.index)
    assert list(table.predicted) == list(classifier.predict(X))
    np.testing.assert_allclose(table.iloc[:, 2:].sum(axis=1), -classifier.decision_function(X))


def test_notebook_summary_has_choices_and_escapes_names():
    X, y = make_rows()
    model = AutoSVC(params=FIXED).fit(X.rename(columns={"soil": "<script>"}), y.rename("<i>"))
    html = model._repr_mimebundle_()["text/html"]
    assert "<td>kernel</td><td>rbf</td>" in html and f"{model.cv_scores_['accuracy']:.4f}" in html
    assert "<script>" not in html and "<i>" not in html
    assert AutoSVC()._repr_mimebundle_() == {"text/plain": "AutoSVC()"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "rmse"}, r"does not suit classification(?s:.*)is metric="),
        ({"params": {"sigam": 1}}, 'The nearest: "sigma"'),
        ({"params": {"data.path": "x.csv"}}, "Remove it from params"),
        ({"drop": ["nois"]}, r'no column "nois"(?s:.*)is drop='),
        ({"group": "patient"}, 'no column "patient"'),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        AutoSVC(**arguments).fit(*make_rows())


def test_array_must_have_the_fitted_width():
    X, y = make_rows()
    model = AutoSVC(params=FIXED).fit(X[["height", "light"]].to_numpy(), y)
    with pytest.raises(InputError, match="X has 3 columns, not 2"):
        model.predict(np.zeros((1, 3)))


def test_y_must_match_the_rows():
    X, y = make_rows()
    with pytest.raises(InputError, match="each of the 150 rows"):
        AutoSVC().fit(X, y[1:])


@pytest.mark.parametrize(
    ("set_index", "name"),
    [
        (lambda table: table.set_index("day"), "day"),
        (lambda table: table.set_index("day", drop=False), "day"),
        (lambda table: table.set_index("day").rename_axis(None), "index"),
        (lambda table: table.set_index("day").to_period(), "day"),
        (lambda table: table.set_index(["x", "day"]), "day"),
    ],
)
def test_index_of_dates_is_read_as_a_column(set_index, name):
    X = make_commuter_table(200)
    y = X.pop("y")
    expected = AutoSVR(params=FIXED).fit(X, y)
    actual = AutoSVR(params=FIXED).fit(set_index(X), y)
    assert any(f'past and future by "{name}"' in note for note in actual.notes_)
    for rows in X[:3], X:
        np.testing.assert_allclose(actual.predict(set_index(rows)), expected.predict(rows), 1e-3)


def test_model_of_one_column_takes_that_column_as_a_series():
    X, y = make_rows()
    model = AutoSVC(params=FIXED).fit(X[["height"]], y)
    assert list(model.predict(X.height)) == list(model.predict(X))


@pytest.mark.parametrize("time", [None, "day"])
@pytest.mark.parametrize("is_feature", [False, True])
def test_notes_state_whether_the_time_is_a_feature(time, is_feature):
    X = make_commuter_table(200)
    y, random = X.pop("y"), np.random.default_rng(0)
    y = y if is_feature else X.x + np.convolve(random.normal(size=203), np.ones(4), "valid")
    model = AutoSVR(time=time, params=FIXED).fit(X, y)
    notes = " ".join(model.notes_)
    assert ("day" in model.model_.feature_names) == is_feature
    assert ("is not a feature" in notes) != is_feature and "Left out" not in notes
