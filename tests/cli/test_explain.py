import io
import json
import subprocess

import numpy as np
import pandas as pd
import pytest

from svmflow import load_model
from svmflow.cli.evaluate import evaluate
from svmflow.cli.explain import explain
from svmflow.errors import InputError
from tests.models import FIXTURES, make_plant_table, train_model_file, write_csv

NAMES = ["height", "light", "soil", "watered", "noise"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model_file(
        tmp_path_factory.mktemp("two"), make_plant_table(300), threshold="recall 0.95"
    )


def run_explain(directory, table, model, **options):
    explain(write_csv(table, directory / "in.csv"), model, output=directory / "out.csv", **options)
    return pd.read_csv(directory / "out.csv")


def test_command_writes_shapley_values_that_sum_to_the_decision(tmp_path, model):
    table = make_plant_table(30, seed=1)
    command = ["svmflow", "explain", write_csv(table, tmp_path / "in.csv"), "--model", model]
    process = subprocess.run(
        [*command, "--rows", "7", "2"], capture_output=True, text=True, check=True
    )
    result, loaded = pd.read_csv(io.StringIO(process.stdout)), load_model(model)
    assert list(result.columns) == ["row", "predicted", "baseline", *NAMES]
    assert list(result.row) == [7, 2]
    assert list(result.predicted) == list(loaded.predict(table.iloc[[7, 2]]))
    totals = result[["baseline", *NAMES]].sum(axis=1)
    # `decision_function` favors classes_[1], which here is the negative class.
    np.testing.assert_allclose(totals, -loaded.decision_function(table.iloc[[7, 2]]), atol=1e-8)
    leading = result[NAMES].abs().idxmax(axis=1)[0]
    assert f"{leading} = {table[leading][7]}" in process.stderr.splitlines()[3]
    assert 'decision for "tall" against "usual", where the threshold is' in process.stderr
    pd.testing.assert_frame_equal(
        run_explain(tmp_path, table, model).iloc[[7, 2]].reset_index(drop=True), result
    )


def test_regression_is_explained_in_target_unit(tmp_path, capsys):
    model, table = (
        train_model_file(tmp_path, make_plant_table(300, target="continuous")),
        make_plant_table(40, seed=1),
    )
    result = run_explain(tmp_path, table, model)
    np.testing.assert_allclose(result.predicted, load_model(model).predict(table), rtol=1e-9)
    np.testing.assert_allclose(
        result[["baseline", *NAMES]].sum(axis=1), result.predicted, rtol=1e-8
    )
    # The table is made with 5 units of the target to one of height, and none to noise.
    assert np.polyfit(table.height, result.height, 1)[0] == pytest.approx(5, rel=0.2)
    assert result.noise.abs().mean() < 0.15 * result.height.abs().mean()
    assert "over all 40 rows" in capsys.readouterr().err


def test_multiclass_explains_the_predicted_class_against_the_runner_up(tmp_path, capsys):
    model, table = (
        train_model_file(tmp_path, make_plant_table(300, target="four")),
        make_plant_table(3, seed=1),
    )
    result, loaded = run_explain(tmp_path, table, model), load_model(model)
    ranked, captured = (
        loaded.classes_[np.argsort(-loaded.decision_function(table))],
        capsys.readouterr(),
    )
    assert list(result.predicted) == list(ranked[:, 0])
    assert all(f'for "{first}" against "{second}"' in captured.err for first, second, *_ in ranked)
    assert (result[["baseline", *NAMES]].sum(axis=1) > 0).all()


def test_row_numbers_match_predict(tmp_path, model):
    table = make_plant_table(3, seed=1).reindex([0, 99, 1, 2])
    assert list(run_explain(tmp_path, table, model).row) == [0, 2, 3]
    with pytest.raises(InputError, match=r"--rows 1: .*line 3 is empty"):
        run_explain(tmp_path, table, model, rows=[1])


def test_derived_feature_has_its_own_column(tmp_path, capsys):
    table = make_plant_table(200, target="continuous")
    model = train_model_file(tmp_path, table, cv__folds=0, features={"ratio": "height / noise"})
    result = run_explain(tmp_path, table[:1], model)
    assert list(result.columns[3:]) == [*NAMES, "ratio"]
    assert result.iloc[0, 2:].sum() == pytest.approx(result.predicted[0])
    evaluate(tmp_path / "table.csv", model, as_json=True)
    assert json.loads(capsys.readouterr().out)["left_out"] == 140


def test_user_text_is_escaped(tmp_path, capsys):
    names = {"height": "=cmd()", "light": "baseline", "noise": "$x_\x1b[2J"}
    table = (
        make_plant_table(120).rename(columns=names).replace({"tall": "@up$", "loam": "\x1b]0;$"})
    )
    model = train_model_file(tmp_path, table, cv__folds=0)
    row = int(np.flatnonzero((table.y == "@up$") & (table.soil > "\x1a") & (table.soil < "a"))[0])
    result = run_explain(tmp_path, table, model, rows=[row], plot=tmp_path / "plot.svg")
    assert list(result.columns[2:5]) == ["baseline", "'=cmd()", "baseline.1"]
    assert list(result.predicted) == ["'@up$"]
    assert capsys.readouterr().err.replace("\n", "").isprintable()
    svg = (tmp_path / "plot.svg").read_text()
    assert "=cmd() = " in svg and "$x_ [2J = " in svg and "\x1b" not in svg


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (3, {"rows": [0, 3]}, r"--rows 3: .* has 3 row\(s\), numbered from 0 to 2"),
        (3, {"rows": [-1]}, "--rows -1"),
        (0, {}, "has a header, but no rows"),
        (3, {"plot": "plot.txt"}, "must end in .png"),
        (3, {"plot": "link.png"}, "is the input, the model"),
    ],
)
def test_invalid_input_raises_error_and_writes_nothing(
    tmp_path, model, row_count, options, message
):
    (tmp_path / "link.png").symlink_to("in.csv")
    if "plot" in options:
        options = {"plot": tmp_path / options["plot"]}
    with pytest.raises(InputError, match=message):
        run_explain(tmp_path, make_plant_table(row_count), model, **options)
    assert not (tmp_path / "out.csv").exists()


def test_outputs_in_a_project_are_ignored_by_git(project, model):
    project.run("git", "init")
    project.commit()
    for name in "plots/why.png", "docs/why.png", "why.svg":
        run_explain(project.directory, make_plant_table(2), model, plot=project / name)
        assert (project / name).is_file()
    (project / "link.png").symlink_to("plots/confusion_matrix.png")
    project.append(".gitignore", "!/plots/*.png\n")  # As in version 0.2.
    for name in "link.png", "plots/other.png":
        with pytest.raises(InputError, match="Git does not ignore it"):
            run_explain(project.directory, make_plant_table(2), model, plot=project / name)
    with pytest.raises(InputError, match="Git does not ignore it"):
        explain(project / "in.csv", model, output=project / "metrics/why.json")
    project.run("git", "restore", ".gitignore")
    assert project.get_git_status() == ""


def test_format_1_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"holds no sample .* Train it again"):
        run_explain(tmp_path, make_plant_table(3), FIXTURES / "format_1/two_rbf.npz")
