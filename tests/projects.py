"""Temporary projects, and the public tables."""

import contextlib
import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from svmflow.project import template

ROOT = Path(__file__).resolve().parents[1]
STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]
SAMPLE = ROOT / template.SAMPLE
SVMFLOW = Path(sys.executable).with_name("svmflow")


def isolate_environment(patch, home):
    """Give the stages this Python and a Git identity, and none of the caller's settings."""
    for name in list(os.environ):
        if name.startswith(("GIT_", "DVC_", "MAKE", "DASK_SCHEDULER")) or name == "EMAIL":
            patch.delenv(name)
    # The caches of compiled code, fonts and browsers stay where they are, or all would be cold.
    patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    # DVC's Git libraries look in the home directory, whatever GIT_CONFIG_GLOBAL says.
    (home / ".gitconfig").write_text("[user]\nname = test\nemail = test@example.org\n")
    patch.setenv("HOME", str(home))
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each stage would compile its imports.
    patch.setenv("OPENBLAS_NUM_THREADS", "1")  # Idle ones spin, and the other tests need the core.
    patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME", "DVC_SITE_CACHE_DIR", "DVC_SYSTEM_CONFIG_DIR":
        patch.setenv(name, str(home / name.lower()))
    patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def get_public_table_path(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"the public table {name} is not in ../shared/data")
    return path


def get_stage_outputs(stage):
    entries = [
        entry for kind in ("outs", "metrics", "plots") for entry in STAGES[stage].get(kind, [])
    ]
    return [entry if isinstance(entry, str) else next(iter(entry)) for entry in entries]


def get_upstream_stages(last):
    """Return the stages whose outputs `last` needs, in order."""
    needed, upstream = set(STAGES[last]["deps"]), []
    for stage in reversed(STAGES):
        if needed & set(get_stage_outputs(stage)):
            needed |= set(STAGES[stage]["deps"])
            upstream.insert(0, stage)
    return upstream


@dataclass
class Project:
    directory: Path

    @classmethod
    def create(cls, directory):
        template.write_project(directory)
        template.copy_file(SAMPLE, directory / template.SAMPLE)
        return cls(directory)

    def __truediv__(self, name):
        return self.directory / name

    def set(self, values):
        template.set_params(self.directory, values)

    def run(self, *command, check=True, **variables):
        process = subprocess.run(
            command,
            cwd=self.directory,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert not check or process.returncode == 0, process.stdout + process.stderr
        return process

    def run_expecting_error(self, *command, **variables):
        """Return the message of a command that must fail with no traceback."""
        process = self.run(*command, check=False, **variables)
        assert process.returncode != 0
        assert "Traceback" not in process.stderr
        return process.stderr

    def call(self, *stages):
        """Run stages in this process, which is quicker. By default, all of them."""
        with contextlib.chdir(self.directory):
            for stage in stages or STAGES:
                module = import_module(f"stages.{stage}")
                gc.enable()
                module.main()

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--allow-empty", "--message", "Change")

    def run_repro(self, **variables):
        """Return the stages that `dvc repro` ran, except `versions`, which always runs."""
        output = self.run("dvc", "repro", **variables).stdout
        return set(re.findall(r"Running stage '(\w+)'", output)) - {"versions"}

    def get_git_status(self):
        return self.run("git", "status", "--porcelain").stdout

    def read_metrics(self, name):
        return json.loads((self / f"metrics/{name}.json").read_text())

    def read_outputs(self):
        return {
            name: (self / name).read_bytes()
            for stage in STAGES
            for name in get_stage_outputs(stage)
        }

    def append(self, name, text):
        (self / name).write_text((self / name).read_text() + text)

    def replace(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new, 1))
