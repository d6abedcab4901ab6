"""`svmflow compare`: read revisions' results, and test whether their scores differ significantly.

After a run of only some stages, dvc.lock holds stages of several runs, each with its own parameter
values. So the parameters of a result are traced through the stages that it depends on.
"""

import json
import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from svmflow.cli.output import validate_figure_suffix
from svmflow.config import flatten_params
from svmflow.errors import InputError, format_close_matches, quote_text, sanitize_text
from svmflow.metrics.scores import METRICS, Metric
from svmflow.metrics.significance import Difference
from svmflow.project import paths
from svmflow.project.dvc import (
    LockedStage,
    get_cache_directory,
    get_cached_path,
    get_md5s,
    read_locked_stages,
    read_versioned_text,
)
from svmflow.project.git import find_repository_root, resolve_commit, run_git
from svmflow.project.pairing import ScoredRows, pair_rows
from svmflow.utils.types import Task
from svmflow.utils.yaml_text import normalize_value, parse_yaml
lazy from svmflow.report.figures import Sweep, plot_score_vs_parameter
lazy from svmflow.report.style import save_figure  # matplotlib is slow to import.

# In order of preference. Versions 0.1 and 0.2 wrote only the second. These are stored names.
_TEST_ROW_FILES = "data/interim/test_rows.npz", "data/interim/test.npz"


@dataclass(frozen=True)
class Revision:
    name: str
    commit: str | None  # None for the workspace.
    params: dict[str, str] | None  # None if no commit records what produced the scores.
    metric: str
    cv_scores: dict[str, float]
    test_scores: dict[str, float]
    test_rows: ScoredRows | None  # None if DVC's cache lacks them.

    def get_param(self, name: str) -> str | None:
        return (self.params or {}).get(name)


def read_revisions(names: list[str]) -> list[Revision]:
    """Read the named revisions, or by default HEAD and its experiments."""
    if find_repository_root() is None or not paths.PIPELINE.is_file():
        raise InputError("this is no svmflow project with a Git repository. Run this in its root.")
    if (head := resolve_commit("HEAD")) is None:
        raise InputError(
            "this repository has no commit yet. Commit the results of `dvc repro` first."
        )
    head_experiments = _list_experiments(f"refs/exps/{head[:2]}/{head[2:]}")
    experiments = _list_experiments("refs/exps") | head_experiments
    cache_directory = get_cache_directory()
    return [
        read_revision(name, _resolve_name(name, experiments), cache_directory)
        for name in names or ["HEAD", *head_experiments]
    ]


def read_revision(name: str, commit: str | None, cache_directory: Path) -> Revision:
    """Read the results in `commit`, or in the workspace if it is None."""

    def read_required(path: Path) -> str:
        if (text := read_versioned_text(commit, path)) is None:
            raise InputError(
                f"{quote_text(name)} has no results: {path} is not in it. Run `dvc "
                "repro`, and commit."
            )
        return text

    try:
        test_scores = _parse_scores(read_required(paths.SCORES), "test")
        stages = read_locked_stages(commit)
        params = _find_params(paths.SCORES, commit, stages)
        cv_params = _find_params(paths.CV_METRICS, commit, stages)
        is_single_run = params and cv_params and _merge_params(params, cv_params)
        cv_scores = _parse_scores(read_required(paths.CV_METRICS), "cv") if is_single_run else {}
        # In older versions only later stages depend on tune.metric, so params.yaml supplies it.
        declared = flatten_params(parse_yaml(read_required(paths.PARAMS), f"params.yaml in {name}"))
        metric = METRICS[(declared | (params or {})).get("tune.metric", "accuracy").strip().lower()]
        test_rows = _read_test_rows(_find_producer(paths.SCORES, stages) or {}, cache_directory)
        return Revision(name, commit, params, metric.name, cv_scores, test_scores, test_rows)
    except InputError:
        raise
    except ValueError, KeyError, TypeError, AttributeError, BadZipFile:
        raise InputError(
            f"the results in {quote_text(name)} are damaged. Run `dvc repro` there, and commit."
        ) from None


def _list_experiments(prefix: str) -> dict[str, str]:
    """DVC stores each as refs/exps/<base commit, split after two digits>/<name>."""
    listing = run_git(
        "for-each-ref", "--sort=committerdate", "--format=%(objectname) %(refname)", prefix
    )
    refs = [(commit, ref.split("/", 4)) for commit, ref in map(str.split, listing.splitlines())]
    return {parts[4]: commit for commit, parts in refs if len(parts) == 5 and len(parts[2]) == 2}


def _resolve_name(name: str, experiments: dict[str, str]) -> str:
    # An experiment takes precedence: a branch has a second name, heads/NAME, and it has none.
    if commit := experiments.get(name) or resolve_commit(name):
        return commit
    refs = run_git("for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/tags")
    matches = format_close_matches(name, ["HEAD", *experiments, *refs.split()])
    raise InputError(f"{quote_text(name)} is no commit, tag or experiment. The nearest: {matches}.")


