"""No user's row reaches Git."""

import contextlib
import io
import os
import shutil
import zipfile

import pytest
from dulwich.ignore import IgnoreFilterManager
from dulwich.repo import Repo

from svmflow.errors import InputError
from svmflow.project import paths, template
from tests.projects import ROOT, SAMPLE, SVMFLOW, Project

DIRECTORIES = (
    *(".", ".ci", ".dvc", ".github/workflows", "benchmarks", "data", "data/raw/deep", "docs"),
    *("docs/deep", "metrics", "models", "plots", "stages", "svmflow", "svmflow/report/templates"),
    *("tests", "tests/fixtures", "mine"),
)
NAMES = (
    "M.CSV",
    "m.txt",
    "m.Xlsx",
    "m.data",
    "m",
    ".m",
    "m.py.csv",
    "my table é.tab",
    "m.pq",
    "m.png",
    *("m.json", "m.jsonl", "m.npz", "m.pkl", "m.onnx", "m.svg", "m.html", "m.ipynb"),
    "Dockerfile.csv",
)
CODE = (
    *("features.py", "app.py", "Dockerfile", "mine/deep/query.sql", "data/download.sh"),
    *("models/baseline.R", "tests/a/b/test_c.py", "deploy/compose.yaml", "docs/m.csv.dvc"),
)


def save_private_rows(path):
    header, *rows = SAMPLE.read_text().splitlines()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows[:200]]).replace(",F,", ",top secret,"))


def count_rows_in_git(project, objects="git cat-file --batch-all-objects --batch"):
    return int(project.run("sh", "-c", f"{objects} | grep -ac 'top secret' || true").stdout)


@pytest.fixture
def committed(project):
    project.run("git", "init")
    project.commit()
    return project


def test_git_and_dvc_ignore_a_table_anywhere_and_allow_code(committed):
    tables = [
        f"{directory}/{name}".removeprefix("./") for directory in DIRECTORIES for name in NAMES
    ]
    # DVC's metrics are JSON, and a web application's templates are code.
    tables = [name for name in tables if not name.endswith(("metrics/m.json", "templates/m.html"))]
    tables.append(".venv/lib/module.py")
    for name in *tables, *CODE:
        save_private_rows(committed / name)
    untracked = committed.run("git", "ls-files", "--others", "--exclude-standard").stdout
    assert set(untracked.splitlines()) == set(CODE)
    with Repo(str(committed.directory)) as repository:  # DVC stages files through dulwich.
        is_ignored = IgnoreFilterManager.from_repo(repository).is_ignored
        assert {name for name in (*tables, *CODE) if not is_ignored(name)} == set(CODE)


def test_ignore_rules_and_the_template_allow_all_of_this_repository():
    here = Project(ROOT)
    tracked = here.run("git", "ls-files", check=False).stdout.splitlines()
    if not tracked:
        pytest.skip("this copy of the repository has no commit")
    assert here.run("git", "ls-files", "--cached", "--ignored", "--exclude-standard").stdout == ""
    with zipfile.ZipFile(io.BytesIO(template.build_wheel())) as wheel:
        shipped = {name.removeprefix("svmflow/template/") for name in wheel.namelist()}
    assert {name for name in tracked if name.startswith(("svmflow/", "stages/"))} <= shipped


def test_experiments_commit_no_row(trained_project):
    trained_project.run("python", "-m", "svmflow.cli.repository", "prepare")
    for path in "docs/M.CSV", "tests/m.txt":
        save_private_rows(trained_project / path)
    trained_project.run("dvc", "add", "tests/m.txt")
    trained_project.commit()
    trained_project.run("dvc", "exp", "run", "--queue", "-S", "data.path=tests/m.txt", "split")
    trained_project.run("dvc", "exp", "run", "--run-all")
    assert "Success" in trained_project.run("dvc", "queue", "status").stdout
    trained_project.run("dvc", "exp", "run", "-S", "data.path=docs/M.CSV")
    trained_project.commit()
    assert count_rows_in_git(trained_project) == 0

    save_private_rows(trained_project / paths.SAMPLE)
    assert "other rows than the sample's" in trained_project.run_expecting_error(
        "dvc", "exp", "run", "-S", f"data.path={paths.SAMPLE}"
    )
    assert count_rows_in_git(trained_project, "git log --all --patch") == 0


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("path", [str(paths.SAMPLE), "README.md", "docs/my [rows].md"])
def test_load_rejects_committable_tables_and_its_hint_works(committed, path, is_staged):
    original = (committed / path).read_bytes() if (committed / path).exists() else None
    save_private_rows(committed / path)
    if is_staged:
        committed.run("git", "add", "--all")
    committed.set({"data.path": path})
    with pytest.raises(InputError, match="an experiment would commit them") as raised:
        committed.call("load")
    assert not (committed / paths.TABLE).exists()

    lines = str(raised.value).splitlines()
    committed.run("sh", "-ec", "\n".join(line for line in lines if line.startswith("  ")))
    committed.set({"data.path": str(raised.value).split("data.path to ")[1].split(" in params")[0]})
    committed.call("load")
    assert committed.get_git_status() == " M params.yaml\n"
    assert original is None or (committed / path).read_bytes() == original


@pytest.mark.parametrize("failure", ["ownership", "config", "index"])
def test_load_fails_on_git_error(committed, monkeypatch, failure):
    save_private_rows(committed / "README.md")
    committed.set({"data.path": "README.md"})
    if failure == "ownership":
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")  # Triggers safe.directory.
    else:
        (committed / ".git" / failure).write_text("[corrupt")
    with pytest.raises(InputError, match=r"`git [a-z-]+` failed: .*(ownership|config|index)"):
        committed.call("load")
    assert not (committed / paths.TABLE).exists()


@pytest.mark.parametrize("command", ["upgrade", "compare", "merge main", "check main"])
def test_commands_report_a_repository_that_git_refuses(committed, monkeypatch, command):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert "safe.directory" in committed.run_expecting_error(SVMFLOW, *command.split())


def test_table_outside_the_repository_is_read(committed, tmp_path):
    save_private_rows(tmp_path / "outside.csv")
    committed.set({"data.path": os.path.relpath(tmp_path / "outside.csv", committed.directory)})
    committed.call("load")
    assert (committed / paths.TABLE).exists()


def test_other_rows_over_the_sample_are_refused_when_committed_or_unused(committed):
    save_private_rows(committed / paths.SAMPLE)
    shutil.copy(committed / paths.SAMPLE, committed / "copy.csv")
    committed.set({"data.path": "copy.csv"})
    for expectation in "other rows than the sample's", "already in Git's history":
        with pytest.raises(InputError, match=expectation):
            committed.call("load")
        committed.commit()


@pytest.mark.parametrize("is_committed", [False, True])
def test_table_allowed_on_purpose_must_be_committed_first(committed, is_committed):
    save_private_rows(committed / "data/raw/public.csv")
    committed.append(".gitignore", "!/data/raw/public.csv\n")
    committed.set({"data.path": "data/raw/public.csv"})
    if is_committed:
        committed.commit()
    with (
        contextlib.nullcontext()
        if is_committed
        else pytest.raises(InputError, match="commit them first")
    ):
        committed.call("load")
    assert (committed / paths.TABLE).exists() == is_committed
