"""Real dvc and Git."""

import json
import os
import re
import shutil
from importlib import metadata
from pathlib import Path

import numba
import pytest
import yaml

from tests.projects import ROOT, SAMPLE, STAGES, get_stage_outputs

AFTER_SOLVE = {"solve", "cross_validate", "export", "evaluate", "plot"}


def test_every_file_between_stages_has_a_hidden_column():
    (stage,) = yaml.safe_load((ROOT / "stages/dvc.yaml").read_text())["stages"].values()
    outputs = {name for producer in STAGES for name in get_stage_outputs(producer)}
    inputs = {name for consumer in STAGES.values() for name in consumer.get("deps", [])}
    assert set(stage["deps"]) == inputs & outputs


def test_fresh_clone_reproduces_the_committed_bytes(clone):
    assert clone.run_repro() == set(STAGES) - {"versions", "plot_search"}  # Git has its outputs.
    assert clone.run("git", "status", "--porcelain").stdout == ""
    assert clone.run_repro() == set()
    clone.run("dvc", "repro", "--force", "--single-item", "plot_search")
    assert clone.run("git", "status", "--porcelain").stdout == ""


@pytest.mark.parametrize(
    ("change", "reruns"),
    [
        ({"C": 10}, AFTER_SOLVE),
        ({"threshold": "cost 5"}, {"choose", "tune", "baselines", "export", "evaluate", "plot"}),
        ({"seed": 1, "test_size": 0.25}, set(STAGES) - {"versions", "load", "profile"}),
    ],
)
def test_parameter_reruns_only_what_it_affects(trained_project, change, reruns):
    trained_project.set(change)
    assert trained_project.run_repro() == reruns