def _parse_scores(text: str, section: str) -> dict[str, float]:
    scores = json.loads(text)[section]
    return {name: float(value) for name, value in scores.items() if value is not None}


def _read_test_rows(evaluation: LockedStage, cache_directory: Path) -> ScoredRows | None:
    md5s = get_md5s(evaluation, "deps") | get_md5s(evaluation, "outs")
    rows_name = next(filter(md5s.get, _TEST_ROW_FILES), "")
    names = rows_name, paths.PREDICTIONS.as_posix()
    files = [get_cached_path(cache_directory, md5s[name]) for name in names if name in md5s]
    is_cached = len(files) == len(names) and all(map(Path.is_file, files))
    return ScoredRows.from_files(*files) if is_cached else None


def _find_params(
    output: Path, commit: str | None, stages: list[LockedStage]
) -> dict[str, str] | None:
    """Return the parameters that produced `output`, searching earlier commits if necessary."""
    if params := _trace_params(output, stages):
        return params
    for ancestor in run_git("rev-list", commit or "HEAD", "--", paths.LOCK).split():
        ancestor_stages = read_locked_stages(ancestor)
        if _find_producer(output, ancestor_stages) != _find_producer(output, stages):
            break
        if params := _trace_params(output, ancestor_stages):
            return params
    return None


def _trace_params(output: Path, stages: list[LockedStage]) -> dict[str, str] | None:
    """Return None unless a single run produced `output` and everything upstream of it."""
    if (last := _find_producer(output, stages)) is None:
        return None
    upstream = [last]
    for stage in upstream:
        for name, md5 in get_md5s(stage, "deps").items():
            producer = _find_producer(Path(name), stages)
            if producer and get_md5s(producer, "outs")[name] != md5:
                return None
            if producer and producer not in upstream:
                upstream.append(producer)
    ordered = [stage for stage in stages if stage in upstream]
    return _merge_params(*(stage.get("params", {}).get(paths.PARAMS.name, {}) for stage in ordered))


def _merge_params(*mappings: dict[str, Any]) -> dict[str, str] | None:
    """Return the union of `mappings`, or None if a parameter has two values."""
    items = [
        (name, normalize_value(value)) for mapping in mappings for name, value in mapping.items()
    ]
    merged = dict(items)
    return merged if len(merged) == len(set(items)) else None


def _find_producer(output: Path, stages: list[LockedStage]) -> LockedStage | None:
    return next((stage for stage in stages if output.as_posix() in get_md5s(stage, "outs")), None)


_WIDTH = 80
_MAX_PARAMETER_WIDTH = 18  # Characters. Wider parameter columns become lines under the table.


@dataclass(frozen=True)
class Change:
    """A revision's difference from the baseline, or the reason why their rows are unpaired."""

    revision: Revision
    difference: Difference | None
    unpaired_reason: str = ""


@dataclass(frozen=True)
class Comparison:
    """Revisions compared with the first, the baseline, by its metric."""

    metric: Metric
    varied_params: list[str]
    changes: list[Change]

    @classmethod
    def from_revisions(cls, revisions: list[Revision]) -> Comparison:
        baseline, *candidates = revisions
        metric = METRICS[baseline.metric]
        names = dict.fromkeys(name for revision in revisions for name in revision.params or ())
        # A parameter that an older version lacks does not count as varied.
        varied_params = [
            name
            for name in names
            if len({revision.get_param(name) for revision in revisions} - {None}) > 1
        ]
        changes = [_compute_change(baseline, candidate, metric) for candidate in candidates]
        return cls(metric, varied_params, [Change(baseline, Difference(0, 0, 0, 1)), *changes])

    def format_params(self, revision: Revision) -> list[str]:
        return [revision.get_param(name) or "" for name in self.varied_params]

    def format_scores(self, change: Change) -> list[str]:
        """Return the CV score, the test score, the difference, its interval and its p-value."""
        metric, revision, difference = self.metric, change.revision, change.difference
        scores = [revision.cv_scores.get(metric.name), revision.test_scores.get(metric.name)]
        cells = ["" if score is None else metric.format_value(score) for score in scores]
        if change is self.changes[0]:
            return [*cells, "", "", ""]
        if difference is None:
            return [*cells, "", "unpaired", ""]
        value, low, high = (
            metric.format_value(number, 3, "+")
            for number in (difference.value, difference.low, difference.high)
        )
        if math.isnan(difference.p_value):
            return [*cells, value, "too few groups", ""]
        p_value = "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"
        return [*cells, value, f"{low} to {high}", p_value]

    def format_notes(self) -> list[str]:
        changes = self.changes
        reasons = (change.unpaired_reason for change in changes if change.difference is None)
        notes = [f"unpaired: {reason}" for reason in dict.fromkeys(reasons)]
        notes += [
            f"{change.revision.name}: its stages are of different runs, "
            "so its parameters are unknown."
            for change in changes
            if change.revision.params is None
        ]
        direction = "higher" if self.metric.greater_is_better else "lower"
        notes.append(f"Scores are {self.metric.label}: {direction} is better.")
        if any(change.difference for change in changes[1:]):
            notes.append("A change with p of 0.05 or more is not significant. Select by CV score.")
        if len(changes) == 1:
            notes.append(
                "Nothing to compare it with. Name two revisions, or try `dvc exp run -S sigma=2`."
            )
        return notes


