import contextlib
import csv
import io
import json
import re
import shutil
import signal
import subprocess
import tarfile
from functools import cache

import pytest
import yaml

from svmflow.cli.upgrade import upgrade
from svmflow.config import load_config
from svmflow.errors import InputError
from svmflow.project import template
from svmflow.project.manifest import MANIFEST, Manifest, add_missing_keys, merge_template
from tests.projects import ROOT, SAMPLE, SVMFLOW, Project

RELEASES = {"0.1.0": "b25a56a", "0.1.1": "7975185", "0.2.0": "e00ff84"}
USER_STAGE = """
  # Mine.
  count:
    cmd: python -m stages.count  # By hand.
    deps: [stages/count.py, metrics/scores.json]
"""
# A limit on file size, with its signal restored, kills in mid-write.
KILLED_UPGRADE = """
import resource, signal, sys
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
from svmflow.cli.upgrade import upgrade
upgrade()
"""


def extract_release(version, directory):
    process = subprocess.run(["git", "archive", RELEASES[version]], cwd=ROOT, capture_output=True)
    if process.returncode:
        pytest.skip(f"commit {RELEASES[version]} is not in this copy of the repository")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return Project(directory)


@pytest.fixture(scope="module")
def create_legacy_project(tmp_path_factory):
    """A function that copies the project that a release's `svmflow new` makes."""

    @cache
    def create_original(version):
        directory = tmp_path_factory.mktemp("legacy")
        source = extract_release(version, directory / "source")
        source.run("python", "-m", "svmflow", "new", directory / "project")
        return directory / "project"

    def create_copy(version):
        destination = tmp_path_factory.mktemp("copy") / "my projéct"
        return Project(shutil.copytree(create_original(version), destination))

    return create_copy


@pytest.fixture
def legacy_project(create_legacy_project):
    return create_legacy_project("0.1.1")


def run_upgrade(project):
    with contextlib.chdir(project.directory):
        upgrade()


def read_tracked_files(project):
    names = project.run("git", "ls-files").stdout.splitlines()
    return {name: (project / name).read_bytes() for name in names}


def predict_labels(project, *program):
    output = project.run(*program, "predict", SAMPLE).stdout
    return [row["predicted"] for row in csv.DictReader(io.StringIO(output))]


def assert_pins_this_library(project):
    wheel = template.get_wheel_path().as_posix()
    assert read_tracked_files(project)[wheel] == template.build_wheel()
    assert f"./{wheel}" in (project / "requirements.txt").read_text().splitlines()
    assert not any((project / name).exists() for name in ("svmflow", "none", ".code.json"))


@pytest.mark.parametrize("version", ["0.1.1", "0.2.0"])
def test_upgrade_preserves_user_edits_and_the_project_runs(create_legacy_project, version):
    project = create_legacy_project(version)
    project.replace("dvc.yaml", "\n  profile:", f"{USER_STAGE}\n  profile:")
    project.append("dvc.yaml", "\nvars:\n  - mine: 1\n")
    (project / "stages/count.py").write_text("from svmflow import load_model\n")
    project.replace("params.yaml", "seed: 42", "# Lucky.\nseed: 42  # Really.")
    project.replace(".gitignore", "!/LICENSE\n", "!/LICENSE\n!/NOTES.txt\n")
    project.append("requirements.txt", "seaborn==0.13.2\n")
    project.append("README.md", "Mine.\n")
    project.run("dvc", "remote", "add", "store", "/store")
    project.commit()
    before, head = read_tracked_files(project), project.run("git", "rev-parse", "HEAD").stdout
    config, scores = load_config(project / "params.yaml"), project.read_metrics("scores")["test"]
    old_labels = predict_labels(project, "python", "-m", "svmflow")  # The project's own copy.

    printed = project.run(SVMFLOW, "upgrade").stdout
    assert predict_labels(project, SVMFLOW) == old_labels
    assert "remove  svmflow/ (files: " in printed and "update  Makefile" in printed
    assert "add stages: versions" in printed and "remove plots" not in printed
    assert "add device: cpu" in printed and "Warning" not in printed
    assert len(printed.splitlines()) < 60
    assert_pins_this_library(project)
    after = read_tracked_files(project)
    assert len(after) <= 55
    assert project.run("git", "rev-parse", "HEAD").stdout == head
    for name in "README.md", ".dvc/config", "stages/count.py":
        assert after[name] == before[name]
    assert USER_STAGE.encode() in after["dvc.yaml"] and b"vars:\n  - mine: 1\n" in after["dvc.yaml"]
    assert after[".gitignore"].endswith(b"\n!/NOTES.txt\n")
    assert after["requirements.txt"].endswith(b"\nseaborn==0.13.2\n")
    assert set(before["params.yaml"].splitlines()) <= set(after["params.yaml"].splitlines())
    assert load_config(project / "params.yaml") == config

    project.run("sh", "-c", printed.split("To undo:")[1])
    assert read_tracked_files(project) == before and project.get_git_status() == ""

    run_upgrade(project)
    assert {"load", "count"} <= project.run_repro()
    accuracy = project.read_metrics("scores")["test"]["accuracy"]
    assert accuracy == pytest.approx(scores["accuracy"], abs=0.005)
    project.commit()
    changes = json.loads(project.run(SVMFLOW, "compare", "HEAD~", "HEAD", "--json").stdout)
    assert changes[1]["p_value"] is not None  # The old commit's test rows were paired.
    plots = json.loads(project.run("dvc", "plots", "diff", "HEAD~", "--json").stdout)
    assert sorted(plots["data"]["plots/confusion.csv"][0]["revisions"]) == ["HEAD~", "workspace"]
    assert "up to date" in project.run(SVMFLOW, "upgrade").stdout


