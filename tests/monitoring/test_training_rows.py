from dataclasses import replace

import numpy as np
import pytest

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, Features, hash_rows, sketch_rows
from svmflow.monitoring.training_rows import TrainingGroups, TrainingRows


def test_low_cardinality_rows_match_after_a_deleted_row():
    random = np.random.default_rng(0)
    table, new_rows = random.integers(500, size=(2, 600))
    row_indices = np.setdiff1d(random.permutation(600)[:420], [400])
    hashes = np.concatenate([np.delete(table, 400), new_rows])
    is_match = TrainingRows(table[row_indices], row_indices, 0.5).match(hashes)
    assert sorted(hashes[is_match]) == sorted(table[row_indices])


@pytest.mark.parametrize(
    ("keys", "values"), [([], [7, 8, np.nan]), (["007", "8.0"], [0, 1, np.nan])]
)
def test_group_identifiers_match_in_any_type(keys, values):
    column = Features(
        [ColumnSchema("id", "category")], [Categories(keys)], np.array(values)[:, None]
    )
    train = Dataset(column, "y", [], np.zeros(3), np.arange(3), [], group_column=column)
    new_values = np.array([0, 1, 2, 3, np.nan])
    is_known = TrainingGroups.from_dataset(train).match(
        Categories(["7", "08", "70", "7.5"]), new_values
    )
    assert list(is_known) == [True, True, False, False, False]


@pytest.mark.parametrize("column_count", [1, 3, 300])
@pytest.mark.parametrize("start", [0, 10**6])
def test_rounded_rows_match_and_new_rows_do_not(column_count, start):
    random = np.random.default_rng(0)
    values = random.standard_normal((400, column_count)) * 2000 + start
    columns = [ColumnSchema(str(index), "number") for index in range(column_count)]
    features = Features(columns, [Categories()] * column_count, values)
    targets = random.standard_normal(400)
    train = Dataset(features.take(slice(200)), "y", [], targets[:200], np.arange(200), [])
    training_rows = TrainingRows.from_dataset(train)
    for round_number in np.float32, lambda number: f"{number:.6g}":
        round_all = np.vectorize(lambda number, round_one=round_number: float(round_one(number)))
        rounded = replace(features, values=round_all(values)), round_all(targets)
        hashes = training_rows.restore_hashes(hash_rows(*rounded), sketch_rows(*rounded))
        assert list(training_rows.match(hashes)) == [True] * 200 + [False] * 200


def test_rows_that_differ_only_in_a_large_counter_are_not_training_rows():
    counters = 10**9 + np.arange(400.0)[:, None]
    features, targets = (
        Features([ColumnSchema("n", "number")], [Categories()], counters),
        np.arange(400) % 2,
    )
    train = Dataset(features.take(slice(200)), "y", ["a", "b"], targets[:200], np.arange(200), [])
    training_rows, rows = TrainingRows.from_dataset(train), (features, targets)
    hashes = training_rows.restore_hashes(hash_rows(*rows), sketch_rows(*rows))
    assert list(training_rows.match(hashes)) == [True] * 200 + [False] * 200


def test_row_hashes_equal_those_in_format_2_files():
    """Version 0.2.0 computed the expected values."""
    columns = [ColumnSchema("size", "number"), ColumnSchema("soil", "category")]
    values = np.array([[0.1, 1], [np.nan, np.nan]])
    features = Features(columns, [Categories(), Categories(["clay", "loam"])], values)
    expected = [-3812809820883010499, -488308264954088382]
    assert hash_rows(features, np.array([-2.5, 0])).tolist() == expected