def fake_installed_version(directory, name, version):
    """Return the environment variables under which package `name` reports `version`."""
    (metadata_directory := directory / f"{name}-{version}.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)])}


def test_library_must_match_its_pin_and_a_new_pin_reruns_its_stages(trained_project, tmp_path):
    variables = fake_installed_version(tmp_path, "matplotlib", "99.0")
    installed = metadata.version("matplotlib")
    message = f"matplotlib: {installed} is pinned, and 99.0 is installed"
    assert message in trained_project.run_expecting_error("dvc", "repro", **variables)

    trained_project.run("python", "-m", "svmflow.cli.repository", "prepare")
    trained_project.run("dvc", "exp", "run", "--queue", "-S", "sigma=2")
    process = trained_project.run("dvc", "exp", "run", "--run-all", check=False, **variables)
    assert message in process.stdout + process.stderr
    assert "Failed" in trained_project.run("dvc", "queue", "status").stdout

    trained_project.replace("requirements.txt", f"matplotlib=={installed}", "matplotlib==99.0")
    assert trained_project.run_repro(**variables) == {"plot_search", "plot"}
    trained_project.append("stages/profile.py", "# An edit.\n")
    assert trained_project.run_repro(**variables) == {"profile"}


def test_edit_of_the_library_changes_the_version_that_every_stage_depends_on(project):
    """A copy in the project's root is imported first, as in svmflow's own repository."""

    def run_versions_stage():
        project.run("python", "-m", "stages.versions")
        return json.loads((project / "versions.json").read_text())

    shutil.copytree(ROOT / "svmflow", project / "svmflow")
    for name in ".DS_Store", "._errors.py", "errors.py~", ".ipynb_checkpoints/errors.py":
        (project / "svmflow" / name).parent.mkdir(exist_ok=True)
        (project / "svmflow" / name).write_text("Not source code.")
    before = run_versions_stage()
    pinned = before["versions"]["core"]["svmflow"]
    project.append("svmflow/report/templates/report.css", "/* An edit. */\n")
    assert f"svmflow: {pinned} is pinned" in project.run_expecting_error(
        "python", "-m", "stages.versions"
    )
    project.replace("requirements.txt", "./wheels/", "# ./wheels/")
    after = run_versions_stage()
    assert after["core"] != before["core"] and after["parsing"] == before["parsing"]
    message = project.run_expecting_error(
        "python", "-S", "-E", "-m", "stages.versions"
    )  # No site-packages.
    assert "does not have the packages of requirements.txt" in message


def test_edit_of_the_test_table_reruns_load(project):
    def run_load():
        return project.run("dvc", "repro", "load").stdout

    header, *rows = SAMPLE.read_text().splitlines(keepends=True)
    (project / "test.csv").write_text("".join([header, *rows[:50]]))
    project.set({"split.test_path": "test.csv"})
    project.run("git", "init")
    project.run("dvc", "add", "test.csv")
    assert "dvc add" not in run_load()
    project.append("test.csv", rows[50])
    assert "DVC has not stored this version of test.csv" in run_load()


def test_sigma_sweep_fits_a_terminal_and_an_earlier_sigma_is_restored(trained_project):
    expected = trained_project.read_outputs()
    output = trained_project.run("dvc", "exp", "run", "-S", "sigma=2").stdout
    assert set(re.findall(r"Running stage '(\w+)'", output)) == AFTER_SOLVE | {"versions", "kernel"}
    table = trained_project.run("dvc", "exp", "show", "--only-changed", COLUMNS="500").stdout
    header = "Experiment Created cv.accuracy test.accuracy sigma"
    assert table.splitlines()[1].split() == header.split()
    assert max(map(len, table.splitlines())) <= 80
    trained_project.set({"sigma": 1.0})
    assert trained_project.run_repro() == {"kernel"}
    assert trained_project.read_outputs() == expected

    for setting, expected_stages in (
        ("kernel=learned", {"impute_encode", "weigh", "scale", "kernel", "solve"}),
        ("sigma=0.5", {"kernel", "solve"}),  # It scales the learned bandwidths.
    ):
        output = trained_project.run("dvc", "exp", "run", "solve", "-S", setting).stdout
        assert set(re.findall(r"Running stage '(\w+)'", output)) - {"versions"} == expected_stages


def test_experiments_read_values_as_meant_and_commits_can_be_compared(trained_project):
    settings = "-S", "sigma=1e-5", "-S", "C=10", "-S", "data.positive=no"
    trained_project.run("dvc", "exp", "run", "evaluate", *settings)
    assert (
        trained_project.read_metrics("scores")["test"]["recall"] == 1
    )  # Every row is called unfit.
    table = trained_project.run("dvc", "exp", "show", "--only-changed", COLUMNS="500").stdout
    header = "Experiment Created cv.accuracy test.accuracy C sigma data.positive"
    assert table.splitlines()[1].split() == header.split()
    trained_project.commit()
    diff = "dvc", "metrics", "diff", "HEAD~", "HEAD", "--json"
    metrics = json.loads(trained_project.run(*diff).stdout)
    assert metrics["metrics/summary.json"]["test.accuracy"]["new"] == 0.6
    metrics = json.loads(trained_project.run(*diff, "--targets", "metrics/scores.json").stdout)
    assert metrics["metrics/scores.json"]["test.recall"]["new"] == 1
    assert "sigma" in trained_project.run("dvc", "params", "diff", "HEAD~", "HEAD").stdout
    plots = json.loads(
        trained_project.run("dvc", "plots", "diff", "HEAD~", "HEAD", "--json").stdout
    )["data"]
    for name in "confusion", "roc", "precision_recall":
        assert sorted(plots[f"plots/{name}.csv"][0]["revisions"]) == ["HEAD", "HEAD~"]


def test_queued_experiment_runs_the_code_as_queued_and_compiles_nothing(trained_project, tmp_path):
    # As `make` does: the path is not ASCII.
    trained_project.run("python", "-m", "svmflow.cli.repository", "prepare")
    shared = numba.config.CACHE_DIR or Path(os.environ["XDG_CACHE_HOME"], "svmflow")
    cache = {"NUMBA_CACHE_DIR": str(shutil.copytree(shared, tmp_path / "compiled"))}
    trained_project.set({"sigma": 0.21})
    trained_project.run("dvc", "repro", "evaluate", **cache)
    compiled = {file: file.stat().st_mtime_ns for file in (tmp_path / "compiled").rglob("*.nbc")}
    trained_project.run("dvc", "exp", "run", "--queue", "-S", "sigma=0.2", "evaluate")
    trained_project.append("stages/solve.py", "raise SystemExit('edited after queueing')\n")
    trained_project.run("dvc", "exp", "run", "--run-all", **cache)
    assert trained_project.run("dvc", "queue", "status").stdout.count("Success") == 1
    results = json.loads(trained_project.run("svmflow", "compare", "--json").stdout)
    accuracy = {result["params"]["sigma"]: result["test_accuracy"] for result in results}
    assert accuracy["0.2"] == 0.6 < accuracy["1"]
    assert compiled and compiled == {
        file: file.stat().st_mtime_ns for file in (tmp_path / "compiled").rglob("*.nbc")
    }


def test_results_travel_through_a_remote_and_an_old_commit_reproduces(trained_project, tmp_path):
    old = trained_project.read_outputs()
    trained_project.run("dvc", "remote", "add", "--default", "store", tmp_path / "store")
    trained_project.run("dvc", "push")
    trained_project.commit()
    trained_project.set({"sigma": 3})
    trained_project.run_repro()
    trained_project.commit()
    shutil.rmtree(trained_project / ".dvc/cache")
    trained_project.run("git", "checkout", "HEAD~")
    trained_project.run("dvc", "pull", "--force")
    assert trained_project.run_repro() == {"kernel"}
    assert trained_project.read_outputs() == old
