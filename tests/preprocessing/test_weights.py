"""Robust scaling, outliers, target encoding and learned column weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from svmflow.config import DEFAULT_CONFIG
from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, Features
from svmflow.data.profile import describe_outliers
from svmflow.kernels.definitions import Kernel
from svmflow.model.stored_preprocessor import StoredPreprocessor
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.fitting import FoldPreprocessors, fit_preprocessor
from svmflow.preprocessing.preprocessor import ColumnWeights
from svmflow.preprocessing.scaling import Scaler
from svmflow.splitting.folds import assign_folds
from svmflow.svm.formulations import CSvc, TrainingSpec
from svmflow.svm.gradients import compute_squared_gradients
from svmflow.svm.training import train_svm
from svmflow.utils.storage import load_record, save_record


def make_dataset(values, y, categories=0):
    """Build a dataset whose last `categories` columns are categorical. Integer `y` is classes."""
    levels = Categories(*[[f"v{code}" for code in range(int(values[:, -1].max()) + 1)]] * 2)
    kinds = ["number"] * (values.shape[1] - categories) + ["category"] * categories
    features = Features(
        [ColumnSchema(f"c{index}", kind) for index, kind in enumerate(kinds)],
        [levels if kind == "category" else Categories() for kind in kinds],
        values,
    )
    classes = list("abc")[: y.max() + 1] if y.dtype.kind == "i" else []
    return Dataset(features, "y", classes, y, np.arange(len(y)), [])


def make_weighted_config(scaling):
    params = {"scaling": scaling, "column_weights": "learned", "kernel": "laplace"}
    return DEFAULT_CONFIG.with_params(params)


def fit_robust_scaler(values):
    scaler = Scaler.fit(values[:, None], np.zeros(1, bool), "robust")
    return lambda new_values: scaler.transform(np.array(new_values, float)[:, None])[:, 0]


def test_outliers_are_reported_and_do_not_affect_robust_scaling():
    clean = np.random.default_rng(0).normal(50, 10, 600)
    contaminated = np.where(np.arange(600) % 100 == 7, 999999, clean)
    np.testing.assert_allclose(
        fit_robust_scaler(contaminated)(clean), fit_robust_scaler(clean)(clean), atol=0.15
    )
    contaminated[0] = -9999
    note, _ = describe_outliers(make_dataset(np.column_stack([contaminated, clean > 50]), clean))
    assert '"c0"' in note and "7 cell(s): -9999 in data row 1, 999999 in data row 8," in note


def test_skewed_and_sparse_columns_are_not_outliers():
    rng = np.random.default_rng(0)
    rare = rng.random(600) < 0.02
    columns = [rng.lognormal(size=600), rare * rng.integers(900, 999, 600), rare]
    assert describe_outliers(make_dataset(np.column_stack(columns), columns[0])) == []


@given(arrays(float, st.integers(1, 80), elements=st.floats(-1e30, 1e30)))
def test_robust_scaling_is_monotonic_and_bounded(values):
    scaled = fit_robust_scaler(values)([-1e300, *np.sort(values), 1e300])
    assert (np.diff(scaled) >= -1e-12).all() and np.abs(scaled).max() < 2.4
    assert (scaled[0], scaled[-1]) == (scaled[1], scaled[-2])


def test_target_encoding_requires_significant_effect():
    rng = np.random.default_rng(0)
    values = rng.integers(4, size=(2000, 2)).astype(float)
    dataset = make_dataset(values, 3.0 * values[:, 0] + rng.normal(size=2000), categories=2)
    encoder = Encoder.fit(dataset.features, dataset.targets)
    means = np.array([dataset.targets[values[:, 0] == category].mean() for category in range(4)])
    expected = (means - dataset.targets.mean()) / dataset.targets.std()
    np.testing.assert_allclose(encoder.column_encoders[0].target_encoding, expected, atol=1e-3)
    assert list(encoder.get_source_columns()) == [0] * 5 + [1] * 4
    assert list(np.flatnonzero(~encoder.get_one_hot_mask())) == [4]


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    X = rng.integers(-2, 3, (90, 4)).astype(float)
    spec = TrainingSpec(CSvc(1), Kernel("laplace", 0.3), 3)
    model = train_svm(spec, X, rng.integers(3, size=90), np.ones(90), Workers())
    for squares, step in zip(compute_squared_gradients(model, X[:9]), (1e-7, -1e-7), strict=True):
        for axis, direction in enumerate(np.eye(4)):
            deltas = model.compute_decision_values(
                X[:9] + step * direction
            ) - model.compute_decision_values(X[:9])
            np.testing.assert_allclose(squares[axis], ((deltas / step / 0.3) ** 2).sum(1), 1e-4)


def make_step_dataset(is_regression=False):
    """Build a dataset whose target is a step at 0.7 in the first column."""
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.random((400, 4)), rng.integers(3, size=400)])
    return make_dataset(
        values, (values[:, 0] > 0.7).astype(float if is_regression else int), categories=1
    )


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("scaling", ["standard", "robust"])
def test_weights_identify_relevant_column_and_step(tmp_path, scaling, is_regression):
    dataset = make_step_dataset(is_regression)
    fitted = fit_preprocessor(dataset, make_weighted_config(scaling))
    encoded = fitted.encoder.transform(dataset.features)
    assert (
        ColumnWeights.from_scaler(fitted.scaler, fitted.encoder, encoded).distance_fractions[0]
        > 0.6
    )
    sample_points = np.tile(encoded[0], (4, 1))
    sample_points[:, 0] = 0.1, 0.2, 0.65, 0.75
    far, _, near = np.diff(fitted.scaler.transform(sample_points)[:, 0])
    assert near > 3 * far > 0

    save_record(tmp_path / "stored.npz", StoredPreprocessor.from_preprocessor(fitted))
    stored = load_record(tmp_path / "stored.npz", StoredPreprocessor)
    kinds, feature_count = [column.kind for column in dataset.features.columns], encoded.shape[1]
    assert stored.is_consistent(kinds, feature_count)
    X = stored.to_preprocessor(kinds).transform(dataset.features)
    np.testing.assert_array_equal(X, fitted.transform(dataset.features))
    stored.curves.columns[0] = feature_count
    assert not stored.is_consistent(kinds, feature_count)


def test_fold_weights_do_not_leak_validation_rows():
    dataset, config = make_step_dataset(), make_weighted_config("robust")
    folds = assign_folds(dataset, 2, 0)
    X = []
    for _ in range(2):
        fitted = FoldPreprocessors.fit(dataset, folds, config, Workers()).preprocessors
        X.append([preprocessor.transform(dataset.features) for preprocessor in fitted])
        dataset.targets[folds[0].validation_indices] = (
            dataset.features.values[folds[0].validation_indices, 1] > 0.5
        )
    np.testing.assert_array_equal(X[0][0], X[1][0])
    assert not np.allclose(X[0][1], X[1][1])
