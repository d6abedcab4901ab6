"""Training time on other workloads: wide, small and sparse data, other SVMs, and grid search."""

import pickle
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import psutil
import sklearn.svm
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

import svmflow
from benchmarks.cases import (
    PUBLIC_DATA,
    REGRESSION_TABLES,
    ROOT,
    Case,
    load_arrays,
    make_synthetic,
)
from benchmarks.fits import print_fit_table, print_prediction_table
from benchmarks.kkt import compute_kkt_gap
from benchmarks.measure import print_heading, print_row, run_process, time_interleaved
from benchmarks.peers import start_peer
from svmflow import workflow
from svmflow.config import DEFAULT_CONFIG
from svmflow.kernels.definitions import sigma_to_gamma
from svmflow.utils.types import FloatArray, IndexArray

_WIDE_CASES = [Case("synthetic 6000x300"), Case("synthetic 4000x1000")]


def benchmark_wide() -> None:
    """Dense rows of 300 and of 1,000 columns."""
    print_prediction_table(print_fit_table("Fit on wide rows, in seconds", _WIDE_CASES))


def benchmark_linear() -> None:
    """Fit and predict with the linear kernel."""
    cases = [Case("synthetic 8000x20", kernel="linear"), Case("spambase", kernel="linear")]
    print_prediction_table(print_fit_table("Fit with the linear kernel, in seconds", cases))


def benchmark_small() -> None:
    """Many small classes, iris, and 200 rows, against scikit-learn."""
    problems = {
        "200 classes of 5 rows": (_make_blobs(200, 5), False),
        "50 classes of 10 rows, with probabilities": (_make_blobs(50, 10), True),
        "iris": (load_iris(return_X_y=True), False),
        "200 rows": (make_synthetic(200, 10), False),
    }
    columns = ["Data", "svmflow", "scikit-learn", "Speed-up", "With predict", "KKT gap"]
    warnings.filterwarnings("ignore", "The `probability` parameter was deprecated")
    print_heading("Small fits, in seconds", columns)
    for name, ((X, y), has_probabilities) in problems.items():
        gamma, repeat_count = 1 / X.shape[1], 1 if len(y) > 200 else 50
        models = [
            module.SVC(gamma=gamma, probability=has_probabilities or "deprecated")
            for module in (svmflow, sklearn.svm)
        ]
        jobs = {
            f"{index} {with_predict}": partial(_repeat_fit, model, X, y, repeat_count, with_predict)
            for with_predict in (False, True)
            for index, model in enumerate(models)
        }
        _repeat_fit(models[0], X, y, 1, with_predict=True)
        candidate, baseline, candidate_total, baseline_total = time_interleaved(jobs).values()
        gap = compute_kkt_gap(models[0], X, y, gamma, sums=partial(_compute_rbf_sums, gamma))
        print_row(
            name + (f", {repeat_count} times" if repeat_count > 1 else ""),
            *(candidate, baseline, f"{baseline.seconds / candidate.seconds:.1f}x"),
            *(f"{baseline_total.seconds / candidate_total.seconds:.1f}x", f"{gap:.1e}"),
        )


def _repeat_fit(
    model: Any, X: FloatArray, y: IndexArray, repeat_count: int, with_predict: bool
) -> None:
    for _ in range(repeat_count):
        model.fit(X, y)
        if with_predict:
            getattr(model, "predict_proba", model.predict)(X)


def _make_blobs(class_count: int, rows_per_class: int) -> tuple[FloatArray, IndexArray]:
    rng, y = np.random.default_rng(0), np.arange(class_count).repeat(rows_per_class)
    centers = rng.standard_normal((class_count, 10))
    return centers[y] + rng.standard_normal((len(y), 10)), y


