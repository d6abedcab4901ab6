import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from svmflow import load_model
from svmflow.cli.evaluate import evaluate
from svmflow.data.dataset import Dataset
from svmflow.errors import InputError
from svmflow.model import inference
from svmflow.model.files import read_model, write_model
from svmflow.project import paths
from svmflow.utils.storage import load_record
from tests.models import FIXTURES, make_plant_table, train_model_file, write_csv
from tests.projects import SAMPLE

TABLE, NEW_ROWS = make_plant_table(400), make_plant_table(500, seed=1)
FORMAT_1_EXPECTED = json.loads((FIXTURES / "format_1/answers.json").read_text())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model_file(tmp_path_factory.mktemp("two"), TABLE)


@pytest.fixture
def run_evaluate(tmp_path, capsys):
    def run(table, model, against=None, as_json=True):
        capsys.readouterr()
        evaluate(write_csv(table, tmp_path / "in.csv"), model, against, as_json)
        stdout, run.stderr = capsys.readouterr()
        return json.loads(stdout) if as_json else stdout

    return run


def load_training_indices(model):
    return load_record(model.parents[1] / paths.TRAIN, Dataset).row_indices


def test_training_table_reproduces_test_scores(trained_project):
    result = json.loads(trained_project.run("svmflow", "evaluate", SAMPLE, "--json").stdout)
    expected = trained_project.read_metrics("scores")["test"]
    assert {name: result[name] for name in expected} == expected
    assert (result["rows"], result["left_out"]) == (600, 1400)
    assert result["training"]["accuracy"] == trained_project.read_metrics("cv")["cv"]["accuracy"]
    assert not any(column["is_beyond_chance"] for column in result["shift"])


