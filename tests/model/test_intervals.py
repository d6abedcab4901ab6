"""Prediction intervals, clipping and the out-of-range flag, against known generating processes."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svmflow.errors import InputError
from svmflow.inspection.explainer import explain_rows
from svmflow.model import schema
from svmflow.model.files import MIGRATIONS, read_model
from svmflow.model.inference import read_rows
from svmflow.model_selection.out_of_fold import OutOfFoldResults, concatenate_predictions
from svmflow.project import paths
from svmflow.utils import storage
from tests.models import FIXTURES, make_commuter_table, train_model_file

RANDOM_SPLIT = {"split__group": "none", "split__time": "none"}


def predict_frame(model, table):
    features = read_rows(model, table).get_features()
    intervals = model.predict_interval(features)
    return table.assign(
        predicted=model.predict(features),
        lower=intervals.lower,
        upper=intervals.upper,
        width=intervals.upper - intervals.lower,
        is_flagged=model.is_out_of_range(features),
        is_covered=intervals.contains(table.y.to_numpy()),
    )


def make_noisy_table(row_count, seed, select_noisy):
    """The noise is six times larger in the rows that `select_noisy` returns."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.uniform(-1, 1, (row_count, 3)), columns=["a", "b", "c"])
    table["kind"] = random.choice(["old", "used", "new"], row_count, p=[0.45, 0.43, 0.12])
    table.loc[random.random(row_count) < 0.12, "c"] = np.nan
    noise = random.standard_normal(row_count) * np.where(select_noisy(table), 6, 1)
    return table.assign(y=10 * table.a + noise)


@pytest.mark.parametrize(
    "select_noisy",
    [
        pytest.param(lambda table: table.kind == "new", id="category"),
        pytest.param(lambda table: table.b.abs() < 0.15, id="middle of a range"),
        pytest.param(lambda table: table.c.isna(), id="missing value"),
        pytest.param(lambda table: (table.kind == "old") & (table.b > 0.4), id="interaction"),
    ],
)
def test_intervals_cover_a_noisy_subgroup_and_stay_narrow_elsewhere(tmp_path, select_noisy):
    path = train_model_file(tmp_path, make_noisy_table(2000, 0, select_noisy), **RANDOM_SPLIT)
    rows = predict_frame(read_model(path), make_noisy_table(8000, 1, select_noisy))
    is_noisy = select_noisy(rows)
    assert 0.88 <= rows.is_covered.mean() <= 0.92
    assert rows.is_covered.groupby(is_noisy).mean().min() >= 0.85
    assert rows.width[~is_noisy].mean() < 1.25 * 2 * 1.645  # The true width, at a deviation of 1.


def make_price_table(compute_price, sizes, seed=0):
    random = np.random.default_rng(seed)
    prices = compute_price(np.asarray(sizes, float)) + random.normal(0, 4, len(sizes))
    return pd.DataFrame({"size": sizes, "floor": random.integers(1, 9, len(sizes)), "y": prices})


SIZES = np.random.default_rng(0).uniform(50, 150, 500).round(1)
PRICES = {
    "linear": lambda size: 2 * size,
    "falling": lambda size: 900 - 3 * size,
    "convex": lambda size: size**2 / 100,
}


@pytest.mark.parametrize(
    ("price", "params"),
    [
        ("linear", {}),
        ("linear", {"scaling": "robust"}),
        ("linear", {"scaling": "robust", "kernel": "laplace", "column_weights": "learned"}),
        ("linear", {"sigma": 0.4}),
        ("falling", {"pca": 2}),
        ("convex", {"scaling": "robust"}),
    ],
)
def test_extrapolation_is_flagged_and_covered(tmp_path, price, params):
    model = read_model(
        train_model_file(tmp_path, make_price_table(PRICES[price], SIZES), C=10, **params)
    )
    rows = predict_frame(model, make_price_table(PRICES[price], [30, 100, 170, 220, 290]))
    assert list(rows.is_flagged) == [True, False, True, True, True]
    assert rows.is_covered[rows.is_flagged].all()
    assert rows.predicted.between(rows.lower, rows.upper).all()
    assert (np.diff(rows.width[1:]) > 0).all() and rows.width[1] < 25
    assert rows.width[4] < 6 * abs(PRICES[price](290) - PRICES[price](150))


def test_extrapolation_in_an_irrelevant_column_widens_little(tmp_path):
    model = read_model(train_model_file(tmp_path, make_price_table(PRICES["linear"], SIZES), C=10))
    rows = make_price_table(PRICES["linear"], [100] * 3).assign(floor=[4, 12, 1e15])
    widths = predict_frame(model, rows).width
    assert widths[0] < widths[1] < 3 * widths[0] and np.isfinite(widths[2])


def test_row_inside_each_range_but_far_from_all_rows_gets_a_wider_interval(tmp_path):
    table = make_price_table(PRICES["linear"], SIZES)
    table["rooms"] = table["size"] / 20 + np.random.default_rng(1).normal(0, 0.1, len(table))
    rows = pd.DataFrame({"size": 140, "floor": 4, "rooms": [7, 3], "y": 280.0})
    rows = predict_frame(read_model(train_model_file(tmp_path, table, C=10)), rows)
    assert rows.is_covered.all() and rows.width[1] > 3 * rows.width[0]


