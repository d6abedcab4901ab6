"""Check the automatic split: its decisions on the public tables, and its scores on new rows."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.split_cases import CASES
from benchmarks.table_loading import build_table_config, load_table
from svmflow.config import DEFAULT_CONFIG, SplitConfig
from svmflow.data.dataset import Dataset, SplitStrategy
from svmflow.io.cells import Cells
from svmflow.io.files import read_table
from svmflow.io.loading import build_dataset
from svmflow.metrics.scores import METRICS, Metric
from svmflow.metrics.significance import compute_confidence_interval, detect_degradation
from svmflow.splitting.folds import AlternativeSplit, Scenario
from svmflow.splitting.holdout import Split, split_dataset, stack_columns
from svmflow.splitting.similarity import get_candidates
from svmflow.utils.types import IndexArray
from svmflow.workflow.automatic import infer_params
from svmflow.workflow.cross_validation import predict_scenarios
from svmflow.workflow.preprocessing import fit_scenario_preprocessors

_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# The target and the right split of each table: model-labelled, from the tables' descriptions.
_TABLES = {
    "adult.csv": ("salary", "random"),
    "adult_spaces.csv": ("income", "random"),
    "airfoil_self_noise.csv.gz": ("sound_pressure", "random"),
    "amazon_employee_access.csv.gz": ("ACTION", "random"),
    "bike.csv": ("cnt", "time"),
    "blood_transfusion.csv.gz": ("Class", "random"),
    "california_houses.csv.gz": ("medianHouseValue", "random"),
    "concrete.csv": ("strength", "duplicates"),
    "credit_default.csv": ("default.payment.next.month", "random"),
    "credit_g.csv.gz": ("class", "random"),
    "diamonds.csv.gz": ("price", "random"),
    "dry_bean_leaky.csv": ("Class", "random"),
    "electrical_grid.csv": ("stabf", "random"),
    "employee.csv": ("left", "duplicates"),
    "employee_salaries.csv.gz": ("current_annual_salary", "random"),
    "fitness_dataset.csv": ("is_fit", "random"),
    "fitness_with_id.csv": ("is_fit", "random"),
    "house.csv": ("SalePrice", "random"),
    "htru2_cr_endings.csv": ("class", "random"),
    "in_vehicle_coupon.csv.gz": ("Y", "groups"),
    "insurance.csv": ("charges", "random"),
    "king_county_houses.csv.gz": ("price", "random"),
    "letter-recognition.csv": ("class", "random"),
    "magic04.csv": ("class", "random"),
    "netflix_titles.csv.gz": ("type", "random"),
    "parkinsons.csv": ("total_UPDRS", "groups"),
    "penguins_raw.csv": ("Species", "random"),
    "polish_bankruptcy.csv.gz": ("class", "duplicates"),
    "qsar_biodeg.csv.gz": ("experimental class", "random"),
    "satellite.csv": ("Class", "random"),
    "skin.csv": ("skin", "random"),
    "sms_spam.tsv": ("label", "duplicates"),
    "spambase.csv": ("target", "duplicates"),
    "students_dropout.csv.gz": ("Target", "random"),
    "winequality-red.csv": ("quality", "duplicates"),
}
_UNREADABLE_COLUMNS = {"netflix_titles.csv.gz": ["duration"]}  # It mixes minutes and seasons.
_SEED_COUNT = 10


def report_decisions() -> None:
    """Split each public table as it is, shuffled, and sorted by its target."""
    print("| Table | Expected | As it is | Shuffled | Sorted by target |\n|---|---|---|---|---|")
    correct_count = 0
    for file, (target, expected) in _TABLES.items():
        cells = read_table(_DATA / file, [target], "auto", None)
        config = build_table_config(_DATA / file, target, drop=_UNREADABLE_COLUMNS.get(file, []))
        dataset = build_dataset(cells, config, infer_task=True)
        orders = (
            np.random.default_rng(1).permutation(dataset.row_indices),
            dataset.row_indices[np.argsort(dataset.targets, kind="stable")],
        )
        variants = [
            dataset,
            *(build_dataset(_reorder(cells, rows), config, infer_task=True) for rows in orders),
        ]
        splits = [split_dataset(variant, SplitConfig(), 0.3, 42) for variant in variants]
        correct_count += sum(
            split.train.split_strategy.name.lower() == expected for split in splits
        )
        print(f"| {file} | {expected} | {' | '.join(map(_describe_decision, splits))} |")
    print(f"\n{correct_count} of {3 * len(_TABLES)} decisions are as expected.\n")


def report_scores() -> None:
    """Set each synthetic case's test score beside the same model's score on new rows."""
    print("| Case | Metric | Random split: test, new | Automatic: test, new | Within | Warned |")
    print("|---|---|---|---|---|---|")
    for name, make_tables in CASES.items():
        random, automatic = [], []
        for seed in range(_SEED_COUNT):
            dataset = _load_case(*make_tables(np.random.default_rng(seed)))
            random.append(_score_split(dataset, "none"))
            automatic.append(_score_split(dataset, "auto"))
        means = [
            "{:.2f}, {:.2f}".format(*np.mean(scores, axis=0)) for scores in (random, automatic)
        ]
        *_, within_count, warned_count = np.sum(automatic, axis=0)
        label = _get_metric(dataset).label
        print(f"| {name} | {label} | {' | '.join(means)} | {within_count:g} | {warned_count:g} |")


def _reorder(cells: Cells, rows: IndexArray) -> Cells:
    # `Cells.take` only selects rows, and ignores a permutation.
    columns = [column.take(rows) for column in cells.columns]
    return replace(cells, columns=columns, lines=cells.lines[rows])


def _describe_decision(split: Split) -> str:
    details = [other.scenario.replace("_", " ") for other in split.alternatives]
    details += [f"leak: {name}" for name in split.train.suspected_leaks]
    return split.train.split_strategy.name.lower() + (
        f" (+ {', '.join(details)})" if details else ""
    )


def _load_case(table: pd.DataFrame, new_rows: pd.DataFrame) -> Dataset:
    with TemporaryDirectory() as directory:
        path, new_path = Path(directory, "table.csv"), Path(directory, "new.csv")
        table.to_csv(path, index=False)
        new_rows.to_csv(new_path, index=False)
        return load_table(path, "y", task="auto", test_path=new_path)


def _get_metric(dataset: Dataset) -> Metric:
    return METRICS["roc_auc" if dataset.classes else "rmse"]


def _score_split(dataset: Dataset, choice: str) -> tuple[float, float, bool, bool]:
    """Return the scores on test and new rows, and whether the latter is within or warned of."""
    assert dataset.test_file
    settings = SplitConfig(group=choice, time=choice)
    split = split_dataset(replace(dataset, test_file=None), settings, 0.3, 42)
    candidates = get_candidates(dataset.test_file)
    columns = [candidates[column.name] for column in split.train.features.columns]
    features = stack_columns(columns)
    splits = [
        AlternativeSplit(Scenario.FUTURE, "", split.train, rows)
        for rows in (split.test, replace(dataset.test_file, features=features))
    ]
    params = {"C": 10, "sigma": len(columns) ** 0.5}
    config = DEFAULT_CONFIG.with_params(infer_params(split.train, params, lambda _: None))
    test, new = predict_scenarios(
        splits, fit_scenario_preprocessors(splits, config), config
    ).results
    metric = _get_metric(dataset)
    low, high = compute_confidence_interval(metric, test.predictions, test.group_indices)
    is_within = low <= metric.compute(new.predictions) <= high
    is_series = split.test.split_strategy is SplitStrategy.TIME
    is_warned = is_series and bool(detect_degradation(metric, test.predictions, test.group_indices))
    return (
        metric.compute(test.predictions),
        metric.compute(new.predictions),
        is_within,
        is_warned and not is_within,
    )


def main() -> None:
    reports = {"decisions": report_decisions, "scores": report_scores}
    parser = ArgumentParser("python -m benchmarks.splits", description=__doc__)
    parser.add_argument("report", nargs="?", choices=reports, help="both by default")
    selected = parser.parse_args().report
    for name, report in reports.items():
        if selected in (None, name):
            report()


if __name__ == "__main__":
    main()
