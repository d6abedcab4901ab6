"""Run and query DVC, and protect the tables that it tracks."""

import hashlib
import os
import shlex
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

lazy from dvc.exceptions import DvcException
lazy from dvc.repo import Repo

from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.project.git import list_paths, read_committed_text
from svmflow.project.stage import print_status
from svmflow.utils.yaml_text import parse_yaml

type LockedStage = dict[str, Any]

BACKUP_DIRECTORY = Path("data/backup")
# Discards DVC's status lines, and not the stages' output. --quiet would hide its errors too.
_QUIET_DVC = """
import io, runpy, sys
sys.stdout = io.StringIO()
runpy.run_module("dvc", run_name="__main__")
"""


def run_dvc(
    *arguments: str,
    directory: Path = Path(),
    log_path: Path | None = None,
    python: Path = Path(sys.executable),
) -> None:
    """Run a DVC command. With `log_path`, all its output and the stages' goes to that file."""
    # The stages call `python`, which must be this one even if its environment is not activated.
    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if log_path:
        log_path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    with log_path.open("wb") if log_path else nullcontext() as log:
        process = subprocess.run(
            [python, "-c", _QUIET_DVC, *arguments],
            cwd=directory,
            env=os.environ | {"PATH": path},
            stdout=log,
            stderr=log,
            check=False,
        )
    if process.returncode:
        reason = f"and its output is in {log_path}" if log_path else "for the reason above"
        raise InputError(f"`{shlex.join(['dvc', *arguments])}` failed, {reason}.")


def get_cache_directory(directory: Path = Path()) -> Path:
    command = [sys.executable, "-m", "dvc", "cache", "dir"]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=False)
    if process.returncode:
        raise InputError("`dvc cache dir` failed, for the reason above.")
    return Path(os.fsdecode(process.stdout).rstrip("\r\n"))


def get_cached_path(cache_directory: Path, md5: str) -> Path:
    return cache_directory / "files" / "md5" / md5[:2] / md5[2:]


def compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def read_versioned_text(commit: str | None, path: Path) -> str | None:
    """Return a file's text in `commit`, or in the workspace if that is None."""
    if commit:
        return read_committed_text(commit, path)
    return path.read_text(encoding="utf-8") if path.is_file() else None


def read_locked_stages(commit: str | None) -> list[LockedStage]:
    declared, locked = (
        parse_yaml(read_versioned_text(commit, path) or "stages: {}", str(path))["stages"]
        for path in (paths.PIPELINE, paths.LOCK)
    )
    # DVC leaves a stage in dvc.lock after it has been removed from dvc.yaml.
    return [stage for name, stage in locked.items() if name.split("@")[0] in declared]


def get_md5s(stage: LockedStage, section: str) -> dict[str, str]:
    """Return the digests of a stage's "deps" or "outs", by path."""
    return {file["path"]: file["md5"] for file in stage.get(section, []) if "md5" in file}


def fetch_missing_tables(directory: Path = Path()) -> None:
    """Restore absent tables from DVC's cache or remote. Existing ones are left unchanged."""
    pointers = list_paths("ls-files", "*.dvc", directory=directory)
    if missing := [name for name in pointers if not (directory / name).with_suffix("").exists()]:
        run_dvc("pull", *missing, directory=directory)


def find_modified_tables() -> list[Path]:
    """Return the inputs that Git ignores and that differ from their .dvc file or from dvc.lock."""
    stages = read_locked_stages(None)
    excluded = {name for stage in stages for name in get_md5s(stage, "outs")}
    excluded.update(list_paths("ls-files"))
    expected_md5s = {
        Path(name): md5
        for stage in stages
        for name, md5 in get_md5s(stage, "deps").items()
        if name not in excluded
    }
    for pointer in filter(Path.is_file, map(Path, list_paths("ls-files", "*.dvc"))):
        expected_md5s |= _read_pointer(pointer)
    return [
        path for path, md5 in expected_md5s.items() if path.is_file() and compute_md5(path) != md5
    ]


def find_untracked_dependencies(extra_dependencies: dict[Path, str]) -> dict[Path, str]:
    """Return each local dependency that is in neither Git nor DVC, with a stage that needs it."""
    tracked = {Path(os.path.normpath(name)) for name in list_paths("ls-files", ":/")}
    dependencies = {Path(os.path.relpath(path)): name for path, name in extra_dependencies.items()}
    try:
        with Repo() as repository:
            outputs = {
                Path(os.path.relpath(output.fs_path))
                for output in repository.index.outs
                # A clone can fetch a table only if Git has its .dvc file.
                if not output.stage.is_data_source or Path(output.stage.relpath) in tracked
            }
            for dependency in repository.index.deps:
                stage = dependency.stage  # DVC never reads the dependencies of a frozen one.
                if dependency.protocol != "local" or stage.is_import or stage.frozen:
                    continue
                names = [dependency.fs_path]
                if Path(dependency.fs_path).is_dir():
                    names = list(repository.dvcignore.find(dependency.fs, dependency.fs_path))
                for name in names:
                    dependencies[Path(os.path.relpath(name))] = stage.addressing
    except DvcException as error:
        raise InputError(f"DVC cannot read the pipeline: {error}") from None
    # A directory that does not exist yet is made by the stages that write into it.
    available = tracked | {parent for output in outputs for parent in output.parents}
    return {
        path: stage
        for path, stage in dependencies.items()
        if path not in available and outputs.isdisjoint([path, *path.parents])
    }


def _read_pointer(pointer: Path) -> dict[Path, str]:
    outputs = get_md5s(parse_yaml(pointer.read_bytes(), str(pointer)), "outs")
    return {pointer.parent / name: md5 for name, md5 in outputs.items()}


def is_pointer_outdated(table: Path) -> bool:
    """Return whether `table` has a .dvc file that records other content."""
    pointer = Path(f"{table}.dvc")
    if not pointer.is_file() or not table.is_file():
        return False
    return compute_md5(table) not in _read_pointer(pointer).values()


def back_up_table(table: Path) -> None:
    """Hard-link a table that DVC tracks as data/backup/<name>/<md5><suffix>.

    `dvc exp apply` always checks out with --force, which unlinks a table and its unsaved edits.
    The link takes no space, and keeps the edits that were made in place.
    """
    if not table.is_file() or not table.with_name(f"{table.name}.dvc").is_file():
        return
    md5 = compute_md5(table)
    link = BACKUP_DIRECTORY / table.name / f"{md5}{table.suffix}"
    for backup in list(link.parent.glob("*")):
        backup_md5 = compute_md5(backup)
        if backup_md5 in (md5, backup.stem):  # DVC's cache has this content.
            backup.unlink()
        elif backup != (renamed := backup.with_stem(f"edited-{backup_md5}")):
            backup.replace(renamed)  # Frees the name for the next link.
            print_status(f"An edited version of {table} was replaced. It is saved as {renamed}.")
    with suppress(OSError):  # Some file systems have no hard links.
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(table.resolve())