def test_unseen_category_is_flagged_and_covers_training_categories(tmp_path):
    table = make_price_table(PRICES["linear"], SIZES)
    table["city"] = np.resize(["Oslo", "Lima", "Pune"], len(table))
    table["y"] += np.resize([100, 0, -50], len(table))
    rows = pd.DataFrame({"size": 100, "floor": 4, "city": ["LIMA", "Bern", None], "y": 200.0})
    rows = predict_frame(read_model(train_model_file(tmp_path, table, C=10)), rows)
    assert list(rows.is_flagged) == [False, True, False]
    assert rows.lower[1] < 150 and rows.upper[1] > 300 and rows.width[0] < 30


@pytest.mark.parametrize("trend", [0, 0.1])
def test_time_series_is_covered_in_its_future(tmp_path, trend):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"day": pd.date_range("2020", periods=900), "x": random.normal(size=900)})
    table["y"] = 50 + trend * np.arange(900) + 5 * table.x + random.normal(size=900)
    model = read_model(train_model_file(tmp_path, table, cv__folds=5, C=3))
    rows = predict_frame(model, table[630:])
    assert rows.is_covered.mean() >= 0.85
    assert rows.width.mean() < 6 * (rows.y - rows.predicted).abs().quantile(0.9)


def test_weekday_effect_does_not_widen_intervals_in_the_far_future(tmp_path):
    table, params = make_commuter_table(3300), {"kernel": "learned", "sigma": 1}
    path = train_model_file(tmp_path, table[:2400], test_size=0.05, cv__folds=2, **params)
    rows = predict_frame(read_model(path), table[2400:])
    assert rows.is_covered.mean() >= 0.85
    assert rows.width.max() < 7.5  # Half of the weekend's effect.


def make_rainfall_table(row_count, seed, offset):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.standard_normal((row_count, 3)), columns=["a", "b", "c"])
    return table.assign(y=np.maximum(table.a + offset + random.normal(0, 0.3, row_count), 0))


@pytest.mark.parametrize(("sign", "offset"), [(1, 0), (-1, 0), (1, -1.6)])
def test_predictions_bounds_and_explanations_keep_the_sign_of_the_target(tmp_path, sign, offset):
    table, rows = (make_rainfall_table(*size, offset) for size in ((900, 0), (9000, 1)))
    model = read_model(train_model_file(tmp_path, table.assign(y=sign * table.y), **RANDOM_SPLIT))
    rows = predict_frame(model, rows.assign(y=sign * rows.y))
    out_of_fold = concatenate_predictions(
        storage.load_record(tmp_path / paths.OUT_OF_FOLD, OutOfFoldResults).by_fold
    )
    for values in rows.predicted, rows.lower, rows.upper, out_of_fold.y_pred:
        assert (sign * values).min() >= 0
    assert rows.is_covered.mean() > 0.87 and rows.is_covered[rows.a + offset > 0].mean() > 0.75
    clipped = rows[rows.predicted == 0][:10]
    explanations = explain_rows(model, read_rows(model, clipped).get_features())
    totals = explanations.baselines + explanations.shap_values.sum(axis=1)
    assert len(clipped) == 10 and totals == pytest.approx(0, abs=1e-9)


def test_format_2_models_do_not_clip():
    model = read_model(FIXTURES / "format_2/regression.npz")
    assert model.preprocessor.target_scale.clip(np.array([-1.0, 1.0])).tolist() == [-1, 1]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    table = make_noisy_table(600, 0, lambda table: table.kind == "new")
    return train_model_file(tmp_path_factory.mktemp("noisy"), table, **RANDOM_SPLIT)


def test_row_gets_the_same_interval_in_any_batch(model_path):
    model, table = read_model(model_path), make_noisy_table(5000, 1, lambda table: table.a > 0)
    table[["a", "b"]] *= 1.5
    columns, indices = ["lower", "upper", "is_flagged"], [0, 1, 2, 4999]
    singles = pd.concat(predict_frame(model, table.loc[[index]]) for index in indices)
    assert singles[columns].equals(predict_frame(model, table).loc[indices, columns])


def test_model_file_has_the_same_bytes_without_simd_dispatch(model_path):
    dispatched = np.show_config("dicts")["SIMD Extensions"]["found"]
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(dispatched)}
    expected = model_path.read_bytes()
    assert len(read_model(model_path).width_model.trees.leaf_factors)
    model_path.unlink()
    script = (
        "import sys, stages.export; stages.export.main();"
        "assert not {'pandas', 'sklearn'} & sys.modules.keys()"
    )
    environment["PYTHONPATH"] = str(FIXTURES.parents[1])
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=model_path.parents[1], env=environment, check=True)
    assert model_path.read_bytes() == expected


def test_inconsistent_width_model_is_rejected(tmp_path, model_path):
    stored = storage.load_record(model_path, schema.StoredModel, MIGRATIONS)
    width = stored.width_model
    for broken in (
        replace(stored, width_model=replace(width, input_indices=width.input_indices + 1000)),
        replace(stored, width_model=replace(width, leaf_factors=width.leaf_factors[:, 1:])),
        replace(stored, width_model=replace(width, slopes=width.slopes * np.nan)),
        replace(stored, training=None),
        replace(stored, params="{"),
    ):
        storage.save_record(tmp_path / "broken.npz", broken, schema.FORMAT)
        with pytest.raises(InputError, match="damaged"):
            read_model(tmp_path / "broken.npz")
