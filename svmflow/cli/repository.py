"""Set up a project's Git repository and DVC's experiment queue, for `make` and `svmflow new`.

DVC copies its cache's path and the repository's Git config into each queued experiment, as ASCII.
With a non-ASCII character in either, the experiment fails and `--run-all` hangs.
"""

import hashlib
import io
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from configobj import ConfigObj, ConfigObjError

from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.project.dvc import back_up_table, fetch_missing_tables, get_cache_directory, run_dvc
from svmflow.project.git import find_repository_root, is_committable, list_paths, run_git
from svmflow.project.stage import print_status, run_main

# DVC's Git libraries support only the older formats, whatever the user's Git prefers.
_FORMATS = {"GIT_DEFAULT_HASH": "sha1", "GIT_DEFAULT_REF_FORMAT": "files"}
_INDEX_SETTINGS = {"index.skipHash": "false", "core.splitIndex": "false"}
_LINK_DIRECTORY = Path(
    os.environ.get("XDG_STATE_HOME") or "~/.local/state", "svmflow-links"
).expanduser()


def create_repository(directory: Path) -> None:
    command = ["git", "init", "--quiet"]
    if subprocess.run(command, cwd=directory, env=os.environ | _FORMATS, check=False).returncode:
        raise InputError(f"`git init` failed in {directory}, for the reason above.")
    for name, value in _INDEX_SETTINGS.items():
        run_git("config", "--local", name, value, directory=directory)


def ensure_repository() -> None:
    """A zip download has none. An outer repository is used, unless it ignores the project."""
    if not is_committable(paths.PIPELINE) and not Path(".git").exists():
        create_repository(Path())


def prepare_pipeline() -> None:
    """A clone lacks the tables that DVC tracks, and `dvc repro` would not fetch them."""
    ensure_repository()
    try:
        fetch_missing_tables()
    except InputError as error:  # The pipeline may not need the table that is missing.
        print_status(f"Warning: {error}")


def prepare_queue(directory: Path) -> None:
    _link_cache(directory)
    config_path = (find_repository_root(directory) or directory) / ".git/config"
    if line := _find_unsupported_line(config_path):
        print_status(
            f"Warning: DVC cannot copy `{line}` from {config_path}, so queued experiments would "
            "hang.",
            "Remove it there, and set it with `git config --global` instead.",
        )


def _find_unsupported_line(config_path: Path) -> str | None:
    """DVC uses ConfigObj, which also rejects a key that is repeated or has no value."""
    try:
        copy = ConfigObj(list_values=False)
        copy.merge(ConfigObj(str(config_path), list_values=False, raise_errors=True).dict())
        copy.write(io.BytesIO())
    except ConfigObjError as error:
        return error.line.strip()
    except UnicodeError:
        lines = config_path.read_text(errors="replace").splitlines()
        return next(line.strip() for line in lines if not line.isascii())
    return None


def _link_cache(directory: Path) -> None:
    """Point DVC at its cache through a symbolic link whose path is ASCII."""
    cache = directory.resolve() / ".dvc" / "cache"
    local_config = cache.with_name("config.local")
    is_linked = local_config.exists() and _LINK_DIRECTORY.name.encode() in local_config.read_bytes()
    if str(cache).isascii():
        if is_linked:  # The project has moved since it was linked.
            run_dvc("cache", "dir", "--local", "--unset", directory=directory)
        return
    if not is_linked and get_cache_directory(directory) != cache:
        return  # The user has configured another cache directory.
    link = _LINK_DIRECTORY / hashlib.sha256(bytes(cache)).hexdigest()[:16]
    if str(link).isascii():
        cache.mkdir(exist_ok=True)
        with suppress(OSError):  # The link exists, or needs a privilege, as on Windows.
            _LINK_DIRECTORY.mkdir(parents=True, exist_ok=True)
            link.symlink_to(cache, target_is_directory=True)
    if link.is_dir():
        run_dvc("cache", "dir", "--local", str(link), directory=directory)
    else:
        print_status(
            "Queued experiments need an ASCII path to DVC's cache: "
            "run `dvc cache dir --local PATH`."
        )


def prepare_experiments() -> None:
    """Also back up the tables, since `load` does not run after a `dvc pull`."""
    for pointer in list_paths("ls-files", "*.dvc"):
        back_up_table(Path(pointer).with_suffix(""))
    prepare_queue(Path())


if __name__ == "__main__":
    run_main({"init": prepare_pipeline, "prepare": prepare_experiments}[sys.argv[1]])
