"""Run benchmark suites, and print their results as Markdown tables."""

import os
import platform
import subprocess
import sys
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from collections.abc import Callable
from importlib.metadata import version

import llvmlite.binding

from benchmarks import (
    accuracy,
    cases,
    drift,
    fits,
    inference,
    interfaces,
    pipelines,
    scale,
    workloads,
)
from benchmarks.measure import BRIEF_VARIABLE, THREAD_COUNT

_SUITES: dict[str, Callable[..., None]] = {
    "quick": fits.benchmark_quick,
    "standard": fits.benchmark_standard,
    "avx2": fits.benchmark_avx2,
    "unusual": fits.benchmark_unusual,
    "wide": workloads.benchmark_wide,
    "wide_and_text": workloads.benchmark_wide_and_text,
    "linear": workloads.benchmark_linear,
    "small": workloads.benchmark_small,
    "squared": fits.benchmark_squared_loss,
    "regression": workloads.benchmark_regression,
    "nu": workloads.benchmark_nu,
    "sparse": workloads.benchmark_sparse,
    "probabilities": fits.benchmark_probabilities,
    "start_up": fits.benchmark_start_up,
    "first_prediction": inference.benchmark_first_prediction,
    "grid_search": workloads.benchmark_grid_search,
    "dvc": pipelines.benchmark_dvc,
    "interfaces": interfaces.benchmark_interfaces,
    "tables": pipelines.benchmark_tables,
    "categories": pipelines.benchmark_categories,
    "growth": pipelines.benchmark_growth,
    "after_training": inference.benchmark_after_training,
    "shift_warnings": drift.benchmark_drift_warnings,
    "rows": scale.benchmark_rows,
    "serial": scale.benchmark_serial,
    "cluster": scale.benchmark_cluster,
    "million": scale.benchmark_million,
    "million_cluster": scale.benchmark_million_cluster,
    "million_pipeline": pipelines.benchmark_million_pipeline,
}
# These take the values of --tables and --seeds.
_ACCURACY_SUITES: dict[str, Callable[..., None]] = {
    "accuracy": accuracy.benchmark_accuracy,
    "accuracy_whole": accuracy.benchmark_all_rows,
    "accuracy_ablation": accuracy.benchmark_ablation,
}
# Each of these is a script, `python -m benchmarks.NAME`, which may have its own options.
_SCRIPT_SUITES = {
    "splits": "Split strategies on grouped rows and time series, and their test scores.",
    "intervals": "Coverage and width of the prediction intervals.",
    "features": "Test scores with text, lists, dates and missing values; memory with text.",
    "gpu": "Training time on an NVIDIA GPU. It runs only when named.",
}


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=RawTextHelpFormatter
    )
    descriptions = {name: suite.__doc__ for name, suite in (_SUITES | _ACCURACY_SUITES).items()}
    descriptions |= _SCRIPT_SUITES
    listing = "\n".join(f"{name}: {text}" for name, text in descriptions.items())
    parser.add_argument(
        "suites", nargs="*", choices=descriptions, metavar="SUITE", help=listing.replace("%", "%%")
    )
    parser.add_argument(
        "--brief", action="store_true", help="fewer repetitions, and no slow peers on large cases"
    )
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=accuracy.TABLES | accuracy.UNSEEN_TABLES,
        default=list(accuracy.TABLES),
        metavar="TABLE",
        help="the tables of the accuracy suites (default: all 19)",
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=[0],
        metavar="SEED",
        help="the accuracy suites make one train/test split for each seed (default: 0)",
    )
    return parser


def main() -> None:
    parser = _build_parser()
    arguments = parser.parse_args()
    default_names = [*_SUITES, *_ACCURACY_SUITES]
    default_names += [name for name in _SCRIPT_SUITES if name != "gpu"]
    if arguments.brief:
        os.environ[BRIEF_VARIABLE] = "1"
    if not cases.PUBLIC_DATA.is_dir():
        parser.error(f"the public tables are not in {cases.PUBLIC_DATA}; see docs/performance.md")

    cpu_name = llvmlite.binding.get_host_cpu_name()
    print(f"{THREAD_COUNT} cores, {cpu_name}, Python {platform.python_version()}")
    packages = ("numba", "numpy", "pandas", "scikit-learn", "dvc")
    print(", ".join(f"{package} {version(package)}" for package in packages), flush=True)
    for name in arguments.suites or default_names:
        start_time = time.monotonic()
        if name in _SCRIPT_SUITES:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=cases.ROOT, check=True)
        elif name in _ACCURACY_SUITES:
            _ACCURACY_SUITES[name](arguments.tables, arguments.seeds)
        else:
            _SUITES[name]()
        print(f"\n`{name}` took {time.monotonic() - start_time:.0f} s.", flush=True)


if __name__ == "__main__":
    main()
