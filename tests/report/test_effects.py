"""The report's section on a learned kernel."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svmflow.evaluation.effects import compute_learned_effects
from svmflow.model.files import read_model
from svmflow.model.inference import read_rows
from svmflow.model.terms import extract_terms
from svmflow.project import paths
from tests.models import (
    add_correlated_columns,
    make_commuter_table,
    make_review_table,
    make_store_table,
    train_model_file,
)


def fit_effects(directory, table):
    params = {"kernel": "learned", "sigma": 1, "epsilon": 0.01, "cv__folds": 0}
    model = read_model(train_model_file(directory, table, **params))
    features = read_rows(model, table).get_features()
    return model, features, compute_learned_effects(model, features, np.empty(0))


def test_effects_recover_an_additive_target(tmp_path):
    rng, offsets = np.random.default_rng(0), {"a": 0.0, "b": 30.0, "c": -20.0}
    table = pd.DataFrame(rng.uniform(0, 60, (500, 2)), columns=["wave", "noise"])
    table["kind"] = rng.choice(list(offsets), 500)
    table["y"] = 100 + 40 * np.sin(table.wave / 10) + table.kind.map(offsets) + rng.normal(size=500)
    model, features, effects = fit_effects(tmp_path, table)
    wave, kind, noise = sorted(effects.dependences, key=lambda item: -np.ptp(item.means))
    assert [item.column_index for item in (wave, kind, noise)] == [0, 2, 1]
    assert np.ptp(wave.means[:, 0] - 40 * np.sin(wave.values / 10)) < 3
    assert np.ptp(kind.means[:, 0] - [offsets[label] for label in kind.labels]) < 3
    assert np.ptp(noise.means) < 3
    assert effects.column_weights[1] < 0.05 and effects.column_weights.sum() == pytest.approx(1)

    svm, X = replace(model.svm, tol=0.0), model.preprocessor.transform(features)
    terms = [extract_terms(svm, name).compute_decision_values(X) for name in effects.term_names]
    expected = svm.compute_decision_values(X) + 3 * svm.solution.biases
    np.testing.assert_allclose(sum(terms), expected, atol=1e-6)
    variances = np.var(terms, axis=(1, 2))
    np.testing.assert_allclose(effects.term_shares, variances / variances.sum(), atol=0.05)


def test_text_has_a_share_and_a_weight_but_no_chart(tmp_path):
    *_, effects = fit_effects(tmp_path, make_review_table(200))
    assert effects.term_names[effects.term_shares.argmax()] == "text"
    assert effects.column_weights[0] > 0.2 and not effects.dependences


@pytest.mark.parametrize(("target", "fold_count"), [("continuous", 0), ("two", 2), ("four", 0)])
def test_page_shows_the_effects_and_escapes_user_text(project, target, fold_count):
    table = add_correlated_columns(make_store_table(250, target)).rename(
        columns={"area": '"><b>area'}
    )
    table.to_csv(project / "table.csv", index=False)
    project.set({"data.path": "table.csv", "data.target": "y", "kernel": "learned", "sigma": 1})
    project.set({"cv.folds": fold_count, "tune.sigma": [1], "tune.C": [1]})
    if target == "continuous":
        project.set({"task": "regression", "tune.metric": "r2"})
    project.call()
    page = (project / paths.REPORT).read_text()
    section = page[page.index('id="learned"') : page.index('id="search"')]
    assert section.count("<figure") == 8 and "nan" not in section
    assert all(text in section for text in ("&lt;b&gt;$x$", "&gt;&lt;b&gt;area", "(missing)"))
    assert "<b>" not in page


def test_date_has_a_chart_for_its_trend_and_for_each_cycle(tmp_path):
    table = make_commuter_table(1100)
    *_, effects = fit_effects(tmp_path, table)
    by_cycle = {item.cycle: item for item in effects.dependences if item.column_index == 0}
    trend, weekdays, months = (by_cycle[name] for name in ("", "weekday", "time of year"))
    assert np.ptp(trend.means[:, 0] - 0.002 * trend.values) < 1
    is_weekend = np.isin(weekdays.labels, ["Sat", "Sun"])
    assert len(is_weekend) == 7 and np.ptp(weekdays.means[:, 0] + 15 * is_weekend) < 1
    assert (months.labels[months.means.argmax()], len(months.labels)) == ("Jul", 12)
