"""`svmflow new`: from a table to a tuned, committed project."""

import hashlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from svmflow import workflow
from svmflow.cli.repository import create_repository, prepare_queue
from svmflow.config import DEFAULT_CONFIG, load_config
from svmflow.errors import InputError
from svmflow.evaluation.results import EvaluationResult
from svmflow.io.loading import load_dataset
from svmflow.kernels.definitions import validate_device
from svmflow.metrics.scores import METRICS, get_default_metric
from svmflow.model_selection.results import SearchResult, SelectionResult
from svmflow.preprocessing.encoding import Encoder
from svmflow.project import paths, template
from svmflow.project.dvc import run_dvc
from svmflow.project.git import call_git, resolve_commit, run_git
from svmflow.project.stage import print_status
from svmflow.splitting.holdout import split_dataset
from svmflow.utils.storage import load_record, write_text
from svmflow.workflow.automatic import LEARNED_PARAMS

# Holds the request until the project is complete, so that the same command can resume it.
# Git ignores the file.
_RESUME_FILE = ".unfinished"


# The flag for each key of params.yaml that has one.
_FLAGS = {
    "task": "--task",
    "device": "--device",
    "data.target": "--target",
    "data.encoding": "--encoding",
    "data.positive": "--positive",
    "data.drop": "--drop",
    "data.numeric": "--numeric",
    "data.categorical": "--categorical",
    "data.text": "--text",
    "features": "--feature",
    "data.missing_values": "--missing-value",
    "split.group": "--group",
    "split.time": "--time",
    "tune.metric": "--metric",
}


def new(directory: Path, data: Path | None, **options: Any) -> None:
    """`options` are keyed by flag. Those that were not given are None or empty."""
    params = {
        key: value
        for key, flag in _FLAGS.items()
        if (value := options.get(flag.removeprefix("--").replace("-", "_"))) and value != "auto"
    }
    if not shutil.which("git"):
        raise InputError("Git is not installed, and a project is a Git repository. Install Git.")
    is_occupied = directory.exists() and (not directory.is_dir() or any(directory.iterdir()))
    if is_occupied and not _is_unfinished(directory):
        raise InputError(f"{directory} exists and is not empty. Choose a new directory.")
    if data and "data.target" not in params:
        raise InputError("--data needs --target, the name of the column to predict.")
    source = data or template.TEMPLATE / template.SAMPLE
    table_path = (
        template.SAMPLE.with_name(_sanitize_file_name(data.name)) if data else template.SAMPLE
    )
    try:
        initial_params = _infer_params(source, params)
    except InputError as error:
        if not (flag := _FLAGS.get(error.parameter or "")):
            raise
        raise InputError(f"{error}\n(With `svmflow new`, {error.parameter} is {flag}.)") from None
    initial_params["data.path"] = table_path.as_posix()

    with source.open("rb") as table:
        request = json.dumps([initial_params, hashlib.file_digest(table, "sha256").hexdigest()])
    if is_occupied and (directory / _RESUME_FILE).read_text() != request:
        raise InputError(
            f"{directory} holds an unfinished project, started with another table or "
            "other options. "
            "Remove it, or choose a new directory."
        )
    resume_hint = f"The project is kept in {directory}. To resume:\n  {_format_current_command()}"
    try:
        write_text(directory / _RESUME_FILE, request)
        template.write_project(directory, initial_params)
        if not (directory / table_path).exists():
            template.copy_file(source, directory / table_path)
        _train_and_commit(directory, table_path)
    except InputError as error:
        raise InputError(f"{error}\n{resume_hint}") from None
    except KeyboardInterrupt:
        raise KeyboardInterrupt(resume_hint) from None
    (directory / _RESUME_FILE).unlink()
    metric = METRICS[initial_params["tune.metric"]]
    result = load_record(directory / paths.EVALUATION, EvaluationResult)
    print()
    print_status(
        *result.describe_warnings(),
        f"Test {metric.label} {metric.format_value(metric.compute(result.predictions))}.",
        *map(result.describe_scenario, result.scenarios),
        f"Open {directory / paths.REPORT}",
    )


def _is_unfinished(directory: Path) -> bool:
    """A project with a commit belongs to its user, and is never resumed."""
    has_commit = (directory / ".git").exists() and resolve_commit("HEAD", directory)
    return (directory / _RESUME_FILE).is_file() and not has_commit


def _format_current_command() -> str:
    is_module = Path(sys.argv[0]).name == "__main__.py"
    program = [sys.executable, "-m", "svmflow"] if is_module else sys.argv[:1]
    return shlex.join([*program, *sys.argv[1:]])


def _train_and_commit(directory: Path, table: Path) -> None:
    """Each step is idempotent, since an interrupted run may have completed it."""
    create_repository(directory)
    if table != template.SAMPLE:
        run_dvc("add", table.as_posix(), directory=directory)

    def select() -> SelectionResult:
        run_dvc("repro", "choose", directory=directory)
        return load_record(directory / paths.SELECTION, SelectionResult)

    def search(selected_params: dict[str, Any]) -> SearchResult:
        template.set_params(directory, selected_params)
        run_dvc("repro", "tune", directory=directory)
        return load_record(directory / paths.SEARCH, SearchResult)

    # The user may edit the grid before resuming, and then it is searched with any kernel.
    automatic_grids = DEFAULT_CONFIG.tune.C, LEARNED_PARAMS["tune.C"]
    has_edited_grid = load_config(directory / paths.PARAMS).tune.C not in automatic_grids
    fixed_keys = ["tune.C"] if has_edited_grid else []
    template.set_params(directory, workflow.tune_params(select, search, print_status, fixed_keys))
    run_dvc("repro", directory=directory)
    prepare_queue(directory)
    _commit_project(directory)


def _infer_params(source: Path, params: dict[str, Any]) -> dict[str, Any]:
    """Read and split the table, so that any error comes before a file is created."""
    if "task" not in params and (metric := params.get("tune.metric")):
        params = params | {"task": METRICS[metric].task.value}
    config = DEFAULT_CONFIG.with_params(
        {"data.path": str(source), "tune.metric": get_default_metric(params.get("task")).name}
        | params
    )
    validate_device(config.device)
    dataset = load_dataset(config, infer_task="task" not in params)
    train = split_dataset(dataset, config.split, config.test_size, config.seed).train
    Encoder.fit(train.features)
    return workflow.infer_params(train, params | {"data.target": dataset.target}, print_status)


def _sanitize_file_name(name: str) -> str:
    """Return a name that DVC reads literally, and that .gitignore excludes."""
    sanitized = re.sub(r"[^\w.-]+", "_", name).strip("._-") or "table"
    is_reserved = sanitized.casefold() == template.SAMPLE.name or sanitized.casefold().endswith(
        (".dvc", ".partial")
    )
    return f"my_{sanitized}.data" if is_reserved else sanitized


def _commit_project(directory: Path) -> None:
    run_git("add", "--all", directory=directory)
    identity = call_git(
        "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", directory=directory
    )
    if identity.returncode == 0:
        run_git("commit", "--quiet", "--message", "Train a tuned SVM", directory=directory)
    else:
        print_status(
            "Git has no identity, so nothing is committed. Set user.name and user.email with "
            "`git config --global`, then run `git commit`."
        )
