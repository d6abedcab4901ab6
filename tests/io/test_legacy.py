"""Models of format 2 keep their predictions on input that is now parsed differently."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from svmflow import load_model
from svmflow.errors import InputError
from svmflow.io.files import read_table
from svmflow.model.files import read_model, write_model
from svmflow.model.inference import InferenceData
from tests.models import FIXTURES

# Version 0.2.0 made these models and predictions. Never regenerate them.
DIRECTORY = FIXTURES / "format_2_reading"
EXPECTED = json.loads((DIRECTORY / "answers.json").read_text(encoding="utf-8"))


def read_strings(name):
    return pd.read_csv(io.StringIO(EXPECTED[name]["csv"]), dtype=str, keep_default_na=False)


def read_records(model):
    """The last feature has the name and the categories that 0.2.0 garbled."""
    table = read_strings("text").drop(columns="y")
    table.columns = model.feature_names_in_
    table.iloc[:, -1] = [city.encode("cp1250").decode("cp1251") for city in table.iloc[:, -1]]
    return table.to_dict("records")


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_file_predictions_are_unchanged(save, tmp_path, name, is_saved_again):
    model = read_model(DIRECTORY / f"{name}.npz")
    if is_saved_again:
        write_model(tmp_path / "again.npz", model)
        model = read_model(tmp_path / "again.npz")
    if name == "text":
        path = save(EXPECTED[name]["csv"].encode("cp1250"))
    else:
        path = save(read_strings(name).astype({"period": "period[M]", "code": "period[M]"}))
    points = InferenceData.from_cells(model, read_table(path, model.feature_names)).transform()
    np.testing.assert_allclose(
        model.regressor.predict_values(points), EXPECTED[name]["predicted"], atol=1e-9
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_record_predictions_are_unchanged():
    model = load_model(DIRECTORY / "text.npz")
    actual = [model.predict(record)[0] for record in read_records(model)[:12]]
    np.testing.assert_allclose(actual, EXPECTED["text"]["predicted"][:12], atol=1e-9)


def test_other_magnitude_is_rejected():
    model = load_model(DIRECTORY / "text.npz")
    with pytest.raises(InputError, match=r'"4\.3M" is not a number'):
        model.predict(read_records(model)[0] | {"followers": "4.3M"})
