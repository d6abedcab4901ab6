import io
import re
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from svmflow import load_model
from svmflow.cli import predict
from svmflow.errors import InputError
from svmflow.io import delimited
from svmflow.model import inference
from svmflow.project import paths
from svmflow.utils.storage import atomic_write
from tests.models import make_plant_table, train_model_file, write_csv
from tests.projects import SAMPLE, STAGES

MODEL = Path(__file__).parents[1] / "fixtures/model_format_1.npz"
HEADER, ROWS = "size;soil;watered;sown", ["7.5;loam;no;2024-04-25", "12;clay;yes;2024-05-01"]


def predict_lines(directory, rows):
    """Return the columns that `predict` appends to each of `rows`."""
    (directory / "in.csv").write_text("\n".join([HEADER, *rows]) + "\n")
    predict.predict(directory / "in.csv", MODEL, directory / "out.csv")
    lines = (directory / "out.csv").read_text().splitlines()
    return [",".join(line.split(",")[-5:]) for line in lines[1:]]


def test_raw_rows_reproduce_the_pipelines_predictions(trained_project):
    process = trained_project.run("svmflow", "predict", SAMPLE, PYTHONPROFILEIMPORTTIME="1")
    assert "numba" in process.stderr and "sklearn" not in process.stderr
    output = pd.read_csv(io.StringIO(process.stdout))
    expected = pd.read_csv(trained_project / paths.PREDICTIONS)
    assert list(output.predicted[expected.row]) == list(expected.predicted)
    assert (output.probability_0 + output.probability_1).between(0.99999, 1.00001).all()
    probabilities = output.groupby("predicted").probability_1.mean()
    assert probabilities[0] < 0.5 < probabilities[1]
    for given, written in zip(
        SAMPLE.read_text().splitlines(), process.stdout.splitlines(), strict=True
    ):
        assert written.startswith(given + ",")


def test_missing_log_transform_warns_with_both_ranges(tmp_path, capsys):
    table, new_data = make_plant_table(300), make_plant_table(50, seed=1)
    model = train_model_file(tmp_path, table.assign(height=np.log(table.height)), cv__folds=0)
    for rows in new_data.assign(height=np.log(new_data.height)), new_data:
        assert "warning" not in capsys.readouterr().err
        predict.predict(write_csv(rows, tmp_path / "in.csv"), model, tmp_path / "out.csv")
    (warning,) = re.findall("warning.*", capsys.readouterr().err)
    assert 'column "height" lies far' in warning
    assert f"from {new_data.height.min():.4g} to {new_data.height.max():.4g}" in warning
    assert re.search(r"in training ranged from 3\.\d+ to 4\.\d+", warning)


def test_format_1_model_detects_a_changed_unit(tmp_path, capsys):
    predict_lines(tmp_path, ROWS * 5)
    assert "warning" not in capsys.readouterr().err
    predict_lines(tmp_path, [f"{size};loam;no;2024-04-25" for size in range(70, 150, 10)])
    assert 'column "size" lies far' in capsys.readouterr().err


def test_regression_outputs_a_prediction_interval(tmp_path):
    model, new_data = (
        train_model_file(tmp_path, make_plant_table(400, target="continuous")),
        make_plant_table(400, 1, "continuous"),
    )
    predict.predict(write_csv(new_data, tmp_path / "in.csv"), model, tmp_path / "out.csv")
    result = pd.read_csv(tmp_path / "out.csv")
    assert list(result.columns[-4:-1]) == ["predicted", "predicted_lower", "predicted_upper"]
    assert 0.82 < result.y.between(result.predicted_lower, result.predicted_upper).mean() < 0.97


def test_output_is_independent_of_batch_size(tmp_path, monkeypatch):
    """Only three rows show that the day is first, and that the comma is decimal."""
    localized = [
        f"{size};clay;yes;{day:02}/04/2024" for size in ("9,125", "") for day in range(1, 13)
    ]
    clean = [f"{size};clay;yes;2024-04-{day:02}" for size in ("9.1250", "") for day in range(1, 13)]
    expected = predict_lines(tmp_path, ["7.5;loam;no;2024-04-25"] * 3 + clean * 9)
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(inference, "_MAX_BATCH_CELLS", 500)
    assert predict_lines(tmp_path, ["7,5;loam;no;25/04/2024"] * 3 + localized * 9) == expected
    late_evidence = predict_lines(tmp_path, localized * 9 + ["7,5;loam;no;25/04/2024"] * 3)
    assert late_evidence == expected[3:] + expected[:3]


def test_output_aligns_with_input_and_skips_non_data_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(inference, "_MAX_BATCH_CELLS", 1)
    first, second = predict_lines(tmp_path, ROWS)
    empty = ",,,,"
    given = [ROWS[0], ";;;", "", HEADER, ROWS[1], ";;;", "Total;;;"]
    assert predict_lines(tmp_path, given) == [first, empty, empty, second, empty, empty]
    notes = capsys.readouterr().err
    assert "no label to 2 empty row(s), first on line 3" in notes
    assert "no label to 1 row(s) of totals, first on line 8" in notes
    assert predict_lines(tmp_path, []) == []


def test_encoding_is_printed_and_can_be_set(tmp_path, capsys):
    file, output = tmp_path / "in.csv", tmp_path / "out.csv"
    file.write_text(f"{HEADER};城市\n{ROWS[0]};北京\n", "gbk")
    predict.predict(file, MODEL, output, encoding="gbk")
    assert list(pd.read_csv(output)["城市"]) == ["北京"]
    assert "note: Read the text as gbk." in capsys.readouterr().err


