"""Continuous targets, task inference, and the target of a later file."""

import numpy as np
import pytest

from svmflow.errors import InputError
from svmflow.io.files import read_table
from svmflow.io.target import read_labelled_target


def make_table(targets, separator=";"):
    rows = (f"{row * 7 % 11 / 4}{separator}{target}" for row, target in enumerate(targets))
    return "\n".join([f"x{separator}y", *rows])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1.5", "-2", "3e2"], [1.5, -2, 300]),
        (["1.234,5", "2,5", "1.000"], [1234.5, 2.5, 1000]),
        (["$1,200.50", "($5)", "$7"], [1200.5, -5, 7]),
        (["45%", "5%", "100%"], [0.45, 0.05, 1]),
        (["72 kg", "80 kg", "65 kg"], [72, 80, 65]),
        (["1:00:30", "0:02:00", "0:00:07"], [3630, 120, 7]),
        (["1", "NA", "", "0"], [1, 0]),
    ],
)
def test_continuous_target_formats(load, written, expected):
    dataset = load(make_table(written), task="regression")
    assert (list(dataset.targets), dataset.targets.dtype, dataset.classes) == (expected, float, [])


@pytest.mark.parametrize(
    ("values", "is_continuous"),
    [
        (np.arange(60) * 1.5, True),
        (np.arange(60) % 7 / 2, True),
        ([120, 95, 300, 410, 87, 55], True),
        ([*range(18), *[0, 1, 2] * 20], True),
        (["$5", "$10", "$20"] * 20, True),
        (np.arange(60) % 6 + 3, False),
        (np.arange(260) % 26, False),
        ([0.5, 1.5] * 30, False),
        (["0", "1", "2", "3+"] * 15, False),
        (["a", "b", "c"] * 20, False),
    ],
)
def test_task_is_inferred(load, values, is_continuous):
    assert (not load(make_table(values), task="auto").classes) == is_continuous


def test_categorical_target_forces_classification(load):
    assert len(load(make_table(np.arange(60) % 7 / 2), task="auto", categorical=["y"]).classes) == 7


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        ([*range(40), "lots"], {"task": "auto"}, 'line 42, column "y": "lots" is not a number'),
        (["cat", "dog"] * 5, {"task": "regression"}, "(?s)line 2.*set task: classification"),
        ([3.5] * 9, {"task": "regression"}, "only one value"),
        (["NA"] * 9, {"task": "regression"}, "no values"),
        (range(9), {"task": "regression", "positive": "1"}, "data.positive names a class"),
        (range(9), {"task": "regression", "categorical": ["y"]}, "data.categorical lists it"),
        *[(np.arange(rows) / 4, {}, "set task: regression") for rows in (9, 50, 300, 2000)],
    ],
)
def test_target_and_task_mismatch_is_rejected(load, values, options, words):
    with pytest.raises(InputError, match=words):
        load(make_table(values), **options)


def test_unit_row_is_distinguished_from_invalid_cell(load):
    header, first, rest = make_table(np.arange(50) * 1.5).split("\n", 2)
    with pytest.raises(InputError, match="line 2 looks like a row of units"):
        load(f"{header}\n;EUR\n{rest}", task="auto")
    with pytest.raises(InputError, match=r"line 2, column .x.: .~0.0. is not a number"):
        load(f"{header}\n~{first}\n{rest}", task="auto")


def test_monotonic_copy_of_target_is_excluded(load):
    rows = [(y, np.log(y), -y / 1000, y + 3 * (y % 2)) for y in range(1, 500, 1)]
    text = "\n".join(["y,log,thousands,close", *(",".join(map(str, row)) for row in rows)])
    dataset = load(text, task="regression")
    assert [column.name for column in dataset.features.columns] == ["close"]
    assert 'Left out, as a copy of the target: "log", "thousands".' in dataset.notes


def test_new_target_uses_training_schema(load, save):
    def read_new_target(trained, values):
        cells = read_table(save(make_table(values)), ["y"])
        return read_labelled_target(cells, trained.target_schema, trained.classes)

    prices = load(make_table(["2,5 €", "1.200,75 €", "3 €"]), task="regression")
    np.testing.assert_array_equal(read_new_target(prices, ["1,250", "", "4 €"]), [1.25, np.nan, 4])
    with pytest.raises(InputError, match="is not in €"):
        read_new_target(prices, ["$4"])
    pets = load(make_table(["Dog", "Dog", "Dog", "Cat", "Cat"]))
    assert pets.classes == ["Dog", "Cat"]
    assert list(read_new_target(pets, ["cat", "?", " DOG"])) == [1, -1, 0]
    with pytest.raises(InputError, match=r'line 3, column "y": "fox" is a class that training'):
        read_new_target(pets, ["cat", "fox"])
