"""Splits that the user names, a test file, and invalid settings."""

import numpy as np
import pandas as pd
import pytest

from svmflow.data.dataset import Dataset
from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.splitting.folds import assign_folds, get_max_fold_count
from svmflow.utils.storage import load_record
from tests.splitting.tables import (
    get_feature_names,
    make_dates,
    make_groups,
    make_independent,
    make_series,
    oversample,
    split_table,
)

ROWS = np.arange(120)


def split_train_test(*arguments, **options):
    split = split_table(*arguments, **options)
    return split.train, split.test


@pytest.fixture
def table():
    return make_independent(np.random.default_rng(0), len(ROWS))


def test_named_column_needs_no_evidence(tmp_path, table):
    # As floats, these ids would all be one.
    ids = pd.Series([f"{10**18 + row // 4}" if row % 40 else None for row in ROWS])
    train, test = split_train_test(tmp_path, table.assign(Who_Was_It=ids), group="who was it")
    assert (
        get_feature_names(train) == ["a", "b"]
        and len({*train.group_indices, *test.group_indices}) == 30 + 3
    )
    assert not {*ids[train.row_indices].dropna()} & {*ids[test.row_indices].dropna()}
    train, test = split_train_test(tmp_path, table.assign(id=-ROWS), time="id")
    assert sorted(test.row_indices) == list(range(36))


