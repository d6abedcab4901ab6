import contextlib
import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svmflow import load_model
from svmflow.errors import InputError
from svmflow.model import schema
from svmflow.model.files import MIGRATIONS, read_model, write_model
from svmflow.model.inference import read_rows
from svmflow.utils import storage
from tests.models import FIXTURES, make_plant_table, train_model_file

MODEL = FIXTURES / "model_format_1.npz"
STORED = json.loads((FIXTURES / "model_format_1.json").read_text())
ROWS = pd.DataFrame(STORED["rows"])
STORED_MODEL = storage.load_record(MODEL, schema.StoredModel, MIGRATIONS)


def test_model_of_format_1_keeps_its_predictions():
    """Never regenerate this fixture: it stands for the files that users have kept."""
    model = load_model(MODEL)
    assert list(model.predict(ROWS)) == STORED["predicted"]
    np.testing.assert_allclose(model.predict_proba(ROWS), STORED["probabilities"], atol=1e-3)


EXPECTED = json.loads((FIXTURES / "format_1/answers.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["models"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_format_1_models_keep_their_predictions(tmp_path, name, is_saved_again):
    """Version 0.1.1 made these files and answers. Never make them again."""
    path, rows = FIXTURES / f"format_1/{name}.npz", pd.DataFrame(EXPECTED["rows"])
    if is_saved_again:
        write_model(tmp_path / "again.npz", read_model(path))
        path = tmp_path / "again.npz"
    model, expected = load_model(path), EXPECTED["models"][name]
    assert list(model.predict(rows)) == expected["predicted"]
    decisions = model.model_.svm.compute_decision_values(read_rows(model.model_, rows).transform())
    np.testing.assert_allclose(decisions, expected["decisions"], atol=1e-4)
    assert (model.model_.calibration is not None) == ("probabilities" in expected)
    if "probabilities" in expected:
        # 0.1.1 moved the probabilities of a row whose label was not the likeliest class.
        old = np.array(expected["probabilities"])
        was_untouched = np.diff(np.sort(old)[:, -2:])[:, 0] > 1e-4
        result = model.predict_proba(rows)
        np.testing.assert_allclose(result[was_untouched], old[was_untouched], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format_[23]/*.npz")), ids=lambda path: path.stem
)
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_models_of_formats_2_and_3_keep_their_predictions(tmp_path, path, is_saved_again):
    """Versions 0.2.0 and 0.3.0 made these files and predictions. Never regenerate them."""
    stored = json.loads(path.with_name("answers.json").read_text())
    rows, expected = pd.DataFrame(stored["rows"]), stored["models"][path.stem]
    if is_saved_again:
        write_model(tmp_path / "again.npz", read_model(path))
        path = tmp_path / "again.npz"
    model = load_model(path)
    assert model.predict(rows).tolist() == expected["predicted"]
    if "intervals" in expected:
        np.testing.assert_allclose(model.predict_interval(rows), expected["intervals"], rtol=1e-12)
    if "probabilities" in expected:
        by_class = [expected["probabilities"][label] for label in model.classes_]
        np.testing.assert_allclose(model.predict_proba(rows).T, by_class, atol=1e-12)


def test_every_earlier_format_has_a_migration():
    assert len(MIGRATIONS) == schema.FORMAT - 1


def test_columns_match_by_name():
    model = load_model(MODEL)
    shuffled = (
        ROWS[ROWS.columns[::-1]].rename(columns=lambda name: f" {name.upper()}").assign(extra=1)
    )
    assert (model.predict_proba(shuffled) == model.predict_proba(ROWS)).all()
    with pytest.raises(InputError, match='no column "size"'):
        model.predict(ROWS.drop(columns="size"))


def test_typed_cells_and_empty_rows_are_predicted():
    model = load_model(MODEL)
    typed = ROWS.assign(
        sown=pd.to_datetime(ROWS.sown),
        soil=ROWS.soil.astype("category"),
        watered=ROWS.watered == "yes",
    )
    assert (model.predict_proba(typed) == model.predict_proba(ROWS)).all()
    assert len(model.predict(ROWS.reindex([0, 99]))) == 2
    assert model.predict_proba(ROWS[:0]).shape == (0, 3)


def test_new_category_is_counted_and_a_bad_number_is_rejected():
    model = load_model(MODEL)
    with pytest.warns(UserWarning, match='1 row.*"soil"'):
        assert len(model.predict(ROWS.assign(soil=["moon dust", *ROWS.soil[1:]]))) == len(ROWS)
    with pytest.raises(InputError, match='row 0, column "size": "abc" is not a number'):
        model.predict(ROWS.assign(size="abc"))


def test_newer_format_asks_for_an_upgrade(tmp_path):
    storage.save_record(tmp_path / "new.npz", STORED_MODEL, version=schema.FORMAT + 1)
    with pytest.raises(InputError, match="format 4, from a newer svmflow"):
        load_model(tmp_path / "new.npz")


def test_inconsistent_fields_are_rejected(tmp_path):
    model, fit, scaler = STORED_MODEL, STORED_MODEL.fit, STORED_MODEL.preprocessor
    for broken in (
        replace(model, fit=replace(fit, owners=fit.owners + 10**6)),
        replace(model, fit=replace(fit, outputs=fit.outputs - 1)),
        replace(model, fit=replace(fit, kkt_gaps=fit.kkt_gaps[:0])),
        replace(model, vectors=model.vectors[:, 1:]),
        replace(model, vectors=model.vectors * np.nan),
        replace(model, tol="text"),
        replace(model, classes=["\ud800", *model.classes[1:]]),
        replace(model, preprocessor=replace(scaler, means=scaler.means + 1e40)),  # One is a date.
        replace(model, kernel=replace(model.kernel, gamma=10**400)),
    ):
        storage.save_record(tmp_path / "broken.npz", broken, schema.FORMAT)
        with pytest.raises(InputError, match="damaged"):
            load_model(tmp_path / "broken.npz")


def test_stored_unit_is_not_a_regular_expression(tmp_path):
    readings = [replace(reading, unit="\\E(") for reading in STORED_MODEL.readings]
    storage.save_record(
        tmp_path / "unit.npz", replace(STORED_MODEL, readings=readings), schema.FORMAT
    )
    rows = ROWS.assign(size="5 \\E(")
    result = read_rows(read_model(tmp_path / "unit.npz"), rows).get_features()
    assert (result.values[:, [reading.name for reading in readings].index("size")] == 5).all()


def test_inconsistent_training_record_is_rejected(tmp_path):
    model = storage.load_record(
        train_model_file(tmp_path, make_plant_table(60), cv__folds=0),
        schema.StoredModel,
        MIGRATIONS,
    )
    record, rows = model.training, model.training.rows
    for broken in (
        replace(record, background=record.background[:, 1:]),
        replace(record, background=record.background[:0]),
        replace(record, summaries=record.summaries[1:]),
        replace(record, summaries=[replace(summary, counts=[]) for summary in record.summaries]),
        replace(record, rows=replace(rows, positions=rows.positions[1:])),
    ):
        storage.save_record(tmp_path / "broken.npz", replace(model, training=broken), schema.FORMAT)
        with pytest.raises(InputError, match="damaged"):
            load_model(tmp_path / "broken.npz")


def test_member_that_is_no_array_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "other.npz", "w") as archive:
        archive.writestr("manifest.npy", "text")
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "other.npz")


def test_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "pickled.npz", manifest=np.array([{"format": 1}], object))
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "pickled.npz")


@given(
    position=st.floats(0, 1, exclude_max=True),
    patch=st.binary(min_size=1, max_size=8),
    is_truncated=st.booleans(),
)
def test_corrupted_file_is_rejected_or_predicts_correctly(
    tmp_path_factory, position, patch, is_truncated
):
    content = MODEL.read_bytes()
    start = int(position * len(content))
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(
        content[:start] + patch + (b"" if is_truncated else content[start + len(patch) :])
    )
    with contextlib.suppress(InputError):
        assert list(load_model(path).predict(ROWS)) == STORED["predicted"]
