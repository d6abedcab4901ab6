import numpy as np
import pytest

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Features
from svmflow.monitoring.drift import ColumnComparison
from svmflow.monitoring.summary import summarize_columns

NUMBER, NO_LEVELS = ColumnSchema("x", "number"), Categories()
DISTRIBUTIONS = {
    "normal": lambda random, count: random.normal(170, 10, count),
    "around zero": lambda random, count: random.normal(0, 1, count),
    "long tail": lambda random, count: random.lognormal(3, 1.2, count),
    "mostly zero": lambda random, count: (
        random.exponential(9, count) * (random.random(count) < 0.1)
    ),
    "grades": lambda random, count: random.integers(1, 6, count).astype(float),
    "often missing": lambda random, count: random.choice([np.nan, np.nan, 3, 4.5, 7], count),
}


def summarize_column(values, column=NUMBER, levels=NO_LEVELS):
    return summarize_columns(Features([column], [levels], values[:, None]))[0]


def get_drift_warning(distribution, change, count):
    random = np.random.default_rng(0)
    training = summarize_column(DISTRIBUTIONS[distribution](random, 1000))
    return ColumnComparison(
        NUMBER, NO_LEVELS, change(DISTRIBUTIONS[distribution](random, count)), training, (), 10
    ).get_warning()


@pytest.mark.parametrize("training_rows", [100, 3000])
def test_false_alarm_rate_is_low(training_rows):
    random, alarms = np.random.default_rng(0), []
    for _ in range(25):
        summaries = {
            draw: summarize_column(draw(random, training_rows)) for draw in DISTRIBUTIONS.values()
        }
        for count in 1, 1, 2, 3, 5, 10, 30, 100, 1000, 10_000:
            columns = [
                ColumnComparison(
                    NUMBER, NO_LEVELS, draw(random, count), training, (), len(DISTRIBUTIONS)
                )
                for draw, training in summaries.items()
            ]
            alarms.append(any(column.get_warning() for column in columns))
    assert np.mean(alarms) < 0.01


@pytest.mark.parametrize(
    ("distribution", "change", "count"),
    [
        ("normal", lambda values: values / 100, 1),
        ("normal", lambda values: values / 2.54, 3),
        ("normal", lambda values: np.append(values, values[:20] / 100), 500),
        ("normal", lambda values: np.append(values, [999999] * 6), 600),
        ("around zero", np.exp, 300),
        ("around zero", lambda values: values / 1000, 20),
        ("long tail", lambda values: values * 1000, 3),
        ("long tail", lambda values: np.log10(values), 20),
        ("mostly zero", lambda values: values / 1000, 200),
        ("grades", lambda values: values * 20, 5),
    ],
)
def test_changed_unit_or_transform_is_detected(distribution, change, count):
    assert get_drift_warning(distribution, change, count).startswith('column "x" lies far')


def test_small_drift_or_one_repeated_outlier_raises_no_warning():
    assert get_drift_warning("normal", lambda values: values * np.nan, 1) is None
    assert get_drift_warning("normal", lambda values: values + 4, 100_000) is None
    assert get_drift_warning("normal", lambda values: values * 0 + 197, 500) is None
    assert "missing in 100% of the rows, against 0% in training" in get_drift_warning(
        "normal", lambda values: values * np.nan, 5
    )


def test_later_dates_are_expected_but_not_another_century():
    column, days = ColumnSchema("day", "date"), np.arange(19_000.0, 19_365)
    training = summarize_column(days, column)
    assert (
        ColumnComparison(column, NO_LEVELS, days[:30] + 365, training, (), 1).get_warning() is None
    )
    assert (
        "from 1922-01-"
        in ColumnComparison(column, NO_LEVELS, days - 36_525, training, (), 1).get_warning()
    )


def test_unseen_categories_warn_only_if_training_had_few_singletons():
    column, new = ColumnSchema("c", "category"), Categories(["p", "q"])
    for count, expected in (3, 'rows: "p", "q". Training had "0", "1", "2".'), (500, None):
        levels = Categories([str(number) for number in range(count)])
        training = summarize_column(np.arange(600.0) % count, column, levels)
        warning = ColumnComparison(
            column, new, np.arange(8.0) % 2, training, levels.keys, 1
        ).get_warning()
        assert expected in warning if expected else warning is None
