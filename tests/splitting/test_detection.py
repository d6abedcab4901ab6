"""What the split detects with default settings, and where it must detect nothing."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from benchmarks import split_cases
from benchmarks.table_loading import load_table
from svmflow.config import DEFAULT_CONFIG
from svmflow.data.dataset import SplitStrategy
from svmflow.splitting.folds import Scenario, assign_folds, sample_rows
from svmflow.splitting.holdout import apply_structure, split_dataset
from tests.projects import ROOT
from tests.splitting import tables
from tests.splitting.tables import get_feature_names, load_frame, split_table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def iterate_partitions(split):
    """Yield the file's rows of both partitions: of the split, each fold, and a sample's folds."""
    yield split.train.row_indices, split.test.row_indices
    for dataset in split.train, split.train.take(sample_rows(split.train, 150, 0)):
        for fold in assign_folds(dataset, 3, 0):
            assert len(fold.training_indices) and len(fold.validation_indices)
            yield (
                dataset.row_indices[fold.training_indices],
                dataset.row_indices[fold.validation_indices],
            )


def count_overlap(labels, first_rows, second_rows):
    labels = np.asarray(labels)
    return len({*labels[first_rows]} & {*labels[second_rows]})


def assert_disjoint(labels, split):
    assert not any(count_overlap(labels, *partition) for partition in iterate_partitions(split))


def assert_trains_on_past(times, split):
    times = np.asarray(times)
    assert all(times[past].max() < times[later].min() for past, later in iterate_partitions(split))


@pytest.mark.parametrize("case", tables.GROUPED)
def test_identifier_groups_the_split_and_known_groups_are_scored(tmp_path, rng, case):
    table = tables.GROUPED[case](rng)
    (name,) = {"k", "machine"} & {*table}
    split = split_table(tmp_path, table)
    assert name not in get_feature_names(split.train)
    assert split.train.group_column.columns[0].name == name
    assert sorted([*split.train.row_indices, *split.test.row_indices]) == list(range(len(table)))
    assert len(split.test.row_indices) / len(table) == pytest.approx(0.3, abs=0.06)
    assert_disjoint(table[name], split)
    (other,) = split.alternatives
    assert other.scenario is Scenario.KNOWN_GROUPS
    assert count_overlap(table[name], other.train.row_indices, other.test.row_indices)


@pytest.mark.parametrize("case", tables.PREDICTIVE_CATEGORIES)
def test_predictive_category_stays_a_feature_and_new_groups_are_scored(tmp_path, rng, case):
    table = tables.PREDICTIVE_CATEGORIES[case](rng)
    split = split_table(tmp_path, table)
    assert split.train.split_strategy is SplitStrategy.RANDOM and "k" in get_feature_names(
        split.train
    )
    (other,) = split.alternatives
    assert other.scenario is Scenario.NEW_GROUPS
    assert not count_overlap(table.k, other.train.row_indices, other.test.row_indices)


@pytest.mark.parametrize("reorder", [lambda table: table, tables.shuffle])
def test_respondents_without_id_stay_in_one_partition(tmp_path, rng, reorder):
    table = reorder(split_cases.make_respondents(rng)[0])
    split = split_table(tmp_path, table)
    assert_disjoint(table.index // 12, split)
    assert len(get_feature_names(split.train)) == 7


@pytest.mark.parametrize("reorder", [lambda table: table[::-1], tables.shuffle])
@pytest.mark.parametrize("case", tables.SERIES)
def test_time_series_trains_on_its_past(tmp_path, rng, case, reorder):
    table = reorder(tables.SERIES[case](rng))
    split = split_table(tmp_path, table)
    assert split.train.split_strategy is SplitStrategy.TIME
    assert len(split.test.row_indices) / len(table) == pytest.approx(0.3, abs=0.01)
    assert_trains_on_past(table.index, split)
    blocks = split.test.group_indices[np.argsort(table.index[split.test.row_indices])]
    assert (np.diff(blocks) >= 0).all() and len({*blocks}) == 20


def test_autocorrelation_along_row_id_gives_a_second_score(tmp_path, rng):
    split = split_table(tmp_path, tables.make_series(rng, "id", lambda n: n + 1))
    (other,) = split.alternatives
    assert (split.train.split_strategy, other.scenario) == (SplitStrategy.RANDOM, Scenario.FUTURE)
    assert other.train.row_indices.max() < other.test.row_indices.min()


def test_time_columns_are_features_only_if_they_improve_a_forecast(tmp_path, rng):
    steps = np.arange(720)
    sent = tables.make_dates(steps // 24 + steps % 3)
    table = tables.make_series(rng).assign(hour=steps % 24, day=steps // 24, sent=sent)
    assert get_feature_names(split_table(tmp_path, table).train) == ["a", "b", "hour"]
    cycle = tables.make_effect(
        rng, "at", tables.make_dates(steps / 24), steps % 24 / 4, regression=True
    )
    assert get_feature_names(split_table(tmp_path, cycle, time="at").train) == ["a", "b", "at"]
    table = tables.make_effect(rng, "at", tables.make_dates(steps), steps / 50, regression=True)
    assert get_feature_names(split_table(tmp_path, table).train) == ["a", "b", "at"]
    assert get_feature_names(split_table(tmp_path, table, time="at").train) == ["a", "b", "at"]
    assert get_feature_names(split_table(tmp_path, table, drop=["at"]).train) == ["a", "b"]


@pytest.mark.parametrize("case", tables.DUPLICATED)
def test_duplicates_stay_in_one_partition(tmp_path, rng, case):
    table = tables.DUPLICATED[case](rng)
    split = split_table(tmp_path, table)
    assert split.train.split_strategy is SplitStrategy.DUPLICATES
    assert_disjoint(table.index, split)
    assert split_table(tmp_path, table, group="none").train.split_strategy is SplitStrategy.RANDOM


@pytest.mark.parametrize("case", tables.OVERSAMPLED)
def test_duplicates_of_one_class_stay_in_one_partition(tmp_path, rng, case):
    table = tables.OVERSAMPLED[case](rng)
    assert_disjoint(table.groupby(list(table)).ngroup(), split_table(tmp_path, table))


def test_interpolated_rows_only_train_and_never_reveal_a_test_row(tmp_path, rng):
    table, _ = split_cases.make_smote(rng)
    split = split_table(tmp_path, table)
    assert (
        np.mean(split.test.row_indices >= 560) < 0.02
        and np.sum(split.train.row_indices >= 560) > 100
    )
    # Nearest neighbors reveal the minority, whose features are noise, only through a leak.
    X, minority = table.to_numpy()[:, :-1], split.test.row_indices[split.test.targets == 1]
    distances = np.square(X[minority, None] - X[split.train.row_indices]).sum(axis=2)
    assert np.median(distances.min(axis=1)) > 0.5


@pytest.mark.parametrize("reorder", [lambda table: table, tables.shuffle])
def test_serial_number_of_sorted_file_is_not_a_feature(tmp_path, rng, reorder):
    split = split_table(tmp_path, reorder(split_cases.make_serial_number(rng)[0]))
    assert "invoice" not in get_feature_names(split.train)
    assert split.train.split_strategy is SplitStrategy.RANDOM


@pytest.mark.parametrize("kind", ["category", "missing", "number"])
def test_column_that_nearly_determines_the_target_is_named(tmp_path, rng, kind):
    table = tables.make_independent(rng)
    is_positive = table.y ^ (table.index < 5)
    if kind == "category":
        table["k"] = np.where(is_positive, rng.choice(["quit", "fired"], 600), "active")
    elif kind == "missing":
        table["k"] = np.where(is_positive, rng.random(600), np.nan)
    else:
        table = table.assign(y=table.a + table.b, k=table.a + table.b + rng.normal(0, 0.05, 600))
    train = split_table(tmp_path, table).train
    assert train.suspected_leaks == ["k"] and "k" in get_feature_names(train)


@pytest.mark.parametrize("case", tables.INDEPENDENT)
def test_independent_rows_match_scikit_learn(tmp_path, rng, case):
    table = tables.INDEPENDENT[case](rng).reset_index(drop=True)
    split = split_table(tmp_path, table)
    train = split.train
    expected = train_test_split(table.index, test_size=0.3, stratify=table.y, random_state=0)
    assert [list(train.row_indices), list(split.test.row_indices)] == [
        list(rows) for rows in expected
    ]
    assert {*get_feature_names(train)} == {*table} - {"y", "n"}
    folds = StratifiedKFold(3, shuffle=True, random_state=0).split(train.row_indices, train.targets)
    for fold, (_, expected_indices) in zip(assign_folds(train, 3, 0), folds, strict=True):
        assert list(fold.validation_indices) == list(expected_indices)


def test_regression_rows_match_scikit_learn(tmp_path, rng):
    table = tables.make_independent(rng).eval("y = a + b")
    split = split_table(tmp_path, table)
    _, expected = train_test_split(table.index, test_size=0.3, random_state=0)
    assert list(split.test.row_indices) == list(expected)
    _, expected_indices = next(
        KFold(4, shuffle=True, random_state=0).split(split.train.row_indices)
    )
    assert list(assign_folds(split.train, 4, 0)[0].validation_indices) == list(expected_indices)


def test_text_is_neither_a_leak_nor_an_identifier(tmp_path, rng):
    words, table = tables.make_words(100), tables.make_independent(rng).sort_values("y")
    # Sorted by its text, this table is sorted by class too.
    table["note"] = [f"{y} " + " ".join(rng.choice(words, 6)) for y in table.y]
    split = split_table(tmp_path, table)
    assert split.train.features.columns[-1].is_text and not split.train.suspected_leaks
    assert split.train.split_strategy is SplitStrategy.RANDOM and not split.alternatives
    table = tables.make_groups(rng, label=lambda n: f"senior analyst of grade {n}")
    split = split_table(tmp_path, table)
    assert split.train.features.columns[-1].is_text
    assert [other.scenario for other in split.alternatives] == [Scenario.NEW_GROUPS]


def test_dropped_column_is_still_evidence(tmp_path, rng):
    groups, series = tables.make_groups(rng), tables.make_series(rng)
    assert split_table(tmp_path, groups, drop=["k"]).train.split_strategy is SplitStrategy.GROUPS
    assert split_table(tmp_path, series, drop=["at"]).train.split_strategy is SplitStrategy.TIME


def test_short_lived_groups_in_a_series_obey_both_rules(tmp_path, rng):
    table = tables.make_groups(rng).sort_values("k", ignore_index=True)
    split = split_table(tmp_path, table.assign(at=tables.make_dates(table.index)))
    assert len(split.train.row_indices) + len(split.test.row_indices) >= len(table) - 8
    assert_disjoint(table.k, split)
    assert_trains_on_past(table.index, split)


def test_panel_is_tested_on_its_future_unless_only_the_group_is_named(tmp_path, rng):
    table = tables.make_panel(rng)
    split = split_table(tmp_path, table)
    assert_trains_on_past(table["at"], split)
    assert "k" in get_feature_names(split.train)
    assert [other.scenario for other in split.alternatives] == [Scenario.NEW_GROUPS]
    split = split_table(tmp_path, table, group="k")
    assert_disjoint(table.k, split)
    assert not len(split.train.times) and "at" in get_feature_names(split.train)
    split = split_table(tmp_path, table, group="k", time="at")
    assert_disjoint(table.k, split)
    assert_trains_on_past(table["at"], split)
    assert f"{1200 - 21 * 28 - 9 * 12} row(s) that fit neither" in split.train.split_description


def test_panel_with_one_label_per_group_is_tested_on_new_groups(tmp_path, rng):
    table = tables.make_panel(rng)
    table["y"] = table.groupby("k").y.transform("mean") > 5
    assert_disjoint(table.k, split_table(tmp_path, table))


def test_apply_structure_keeps_every_row_and_accepts_group_labels(tmp_path, rng):
    labels = pd.Series(np.arange(600) // 10).astype(str).to_numpy()
    dataset = load_frame(tmp_path, tables.make_independent(rng))
    result = apply_structure(dataset, DEFAULT_CONFIG.split, 0, labels)
    assert sorted(result.row_indices) == list(range(600))
    for fold in assign_folds(result, 3, 0):
        assert not count_overlap(
            labels[result.row_indices], fold.training_indices, fold.validation_indices
        )


@pytest.mark.parametrize(
    ("file", "target", "strategy"),
    [
        ("data/parkinsons.csv", "total_UPDRS", SplitStrategy.GROUPS),
        ("data/in_vehicle_coupon.csv.gz", "Y", SplitStrategy.GROUPS),
        ("data/bike.csv", "cnt", SplitStrategy.TIME),
        ("data/employee.csv", "left", SplitStrategy.DUPLICATES),
        ("data/employee_salaries.csv.gz", "current_annual_salary", SplitStrategy.RANDOM),
        ("data/penguins_raw.csv", "Species", SplitStrategy.RANDOM),
        ("data/letter-recognition.csv", "class", SplitStrategy.RANDOM),
        ("cases/time_in_parts.csv", "y", SplitStrategy.TIME),
        ("cases/excel_serial_dates.csv", "y", SplitStrategy.TIME),
        ("cases/panel.csv", "y", SplitStrategy.TIME),
        ("cases/long_ids.csv", "y", SplitStrategy.GROUPS),
    ],
)
def test_shared_tables(file, target, strategy):
    if not (path := ROOT.parent / "shared" / file).is_file():
        pytest.skip(f"{file} is not in ../shared")
    dataset = load_table(path, target, task="auto")
    assert split_dataset(dataset, DEFAULT_CONFIG.split, 0.3, 42).train.split_strategy is strategy
