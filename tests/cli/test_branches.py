"""Merging branches, and the check for a pull request, with real Git."""

import contextlib
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

from svmflow.project import paths
from svmflow.project.dvc import (
    BACKUP_DIRECTORY,
    back_up_table,
    find_modified_tables,
    find_untracked_dependencies,
)
from tests.projects import SAMPLE, Project

TABLE = "data/raw/table.csv"
COPY_PIPELINE = f"""\
stages:
  copy:
    cmd: mkdir -p metrics && cp {TABLE} metrics/copy.json
    deps: [{TABLE}]
    params: [sigma]
    outs: [{{metrics/copy.json: {{cache: false}}}}]
"""
DEPENDENT_STAGE = """
  mine:
    cmd: "true"
    wdir: lib
    deps: [., ../features.py, ../lookup.txt, ../added.csv, ../absent.py, ../metrics/copy.json]
"""
PRINTING_STAGE = f"""
  print_rows:
    cmd: cat {TABLE} && cat {TABLE} >&2
    always_changed: true
"""


def create_branch(project, name, values, is_trained=True):
    project.run("git", "switch", "--create", name, "base")
    project.set(values)
    if is_trained:
        project.run_repro()
    project.commit()


def test_branches_that_changed_adjacent_parameters_merge(trained_project):
    trained_project.run("git", "branch", "base")
    create_branch(trained_project, "conflicting", {"sigma": 3}, is_trained=False)
    create_branch(trained_project, "wide", {"sigma": 5})
    create_branch(trained_project, "stiff", {"C": 10})
    unmerged_metrics = trained_project.read_metrics("solver")
    trained_project.run("svmflow", "merge", "wide")

    text = (trained_project / paths.PARAMS).read_text()
    assert (yaml.safe_load(text)["sigma"], yaml.safe_load(text)["C"]) == (5, 10) and "# " in text
    assert trained_project.read_metrics("solver") != unmerged_metrics
    assert trained_project.get_git_status() == "" and trained_project.run_repro() == set()
    assert len(trained_project.run("git", "log", "-1", "--format=%P").stdout.split()) == 2
    assert "already merged" in trained_project.run("svmflow", "merge", "wide").stdout

    process = trained_project.run("svmflow", "merge", "conflicting", check=False)
    assert "sigma is 5 here, and 3 there" in process.stdout
    assert "both branches changed params.yaml" in process.stderr
    trained_project.run("git", "checkout", "HEAD", "--", "params.yaml")
    trained_project.run("svmflow", "merge", "conflicting")
    assert (
        trained_project.get_git_status() == ""
        and (trained_project / paths.PARAMS).read_text() == text
    )


@pytest.fixture
def table_project(project):
    """A committed project whose table DVC tracks, and whose only stage copies it."""
    (project / "dvc.yaml").write_text(COPY_PIPELINE)
    (project / TABLE).write_text("a,y\n1,0\n")
    project.run("git", "init", "--initial-branch", "main")
    project.run("dvc", "add", TABLE)
    project.run_repro()
    project.commit()
    return project


def test_merge_refuses_a_table_that_is_not_the_commits(table_project):
    project, original = table_project, (table_project / TABLE).read_text()
    project.run("git", "switch", "--create", "readme")
    project.append("README.md", "More.\n")
    project.commit()
    project.run("git", "switch", "--create", "more-rows", "main")
    project.append(TABLE, "2,1\n")
    project.run_repro()
    project.commit()
    project.run("git", "switch", "main")

    assert f"{TABLE} has uncommitted changes" in project.run_expecting_error(
        "svmflow", "merge", "readme"
    )
    assert project.get_git_status() == ""
    project.run("dvc", "checkout")
    project.run("svmflow", "merge", "readme")
    assert (project / "metrics/copy.json").read_text() == original

    project.append(TABLE, "3,1\n")
    assert f"{TABLE} has uncommitted changes" in project.run_expecting_error(
        "svmflow", "merge", "more-rows"
    )
    (project / TABLE).unlink()
    project.run("svmflow", "merge", "more-rows")
    assert (project / "metrics/copy.json").read_text() == original + "2,1\n"

    project.run("git", "rm", f"{TABLE}.dvc")  # Now only dvc.lock records the table.
    project.commit()
    project.append(TABLE, "4,1\n")
    with contextlib.chdir(project.directory):
        assert find_modified_tables() == [Path(TABLE)]