def test_control_characters_are_escaped_except_in_files(tmp_path):
    file = tmp_path / "in.csv"
    file.write_text(f"{HEADER};\x1b[2Jnote\n{ROWS[0]};\x1b]0;\n{ROWS[1]};\x07\x9b31m\n", "utf-8")
    command = ["svmflow", "predict", file, "--model", MODEL]
    stdout = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert stdout.replace("\n", "").isprintable()
    assert r"\x1b[2Jnote" in stdout and r"\x07\x9b31m" in stdout
    with (tmp_path / "out.csv").open("wb") as output:
        subprocess.run(command, stdout=output, check=True)
    assert "\x07\x9b31m" in (tmp_path / "out.csv").read_text("utf-8")


def test_column_of_rounding_error_changes_no_label(project):
    rows = pd.DataFrame({"x": np.linspace(-2, 4, 40), "rate": [0.3, 0.1 + 0.2] * 20})
    rows.assign(y=np.where(rows.x > 1, "yes", "no")).to_csv(project / "table.csv", index=False)
    # Listing the column keeps it in the model, where only the scaler can zero it.
    project.set({"data.path": "table.csv", "data.target": "y", "data.numeric": ["rate"]})
    project.call(*takewhile(lambda stage: stage != "export", STAGES), "export")
    new_data = pd.DataFrame({"rate": [0.3, 0.3, 0.31, 0.31], "x": [-2, 4, -2, 4]})
    assert list(load_model(project / paths.MODEL).predict(new_data)) == ["no", "yes", "no", "yes"]


def test_formulas_stay_text_and_new_categories_are_counted(trained_project):
    cells = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", "-5", "-1.5e3", 'a,"b"\nc']
    rows = pd.read_csv(SAMPLE)[:7].assign(**{"=note": cells, "gender": np.resize(["X", "f"], 7)})
    rows[rows.columns[::-1]].to_csv(trained_project / "rows.csv", index=False)
    process = trained_project.run("svmflow", "predict", "rows.csv", "-o", "out.csv")
    assert '4 row(s) have a value of "gender" that training never saw' in process.stderr
    written = pd.read_csv(trained_project / "out.csv", dtype=str)["'=note"]
    assert list(written) == [f"'{cell}" for cell in cells[:4]] + cells[4:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda rows: rows.assign(age=["50", "abc", "60"]),
            'line 3, column "age": "abc" is not a number',
        ),
        (lambda rows: rows.drop(columns="age"), 'no column "age"'),
        (lambda rows: rows.assign(predicted=1), 'already has a column "predicted"'),
    ],
)
def test_failed_run_preserves_output(trained_project, change, message):
    change(pd.read_csv(SAMPLE)[:3]).to_csv(trained_project / "rows.csv", index=False)
    (trained_project / "out.csv").write_text("earlier")
    assert message in trained_project.run_expecting_error(
        "svmflow", "predict", "rows.csv", "-o", "out.csv"
    )
    assert (trained_project / "out.csv").read_text() == "earlier"


@pytest.mark.parametrize("name", ["in.csv", "model.npz"])
@pytest.mark.parametrize("spelling", ["{}", "nodir/../{}", "here/no/../{}", "link", "hardlink"])
def test_input_and_the_model_are_never_overwritten(tmp_path, monkeypatch, name, spelling):
    monkeypatch.chdir(tmp_path)
    predict_lines(tmp_path, ROWS)
    shutil.copy(MODEL, "model.npz")
    Path("here").symlink_to(".")
    Path("link").symlink_to(name)
    Path("hardlink").hardlink_to(name)
    before = Path(name).read_bytes()
    with pytest.raises(InputError, match="is the input, the model"):
        predict.predict(Path("in.csv"), Path("model.npz"), Path(spelling.format(name)))
    assert Path(name).read_bytes() == before and not Path("nodir").exists()


def test_output_keeps_file_mode_and_symlink(tmp_path):
    (tmp_path / "private.csv").touch(0o600)
    (tmp_path / "out.csv").symlink_to("private.csv")
    assert len(predict_lines(tmp_path, ROWS)) == 2
    assert (tmp_path / "out.csv").is_symlink()
    assert (tmp_path / "private.csv").stat().st_mode & 0o777 == 0o600


def test_two_writers_of_one_output_each_write_a_whole_file(tmp_path):
    with atomic_write(tmp_path / "out.csv") as slow:
        slow.write(b"begun, ")
        slow.flush()
        assert len(predict_lines(tmp_path, ROWS)) == 2
        slow.write(b"ended")
    assert (tmp_path / "out.csv").read_bytes() == b"begun, ended"
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv"}


def test_rows_outside_the_training_range_are_flagged(tmp_path, capsys):
    table = make_plant_table(200)
    model = train_model_file(tmp_path, table, cv__folds=0)
    rows = table.loc[[0] * 4].assign(
        height=[50, 95, 50, np.nan], soil=["clay", "clay", "peat", None], light=0, noise=5
    )
    predict.predict(write_csv(rows, tmp_path / "in.csv"), model, tmp_path / "out.csv")
    assert list(pd.read_csv(tmp_path / "out.csv").out_of_range) == [False, True, True, False]
    assert (
        '2 row(s) lie outside the training range, 1 of them in "height"' in capsys.readouterr().err
    )
    predict.predict(
        write_csv(rows.assign(out_of_range=1), tmp_path / "in.csv"), model, tmp_path / "out.csv"
    )
    assert pd.read_csv(tmp_path / "out.csv").columns[-1] == "predicted_out_of_range"