def test_version_0_1_0_is_recognized(tmp_path):
    source, project = extract_release("0.1.0", tmp_path / "source"), Project(tmp_path / "project")
    program = "from svmflow.cli.template import *; import sys; lay_out(Path(sys.argv[1]))"
    source.run("python", "-c", program, project.directory)
    shutil.copytree(source / "data/raw", project / "data/raw")
    Project(tmp_path).run("git", "init")  # It is a subdirectory of its repository.
    project.commit()
    run_upgrade(project)
    assert_pins_this_library(project)
    assert (project / "dvc.yaml").read_text() == template.render_files()["dvc.yaml"]
    project.call("versions", "load")


def test_user_code_that_refers_to_moved_names_is_reported(create_legacy_project, capsys):
    project = create_legacy_project("0.2.0")
    stage = "  mine:\n    cmd: python -m stages.mine\n    params: [{.code.json: [mine]}]\n"
    project.append("dvc.yaml", stage)
    (project / "stages/mine.py").write_text(
        "from svmflow.project import paths\nfrom svmflow.common.storage import load\n"
    )
    (project / "features.py").write_text("from svmflow.project.stage import say\n")  # Ignored.
    project.commit()
    run_upgrade(project)
    printed = capsys.readouterr().out
    assert re.findall(r"^  (.* (?:imports|depends on) \S+)\. ", printed, re.MULTILINE) == [
        "dvc.yaml (stages: mine) depends on .code.json",
        "features.py, line 1 imports svmflow.project.stage.say",
        "stages/mine.py, line 2 imports svmflow.common.storage.load",
    ]
    actual, expected = read_tracked_files(project), template.render_files()
    for name in expected.keys() - {"params.yaml", "dvc.yaml"}:
        assert actual[name].decode() == expected[name]


def test_edits_and_uncommitted_work_are_never_overwritten(legacy_project):
    def get_rejected_paths():
        before, status = read_tracked_files(legacy_project), legacy_project.get_git_status()
        with pytest.raises(InputError, match="Nothing was changed") as caught:
            run_upgrade(legacy_project)
        assert (read_tracked_files(legacy_project), legacy_project.get_git_status()) == (
            before,
            status,
        )
        return [line.strip() for line in str(caught.value).splitlines()[1:-1]]

    legacy_project.append("stages/load.py", "# Mine.\n")
    legacy_project.append("svmflow/cli/cache_link.py", "# Mine.\n")
    (legacy_project / "svmflow/mine.py").write_text("# Mine.\n")
    (legacy_project / MANIFEST).write_text("mine")
    library_edits = ["svmflow/cli/cache_link.py", "svmflow/mine.py"]
    assert get_rejected_paths() == ["stages/load.py", MANIFEST, *library_edits]
    (legacy_project / MANIFEST).unlink()
    legacy_project.replace("dvc.yaml", "python -m stages.load", "python -m stages.load --mine")
    legacy_project.commit()
    assert get_rejected_paths() == ["dvc.yaml (stages: load)", "stages/load.py", *library_edits]

    legacy_project.run("git", "rm", "stages/load.py", *library_edits)
    pipeline = (legacy_project / "dvc.yaml").read_text()
    (legacy_project / "dvc.yaml").write_text("stages:\n" + pipeline[pipeline.index("  profile:") :])
    legacy_project.commit()
    run_upgrade(legacy_project)
    assert (legacy_project / "dvc.yaml").read_text() == template.render_files()["dvc.yaml"]


def test_kill_in_mid_write_loses_nothing_and_the_next_run_finishes(legacy_project, tmp_path):
    uninterrupted = Project(shutil.copytree(legacy_project.directory, tmp_path / "uninterrupted"))
    run_upgrade(uninterrupted)
    before, after = read_tracked_files(legacy_project), read_tracked_files(uninterrupted)
    assert (
        legacy_project.run("python", "-P", "-c", KILLED_UPGRADE, check=False).returncode
        == -signal.SIGXFSZ
    )
    now = {name: (legacy_project / name).read_bytes() for name in before.keys() & after.keys()}
    assert all(content in (before[name], after[name]) for name, content in now.items())
    assert legacy_project.get_git_status() not in ("", uninterrupted.get_git_status())
    run_upgrade(legacy_project)
    assert (read_tracked_files(legacy_project), legacy_project.get_git_status()) == (
        after,
        uninterrupted.get_git_status(),
    )


