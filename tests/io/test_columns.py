import string

import numpy as np
import pandas as pd
import pytest

from benchmarks.table_loading import load_table
from svmflow.errors import InputError
from tests.projects import get_public_table_path

ROWS = 1040
RANDOM = np.random.default_rng(0)
BASE = {"x": RANDOM.random(ROWS), "y": RANDOM.integers(0, 2, ROWS)}


@pytest.fixture
def read(tmp_path):
    def read_columns(options=None, **columns):
        filled = {
            name: np.resize(np.array(values, object), ROWS) for name, values in columns.items()
        }
        pd.DataFrame(BASE | filled).to_csv(tmp_path / "table.csv", index=False)
        return load_table(tmp_path / "table.csv", "y", **(options or {}))

    return read_columns


@pytest.mark.parametrize(
    ("values", "kind", "keys", "missing"),
    [
        (["yes", "No ", "1", "0", "TRUE"], "binary", ["0", "1"], 0),
        (["F", "M", "f", "m", ""], "binary", ["f", "m"], 208),
        (["NA", "Europe", "Asia"], "category", ["asia", "europe"], 347),
        (["NA", "EMEA", "APAC"], "category", ["apac", "emea", "na"], 0),
        (["NA", "US", "DE", ""], "category", ["de", "na", "us"], 260),
        (["NA", "red", "green", "Blue ", "?"], "category", ["blue", "green", "red"], 416),
        (["None", "low", "high"], "category", ["high", "low", "none"], 0),
        (["0", "1", "2", "3+"], "category", ["0", "1", "2", "3+"], 0),
        (["AA", "Aa", "aa"], "category", ["AA", "Aa", "aa"], 0),
        (["T", "F", "N"], "category", ["f", "n", "t"], 0),
        (["Y", "N", "F", "y"], "category", ["f", "n", "y"], 0),
        (["Y", "N", "T", "F"], "binary", ["0", "1"], 0),
        (["2.1.10", "2.3.11", "3.4.12"], "category", ["2.1.10", "2.3.11", "3.4.12"], 0),
        (["2.1.10", "2.3.11", "3.0.12"], "category", ["2.1.10", "2.3.11", "3.0.12"], 0),
        (["2023.0.1", "2024.0.2", "1"], "category", ["1", "2023.0.1", "2024.0.2"], 0),
        (["20-45-67", "40-47-84"], "binary", ["20-45-67", "40-47-84"], 0),
        ([f"{day}.3.24" for day in range(1, 27)], "date", [], 0),
        (["x", ""], "category", ["x"], 520),
        (["1", ""], "category", ["1"], 520),
        (["1.5", "None", "-", "2", "(3)"], "number", [], 416),
        (["2024-02-01", "3 March 2024", "", "2024-02-01T10:30:00Z"], "date", [], 260),
    ],
)
def test_kinds_are_inferred(read, values, kind, keys, missing):
    features = read(c=values).features
    assert (features.columns[1].kind, features.categories[1].keys) == (kind, keys)
    assert np.isnan(features.values[:, 1]).sum() == missing


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("c", [0.1], "constant"),
        ("c", [0.3, 0.1 + 0.2], "constant"),
        ("c", [0, 0.1 + 0.2 - 0.3], "constant"),
        ("CLIENTNUM", RANDOM.choice(8 * 10**8, ROWS) + 10**8, "an id"),
        ("Account No.", RANDOM.choice(10**8, ROWS), "an id"),
        ("tracking_number", RANDOM.choice(8 * 10**8, ROWS) + 10**8, "an id"),
        ("Sample Number", range(1, 200), "a row counter"),
        ("c", [""], "empty"),
        ("c", range(ROWS), "a row counter"),
        ("c", RANDOM.permutation(ROWS), "a row counter"),
        ("c", np.random.default_rng(0).permutation(ROWS * 4 // 3)[:ROWS] + 1, "a row counter"),
        ("c", np.random.default_rng(0).permutation(ROWS * 5)[:ROWS], "a row counter"),
        ("member_id", RANDOM.choice(10**8, ROWS), "an id"),
        ("c", [f"A{number}" for number in range(ROWS)], "an id"),
        ("c", np.where(BASE["y"], "up", "down"), "a copy of the target"),
    ],
)
def test_excluded_column_is_reported(read, name, values, reason):
    dataset = read(**{name: values})
    assert [column.name for column in dataset.features.columns] == ["x"]
    assert f'Left out, as {reason}: "{name}".' in dataset.notes
    assert len(read({"categorical": [name]}, **{name: values}).features.columns) == 2


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("salary", np.sort(RANDOM.choice(10**6, ROWS, replace=False))),
        ("day", range(1, 31)),
        ("c", range(24)),
        ("c", range(1, 366)),
        ("c", range(0, 2 * ROWS, 2)),
        ("c", np.random.default_rng(0).permutation(2 * ROWS)[:ROWS] + 1000),
        ("c", np.random.default_rng(0).integers(0, 2 * ROWS, ROWS)),
        ("day_no", range(1, 366)),
        ("year", range(900, 900 + ROWS)),
        ("number of views", RANDOM.choice(10**8, ROWS)),
        ("loan", RANDOM.choice(8 * 10**5, ROWS) + 10**5),
        ("amount paid", RANDOM.choice(8 * 10**5, ROWS) + 10**5),
        ("price", RANDOM.choice(8 * 10**8, ROWS) + 10**8),
        ("patient_id", np.arange(ROWS) // 3),
        ("patient_id", [f"P{number * 2 // 3}" for number in range(ROWS)]),
        ("charge", [1.6e-19, 3.2e-19, 4.8e-19]),
        ("latitude", [48.1234567, 48.1234568, 48.1234569]),
        ("start", [f"{minute // 60:02}:{minute % 60:02}" for minute in range(ROWS)]),
    ],
)
def test_possible_predictor_is_retained(read, name, values):
    assert [column.name for column in read(**{name: values}).features.columns] == ["x", name]


