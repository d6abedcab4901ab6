"""`svmflow check`: reproduce the pipeline, and report in Markdown what changed since a base.

It runs in CI, whose logs have more readers than the table has. The stages may print cell values,
so their output goes to a file that Git ignores.
"""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from svmflow.cli.compare import Comparison, Revision, read_revision, read_revisions
from svmflow.cli.output import print_to_stderr
from svmflow.config import load_config
from svmflow.errors import InputError, sanitize_text
from svmflow.project import paths
from svmflow.project.dvc import (
    compute_md5,
    fetch_missing_tables,
    find_modified_tables,
    find_untracked_dependencies,
    get_cache_directory,
    get_cached_path,
    run_dvc,
)
from svmflow.project.environment import describe_pin_mismatches
from svmflow.project.git import list_paths, run_git

_LOG = Path(".dvc/tmp/check.log")
_BASE_LOG = _LOG.with_name("check_base.log")
_LOCAL_CONFIG = Path(".dvc/config.local")


def check(base: str) -> None:
    (baseline,) = read_revisions([base])
    _raise_if_dependencies_are_untracked()
    if mismatches := describe_pin_mismatches():  # `versions` would report these only in the log.
        raise InputError(f"{'; '.join(mismatches)}. Run `make`, and use the svmflow in .venv.")
    cache_directory = get_cache_directory()
    modified_tables = find_modified_tables()
    for table in modified_tables:
        if get_cached_path(cache_directory, compute_md5(table)).is_file():
            raise InputError(
                f"{table} is the version of another commit, as after `git switch`. "
                "Run `dvc checkout` to restore this commit's, or `dvc add` to use it."
            )
    was_clean = not modified_tables and not _has_changes(Path())
    fetch_missing_tables()
    print_to_stderr("Reproducing the pipeline.")
    try:
        run_dvc("repro", log_path=_LOG)
    except InputError as error:
        raise InputError(
            f"{error} It is not printed, since it may quote cell values. "
            "Run `dvc repro` on your own machine to see the error."
        ) from None
    if baseline.test_rows is None and baseline.commit:
        print_to_stderr(f"Reproducing {base}, to pair its test rows.")
        _reproduce_commit(baseline.commit, cache_directory)
        baseline = read_revision(base, baseline.commit, cache_directory)
    print(_format_markdown(baseline, read_revision("this change", None, cache_directory)))
    if was_clean and _has_changes(paths.SCORES, paths.CV_METRICS):
        raise InputError(
            "the committed scores are not those that the pipeline gives. "
            "Run `dvc repro`, and commit what it changes."
        )


def _raise_if_dependencies_are_untracked() -> None:
    test_path = load_config().split.test_path
    if untracked := find_untracked_dependencies({Path(test_path): "load"} if test_path else {}):
        raise InputError(
            "these dependencies are in neither Git nor DVC, so a clone cannot run the pipeline:\n"
            + "".join(f"  {path} (stage {stage})\n" for path, stage in sorted(untracked.items()))
            + "For a table, run `dvc add FILE` and `git add FILE.dvc`. For code, run "
            "`git add --force FILE`. A file outside the repository must be moved into it first."
        )


def _has_changes(*files: Path) -> bool:
    return bool(list_paths("diff", "--name-only", "HEAD", "--", *files))


def _reproduce_commit(commit: str, cache_directory: Path) -> None:
    """Add the commit's test predictions to DVC's cache. On failure the verdict is "unpaired"."""
    root, prefix = run_git("rev-parse", "--show-toplevel", "--show-prefix").split("\n")[:2]
    with tempfile.TemporaryDirectory() as clone:
        project = Path(clone, prefix)
        try:
            run_git("clone", "--quiet", "--shared", "--no-checkout", root, clone)
            run_git("checkout", "--quiet", commit, directory=Path(clone))
            with suppress(FileNotFoundError):  # It has the remote's credentials.
                shutil.copy(_LOCAL_CONFIG, project / _LOCAL_CONFIG)
            run_dvc("cache", "dir", "--local", str(cache_directory), directory=project)
            fetch_missing_tables(project)
            python = _prepare_python(project)
            run_dvc("repro", "evaluate", directory=project, log_path=_BASE_LOG, python=python)
        except InputError as error:
            print_to_stderr(f"warning: {error}")


def _prepare_python(project: Path) -> Path:
    """Return a Python with the pinned versions of `project`, creating its .venv if necessary."""
    # Projects of versions 0.1 and 0.2 have no versions.json, and run their own copy of svmflow.
    if not (project / paths.VERSIONS).is_file() or not describe_pin_mismatches(project):
        return Path(sys.executable)
    print_to_stderr("The base pins other versions. Installing them.")
    command = ["make", ".venv/ready", f"PYTHON={shlex.quote(sys.executable)}"]
    if subprocess.run(command, cwd=project, stdout=sys.stderr, check=False).returncode:
        raise InputError("the base's requirements could not be installed, for the reason above.")
    return Path(sysconfig.get_path("scripts", "venv", {"base": str(project / ".venv")}), "python")


def _format_markdown(baseline: Revision, candidate: Revision) -> str:
    comparison = Comparison.from_revisions([baseline, candidate])
    change, metric = comparison.changes[1], comparison.metric
    *_, value, interval, p_value = comparison.format_scores(change)
    if change.difference is None:
        verdict = f"**Unpaired.** {_escape_markdown(change.unpaired_reason)}"
    else:
        label = change.difference.get_verdict(metric).name.replace("_", " ").capitalize()
        verdict = (
            f"**{label}.** Test {metric.label} changes by {value} "
            f"(95% interval {interval}; p {p_value or 'unknown'})."
        )
    values = map(comparison.format_params, (baseline, candidate))
    param_rows = list(zip(comparison.varied_params, *values, strict=True))
    baseline_scores = _collect_scores(baseline)
    score_rows = [
        (name, f"{before:.6g}", f"{after:.6g}", f"{after - before:+.4g}")
        if (before := baseline_scores.get(name)) is not None
        else (name, "", f"{after:.6g}", "")
        for name, after in _collect_scores(candidate).items()
    ]
    param_table = _format_table(("Parameter", "Before", "After"), param_rows)
    return "\n\n".join(
        [
            f"## The model against {_escape_markdown(baseline.name)}",
            verdict,
            param_table if param_rows else "No parameter changed.",
            _format_table(("Metric", "Before", "After", "Change"), score_rows),
        ]
    )


def _collect_scores(revision: Revision) -> dict[str, float]:
    sections = {"cv": revision.cv_scores, "test": revision.test_scores}
    return {f"{key}.{name}": value for key in sections for name, value in sections[key].items()}


def _format_table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(text: str) -> str:
    """An underscore inside a word is not markup, and is left unescaped."""
    return re.sub(r"[\\`*\[\]<>|&~!@#$]|\b_|_\b", r"\\\g<0>", sanitize_text(text))
