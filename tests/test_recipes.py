"""The code of the documented recipes, run as it is printed."""

import re
import runpy

import pandas as pd

from benchmarks.fitness import make_fitness_table
from svmflow import load_model
from svmflow.project import paths
from tests.projects import ROOT, SAMPLE

PAGE = (ROOT / "docs/recipes.md").read_text()
RETRAIN, UNDO = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
(SERVE,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)


def test_retraining_gives_a_verdict_on_the_latest_month_and_can_be_undone(trained_project):
    months = {"members": pd.read_csv(SAMPLE)[:150], "may": make_fitness_table(50, seed=1)}
    for name, table in (months | {"june": make_fitness_table(400, seed=2)}).items():
        table.to_csv(trained_project / f"data/raw/{name}.csv", index=False)
    old = (trained_project / paths.MODEL).read_bytes()

    output = trained_project.run("bash", "-ec", RETRAIN).stdout
    assert len(load_model(trained_project / paths.MODEL).model_.training.rows.hashes) == 200
    accuracy = trained_project.read_metrics("scores")["test"]["accuracy"]
    assert re.search(rf"on 400 row\(s\).*accuracy +{accuracy:.4f}", output, re.S)
    assert "the new model is worse. Keep the old one." in output  # It has a seventh of the rows.
    added = trained_project.run("git", "ls-files", "--others", "--exclude-standard").stdout.split()
    assert all(name.endswith((".dvc", ".gitignore")) for name in added)

    trained_project.run("bash", "-ec", UNDO)
    assert (trained_project / paths.MODEL).read_bytes() == old


def test_documented_custom_stage_runs(trained_project):
    page = (ROOT / "docs/stages.md").read_text()
    script, stage = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.S)
    (trained_project / "stages/count.py").write_text(script)
    trained_project.append("dvc.yaml", stage)
    assert trained_project.run_repro() == {"count"}
    assert trained_project.read_metrics("count") == {"train_rows": 1400}


def test_model_of_a_revision_is_served(trained_project, tmp_path, monkeypatch):
    rows = pd.read_csv(SAMPLE, dtype=str, keep_default_na=False)[:40].drop(columns="is_fit")
    expected = load_model(trained_project / paths.MODEL).predict(rows).tolist()
    trained_project.run("git", "tag", "v1")
    (trained_project / paths.MODEL).unlink()
    monkeypatch.setenv("MODEL_REPO", str(trained_project.directory))
    monkeypatch.setenv("MODEL_REV", "v1")
    (tmp_path / "app.py").write_text(SERVE)

    client, records = (
        runpy.run_path(tmp_path / "app.py")["app"].test_client(),
        rows.to_dict("records"),
    )
    assert client.get("/health").json == {"status": "ok", "revision": "v1"}
    assert client.post("/predict", json=records).json == {"predicted": expected}
    assert client.post("/predict", json=records[0]).json == {"predicted": expected[:1]}
    for body, message in (records[0] | {"age": "old"}, "is not a number"), (7, "expected rows"):
        response = client.post("/predict", json=body)
        assert response.status_code == 400 and message in response.json["error"]