def _compute_rbf_sums(gamma: float, X: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Compute K @ coefficients with no thread pool, which is slow for 19,900 class pairs."""
    return np.exp(-gamma * cdist(X, X, "sqeuclidean")) @ coefficients


_SEARCH_TARGETS = {
    "fitness_dataset.csv": "is_fit",
    "magic04.csv": "class",
    "letter-recognition.csv": "class",
}
_SEARCH_PEERS = {"scikit-learn": "sklearn.svm.SVC", "oneDAL": "sklearnex.svm.SVC"}


def benchmark_grid_search() -> None:
    """28 candidates on 5 folds, with the scaler fitted in each fold."""
    columns = ["Data", "svmflow", *_SEARCH_PEERS, "Speed-up", "Maximum score difference"]
    print_heading("Grid search time, in seconds", columns)
    config, speedups = DEFAULT_CONFIG, []
    assert config.tune.sigma != "auto"
    gammas = [sigma_to_gamma("rbf", sigma) for sigma in config.tune.sigma]
    grid = {"svc__C": list(config.tune.C), "svc__gamma": gammas}
    for file, target in _SEARCH_TARGETS.items():
        data_params = {"data.path": str(PUBLIC_DATA / file), "data.target": target}
        dataset = workflow.load_dataset(config.with_params(data_params))
        _, _, sample = workflow.prepare_split(dataset, config)
        _, encoded = workflow.encode_features(sample.dataset, config)
        folds = [(fold.training_indices, fold.validation_indices) for fold in sample.folds]
        search = partial(workflow.search_hyperparameters, sample, config)
        mean_scores = search().mean_scores.T.ravel()
        with ExitStack() as stack:
            peers = {
                name: stack.enter_context(start_peer(path, {"cache_size": 2000}))
                for name, path in _SEARCH_PEERS.items()
            }
            for peer in peers.values():
                peer.wrap_in_grid_search(grid, folds)
            X, y = encoded.X, encoded.y
            timings = time_interleaved(
                {"svmflow": search} | {name: partial(peers[name].fit, X, y) for name in peers}
            )
            expected = peers["scikit-learn"].fetch_model().cv_results_["mean_test_score"]
        speedups.append(min(timings[name].seconds for name in peers) / timings["svmflow"].seconds)
        difference = np.abs(mean_scores - expected).max()
        label = f"{file}, {len(y):,} rows"
        print_row(label, *timings.values(), f"{speedups[-1]:.1f}x", f"{difference:.4f}")
    print(f"\nGeometric mean {geometric_mean(speedups):.1f}x.")


_TEXT_CASES = [Case("sms_spam", kernel="linear"), Case("sms_spam", sigma=0.5**0.5)]
_WIDE_SPARSE_CASE = Case("sparse 20000x1000000", sigma=0.5**0.5)


def benchmark_wide_and_text() -> None:
    """Wide dense rows and TF-IDF, against the fastest peer on them: oneDAL in float32."""
    for title, cases in ("Wide rows", _WIDE_CASES), ("Sparse rows", _TEXT_CASES):
        print_prediction_table(print_fit_table(f"{title}, in seconds", cases, ["oneDAL float32"]))


def benchmark_regression() -> None:
    """SVR on four tables, at small and large C."""
    cases = [Case(data, C, estimator="SVR") for data in REGRESSION_TABLES for C in (1, 30)]
    print_fit_table("SVR, in seconds", cases)


def benchmark_nu() -> None:
    """NuSVC, NuSVR and OneClassSVM, on three tables each."""
    tables = {
        "NuSVC": ("fitness", "spambase", "magic04"),
        "NuSVR": ("concrete", "parkinsons", "bike"),
        "OneClassSVM": ("spambase", "htru2", "magic04"),
    }
    cases = [
        Case(data, estimator=estimator) for estimator, names in tables.items() for data in names
    ]
    print_fit_table("NuSVC, NuSVR and OneClassSVM at nu 0.5, in seconds", cases)


def benchmark_sparse() -> None:
    """Text as TF-IDF, and a million columns."""
    print_fit_table("Sparse rows, in seconds", _TEXT_CASES)
    columns = [
        "Data",
        "Seconds",
        "KKT gap",
        "Memory added",
        "Peak memory",
        "Pickle",
        "scikit-learn pickle",
    ]
    print_heading("Memory on sparse input", columns)
    for index, case in enumerate([*_TEXT_CASES, _WIDE_SPARSE_CASE]):
        process = run_process("python", "-m", "benchmarks.workloads", str(index), directory=ROOT)
        seconds, initial_megabytes = map(float, process.output.split())
        X, y = load_arrays(case.data)
        candidate = _build_svc(svmflow, case).fit(X, y)
        baseline = _build_svc(sklearn.svm, case).fit(X, y) if case in _TEXT_CASES else None
        print_row(
            case.name,
            f"{seconds:.3g}",
            f"{compute_kkt_gap(candidate, X, y, case.compute_gamma(X)):.1e}",
            f"{process.megabytes - initial_megabytes:.0f} MB",
            f"{process.megabytes:.0f} MB",
            *(
                f"{len(pickle.dumps(model)) / 1e6:.2f} MB" if model else ""
                for model in (candidate, baseline)
            ),
        )


def _build_svc(module: Any, case: Case) -> Any:
    return module.SVC(**case.get_params(load_arrays(case.data)[0]))


def _measure_isolated_fit(case: Case) -> None:
    """Print the fit time in seconds, and the RSS in megabytes before the fit."""
    fit = partial(_build_svc(svmflow, case).fit, *load_arrays(case.data))
    initial_megabytes = psutil.Process().memory_info().rss / 1e6
    print(time_interleaved({"fit": fit})["fit"].seconds, initial_megabytes)


if __name__ == "__main__":
    _measure_isolated_fit([*_TEXT_CASES, _WIDE_SPARSE_CASE][int(sys.argv[1])])
