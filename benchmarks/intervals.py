"""Coverage and width of the 90% prediction intervals on new rows, beside a constant width."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.stats import binom

from benchmarks.cases import PUBLIC_DATA
from benchmarks.measure import print_heading, print_row
from benchmarks.table_loading import load_table
from svmflow.config import DEFAULT_CONFIG
from svmflow.data.dataset import Dataset, Features
from svmflow.model.table_model import TableModel
from svmflow.utils.types import BoolArray
from svmflow.workflow.automatic import fit_model, infer_params

# File, target and dropped columns. The constants were chosen on the first set alone.
DEVELOPMENT_TABLES = {
    "noisy_subgroup": ("../cases/noisy_subgroup.csv", "y", []),
    "insurance": ("insurance.csv", "charges", []),
    "concrete": ("concrete.csv", "strength", []),
    "bike": ("bike.csv", "cnt", ["instant", "dteday"]),
    "diamonds": ("diamonds.csv.gz", "price", []),
    "employee_salaries": ("employee_salaries.csv.gz", "current_annual_salary", ["is_eval"]),
}
CONFIRMATION_TABLES = {
    "house": ("house.csv", "SalePrice", []),
    "airfoil": ("airfoil_self_noise.csv.gz", "sound_pressure", []),
    "parkinsons": ("parkinsons.csv", "total_UPDRS", ["motor_UPDRS"]),
    "california": ("california_houses.csv.gz", "medianHouseValue", []),
    "king_county": ("king_county_houses.csv.gz", "price", ["id"]),
}
_SEEDS = range(4)
_MAX_TRAIN_ROWS, _MAX_TEST_ROWS = 2000, 10_000
_MIN_SUBGROUP_ROWS, _MIN_SUBGROUP_COVERAGE = 100, 0.85


def fit_run(file: str, target: str, dropped: list[str], seed: int) -> tuple[TableModel, Dataset]:
    """Return a model with the learned kernel, and its test rows."""
    dataset = load_table(
        PUBLIC_DATA / file, target, drop=dropped, task="regression", group="none", time="none"
    )
    order = np.random.default_rng(seed).permutation(len(dataset.targets))
    train_count = min(int(0.6 * len(order)), _MAX_TRAIN_ROWS)
    train, test = map(dataset.take, (order[:train_count], order[train_count:][:_MAX_TEST_ROWS]))
    params = infer_params(
        train, {"kernel": "learned", "loss": "squared_hinge", "epsilon": 0.01}, lambda note: None
    )
    return fit_model(train, DEFAULT_CONFIG.with_params(params))[0], test


def find_subgroups(features: Features) -> Iterator[BoolArray]:
    """Yield each category, quintile or set of missing values that has enough rows."""
    for column, _, values in features.iterate_columns():
        labels = np.nan_to_num(values, nan=-1)
        if not column.is_categorical and not np.isnan(values).all():
            edges = np.nanquantile(values, [0.2, 0.4, 0.6, 0.8])
            labels = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
            if count >= _MIN_SUBGROUP_ROWS:
                yield labels == label


def measure_runs(runs: list[tuple[TableModel, Dataset]]) -> list[str]:
    """Return the cells of one row of the table, with "constant -> adaptive" where both apply."""
    coverages, worst, failures, width_ratios, expected_failures = [], [], [], [], 0.0
    subgroup_count = 0
    for model, test in runs:
        constant = replace(model, width_model=None).predict_interval(test.features)
        adaptive = model.predict_interval(test.features)
        assert constant and adaptive
        is_covered = np.array([bounds.contains(test.targets) for bounds in (constant, adaptive)])
        subgroups = list(find_subgroups(test.features))
        by_subgroup = np.array([is_covered[:, mask].mean(axis=1) for mask in subgroups])
        coverages.append(is_covered.mean(axis=1))
        worst.append(by_subgroup.min(axis=0))
        failures.append((by_subgroup < _MIN_SUBGROUP_COVERAGE).sum(axis=0))
        width_ratios.append(
            np.mean(adaptive.upper - adaptive.lower) / np.mean(constant.upper - constant.lower)
        )
        sizes = np.sum(subgroups, axis=1)
        expected_failures += binom.cdf(
            np.ceil(_MIN_SUBGROUP_COVERAGE * sizes) - 1, sizes, 0.9
        ).sum()
        subgroup_count += len(subgroups)
    return [
        "{:.3f} -> {:.3f}".format(*np.mean(coverages, axis=0)),
        "{:.3f} -> {:.3f}".format(*np.mean(worst, axis=0)),
        "{} -> {}".format(*np.sum(failures, axis=0)),
        f"{expected_failures:.0f}",
        f"{subgroup_count}",
        f"{np.mean(width_ratios):.2f}",
    ]


def benchmark_intervals() -> None:
    """Coverage and width of the prediction intervals, beside a constant width."""
    columns = ["Table", "Coverage", "Worst subgroup", "Subgroups below 0.85", "Expected by chance"]
    for title, tables in ("Development", DEVELOPMENT_TABLES), ("Confirmation", CONFIRMATION_TABLES):
        print_heading(
            f"{title} tables: constant -> adaptive", [*columns, "Subgroups", "Width ratio"]
        )
        for name, table in tables.items():
            print_row(name, *measure_runs([fit_run(*table, seed) for seed in _SEEDS]))


if __name__ == "__main__":
    benchmark_intervals()