def test_dependencies_in_neither_git_nor_dvc_are_found(table_project, tmp_path):
    project = table_project
    for name in "features.py", "lookup.txt", "lib/a.py", "lib/b.bin", "added.csv", "../outside.csv":
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("1")
    project.commit()
    project.run("dvc", "add", "added.csv")  # Its .dvc file is not in Git.
    project.append("dvc.yaml", DEPENDENT_STAGE)
    with contextlib.chdir(project.directory):
        untracked = find_untracked_dependencies({tmp_path / "outside.csv": "load"})
    assert {str(path): stage for path, stage in untracked.items()} == {
        "../outside.csv": "load",
        **dict.fromkeys(["lookup.txt", "lib/b.bin", "added.csv", "absent.py"], "mine"),
    }


def test_rows_that_exp_apply_overwrites_are_kept(table_project):
    project, original = table_project, (table_project / TABLE).read_text()
    project.run("python", "-m", "svmflow.cli.repository", "prepare")  # As `make` does.
    project.run("dvc", "exp", "run", "--name", "wide", "-S", "sigma=2")
    for row in "2,1\n", "3,1\n":
        project.append(TABLE, row)
        project.run("dvc", "exp", "apply", "wide")
        assert (project / TABLE).read_text() == original
        with contextlib.chdir(project.directory):
            back_up_table(Path(TABLE))
    backups = sorted(path.read_text() for path in (project / BACKUP_DIRECTORY).rglob("*/*.csv"))
    assert backups == [original, original + "2,1\n", original + "3,1\n"]
    assert "backup" not in project.get_git_status()


def test_workflow_in_a_fresh_clone_gives_a_verdict_and_prints_no_cell(trained_project, tmp_path):
    table = pd.read_csv(SAMPLE)[:300]
    table.loc[5, "weight_kg"] = 98765
    table.to_csv(trained_project / TABLE, index=False)
    trained_project.run("dvc", "add", TABLE)
    trained_project.run("dvc", "remote", "add", "--local", "--default", "store", tmp_path / "store")
    trained_project.run("dvc", "push", f"{TABLE}.dvc")
    trained_project.append("dvc.yaml", PRINTING_STAGE)
    trained_project.set({"data.path": TABLE, "sigma": 5, "tune.sigma": [1], "tune.C": [1]})
    trained_project.run_repro()
    trained_project.commit()
    trained_project.run("git", "branch", "base")
    create_branch(trained_project, "narrow", {"sigma": 0.2})
    trained_project.run("git", "clone", ".", tmp_path / "clone")

    clone, summary = Project(tmp_path / "clone"), tmp_path / "summary.md"
    steps = yaml.safe_load((clone / ".github/workflows/check.yml").read_text())["jobs"]["check"]
    script = "\n".join(step["run"] for step in steps["steps"][-2:]).replace(".venv/bin/", "")
    variables = {
        "GITHUB_BASE_REF": "base",
        "GITHUB_STEP_SUMMARY": str(summary),
        "DVC_CONFIG_LOCAL": (trained_project / ".dvc/config.local").read_text(),
    }
    process = clone.run("sh", "-ec", script, **variables)
    markdown, accuracy = summary.read_text(), clone.read_metrics("scores")["test"]["accuracy"]
    assert "Test accuracy changes by -0." in markdown and "| sigma | 5 | 0.2 |" in markdown
    assert re.search(rf"\| test.accuracy \| 0\.\d+ \| {accuracy:g} \|", markdown)
    assert "98765" in (clone / ".dvc/tmp/check.log").read_text()
    assert not re.search("98,?765", markdown + process.stdout + process.stderr)
    assert clone.get_git_status() == ""

    clone.set({"sigma": 5})
    clone.commit()
    assert "committed scores are not those" in clone.run_expecting_error(
        "svmflow", "check", "origin/base"
    )

    clone.append(TABLE, SAMPLE.read_text().splitlines()[-1])
    clone.run("dvc", "add", TABLE)
    clone.run("git", "restore", f"{TABLE}.dvc")  # As `git switch` would.
    assert "version of another commit" in clone.run_expecting_error(
        "svmflow", "check", "origin/base"
    )
    (clone / TABLE).unlink()

    clone.replace("dvc.yaml", "[stages/load.py,", "[stages/load.py, lookup.txt,")
    (clone / "lookup.txt").write_text("1")
    assert "lookup.txt (stage load)" in clone.run_expecting_error("svmflow", "check", "origin/base")
    clone.run("git", "add", "--force", "lookup.txt")

    clone.append("stages/load.py", "raise SystemExit(open('data/raw/table.csv').read())\n")
    message = clone.run_expecting_error("svmflow", "check", "origin/base")
    assert "check.log" in message and "98765" not in message
