"""`make` gives DVC a repository that it can use, whatever the user's Git is set to."""

import sys
from pathlib import Path

import pytest

from svmflow.cli.repository import prepare_queue
from tests.projects import Project, isolate_environment

NEWER_FORMATS = """\
[user]
name = test
email = test@example.org
[init]
defaultObjectFormat = sha256
defaultRefFormat = reftable
[feature]
manyFiles = true
[core]
splitIndex = true
"""


def run_make(project, **variables):
    """Run `make` with the current environment as .venv, and a trivial pipeline."""
    (project / ".venv").symlink_to(sys.prefix)
    (project / "dvc.yaml").write_text("stages:\n  one:\n    cmd: echo ran\n    params: [sigma]\n")
    printed = project.run("make", "--old-file=.venv/ready", **variables).stdout
    assert "Running stage 'one'" in printed
    return printed


@pytest.mark.parametrize("is_ignored", [False, True])
def test_outer_repository_is_used_unless_it_ignores_the_project(project, tmp_path, is_ignored):
    Project(tmp_path).run("git", "init")
    (tmp_path / ".gitignore").write_text("*" if is_ignored else "")
    run_make(project)
    root = project.run("git", "rev-parse", "--show-toplevel").stdout.strip()
    assert Path(root) == (project.directory if is_ignored else tmp_path)


def test_experiments_run_though_git_prefers_newer_formats(project, tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text(NEWER_FORMATS)
    monkeypatch.setenv("HOME", str(tmp_path))
    run_make(project, GIT_DEFAULT_HASH="sha256")
    project.commit()
    project.run("dvc", "exp", "run", "--name", "wide", "-S", "sigma=2")
    assert "wide" in project.run("dvc", "exp", "list").stdout


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ([("user.name", "Jose")], None),
        ([("user.name", "José")], "name = José"),
        ([("branch.été.remote", "origin")], '[branch "été"]'),
        ([("remote.origin.fetch", "a"), ("remote.origin.fetch", "b")], "fetch = b"),
    ],
)
def test_settings_that_would_hang_the_queue_are_named(project, capsys, settings, line):
    project.run("git", "init")
    for setting in settings:
        project.run("git", "config", "--add", *setting)
    prepare_queue(project.directory)
    printed = capsys.readouterr().out
    assert f"cannot copy `{line}`" in printed if line else printed == ""


def test_cache_that_cannot_be_linked_gets_an_instruction(tmp_path, monkeypatch, capsys):
    project = Project.create(tmp_path / "projéct")
    project.run("git", "init")
    (tmp_path / "file").touch()
    monkeypatch.setattr("svmflow.cli.repository._LINK_DIRECTORY", tmp_path / "file" / "links")
    prepare_queue(project.directory)
    assert "dvc cache dir --local PATH" in capsys.readouterr().out
    assert not (project / ".dvc/config.local").exists()


def test_make_prints_the_queue_warning_last(project):
    project.run("git", "init")
    project.run("git", "config", "user.name", "José")
    assert "git config --global" in run_make(project).splitlines()[-1]


@pytest.mark.parametrize(
    ("urls", "plugins"),
    [
        (["/store", "https://example.org/s3://"], []),
        (["s3://bucket/a", "'gs://bucket/a#b'", "s3://other"], ['"dvc[gs]"', '"dvc[s3]"']),
        (["webdavs://example.org", "hdfs://example.org"], ['"dvc[hdfs]"', '"dvc[webdav]"']),
    ],
)
def test_make_installs_the_plugin_of_each_remote(project, urls, plugins):
    for index, url in enumerate(urls):
        project.append(".dvc/config", f"['remote \"r{index}\"']\n    url = {url}\n")
    commands = project.run("make", "--dry-run", ".venv/ready").stdout.splitlines()
    (install,) = (command for command in commands if "requirements.txt" in command)
    assert install.split("requirements.txt")[1].split() == plugins


def test_callers_settings_do_not_reach_the_tests(project, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[core]\nmisspelt = true\n")
    for name in "GIT_AUTHOR_NAME", "GIT_DIR", "DVC_GLOBAL_CONFIG_DIR", "GIT_CONFIG_COUNT":
        monkeypatch.setenv(name, str(tmp_path))
    isolate_environment(monkeypatch, tmp_path)
    project.run("git", "init")
    assert project.run("git", "var", "GIT_AUTHOR_IDENT").stdout.startswith("test <")
    project.run("dvc", "status")