def test_later_version_replaces_the_wheel_and_may_merge_stages(project, monkeypatch, capsys):
    """Today's project is the old one here, and its manifest identifies the template's parts."""
    monkeypatch.setattr(template, "compute_source_version", lambda: "9.0+s0")
    files = template.render_files()
    del files["stages/load.py"], files[MANIFEST]
    files["dvc.yaml"] = (
        "stages:\n  all:\n    cmd: mkdir -p metrics && touch metrics/scores.json\n"
        "    outs: [metrics/scores.json]\n"  # It was in Git, and now DVC caches it.
    )
    files[MANIFEST] = Manifest.from_files(files).to_json()
    monkeypatch.setattr(template, "render_files", lambda values: files)
    project.run("git", "init")
    project.run("dvc", "stage", "add", "--name", "mine", "--outs", "mine.txt", "touch mine.txt")
    (project / "metrics").mkdir()
    (project / "metrics/scores.json").write_text("{}")
    project.replace("params.yaml", "tol: 0.001\n", "")
    project.commit()

    run_upgrade(project)
    assert "add tol: 0.001" in capsys.readouterr().out
    wheel = "wheels/svmflow-9.0+s0-py3-none-any.whl"
    assert read_tracked_files(project).keys() == {*files, str(template.SAMPLE), wheel}
    assert re.findall(r".*\.whl", (project / "requirements.txt").read_text()) == [f"./{wheel}"]
    assert list(yaml.safe_load((project / "dvc.yaml").read_text())["stages"]) == ["all", "mine"]
    assert project.run_repro() == {"all", "mine"}


@pytest.mark.parametrize(
    ("name", "shipped", "old", "new", "expected"),
    [
        ("a.py", "1", "mine", "1", ("mine", [])),
        ("requirements.txt", "a==1\nb==1", "a==5\nb==1", "a==1\nb==2", ("b==2\n\na==5\n", [])),
        ("requirements.txt", "a==1", "a==5", "a==2", ("a==2", ["requirements.txt (a)"])),
        (
            "requirements.txt",
            "./wheels/svmflow-1.whl",
            "./wheels/svmflow-1.whl[gpu]",
            "./wheels/svmflow-2.whl",
            ("./wheels/svmflow-2.whl", ["requirements.txt (svmflow)"]),
        ),
        (
            "dvc.yaml",
            "stages:\n  a: {cmd: x}\n  b: {cmd: x}\n",
            "stages:\n    a: {cmd: mine}\n    b: {cmd: x}\n",
            "stages:\n  a: {cmd: x}\n  b: {cmd: y}\n",
            ("stages:\n  b: {cmd: y}\n\n  a: {cmd: mine}\n", []),
        ),
        (
            "dvc.yaml",
            "plots:\n  - a.png\n",
            "plots:\n- a.png\n- mine.csv:\n    x: n\n",
            "plots:\n  - b.png\n",
            ("plots:\n  - b.png\n  - mine.csv:\n      x: n\n", []),
        ),
    ],
)
def test_edit_is_kept_if_the_template_part_is_unchanged(name, shipped, old, new, expected):
    assert merge_template(name, old, new, Manifest.from_files({name: shipped})) == expected


def test_missing_keys_come_with_their_comments_and_move_none():
    old = "# Mine.\nb: 5  # Also mine.\ns:\n    x: 'no'\n\n# On c.\nc: 1e-5"
    new = "a: 0\nb: 0\ns:\n  x: 0\n  # Above.\n  y: 0  # Beside.\nt:\n  z: 0\nc: 0\n"
    assert add_missing_keys("params.yaml", old, new) == (
        "# Mine.\nb: 5  # Also mine.\ns:\n    x: 'no'\n    # Above.\n    y: 0  # Beside.\n"
        "t:\n  z: 0\n\n# On c.\nc: 1e-5\na: 0\n"
    )
    with pytest.raises(InputError, match="one entry to a line"):
        add_missing_keys("params.yaml", "s: {x: 1}\n", new)


def test_new_key_gets_its_built_in_default_and_not_the_templates_value(project, monkeypatch):
    new = template.render_files()
    new["params.yaml"] = template.replace_params(new["params.yaml"], {"class_weight": "balanced"})
    monkeypatch.setattr(template, "render_files", lambda values: new)
    line = re.compile(r"class_weight: none +# none or balanced\n")
    project.replace("params.yaml", line.search((project / "params.yaml").read_text())[0], "")
    project.run("git", "init")
    project.commit()
    run_upgrade(project)
    assert line.search((project / "params.yaml").read_text())


def test_unsupported_directories_are_reported(project, tmp_path):
    assert "no svmflow project" in Project(tmp_path).run_expecting_error(SVMFLOW, "upgrade")
    assert "in no commit" in project.run_expecting_error(SVMFLOW, "upgrade")
    project.run("git", "init")
    project.replace(MANIFEST, '"version": "', '"version": "9')
    project.commit()
    assert "Install a newer one" in project.run_expecting_error(SVMFLOW, "upgrade")
    shutil.copy(ROOT / "pyproject.toml", project.directory)
    project.commit()
    assert "svmflow's own repository" in project.run_expecting_error(SVMFLOW, "upgrade")
