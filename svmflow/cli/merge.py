"""`svmflow merge`: merge a branch's parameters and code, and reproduce the results."""

from pathlib import Path

from svmflow.config import flatten_params
from svmflow.errors import InputError, quote_text
from svmflow.project import paths
from svmflow.project.dvc import fetch_missing_tables, find_modified_tables, run_dvc
from svmflow.project.git import (
    call_git,
    is_committable,
    list_paths,
    query_git,
    read_committed_text,
    resolve_commit,
    run_git,
)
from svmflow.project.manifest import get_uncached_outputs
from svmflow.project.stage import print_status
from svmflow.utils.storage import write_text
from svmflow.utils.yaml_text import copy_values, normalize_value, parse_yaml

_RESUME_HINT = "run the same command again. To cancel instead, run `git merge --abort`."


def merge(branch: str) -> None:
    if not paths.PIPELINE.is_file():
        raise InputError("this is no svmflow project. Run `svmflow merge` in a project's root.")
    if (commit := resolve_commit(branch)) is None:
        raise InputError(
            f"{quote_text(branch)} is no branch or commit. `git branch --all` lists them."
        )
    if resolve_commit("MERGE_HEAD") != commit:
        if query_git("merge-base", "--is-ancestor", commit, "HEAD") is not None:
            print_status(f"{branch} is already merged.")
            return
        _raise_if_uncommitted()
        _start_merge(branch)
    if conflicts := _list_conflicts():
        raise InputError(
            f"both branches changed {', '.join(conflicts)}. "
            f"Resolve the conflict, `git add` the file, and {_RESUME_HINT}"
        )
    try:
        fetch_missing_tables()
        # Otherwise DVC would take the table in the workspace for an edit of the branch's.
        if pointers := _list_changed_paths("--diff-filter=AM", "HEAD", "--", "*.dvc"):
            run_dvc("checkout", *pointers)
        run_dvc("repro")
        results = get_uncached_outputs(paths.PIPELINE.read_text(encoding="utf-8"))
        run_git("add", "--update", ".")
        run_git("add", "--", paths.LOCK, *filter(is_committable, map(Path, results)))
        run_git("commit", "--quiet", "--no-edit", "--cleanup=strip")
    except InputError as error:
        raise InputError(f"{error}\nCorrect that, and {_RESUME_HINT}") from None
    print_status(
        f"Merged {branch}, with new results. `svmflow compare HEAD~ HEAD` tests the change."
    )


def _raise_if_uncommitted() -> None:
    if changed := _list_changed_paths("HEAD"):
        raise InputError(f"{changed[0]} has uncommitted changes. Commit or undo them first.")
    if tables := find_modified_tables():
        raise InputError(
            f"{tables[0]} has uncommitted changes, or is another branch's version. Run "
            "`dvc checkout` to restore this branch's, or `dvc repro` and commit to keep it."
        )


def _start_merge(branch: str) -> None:
    """Merge without committing, and resolve the conflicts in results and in params.yaml."""
    process = call_git("merge", "--no-commit", "--no-ff", "--end-of-options", branch)
    if resolve_commit("MERGE_HEAD") is None:
        raise InputError(f"`git merge` failed: {process.stderr.strip()}")
    pipelines = (read_committed_text(side, paths.PIPELINE) for side in ("HEAD", "MERGE_HEAD"))
    generated = {paths.LOCK.name}.union(*map(get_uncached_outputs, pipelines))
    if results := sorted(generated & {*_list_changed_paths("HEAD"), *_list_conflicts()}):
        run_git("reset", "--quiet", "HEAD", "--", *results)
        for name in results:
            Path(name).unlink(missing_ok=True)
        if ours := list_paths("ls-files", "--", *results):
            run_git("checkout", "--", *ours)
    if paths.PARAMS.name in _list_conflicts() and (text := _merge_params()):
        write_text(paths.PARAMS, text)
        run_git("add", paths.PARAMS)


def _list_changed_paths(*arguments: str) -> list[str]:
    return list_paths("diff", "--name-only", "--no-renames", "--relative", *arguments)


def _list_conflicts() -> list[str]:
    return _list_changed_paths("--diff-filter=U")


def _merge_params() -> str | None:
    """Merge key by key, since Git treats changes to adjacent lines as a conflict."""
    texts = [read_committed_text(f":{stage}", paths.PARAMS) or "" for stage in (1, 2, 3)]
    try:
        base, ours, theirs = map(_parse_params, texts)
    except InputError:
        return None
    changed = [name for name in theirs if theirs[name] != base.get(name)]
    conflicts = [name for name in changed if ours.get(name) not in (base.get(name), theirs[name])]
    print_status(
        *(f"{name} is {ours.get(name)} here, and {theirs[name]} there." for name in conflicts)
    )
    if conflicts or not base.keys() <= theirs.keys() <= ours.keys():
        return None
    return copy_values(texts[1], texts[2], changed)


def _parse_params(text: str) -> dict[str, str]:
    params = flatten_params(parse_yaml(text, paths.PARAMS.name))
    return {name: normalize_value(value) for name, value in params.items()}
