"""How often `predict` warns of data drift."""

from dataclasses import replace

import numpy as np

from benchmarks.cases import PUBLIC_DATA
from benchmarks.measure import print_heading, print_row
from benchmarks.table_loading import load_table
from svmflow.data.dataset import Features
from svmflow.monitoring.drift import ColumnComparison
from svmflow.monitoring.summary import summarize_columns
from svmflow.preprocessing.encoding import Encoder

_TABLES = {
    "fitness_dataset": "is_fit",
    "adult": "salary",
    "magic04": "class",
    "spambase": "target",
    "htru2_cr_endings": "class",
    "credit_default": "default.payment.next.month",
    "letter-recognition": "class",
    "winequality-red": "quality",
    "dry_bean_leaky": "Class",
    "penguins_raw": "Species",
    "skin": "skin",
    "electrical_grid": "stabf",
    "satellite": "Class",
    "employee": "left",
    "concrete": "strength",
    "insurance": "charges",
    "house": "SalePrice",
    "bike": "cnt",
    "parkinsons": "total_UPDRS",
}
_SIZES = (1, 2, 3, 5, 10, 30, 100, 1000)
_SPLITS, _FILES = 5, 20
_FACTORS = (1000, 0.01, 2.2)
_RESCALED_ROWS = 100


def benchmark_drift_warnings() -> None:
    """False alarms on held-out rows, and the detection rate of changed units."""
    columns = [
        "Table",
        "Files",
        "False alarms",
        *(f"Columns detected at x {factor}" for factor in _FACTORS),
    ]
    print_heading(f"Files of 1 to all held-out rows; other units in {_RESCALED_ROWS} rows", columns)
    all_alarms = []
    for name, target in _TABLES.items():
        path = PUBLIC_DATA / f"{name}.csv"
        features = load_table(path, target, task="auto").features
        alarms, detections = [], []
        for seed in range(_SPLITS):
            split_alarms, split_detections = _measure_split(features, np.random.default_rng(seed))
            alarms += split_alarms
            detections += split_detections
        all_alarms += alarms
        print_row(
            name, len(alarms), sum(alarms), *(f"{rate:.0%}" for rate in np.mean(detections, axis=0))
        )
    print_row("All", len(all_alarms), sum(all_alarms))


def _measure_split(
    features: Features, random: np.random.Generator
) -> tuple[list[bool], list[list[bool]]]:
    order = random.permutation(len(features.values))
    train, held_out = map(features.take, np.split(order, [int(0.7 * len(order))]))
    categories = Encoder.fit(train).get_categories()
    summaries = summarize_columns(train)

    def compare_columns(size: int) -> list[ColumnComparison]:
        values = held_out.values[random.permutation(len(held_out.values))[:size]].T
        arguments = zip(
            features.columns, features.categories, values, summaries, categories, strict=True
        )
        return [ColumnComparison(*part, len(categories)) for part in arguments]

    sizes = [*_SIZES * _FILES, len(held_out.values)]
    alarms = [any(column.get_warning() for column in compare_columns(size)) for size in sizes]
    numeric = [
        comparison
        for comparison in compare_columns(_RESCALED_ROWS)
        if comparison.column.kind == "number"
    ]
    detections = [
        [
            bool(replace(comparison, values=comparison.values * factor).get_warning())
            for factor in _FACTORS
        ]
        for comparison in numeric
    ]
    return alarms, detections
