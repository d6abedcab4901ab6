import json
import shutil

import pandas as pd
import pytest
from scipy.stats import binomtest

from svmflow.project import paths


def test_commits_tags_and_experiments(trained_project):
    def read_is_correct():
        rows = pd.read_csv(trained_project / paths.PREDICTIONS)
        return rows.actual == rows.predicted

    trained_project.run("git", "tag", "base")
    base = read_is_correct()
    experiment = "dvc", "exp", "run", "evaluate", "--name"
    trained_project.run(*experiment, "wide", "-S", "sigma=5", "-S", "data.drop=[age]")
    wide = read_is_correct()
    trained_project.run(*experiment, "reseeded", "-S", "seed=1")
    status = trained_project.run("git", "status", "--porcelain").stdout

    results = json.loads(trained_project.run("svmflow", "compare", "--json").stdout)
    assert [result["rev"] for result in results] == ["HEAD", "wide", "reseeded"]
    assert results[1]["test_accuracy"] == pytest.approx(wide.mean(), abs=1e-6)
    expected = binomtest(int((wide & ~base).sum()), int((wide != base).sum())).pvalue
    assert [result["p_value"] for result in results] == [1, pytest.approx(expected), None]

    table = trained_project.run(
        "svmflow", "compare", "base", "wide", "reseeded", "--plot", "sweep.png"
    ).stdout
    assert "sigma=5" in table and "test_size" not in table
    assert "reseeded was tested on different rows" in table
    assert max(map(len, table.splitlines())) <= 80
    assert (trained_project / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert trained_project.run("git", "status", "--porcelain").stdout == status
    assert (
        '"wdie" is no commit, tag or experiment. The nearest: "wide"'
        in trained_project.run_expecting_error("svmflow", "compare", "wdie")
    )
    assert '"HEAD~" has no results' in trained_project.run_expecting_error(
        "svmflow", "compare", "HEAD", "HEAD~"
    )

    shutil.rmtree(trained_project / ".dvc/cache")
    table = trained_project.run("svmflow", "compare", "base", "wide").stdout
    assert f"{wide.mean():.4f}" in table and "unpaired" in table
    assert "test rows of base" in table and "--all-commits" in table


def test_partial_runs_show_the_parameters_that_produced_the_scores(trained_project):
    def run_compare(*names):
        results = json.loads(trained_project.run("svmflow", "compare", *names, "--json").stdout)
        return {
            result["rev"]: (
                result["params"]["sigma"],
                result["cv_accuracy"],
                result["test_accuracy"],
            )
            for result in results
        }

    def read_scores():
        cv, test = (
            trained_project.read_metrics("cv")["cv"],
            trained_project.read_metrics("scores")["test"],
        )
        return cv["accuracy"], test["accuracy"]

    base = read_scores()
    for name, stage in ("solved", "solve"), ("folded", "export"), ("scored", "evaluate"):
        trained_project.run("git", "restore", "--source=HEAD", "--staged", "--worktree", ".")
        trained_project.run("dvc", "exp", "run", "--name", name, "-S", "sigma=0.3", stage)
    narrow = read_scores()
    assert narrow[1] != base[1]
    trained_project.run("git", "branch", "scored")  # At HEAD, under the experiment's name.
    assert run_compare() == {
        "HEAD": ("1", *base),
        "solved": ("1", *base),
        "folded": ("1", None, base[1]),  # Its CV is of another model than its test score.
        "scored": ("0.3", *narrow),
    }
    assert run_compare("heads/scored", "scored") == {
        "heads/scored": ("1", *base),
        "scored": ("0.3", *narrow),
    }

    trained_project.run("dvc", "exp", "run", "--name", "lost", "-S", "sigma=2", "solve")
    assert run_compare("HEAD", "scored", "lost")["lost"] == (None, None, narrow[1])
    assert (
        "lost: its stages are of different runs" in trained_project.run("svmflow", "compare").stdout
    )
