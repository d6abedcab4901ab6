"""What `kernel: learned` learns, and from which rows."""

from dataclasses import replace

import numpy as np
import pytest

from svmflow.config import DEFAULT_CONFIG
from svmflow.data.dataset import SplitStrategy
from svmflow.kernel_learning.batches import BatchSampler
from svmflow.parallel.workers import Workers
from svmflow.preprocessing import contrasts
from svmflow.preprocessing.fitting import (
    FoldPreprocessors,
    cache_fold_preprocessors,
    fit_preprocessor,
)
from svmflow.splitting.folds import assign_folds
from tests.preprocessing.test_weights import make_dataset
from tests.problems import compute_reference_kernel

CONFIG = DEFAULT_CONFIG.with_params({"kernel": "learned"})


def compute_test_error(X, y, groups=()):
    """Return the preprocessor of the first 200 rows, and the RMSE of its kernel on the rest."""
    dataset = replace(make_dataset(X, y), group_indices=np.array(groups, np.int64))
    preprocessor = fit_preprocessor(dataset.take(np.arange(200)), CONFIG)
    X, y = preprocessor.transform(dataset.features), (y - y[:200].mean()) / y[:200].std()
    gram = compute_reference_kernel(preprocessor.learned_kernel, X, X[:200])
    coefficients = np.linalg.solve(gram[:200] + 0.5 * np.eye(200), y[:200])
    return preprocessor, np.sqrt(np.square(gram[200:] @ coefficients - y[200:]).mean())


@pytest.mark.parametrize("is_regression", [True, False])
def test_noise_columns_get_small_weights(is_regression):
    X = np.random.default_rng(0).uniform(-1, 1, (200, 8))
    y = np.hypot(X[:, 0], X[:, 1])
    y = y if is_regression else (y > 0.8).astype(int)
    weights = fit_preprocessor(make_dataset(X, y), CONFIG).learned_kernel.learned
    totals = np.add(weights.laplace, weights.rbf) + weights.additive
    assert totals[2:].max() < totals[:2].min() and totals[2:].mean() < totals[:2].mean() / 5


def test_contrast_resolves_a_ratio_of_correlated_columns(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.exp(rng.normal(size=(400, 4)))
    X[:, 2] = X[:, 0] * np.exp(rng.normal(0, 0.2, 400))
    y = (X[:, 2] > X[:, 0]) + rng.normal(0, 0.05, 400)
    preprocessor, error = compute_test_error(X, y)
    found = preprocessor.scaler.contrasts
    assert np.take(found.ranks.columns, found.pairs).tolist() == [[0, 2]]
    monkeypatch.setattr(contrasts, "_MIN_CORRELATION", 1)
    assert error < 0.9 * compute_test_error(X, y)[1]


def test_few_groups_are_enough_to_learn_an_interaction():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 8))
    y = X[:, 0] * X[:, 1] + rng.normal(0, 0.1, 400)
    assert compute_test_error(X, y, np.arange(400) % 10)[1] < 0.5


def test_blocks_of_a_time_series_are_not_groups():
    X = np.random.default_rng(0).normal(size=(40, 2))
    dataset = make_dataset(X, X[:, 0] * X[:, 1])
    series = replace(dataset, group_indices=np.arange(40) // 2, split_strategy=SplitStrategy.TIME)
    expected = fit_preprocessor(dataset, CONFIG).learned_kernel
    assert fit_preprocessor(series, CONFIG).learned_kernel == expected


def test_fold_kernel_ignores_its_validation_rows():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(64, 2)) @ [[1, 1], [0, 0.3]], np.arange(64) % 4])
    dataset = make_dataset(X, (X[:, 0] > 0).astype(int), categories=1)
    folds = assign_folds(dataset, 2, 0)
    rows, changed_X, changed_y = folds[0].validation_indices, X.copy(), dataset.targets.copy()
    changed_X[rows], changed_y[rows] = X[rows] * [9, 2, 0], X[rows, 2] % 2
    expected = FoldPreprocessors.fit(dataset, folds, CONFIG, Workers()).preprocessors
    for changed in (
        replace(dataset, targets=changed_y),
        replace(dataset, features=replace(dataset.features, values=changed_X)),
    ):
        actual = FoldPreprocessors.fit(changed, folds, CONFIG, Workers()).preprocessors
        assert actual[0].learned_kernel == expected[0].learned_kernel
        assert actual[1].learned_kernel != expected[1].learned_kernel
        np.testing.assert_array_equal(
            actual[0].transform(dataset.features), expected[0].transform(dataset.features)
        )


def test_cache_is_keyed_by_rows_and_preprocessing_but_not_by_sigma():
    X = np.random.default_rng(0).normal(size=(40, 2))
    dataset = make_dataset(X, (X[:, 0] > 0).astype(int))

    def fit_first_fold(seed=0, **params):
        folds, config = assign_folds(dataset, 2, seed)[:1], CONFIG.with_params(params)
        return FoldPreprocessors.fit(dataset, folds, config, Workers()).preprocessors[0]

    with cache_fold_preprocessors(dataset):
        cached = fit_first_fold()
        assert fit_first_fold(sigma=3, C=9) is cached
        assert fit_first_fold(seed=1).learned_kernel != cached.learned_kernel
        assert fit_first_fold(kernel="rbf").learned_kernel is None
    refitted = fit_first_fold(sigma=3)
    assert refitted is not cached and refitted.learned_kernel == cached.learned_kernel


@pytest.mark.parametrize("group_count", [256, 600, 2500])
def test_batch_has_at_most_one_row_of_each_group(group_count):
    groups = np.arange(3 * group_count) // 3
    sampler = BatchSampler(groups, (groups % 10 == 0).astype(int))
    for _ in range(10):  # The nearest neighbors of a row are the rest of its group.
        rows = sampler.sample(lambda anchors: -np.abs(groups - groups[anchors, None]))
        assert len(set(groups[rows])) == len(rows) == sampler.batch_size
        sampler.record_errors(rows, np.ones(len(rows)))


@pytest.mark.parametrize("params", [{"kernel": "learned"}, {"scaling": "robust"}])
def test_rounding_errors_in_a_column_do_not_change_its_transform(params):
    rng = np.random.default_rng(0)
    start, duration = rng.integers(0, 200, 80) / 10, rng.integers(1, 9, 80) / 10
    X, y = ((start + duration) - start)[:, None], duration + rng.normal(size=80) / 10
    computed, rounded = make_dataset(X, y), make_dataset(X.round(10), y)
    assert len(np.unique(X)) > 8
    preprocessor = fit_preprocessor(computed, DEFAULT_CONFIG.with_params(params))
    np.testing.assert_allclose(
        preprocessor.transform(computed.features),
        preprocessor.transform(rounded.features),
        atol=1e-9,
    )