def compare(revisions: list[str], as_json: bool, plot: Path | None) -> None:
    comparison = Comparison.from_revisions(read_revisions(revisions))
    if plot:
        _plot_sweep(plot, comparison)
    if as_json:
        print(json.dumps([_to_json(change, comparison) for change in comparison.changes], indent=2))
    else:
        _print_table(comparison)


def _compute_change(baseline: Revision, candidate: Revision, metric: Metric) -> Change:
    if baseline.test_rows is None or candidate.test_rows is None:
        # A plain `dvc pull` fetches only the results of the commit that is checked out.
        uncached = candidate if baseline.test_rows else baseline
        reason = (
            f"DVC's cache lacks the test rows of {uncached.name}. "
            "If they were pushed, run `dvc fetch --all-commits`; if not, `dvc repro` there."
        )
        return Change(candidate, None, reason)
    reference, groups = baseline.test_rows.predictions, baseline.test_rows.groups
    pairing = pair_rows(baseline.test_rows, candidate.test_rows)
    if (predictions := pairing.predictions) is None:
        reason = (
            f"{candidate.name} was tested on different rows (another seed, split or file), so no "
            f"test applies. It shares {pairing.shared_count:,} of {baseline.name}'s "
            f"{len(reference):,}."
        )
        return Change(candidate, None, reason)
    outputs = predictions.probabilities if metric.needs_probabilities else predictions.scores
    if metric.needs_scores and outputs is None:
        reason = (
            f"{candidate.name} stored no scores for {metric.label}. "
            f"Run it with tune.metric {metric.name}."
        )
        return Change(candidate, None, reason)
    return Change(candidate, Difference.from_predictions(metric, predictions, reference, groups))


def _to_json(change: Change, comparison: Comparison) -> dict[str, Any]:
    revision, difference, metric = change.revision, change.difference, comparison.metric.name
    has_value = difference is not None and not math.isnan(difference.value)
    has_test = difference is not None and not math.isnan(difference.p_value)
    return {
        "rev": revision.name,
        "params": {name: revision.get_param(name) for name in comparison.varied_params},
        "metric": metric,
        **{
            f"{prefix}_{name}": scores.get(name)
            for name in (
                [metric] if comparison.metric.task is Task.REGRESSION else ["accuracy", metric]
            )
            for prefix, scores in (("cv", revision.cv_scores), ("test", revision.test_scores))
        },
        "difference": difference.value if difference and has_value else None,
        "interval": [difference.low, difference.high] if difference and has_test else None,
        "p_value": difference.p_value if difference and has_test else None,
    }


def _print_table(comparison: Comparison) -> None:
    changes, names = comparison.changes, comparison.varied_params
    param_rows = [comparison.format_params(change.revision) for change in changes]
    width = sum(max(map(len, column)) + 1 for column in zip(names, *param_rows, strict=True))
    has_columns = width <= _MAX_PARAMETER_WIDTH
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("rev", overflow="fold")
    for name in (*(names if has_columns else ()), "CV", "test", "change", "95% interval", "p"):
        table.add_column(Text(sanitize_text(name)), justify="right", no_wrap=True)
    lines = []
    for change, values in zip(changes, param_rows, strict=True):
        label = change.revision.name
        cells = [label, *(values if has_columns else ()), *comparison.format_scores(change)]
        table.add_row(*(Text(sanitize_text(cell)) for cell in cells))
        settings = [f"{name}={value}" for name, value in zip(names, values, strict=True) if value]
        if settings and not has_columns:
            lines.append(f"{label}: {' '.join(settings)}")
    Console(width=_WIDTH).print(table)
    for line in lines + comparison.format_notes():
        print(
            textwrap.fill(
                sanitize_text(line), _WIDTH, subsequent_indent="  ", break_on_hyphens=False
            )
        )


def _plot_sweep(path: Path, comparison: Comparison) -> None:
    validate_figure_suffix(path)
    if not comparison.varied_params:
        raise InputError("--plot needs revisions whose parameters differ. Run a sweep first.")
    metric = comparison.metric
    revisions = [change.revision for change in comparison.changes if change.revision.params]
    sweep = Sweep(
        ", ".join(comparison.varied_params),
        [", ".join(comparison.format_params(revision)) for revision in revisions],
        metric.label,
        [revision.cv_scores.get(metric.name, math.nan) for revision in revisions],
        [revision.test_scores.get(metric.name, math.nan) for revision in revisions],
    )
    save_figure(path, plot_score_vs_parameter, sweep)
