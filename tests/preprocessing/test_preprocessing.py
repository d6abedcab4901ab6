import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from svmflow.config import SplitConfig
from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, Features
from svmflow.errors import InputError
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.scaling import Scaler
from svmflow.splitting.folds import assign_folds, sample_stratified
from svmflow.splitting.holdout import split_dataset


def make_column(kind, values, keys=""):
    return Features(
        [ColumnSchema("c", kind)],
        [Categories(list(keys), list(keys))],
        np.array(values, float)[:, None],
    )


def make_dataset(labels):
    row_indices = np.arange(len(labels))
    return Dataset(
        make_column("number", row_indices),
        "y",
        list("abc")[: max(labels) + 1],
        np.array(labels),
        row_indices,
        [],
    )


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (make_column("number", [1, 2, 10, np.nan]), [[1], [2], [10], [2]]),
        (make_column("binary", [0, 1, 1, np.nan], "fm"), [[0], [1], [1], [1]]),
        (make_column("category", [0, 1, 2, np.nan], "abc"), np.eye(4)),
    ],
)
def test_missing_values_are_imputed(features, expected):
    np.testing.assert_array_equal(Encoder.fit(features).transform(features), expected)


def test_infrequent_and_unseen_categories_share_a_column():
    encoder = Encoder.fit(make_column("category", [0] * 300 + [1] * 300 + [2, 3], "abcd"))
    new_data = make_column("category", [0, 1, 2, 2], "bdz")
    np.testing.assert_array_equal(
        encoder.transform(new_data), [[0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1]]
    )


def test_encoded_column_limit_is_inclusive():
    def make_wide_features(column_count):
        categories = Categories(list("abcde"), list("abcde"))
        return Features(
            [ColumnSchema("c", "category")] * column_count,
            [categories] * column_count,
            np.tile(np.arange(5.0)[:, None], column_count),
        )

    assert Encoder.fit(make_wide_features(2000)).output_count == 10_000
    with pytest.raises(InputError, match="10,005 columns"):
        Encoder.fit(make_wide_features(2001))


def test_scaling_and_pca_match_scikit_learn():
    encoded = np.random.default_rng(0).normal(5, [1, 2, 30], (200, 3))
    standard = StandardScaler().fit_transform(encoded)
    is_one_hot = np.zeros(3, bool)
    np.testing.assert_allclose(Scaler.fit(encoded, is_one_hot).transform(encoded), standard)
    np.testing.assert_allclose(
        Scaler.fit(encoded, is_one_hot).fit_pca(encoded, 2).transform(encoded),
        PCA(2).fit_transform(standard),
    )
    with pytest.raises(InputError, match="at most 3 components"):
        Scaler.fit(encoded, is_one_hot).fit_pca(encoded, 4)


def test_constant_is_zeroed_and_one_hot_is_unscaled():
    encoded = np.column_stack([np.full(1000, 0.1), np.arange(1000) < 3])
    scaler = Scaler.fit(encoded, np.array([False, True]))
    np.testing.assert_array_equal(scaler.transform(np.array([[0.1, 0], [7, 1]])), [[0, 0], [0, 1]])


def test_rounding_error_is_not_amplified():
    encoded = np.column_stack([[0.3, 0.1 + 0.2] * 5, [0, 0.1 + 0.2 - 0.3] * 5, [1e-19, 3e-19] * 5])
    scaler = Scaler.fit(encoded, np.zeros(3, bool))
    np.testing.assert_allclose(scaler.transform(np.array([[0.31, 0.01, 3e-19]])), [[0, 0, 1]])


def test_small_classes_are_split_or_reported():
    split = split_dataset(make_dataset([0] * 20 + [1] * 3), SplitConfig(), 0.3, 0)
    train, test = split.train, split.test
    assert list(train.count_classes()) == [14, 2] and list(test.count_classes()) == [6, 1]
    assert [len(fold.validation_indices) for fold in assign_folds(train, 5, 0)] == [4, 3, 3, 3, 3]
    with pytest.raises(InputError, match=r'"a", has 14 training rows'):
        assign_folds(train, 15, 0)
    with pytest.raises(InputError, match=r'class "b", which has 2 rows'):
        split_dataset(make_dataset([0] * 98 + [1] * 2), SplitConfig(), 0.9, 0)


def test_stratified_sample_keeps_proportions_and_smallest_class():
    labels = np.repeat([0, 1, 2], [90_000, 10_000, 4])
    assert np.bincount(labels[sample_stratified(labels, 1004, 0)]) == pytest.approx(
        [900, 100, 4], abs=1
    )