def test_scores_and_intervals_match_other_libraries(run_evaluate, model, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_BATCH_ROWS", 70)
    result, loaded = run_evaluate(NEW_ROWS.replace({"tall": " TALL"}), model), load_model(model)
    is_tall, is_correct = NEW_ROWS.y == "tall", loaded.predict(NEW_ROWS) == NEW_ROWS.y
    expected = {
        "accuracy": is_correct.mean(),
        "recall": is_correct[is_tall].mean(),
        "roc_auc": metrics.roc_auc_score(~is_tall, loaded.decision_function(NEW_ROWS)),
        "log_loss": metrics.log_loss(NEW_ROWS.y, loaded.predict_proba(NEW_ROWS)),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    wilson = binomtest(is_correct.sum(), len(NEW_ROWS)).proportion_ci(method="wilson")
    assert result["intervals"]["accuracy"] == pytest.approx(list(wilson), abs=1e-5)
    assert (
        result["intervals"].keys() - {"log_loss"}
        == result["training"].keys()
        >= {"precision", "f1"}
    )
    assert all(low < result[name] < high for name, (low, high) in result["intervals"].items())


def test_regression(tmp_path, run_evaluate):
    table, new_data = (
        make_plant_table(400, target="continuous"),
        make_plant_table(300, seed=1, target="continuous"),
    )
    model, underfitted = (
        train_model_file(tmp_path / "a", table),
        train_model_file(tmp_path / "b", table, C=0.01),
    )
    result = run_evaluate(
        pd.concat([new_data, table, new_data[:4].assign(y=np.nan)]), model, underfitted
    )
    assert "Skipped 4 row(s) with no target" in run_evaluate.stderr
    rows = pd.concat([new_data, table.drop(load_training_indices(model))])
    loaded = load_model(model)
    assert result["r2"] == pytest.approx(metrics.r2_score(rows.y, loaded.predict(rows)), abs=1e-6)
    lower, upper = loaded.predict_interval(rows).T
    assert result["coverage"] == pytest.approx(rows.y.between(lower, upper).mean(), abs=1e-6)
    assert result["against"]["verdict"] == "better" and result["against"]["rmse"]["difference"] < 0
    assert "By RMSE, the new model is worse. Keep the old one." in run_evaluate(
        new_data, underfitted, model, False
    )


def test_undefined_mape_is_null_and_rmse_decides(tmp_path, run_evaluate):
    table = make_plant_table(200, target="continuous")
    model = train_model_file(tmp_path, table, tune__metric="mape", target_transform="log")
    new_data = make_plant_table(100, seed=1, target="continuous")
    result = run_evaluate(new_data, model, model)
    expected = metrics.mean_absolute_percentage_error(
        new_data.y, load_model(model).predict(new_data)
    )
    assert result["mape"] == pytest.approx(expected, rel=1e-5)
    assert result["against"]["metric"] == "mape"
    new_data.loc[0, "y"] = 0
    result = run_evaluate(new_data, model, model)
    assert result["mape"] is result["intervals"]["mape"] is None
    assert result["against"]["metric"] == "rmse"


def test_comparison_excludes_training_rows_of_both_models(tmp_path, run_evaluate, model):
    overfitted = train_model_file(tmp_path, NEW_ROWS, sigma=0.15, C=100, data__positive="usual")
    both = pd.concat([TABLE, NEW_ROWS]).sample(frac=1, random_state=0)
    result = run_evaluate(both, overfitted, model)
    assert (result["rows"], result["left_out"]) == (120 + 150, 280 + 350)
    unseen = pd.concat(
        [TABLE.drop(load_training_indices(model)), NEW_ROWS.drop(load_training_indices(overfitted))]
    )
    new, old = (load_model(path).predict(unseen) == unseen.y for path in (overfitted, model))
    gained_count, lost_count = (new & ~old).sum(), (old & ~new).sum()
    accuracy = result["against"]["accuracy"]
    assert accuracy["old"] == pytest.approx(old.mean(), abs=1e-6)
    assert accuracy["p_value"] == pytest.approx(
        binomtest(gained_count, gained_count + lost_count).pvalue, rel=1e-4
    )
    # The two have different positive classes.
    assert result["against"]["recall"]["old"] == pytest.approx(old[unseen.y == "usual"].mean())
    assert result["against"]["roc_auc"]["old"] > 0.9
    assert result["against"]["verdict"] == "worse"
    assert "350 by the new one, and 280 by the old" in run_evaluate(both, overfitted, model, False)
    assert run_evaluate(NEW_ROWS, model, model)["against"]["verdict"] == "within noise"


def make_low_cardinality_table(row_count, value_count, seed):
    values = np.random.default_rng(seed).integers(value_count, size=(row_count, 4))
    return pd.DataFrame(values[:, :3], columns=list("abc")).assign(
        y=np.where(values[:, [0, 1, 3]].sum(axis=1) > 1.5 * (value_count - 1), "yes", "no")
    )


@pytest.mark.parametrize("value_count", [2, 8])
def test_chance_collisions_are_not_training_rows(tmp_path, run_evaluate, value_count):
    table, new_data = (
        make_low_cardinality_table(600, value_count, 0),
        make_low_cardinality_table(500, value_count, 1),
    )
    model = train_model_file(tmp_path, table)
    assert len(new_data.merge(table.drop_duplicates())) > 200
    assert run_evaluate(new_data, model)["left_out"] == 0
    assert run_evaluate(pd.concat([table, new_data]), model)["left_out"] == 420
    if value_count > 2:
        assert run_evaluate(pd.concat([new_data[:100], table]), model)["left_out"] == 420


def test_duplicates_are_excluded_and_do_not_narrow_intervals(tmp_path, run_evaluate):
    model = train_model_file(tmp_path, pd.concat([TABLE, TABLE[:200]]))
    training_rows = pd.concat([TABLE, TABLE[:200]]).iloc[load_training_indices(model)[:5]]
    once, often = (
        run_evaluate(pd.concat([training_rows, *[NEW_ROWS] * times]), model) for times in (1, 9)
    )
    assert once["left_out"] == often["left_out"] == 5
    widths = [np.ptp(result["intervals"]["accuracy"]) for result in (once, often)]
    assert widths[1] > 0.8 * widths[0]


def test_columns_are_ranked_by_drift(run_evaluate, model):
    new_data = NEW_ROWS.assign(
        height=NEW_ROWS.height * 2.54, soil=NEW_ROWS.soil.replace("clay", "sand")
    )
    first, second, third, *_ = run_evaluate(new_data, model)["shift"]
    assert (first["column"], second["column"]) == ("height", "soil")
    assert second["size"] == pytest.approx(1 / 3, abs=0.08)
    assert second["is_beyond_chance"] and not third["is_beyond_chance"]
    assert 'warning: column "height" lies far' in run_evaluate.stderr


def test_reference_model_may_lack_a_class_and_use_other_columns(tmp_path, run_evaluate):
    table, new_data = (
        make_plant_table(400, target="four"),
        make_plant_table(300, seed=1, target="four"),
    )
    new = train_model_file(tmp_path / "new", table.drop(columns="noise"))
    old = train_model_file(tmp_path / "old", table[table.y != "B"])
    result = run_evaluate(new_data, new, old)
    assert f"never saw the class of {(new_data.y == 'B').sum()} row(s)" in run_evaluate.stderr
    expected = metrics.f1_score(new_data.y, load_model(old).predict(new_data), average="macro")
    assert result["against"]["f1"]["old"] == pytest.approx(expected, abs=1e-6)


def test_ranking_metrics_use_a_sample_above_the_score_limit(tmp_path, run_evaluate, monkeypatch):
    model, rows = (
        train_model_file(tmp_path, make_plant_table(400, target="four")),
        make_plant_table(900, seed=1, target="four"),
    )
    unsampled = run_evaluate(rows, model)
    monkeypatch.setattr("svmflow.evaluation.new_data._MAX_CLASS_SCORES", 1200)
    monkeypatch.setattr(inference, "_MAX_BATCH_ROWS", 70)
    result = run_evaluate(rows, model, model)
    assert "a sample of 300 rows" in run_evaluate.stderr
    low, high = result["intervals"]["roc_auc"]
    assert low < unsampled["roc_auc"] < high and result["roc_auc"] != unsampled["roc_auc"]
    assert result["f1"] == unsampled["f1"] and result["against"]["roc_auc"]["difference"] == 0


def test_roc_auc_is_null_for_one_class(run_evaluate, model):
    for rows in NEW_ROWS[NEW_ROWS.y == "tall"], NEW_ROWS[:1]:
        result = run_evaluate(rows, model, model)
        assert result["roc_auc"] is result["intervals"]["roc_auc"] is None
        assert "nan" not in run_evaluate(rows, model, model, False)


def test_perfect_score_on_few_rows_has_a_wide_interval(run_evaluate, model):
    order = load_model(model).decision_function(NEW_ROWS).argsort()
    result = run_evaluate(NEW_ROWS.iloc[[*order[:5], *order[-5:]]], model)
    assert result["accuracy"] == result["roc_auc"] == 1
    assert result["intervals"]["accuracy"][0] < 0.75 and result["intervals"]["roc_auc"] is None


def test_control_characters_are_escaped(tmp_path, run_evaluate):
    table = TABLE.rename(columns={"soil": "[red]\x1b[2J"}).replace({"clay": "\x1b]0;"})
    stdout = run_evaluate(table, train_model_file(tmp_path, table), as_json=False)
    assert "[red] [2J" in stdout and stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["two_rbf", "four_rbf_pca"])
def test_format_1_model_is_scored_with_a_note(run_evaluate, name):
    path = FIXTURES / f"format_1/{name}.npz"
    labels = FORMAT_1_EXPECTED["models"][name]["predicted"]
    actual = [next(label for label in labels if label != labels[0]), *labels[1:]]
    table = pd.DataFrame(FORMAT_1_EXPECTED["rows"]).assign(
        **{load_model(path).model_.target: actual}
    )
    result = run_evaluate(table, path)
    assert result["accuracy"] == pytest.approx(1 - 1 / len(labels), abs=1e-6)
    assert not result["training"] and "Train it again" in run_evaluate.stderr


def test_support_vectors_of_unrecorded_training_prevent_a_verdict(tmp_path, run_evaluate, model):
    write_model(tmp_path / "bare.npz", replace(read_model(model), training=None))
    assert (
        run_evaluate(NEW_ROWS, model, tmp_path / "bare.npz")["against"]["verdict"] == "within noise"
    )
    assert run_evaluate(TABLE, model, tmp_path / "bare.npz")["against"]["verdict"] == "within noise"
    other = train_model_file(tmp_path, NEW_ROWS)
    assert run_evaluate(TABLE, other, tmp_path / "bare.npz")["against"]["verdict"] is None
    assert "was trained on at least" in run_evaluate.stderr


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (NEW_ROWS.drop(columns="y"), '(?s)no column "y".*Scores need the target'),
        (NEW_ROWS.assign(y=""), "is missing in every row"),
        (NEW_ROWS.replace({"tall": "giant"}), 'line .*"giant" is a class that training never saw'),
        (NEW_ROWS[:0], "has a header, but no rows"),
        (pd.DataFrame(), "is empty"),
    ],
)
def test_invalid_input_raises_input_error(run_evaluate, model, table, message):
    with pytest.raises(InputError, match=message):
        run_evaluate(table, model)