def test_feature_is_not_mistaken_for_a_time_with_few_values(tmp_path, table):
    table.loc[::30, "a"] = [-0.3, -0.1, 0.1, 0.3]  # The first row of each year.
    table = table.assign(year=2020 + ROWS // 30, sold=np.cumsum(ROWS % 7))
    assert get_feature_names(split_train_test(tmp_path, table, time="year")[0]) == ["a", "b"]


def test_none_disables_detection(tmp_path):
    rng = np.random.default_rng(0)
    train, _ = split_train_test(tmp_path, make_groups(rng), group="none")
    assert (train.split_strategy, get_feature_names(train)) == ("rows", ["a", "b", "k"])
    train, _ = split_train_test(tmp_path, make_series(rng), time="None")
    assert (train.split_strategy, get_feature_names(train)) == ("rows", ["a", "b", "at"])


def test_groups_that_share_a_duplicate_row_are_joined(tmp_path):
    table = oversample(np.random.default_rng(0), make_independent(np.random.default_rng(0)))
    train, test = split_train_test(tmp_path, table.assign(k=table.index), group="k")
    assert not {*table.a[train.row_indices][table.y]} & {*table.a[test.row_indices][table.y]}


def test_groups_keep_a_rare_class_in_both_partitions_and_in_every_fold(tmp_path, table):
    table = table.assign(k=ROWS // 3, y=ROWS < 9)
    for seed in range(5):
        train, test = split_train_test(tmp_path, table, group="k", seed=seed)
        assert (train.count_classes()[1], test.count_classes()[1]) == (6, 3)
        assert all(
            train.targets[fold.training_indices].any() for fold in assign_folds(train, 5, seed)
        )


def test_test_rows_have_at_least_two_groups(tmp_path, table):
    _, test = split_train_test(tmp_path, table.assign(k=ROWS // 24, y=table.a + table.b), group="k")
    assert len({*test.group_indices}) == 2


def test_no_fold_in_time_trains_on_one_class(tmp_path, table):
    train, _ = split_train_test(tmp_path, table.assign(t=ROWS, y=table.y & (ROWS > 50)), time="t")
    for count in 5, get_max_fold_count(train):
        folds = assign_folds(train, count, 0)
        assert len(folds) == count
        assert all(
            train.targets[fold.training_indices].any() and len(fold.validation_indices)
            for fold in folds
        )


@pytest.mark.parametrize(
    ("rule", "max_count", "message"),
    [({"group": "k"}, 4, "form only 4 groups"), ({"time": "k"}, 3, r"only 3 time\(s\)")],
)
def test_too_many_folds_are_rejected(tmp_path, table, rule, max_count, message):
    train, _ = split_train_test(tmp_path, table.assign(k=ROWS // 20), **rule)
    assert len(assign_folds(train, get_max_fold_count(train), 0)) == max_count
    with pytest.raises(InputError, match=f"cv.folds is 5, but .*{message}"):
        assign_folds(train, 5, 0)


@pytest.mark.parametrize(
    ("columns", "rule", "message"),
    [
        ({"k": ROWS % 3}, {"group": "k"}, '"k" has too few groups: 3'),
        ({"k": ROWS // 6, "y": ROWS < 4}, {"group": "k"}, '"True" lies in one group of "k"'),
        ({"k": ROWS, "y": ROWS > 100}, {"time": "k"}, '"True" occurs only in the future of "k"'),
        (
            {"k": make_dates(ROWS).where(ROWS % 50 != 7)},
            {"time": "k"},
            "blank in 3 .*first on line 9",
        ),
        ({"k": ["mon", "tue", "wed"] * 40}, {"time": "k"}, 'text such as "mon"'),
        ({"k": [*make_dates(ROWS[1:]), "soon"]}, {"time": "k"}, 'line 121, column "k": "soon"'),
        ({"k": 7}, {"time": "k"}, "only one time"),
        ({"kk": ROWS}, {"group": "k"}, 'split.group: .* no column "k". The nearest: "kk"'),
        ({}, {"time": "y"}, 'split.time: "y" is the target'),
        ({"k": ROWS}, {"group": "k", "time": "k"}, "is split.group as well"),
    ],
)
def test_impossible_split_reports_the_cause(tmp_path, table, columns, rule, message):
    with pytest.raises(InputError, match=message):
        split_train_test(tmp_path, table.assign(**columns), **rule)


def test_detected_series_keeps_its_only_feature_and_rejects_missing_times(tmp_path):
    table = make_series(np.random.default_rng(0))
    assert get_feature_names(split_train_test(tmp_path, table[["at", "y"]])[0]) == ["at"]
    table.loc[5, "at"] = None
    with pytest.raises(InputError, match=r"(?s)blank in 1 .*line 7.*split.time: none"):
        split_train_test(tmp_path, table)


def test_test_file_is_parsed_with_the_training_schema(tmp_path, table):
    table = table.assign(a=[f"{row},5" for row in ROWS], b=["red", "green", "blue"] * 40)
    later = pd.DataFrame({"Y": ["no", None, "YES"], "B": ["Red", "red", "pink"], "a": "1,250"})
    train, test = split_train_test(tmp_path, table, test=later)
    assert sorted(train.row_indices) == list(ROWS) and list(train.row_indices) != list(ROWS)
    test = test.take(np.argsort(test.row_indices))
    assert list(test.row_indices) == [0, 2] and list(test.targets) == [0, 1]
    assert list(test.features.values[:, 0]) == [1.25, 1.25]
    keys = test.features.categories[1].keys
    assert [keys[int(index)] for index in test.features.values[:, 1]] == ["red", "pink"]
    assert "split.test_path" in train.split_description
    assert "test file: Set aside 1" in str(train.notes)


def test_test_file_keeps_the_fold_strategy_and_reports_overlap(tmp_path):
    rng = np.random.default_rng(0)
    table = make_groups(rng)
    train, test = split_train_test(tmp_path, table[table.k < "P041"], test=table[table.k >= "P040"])
    assert (len({*train.group_indices}), len({*test.group_indices}), get_feature_names(test)) == (
        41,
        20,
        ["a", "b"],
    )
    assert "8 test row(s) are of groups that training has" in train.split_description
    table = make_series(rng)
    train, test = split_train_test(tmp_path, table[:500], test=table[490:])
    assert len(train.times) == 500 and (test.split_strategy, get_feature_names(test)) == (
        "blocks of time",
        ["a", "b"],
    )
    assert "10 test row(s) are no later than training" in train.split_description
    table = make_independent(rng)
    train, _ = split_train_test(tmp_path, table[:500], test=table[450:])
    assert "50 test row(s) are copies of training rows" in train.split_description


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda test: test.rename(columns={"b": "c"}), r'test.csv.*"b"'),
        (lambda test: test.assign(y="maybe"), 'line 2, column "y": "maybe" is a class that train'),
        (lambda test: test.assign(y=None), "no row with a target"),
        (lambda test: test.assign(a="high"), 'test.csv, line 2, column "a": "high" is not a num'),
        (lambda test: test[:0], "no rows"),
    ],
)
def test_invalid_test_file_is_rejected(tmp_path, table, change, message):
    with pytest.raises(InputError, match=message):
        split_train_test(tmp_path, table[:100], test=change(table[100:]))


def test_stages_use_the_test_file_and_reject_it_if_tracked(project, table):
    project.run("git", "init")
    table[:100].to_csv(project / "data/raw/table.csv", index=False)
    project.set({"data.path": "data/raw/table.csv", "data.target": "y"})
    table[100:].to_csv(project / "data/raw/later.csv", index=False)
    project.set({"split.test_path": "data/raw/later.csv"})
    project.call("load", "split")
    assert sorted(load_record(project / paths.TEST, Dataset).features.values[:, 0]) == sorted(
        table.a[100:]
    )
    project.run("git", "add", "--force", "data/raw/later.csv")
    with pytest.raises(InputError, match=r"(?s)later.csv holds rows .* set split.test_path to"):
        project.call("load")
    project.set({"split.test_path": "data/raw/table.csv"})
    with pytest.raises(InputError, match="the table itself"):
        project.call("load")