@pytest.mark.parametrize("numbers", [BASE["x"], [1, 2, 3]])
def test_invalid_number_is_an_error(read, numbers):
    values = list(np.resize(numbers, ROWS))
    values[212] = "7,5x"
    with pytest.raises(InputError, match='line 214, column "c": "7,5x" is not a number'):
        read(c=values)


def test_column_settings_are_applied_and_validated(read):
    features = read(
        {"drop": ["X"], "numeric": ["n"], "categorical": ["c"]}, n=range(ROWS), c=[1, 2, 3]
    ).features
    assert [(column.name, column.kind) for column in features.columns] == [
        ("n", "number"),
        ("c", "category"),
    ]
    with pytest.raises(InputError, match=r'data\.drop.*no column "colur".*"colour"'):
        read({"drop": ["colur"]}, colour=["a", "b"])
    with pytest.raises(InputError, match="no column to learn from"):
        read({"drop": ["x"]})


@pytest.mark.parametrize(
    ("values", "positive", "classes"),
    [
        (["yes", "yes", "no"], "auto", ["no", "yes"]),
        (["yes", "yes", "no"], "no", ["yes", "no"]),
        (["cat", "dog", "dog"], "auto", ["dog", "cat"]),
        (["cat", "cat", " Cat", "dog"], "CAT", ["dog", "cat"]),
        (["1", "1", "-1"], "auto", ["-1", "1"]),
        (["+1", "+1", "-1"], "auto", ["-1", "+1"]),
        (["+1", "+1", "1.0", "0"], "auto", ["0", "+1"]),
        (["+1", "+1", "-1"], "+1", ["-1", "+1"]),
        (["Positive", "Positive", "Negative"], "auto", ["Negative", "Positive"]),
        (["T", "F", "N"], "auto", ["F", "N", "T"]),
        (["y", "z"], "auto", ["y", "z"]),
        (["+", "-", "-"], "auto", ["-", "+"]),
        (["10", "9", "2.0", "2"], "auto", ["2", "9", "10"]),
        (["None", "Apnea", "Insomnia"], "auto", ["Apnea", "Insomnia", "None"]),
        (list(string.ascii_letters), "auto", sorted(string.ascii_letters)),
        (range(256), "auto", [str(number) for number in range(256)]),
    ],
)
def test_class_order(read, values, positive, classes):
    assert read({"positive": positive}, y=values).classes == classes


def test_merged_spellings_and_rows_with_no_target_are_reported(read):
    dataset = read(y=["cat", "cat", "Cat", "", "dog"])
    assert dataset.notes[:2] == [
        'Read the class "Cat" as "cat".',
        "Set aside 208 row(s) with no target, first on line 5.",
    ]
    assert list(dataset.row_indices[:4]) == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a"], 'only the class "a"'),
        (range(ROWS), "1,040 distinct values"),
        (range(257), "257 distinct values"),
        (range(18, 80), "62 distinct values, and looks like a measurement"),
        (["a", "b"] * 519 + ["a", "c"], 'line 1041, column "y": "c" is a class with 1 row'),
        ([*range(73), *[1] * 20], "73 distinct values, and looks like a measurement"),
    ],
)
def test_unusable_target_is_rejected(read, values, message):
    with pytest.raises(InputError, match=message):
        read(y=values)


def test_unknown_positive_class_suggests_nearest(read):
    with pytest.raises(InputError, match=r'no class "dgo".*"dog"'):
        read({"positive": "dgo"}, y=["cat", "dog"])


@pytest.mark.parametrize(
    ("file", "target", "shape", "note"),
    [
        ("fitness_with_id.csv", "is_fit", (2000, 10), 'a row counter: "id"'),
        ("dry_bean_leaky.csv", "Class", (13611, 16), 'a copy of the target: "label"'),
        ("penguins_raw.csv", "Species", (344, 13), 'text: "Comments"'),
        ("credit_default.csv", "default.payment.next.month", (30000, 23), 'a row counter: "ID"'),
        ("adult_spaces.csv", "income", (2000, 14), 'two values, 0 and 1: "sex"'),
        ("bike.csv", "workingday", (17379, 13), 'a row counter: "instant".'),
        ("parkinsons.csv", "sex", (5875, 21), 'numbers: "subject#"'),
        ("winequality-red.csv", "quality", (1599, 11), 'numbers: "fixed acidity"'),
    ],
)
def test_public_tables(file, target, shape, note):
    dataset = load_table(get_public_table_path(file), target)
    assert dataset.features.values.shape == shape
    assert note in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("file", "target", "message"),
    [
        ("spambase_short_header.csv", "label", "58 fields, but the header has 57"),
        ("adult_no_header.csv", "salary", "header is missing"),
    ],
)
def test_broken_public_tables(file, target, message):
    with pytest.raises(InputError, match=message):
        load_table(get_public_table_path(file), target)