def test_file_of_only_training_rows_is_rejected(run_evaluate, model):
    with pytest.raises(InputError, match="trained on every one of the 280"):
        run_evaluate(TABLE.iloc[load_training_indices(model)], model)


def test_models_for_different_targets_are_rejected(tmp_path, run_evaluate, model):
    for table, target in (TABLE, "watered"), (make_plant_table(99, target="four"), "y"):
        other = train_model_file(tmp_path, table, data__target=target, cv__folds=0)
        with pytest.raises(InputError, match=f'predicts "y" .* but .* predicts "{target}"'):
            run_evaluate(NEW_ROWS, model, other)
    with pytest.raises(InputError, match="Give --against"):
        run_evaluate(NEW_ROWS, model, tmp_path / "absent.npz")


@pytest.mark.parametrize("role", ["group", "time"])
def test_intervals_resample_groups_in_any_row_order(tmp_path, run_evaluate, role):
    model = train_model_file(
        tmp_path / "a", TABLE.assign(plot=np.arange(400) // 8), **{f"split__{role}": "plot"}
    )
    new_data = NEW_ROWS.assign(plot=np.arange(500) // 25)
    new_data.loc[new_data["plot"] % 2 == 0, "y"] = "tall"  # Correlates the errors in a group.
    shuffled = new_data.sample(frac=1, random_state=0)
    low, high = run_evaluate(new_data, model)["intervals"]["accuracy"]
    assert run_evaluate(shuffled, model)["intervals"]["accuracy"] == pytest.approx(
        [low, high], abs=1e-5
    )
    assert "warning: training was split" not in run_evaluate.stderr
    narrow = run_evaluate(shuffled.drop(columns="plot"), model)["intervals"]["accuracy"]
    assert narrow[1] - narrow[0] < 0.7 * (high - low)
    assert 'warning: training was split by "plot"' in run_evaluate.stderr


def test_missing_target_does_not_misalign_training_rows(tmp_path, run_evaluate):
    flags = np.random.default_rng(0).integers(0, 2, (600, 4))
    table = pd.DataFrame(flags, columns=list("abcy")).replace({0: "no", 1: "yes"})
    table.loc[1, "y"] = None
    model = train_model_file(tmp_path / "a", table)
    assert run_evaluate(table, model)["left_out"] == len(load_training_indices(model))


@pytest.mark.parametrize("export", ["csv", "float32 csv", "float32 parquet", "upcast csv"])
def test_training_rows_are_recognized_after_a_round_trip(tmp_path, capsys, export):
    table = pd.DataFrame(np.random.default_rng(0).lognormal(0, 3, (200, 4)), columns=list("abcy"))
    model = train_model_file(tmp_path, table, cv__folds=0)
    path = tmp_path / f"export.{export.split()[-1]}"
    if export == "csv":
        table.to_csv(path, index=False, float_format="%g")
    elif export == "float32 parquet":
        table.astype(np.float32).to_parquet(path)
    else:
        write_csv(table.astype(np.float32).astype("f8" if export == "upcast csv" else "f4"), path)
    evaluate(path, model, as_json=True)
    assert json.loads(capsys.readouterr().out)["left_out"] == 140


def make_patient_table(patient_ids, seed):
    """Each patient has a signature in the features, and an unrelated effect on the target."""
    traits = np.random.default_rng(0).standard_normal((200, 4))[patient_ids]
    noise = 0.05 * np.random.default_rng(seed).standard_normal(traits.shape)
    table = pd.DataFrame(traits + noise, columns=list("abcy"))
    return table.assign(patient=[f"P{number:03}" for number in patient_ids])


def test_rows_of_training_groups_are_scored_separately(tmp_path, run_evaluate):
    table = make_patient_table(np.arange(480) // 8, 1)
    model = train_model_file(tmp_path / "a", table, split__group="patient", sigma=0.3, C=10)
    rows = make_patient_table(np.arange(600) % 120, 2)
    is_known = rows.patient.isin(table.patient[load_training_indices(model)])
    squares = (rows.y - load_model(model).predict(rows)) ** 2
    result = run_evaluate(rows.assign(patient=rows.patient.str.lower()), model)
    assert (result["groups"], result["rows"]) == ("new", (~is_known).sum())
    assert result["rmse"] == pytest.approx(squares[~is_known].mean() ** 0.5, rel=1e-4)
    subset = result["known_groups"]
    assert subset["rows"] == is_known.sum() and subset["intervals"]["rmse"][1] < result["rmse"] / 2
    assert subset["rmse"] == pytest.approx(squares[is_known].mean() ** 0.5, rel=1e-4)
    text = run_evaluate(rows, model, as_json=False)
    assert f"On the {is_known.sum()} row(s) of groups that training saw" in text

    only_known = run_evaluate(rows[is_known], model)
    assert only_known["groups"] == "known" and only_known["new_groups"] is None
    assert "do not hold for new groups" in run_evaluate(rows[is_known], model, as_json=False)
    run_evaluate(rows.drop(columns="patient"), model)
    assert 'Add the column "patient"' in run_evaluate.stderr

    other = train_model_file(
        tmp_path / "b", make_patient_table(100 + np.arange(160) // 8, 3), split__group="patient"
    )
    assert run_evaluate(rows, model, other)["rows"] == result["rows"] - 14 * 5
    assert run_evaluate(rows[is_known], model, other)["against"]["verdict"] is None
