"""Read and write the files of the stages. Lazy imports load only what each file needs."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from svmflow.config import Config
from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.project.stage import print_status, write_metrics
from svmflow.utils.storage import load_record, save_record, write_json, write_text
lazy from svmflow.data.dataset import Dataset, TransformedData
lazy from svmflow.data.profile import Profile, describe_outliers
lazy from svmflow.evaluation import results
lazy from svmflow.evaluation.results import Baselines, EvaluationResult, ScenarioResults
lazy from svmflow.io.loading import load_dataset
lazy from svmflow.kernels.factory import TrainingKernel
lazy from svmflow.metrics.scores import METRICS, compute_all_scores
lazy from svmflow.model.files import read_model, write_model
lazy from svmflow.model.table_model import TableModel
lazy from svmflow.model_selection.out_of_fold import OutOfFoldResults
lazy from svmflow.model_selection.results import ModelConfig, SearchResult, SelectionResult
lazy from svmflow.preprocessing.encoding import Encoder
lazy from svmflow.preprocessing.fitting import FoldPreprocessors
lazy from svmflow.preprocessing.preprocessor import ColumnWeights, Preprocessor
lazy from svmflow.project.dvc import back_up_table, is_pointer_outdated
lazy from svmflow.project.environment import collect_versions
lazy from svmflow.project.git import raise_if_table_is_committable
lazy from svmflow.project.pairing import save_test_rows
lazy from svmflow.report import figures, page
lazy from svmflow.report.results import RunResults
lazy from svmflow.report.style import save_figure
lazy from svmflow.splitting.folds import AlternativeSplits, SearchSample
lazy from svmflow.svm.folds import Folds
lazy from svmflow.svm.model import SupportVectorModel
lazy from svmflow.utils.spreadsheet import format_csv

# Each class is behind a function, so that its module is imported only when the file is used.
_RECORD_TYPES: dict[Path, Callable[[], Any]] = {
    paths.TABLE: lambda: Dataset,
    paths.PROFILE: lambda: Profile,
    paths.TRAIN: lambda: Dataset,
    paths.TEST: lambda: Dataset,
    paths.ALTERNATIVE_SPLITS: lambda: AlternativeSplits,
    paths.FOLDS: lambda: Folds,
    paths.SEARCH_SAMPLE: lambda: SearchSample,
    paths.ENCODER: lambda: Encoder,
    paths.ENCODED_TRAIN: lambda: TransformedData,
    paths.COLUMN_WEIGHTS: lambda: ColumnWeights,
    paths.FOLD_PREPROCESSORS: lambda: FoldPreprocessors,
    paths.SCENARIO_PREPROCESSORS: lambda: FoldPreprocessors,
    paths.PREPROCESSOR: lambda: Preprocessor,
    paths.SCALED_TRAIN: lambda: TransformedData,
    paths.KERNEL: lambda: TrainingKernel,
    paths.SOLUTION: lambda: SupportVectorModel,
    paths.OUT_OF_FOLD: lambda: OutOfFoldResults,
    paths.SCENARIOS: lambda: ScenarioResults,
    paths.SELECTION: lambda: SelectionResult,
    paths.SEARCH: lambda: SearchResult,
    paths.BASELINES: lambda: Baselines,
    paths.EVALUATION: lambda: EvaluationResult,
}
# These artifacts are lists, stored as this field of their record.
_LIST_FIELDS = {
    paths.ALTERNATIVE_SPLITS: "splits",
    paths.FOLDS: "folds",
    paths.SCENARIOS: "results",
}


def load_artifact(path: Path | str) -> Any:
    """Return the value that a stage saved at `path`, one of the .npz files in `paths`."""
    if (path := Path(path)) == paths.MODEL:
        return read_model(path)
    record = load_record(path, _get_record_type(path))
    return getattr(record, _LIST_FIELDS[path]) if path in _LIST_FIELDS else record


def save_artifact(path: Path | str, value: Any) -> None:
    """Atomically save `value` at `path`, one of the .npz files in `paths`."""
    if (path := Path(path)) == paths.MODEL:
        write_model(path, value)
    else:
        record_type = _get_record_type(path)
        save_record(path, record_type(value) if path in _LIST_FIELDS else value)


def _get_record_type(path: Path) -> Any:
    if path not in _RECORD_TYPES:
        raise InputError(
            f"{path} is not an artifact of svmflow. Use one of `paths`, as paths.TRAIN."
        )
    return _RECORD_TYPES[path]()


def write_versions(config: Config) -> None:
    """Check the environment against requirements.txt, and write versions.json."""
    write_json(paths.VERSIONS, collect_versions(config))


def load_table(config: Config) -> Dataset:
    """Call `workflow.load_dataset`, after checking that Git would commit none of the rows."""
    tables = {"data.path": config.data.path, "split.test_path": config.split.test_path}
    for parameter, name in tables.items():
        if name is not None:
            raise_if_table_is_committable(Path(name), parameter)
            back_up_table(Path(name))
    # DVC stores an edit of data.path by itself, since that file is among the stage's `deps`.
    if (name := config.split.test_path) and is_pointer_outdated(Path(name)):
        print_status(f"Warning: DVC has not stored this version of {name}. Run `dvc add` on it.")
    dataset = load_dataset(config)
    dataset.notes.extend(describe_outliers(dataset))
    return dataset


def write_baselines(baselines: Baselines) -> None:
    """Save the baselines, and write their test scores."""
    save_artifact(paths.BASELINES, baselines)
    scores = {model.name: compute_all_scores(model.predictions) for model in baselines.models}
    write_metrics(paths.BASELINE_METRICS, scores)


def write_search(
    search: SearchResult, selection: SelectionResult, sample: SearchSample, config: Config
) -> None:
    """Save the grid search with the result of `choose`, and print how to apply the best of both."""
    current = ModelConfig.from_config(config, len(sample.dataset.classes))
    search = search.with_selection(selection, current)
    save_artifact(paths.SEARCH, search)
    write_text(paths.GRID, format_csv(search.to_table()))
    write_metrics(paths.TUNING_METRICS, {"best": search.summarize_best()})
    if search.has_run:
        command = f"  {search.format_command()}"
        print_status(search.format_summary(), command, *search.get_warnings())


def write_search_figures(search: SearchResult) -> None:
    """Plot the grid search."""
    save_figure(paths.HEAT_MAP_FIGURE, figures.plot_search_heatmap, search)
    save_figure(paths.SIGMA_FIGURE, figures.plot_score_vs_sigma, search)


def write_cv_scores(cv_scores: dict[str, float], config: Config) -> None:
    """Write the cross-validation scores, and print that of `tune.metric`."""
    write_metrics(paths.CV_METRICS, {"cv": cv_scores})
    if cv_scores:
        metric = METRICS[config.tune.metric]
        mean, deviation = cv_scores[metric.name], cv_scores[f"{metric.name}_std"]
        print_status(
            f"CV {metric.label} {metric.format_value(mean)} ± {metric.format_value(deviation)}."
        )


def write_evaluation(result: EvaluationResult, test: Dataset, config: Config) -> None:
    """Write the test scores, predictions and curves, and print a summary."""
    save_artifact(paths.EVALUATION, result)
    save_test_rows(paths.TEST_ROWS, test)
    write_metrics(paths.SCORES, result.summarize())
    write_text(paths.CLASSIFICATION_REPORT, results.format_classification_report(result))
    write_text(paths.PREDICTIONS, results.format_predictions(result, test.row_indices))
    write_text(paths.CONFUSION, results.format_confusion_matrix(result))
    write_text(paths.ROC, results.format_roc_curve(result))
    write_text(paths.PRECISION_RECALL, results.format_precision_recall_curve(result))

    metric = METRICS[config.tune.metric]
    scores = {
        name: f"{METRICS[name].label} {METRICS[name].format_value(score)}"
        for name, score in result.compute_test_scores().items()
        if name in METRICS
    }
    train_score = metric.format_value(result.train_scores[metric.name])
    print_status(
        *result.describe_warnings(),
        f"Test {scores.pop(metric.name)} (training {train_score}).",
        f"Also {', '.join(scores.values())}.",
        *map(result.describe_scenario, result.scenarios),
    )


def write_summary(model: TableModel, result: EvaluationResult) -> None:
    """Write the CV and test scores of `tune.metric`, which are the columns of `dvc exp show`."""
    name = result.metric_name
    cv_score = model.training.cv_scores.get(name) if model.training else None
    test_score = METRICS[name].compute(result.predictions)
    write_metrics(paths.SUMMARY, {"cv": {name: cv_score}, "test": {name: test_score}})


def write_report(config: Config) -> None:
    """Read the results of the other stages, and write the figures and plots/report.html."""
    run = RunResults(
        config,
        load_artifact(paths.PROFILE),
        load_artifact(paths.MODEL),
        load_artifact(paths.EVALUATION),
        load_artifact(paths.OUT_OF_FOLD),
        json.loads(paths.CV_METRICS.read_text(encoding="utf-8"))["cv"],
        load_artifact(paths.SEARCH),
        load_artifact(paths.COLUMN_WEIGHTS).distance_fractions,
        load_artifact(paths.BASELINES),
    )
    report_paths = page.ReportPaths(
        paths.REPORT,
        paths.CONFUSION_FIGURE,
        paths.DISTRIBUTION_FIGURE,
        paths.COMPARISON_FIGURE,
        paths.DECISION_FIGURE,
        paths.HEAT_MAP_FIGURE,
        paths.SIGMA_FIGURE,
    )
    page.write_report(run, report_paths)
    print_status(*run.diagnostics, run.headline, f"Report: {paths.REPORT}")
