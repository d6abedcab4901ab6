import io
import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from svmflow.config import DEFAULT_CONFIG, load_config
from svmflow.project import template
from svmflow.project.environment import pin_installed_versions
from tests.problems import make_noisy_classes
from tests.projects import SVMFLOW, Project

TINY = "a,y\n1,x\n5,x\n2,x\n7,z\n9,z\n6,z\n"


def test_private_imbalanced_workbook_becomes_a_committed_project(tmp_path):
    X, _ = make_noisy_classes(300)
    table = pd.DataFrame(X, columns=["a", "b", "Time (h:m)", "Do you cycle?"]).assign(
        town=np.resize(["Secretville", "x", "y"], 300)
    )
    table.assign(No=np.where(X[:, 0] > 1.3, "rare", "usual")).to_excel(
        tmp_path / "my $data.xlsx", index=False
    )
    not_activated = str(Path(shutil.which("git")).parent) + os.pathsep + os.defpath
    command = (
        SVMFLOW,
        "new",
        "a projéct",
        "--data",
        "my $data.xlsx",
        "--target",
        "no",
        "--drop",
        "Do you cycle?",
        "--numeric",
        "Time (h:m)",
    )
    newer_formats = {"GIT_DEFAULT_HASH": "sha256", "GIT_DEFAULT_REF_FORMAT": "reftable"}
    printed = Project(tmp_path).run(*command, PATH=not_activated, **newer_formats).stdout

    project = Project(tmp_path / "a projéct")
    params, best = load_config(project / "params.yaml"), project.read_metrics("tuning")["best"]
    assert (params.sigma, params.C) == (best["sigma"], best["C"])
    assert (params.data.drop, params.data.numeric) == (["Do you cycle?"], ["Time (h:m)"])
    assert (params.class_weight, params.tune.metric) == ("balanced", "balanced_accuracy")
    assert "weights are balanced" in printed and "a projéct/plots/report.html" in printed
    assert project.run_repro() == set()
    assert project.run("git", "status", "--porcelain").stdout == ""
    tracked = project.run("git", "ls-files").stdout.split()
    assert [name for name in tracked if name.startswith("data/")] == ["data/raw/my_data.xlsx.dvc"]
    (backup,) = (project / "data/backup/my_data.xlsx").iterdir()
    assert backup.samefile(project / "data/raw/my_data.xlsx")
    wheel = template.get_wheel_path().as_posix()
    assert wheel in tracked and len(tracked) <= 55 and not (project / "none").exists()
    assert (project / "requirements.txt").read_text().startswith(f"./{wheel}\n")
    assert "predicts `No` from the table `my_data.xlsx`" in (project / "README.md").read_text()
    assert "extensions" not in (project / ".git/config").read_text()
    assert project.run("git", "grep", "-i", "secretville", check=False).returncode == 1


def test_tiny_table_in_a_named_encoding_with_no_git_identity(tmp_path):
    (tmp_path / "tiny.csv").write_text(TINY.replace("x", "łódź"), encoding="cp1250")
    table = ("tiny.csv", "--encoding", "cp1250")
    no_identity = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    printed = (
        Project(tmp_path)
        .run(SVMFLOW, "new", "demo", "--data", *table, "--target", "y", **no_identity)
        .stdout
    )
    assert "nothing is committed" in printed and "cv.folds is 2" in printed
    assert "łódź" in (tmp_path / "demo/plots/report.html").read_text()
    predicted = Project(tmp_path).run(
        SVMFLOW, "predict", *table, "--model", "demo/models/model.npz"
    )
    assert predicted.stdout.splitlines()[1].startswith("1,łódź,łódź")


def test_printed_command_resumes_after_a_failure_or_interrupt(tmp_path):
    (tmp_path / "tiny.csv").write_text(TINY)
    command = (SVMFLOW, "new", "it's mine", "--data", "tiny.csv", "--target", "y")
    parent, project = Project(tmp_path), Project(tmp_path / "it's mine")
    (tmp_path / "config").write_text("[core]\nmisspelt = true\n")
    failed = parent.run(*command, check=False, DVC_GLOBAL_CONFIG_DIR=str(tmp_path))
    assert failed.returncode == 1 and "misspelt" in failed.stderr
    assert "other options" in parent.run_expecting_error(*command, "--positive", "x")
    project.set({"tune.C": [3]})

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    resume_command = ["bash", "-c", failed.stderr.splitlines()[-1]]
    with subprocess.Popen(resume_command, cwd=tmp_path, start_new_session=True, **pipes) as running:
        next(line for line in running.stdout if "6 rows" in line)
        os.killpg(running.pid, signal.SIGINT)
        message = running.communicate()[1]
    assert running.returncode == 130

    parent.run("bash", "-c", message.splitlines()[-1])
    assert load_config(project / "params.yaml").C == 3
    assert project.get_git_status() == "" and (project / "plots/report.html").is_file()
    assert "not empty" in parent.run_expecting_error(*command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "not empty"),
        (["demo", "--data", "table.csv"], "needs --target"),
        (["demo", "--data", "table.csv", "--target", "label"], 'no column "label"'),
        (["demo", "--data", "absent.csv", "--target", "y"], "does not exist"),
    ],
)
def test_nothing_is_created_for_bad_input(tmp_path, arguments, message):
    (tmp_path / "table.csv").write_text("a,y\n1,x\n")
    assert message in Project(tmp_path).run_expecting_error(SVMFLOW, "new", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_project_does_not_inherit_a_checkouts_experiments(tmp_path, monkeypatch):
    with zipfile.ZipFile(io.BytesIO(template.build_wheel())) as wheel:
        wheel.extractall(tmp_path)
    checkout = Project(tmp_path / "svmflow/template")
    checkout.set({"pca": 5, "data.drop": ["age"], "data.target": "churn"})
    monkeypatch.setattr(template, "TEMPLATE", checkout.directory)
    template.write_project(tmp_path / "fresh")
    assert load_config(tmp_path / "fresh/params.yaml") == DEFAULT_CONFIG


def test_project_pins_the_installed_versions():
    requirements = "numpy==1.0\nabsent-package==1\nabsent-package==2 ; os_name == 'nt'\n"
    assert pin_installed_versions(requirements) == (
        f"numpy=={np.__version__}\nabsent-package==2 ; os_name == 'nt'\n"
    )
