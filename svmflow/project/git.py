"""Query and run Git, and refuse to read or write rows at a path that Git would commit.

A query that Git cannot answer raises; it never passes for "no". .gitignore excludes tables, but it
cannot cover a tracked file, nor a table named like code, and `dvc exp run` commits either.
"""

import hashlib
import os
import shlex
import subprocess
from collections.abc import Container
from pathlib import Path

from svmflow.errors import InputError
from svmflow.project import paths

# With autoRefreshIndex off, `git diff` would list files whose timestamp alone has changed.
_GIT_COMMAND = "git", "--no-optional-locks", "-c", "diff.autoRefreshIndex=true"


def call_git(*arguments: str | Path, directory: Path = Path()) -> subprocess.CompletedProcess[str]:
    """Run Git, and leave the exit status to the caller."""
    return subprocess.run(
        [*_GIT_COMMAND, *arguments],
        cwd=directory,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        check=False,
    )


def run_git(*arguments: str | Path, directory: Path = Path()) -> str:
    """Return Git's standard output, or raise InputError if it fails."""
    return _run_checked(arguments, directory, {0}).stdout


def query_git(*arguments: str | Path, directory: Path = Path()) -> str | None:
    """Like `run_git`, but return None for exit status 1, which is a query's "no"."""
    process = _run_checked(arguments, directory, {0, 1})
    return None if process.returncode else process.stdout


def _run_checked(
    arguments: tuple[str | Path, ...], directory: Path, exit_statuses: Container[int]
) -> subprocess.CompletedProcess[str]:
    process = call_git(*arguments, directory=directory)
    if process.returncode not in exit_statuses:
        command = next(name for name in map(str, arguments) if not name.startswith("-"))
        raise InputError(f"`git {command}` failed: {(process.stderr or process.stdout).strip()}")
    return process


def list_paths(command: str, *arguments: str | Path, directory: Path = Path()) -> list[str]:
    """Return the paths that a Git command prints, whatever characters they hold."""
    return run_git(command, "-z", *arguments, directory=directory).split("\0")[:-1]


def find_repository_root(directory: Path = Path()) -> Path | None:
    """Return the root of the working tree that contains `directory`, or None outside one."""
    # Git exits with 128 both outside a repository and in one that it refuses to read.
    directory = directory.resolve()
    ceilings = os.environ.get("GIT_CEILING_DIRECTORIES", "").split(os.pathsep)
    for parent in directory, *directory.parents:
        if parent != directory and str(parent) in ceilings:
            break
        if os.path.lexists(parent / ".git") or "GIT_DIR" in os.environ:
            return Path(run_git("rev-parse", "--show-toplevel", directory=directory)[:-1])
    return None


def resolve_commit(name: str, directory: Path = Path()) -> str | None:
    """Return the id of the commit `name`, or None if there is no such commit or no repository."""
    if find_repository_root(directory) is None:
        return None
    return _resolve_object(f"{name}^{{commit}}", directory)


def _resolve_object(name: str, directory: Path = Path()) -> str | None:
    arguments = "rev-parse", "--verify", "--quiet", "--end-of-options", name
    return (query_git(*arguments, directory=directory) or "").strip() or None


def read_committed_text(commit: str, path: str | Path) -> str | None:
    """Return a file's text in `commit`, or None. `path` is relative to the current directory."""
    blob = _resolve_object(f"{commit}:./{Path(os.path.relpath(path)).as_posix()}")
    return blob and run_git("cat-file", "blob", blob)


def is_committable(path: Path) -> bool:
    """Return whether `path` is in a repository that tracks it or does not ignore it."""
    path = path.resolve()
    root = find_repository_root(next(parent for parent in path.parents if parent.is_dir()))
    if root is None:
        return False
    return query_git("check-ignore", "--quiet", "--", path, directory=root) is None


# Every sample that `svmflow new` has shipped: a project keeps the one that it was created with.
_SAMPLES_SHA256 = (
    "e57047edcb2ba09d302c44be8e47555808ebe94a00b49085b831db4fbeded445",
    "92ca67256c658d4a3a666b3ac47bde68abee0bf601062eaab8fee1363dc55ff4",
)


def raise_if_table_is_committable(table: Path, parameter: str = "data.path") -> None:
    """Raise InputError if an experiment would commit `table`, the value of `parameter`."""
    # An experiment commits every tracked file, so the sample counts even when it is not the table.
    if paths.SAMPLE.is_file() and is_committable(paths.SAMPLE) and not _is_sample(paths.SAMPLE):
        raise InputError(
            _format_error(paths.SAMPLE, "holds other rows than the sample's", parameter)
        )
    if _is_uncommitted(table) and not _is_sample(table):
        raise InputError(
            _format_error(table, "holds rows that are in no commit", parameter)
            + "\nIf these rows are meant to be in Git, commit them first."
        )


def raise_if_output_is_committable(output: Path) -> None:
    """Raise InputError if `output`, which will hold rows' values, is not ignored in a project."""
    is_in_project = any(
        (parent / paths.PIPELINE).is_file() and (parent / marker).is_file()
        for parent in output.resolve().parents
        for marker in (paths.MANIFEST, paths.VERSIONS)
    )
    if is_in_project and is_committable(output):
        raise InputError(
            f"{output} would hold values of single rows, and Git does not ignore it. "
            "Choose another name, or add this one to .gitignore."
        )


def _is_sample(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in _SAMPLES_SHA256


def _is_uncommitted(path: Path) -> bool:
    path, root = path.resolve(), find_repository_root()
    if root is None or not path.is_relative_to(root) or not path.is_file():
        return False
    # Beside the project, in an outer repository, DVC commits only what Git already tracks.
    untracked = "all" if path.is_relative_to(Path.cwd()) else "no"
    status = "status", "--porcelain", f"--untracked-files={untracked}"
    return bool(run_git("--literal-pathspecs", *status, "--", path))


def _format_error(path: Path, problem: str, parameter: str) -> str:
    destination = paths.SAMPLE.with_name(f"my_{path.name}")
    if is_committable(destination):  # Git tracks a name like that of code in any directory.
        destination = destination.with_name(f"{destination.name}.data")
    while destination.exists():
        destination = destination.with_name(f"my_{destination.name}")
    commands: list[list[str | Path]] = [["mv", path, destination]]
    is_committed = read_committed_text("HEAD", path.resolve()) is not None
    is_in_history = is_committed and not _is_uncommitted(path)
    if is_committed and not is_in_history:
        commands.append(["git", "restore", "--source=HEAD", "--staged", "--worktree", "--", path])
    elif run_git("ls-files", "--", path.resolve()):
        commands.append(["git", "rm", "--cached", "--", path])
    return (
        f"{path} {problem}, and Git does not ignore it, so an experiment would commit them. Run\n"
        + "".join(f"  {shlex.join(map(str, command))}\n" for command in commands)
        + f"and set {parameter} to {destination} in params.yaml."
        + is_in_history * " They are already in Git's history: rewrite it before you share it."
    )
