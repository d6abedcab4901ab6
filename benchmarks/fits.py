"""Training and prediction time, against scikit-learn and oneDAL."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import sklearn.svm
from matplotlib.axes import Axes
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import train_test_split

import svmflow
from benchmarks.cases import OTHER_SHAPES, ROOT, STANDARD, Case, load_arrays
from benchmarks.kkt import compute_kkt_gap, compute_nu_scale
from benchmarks.measure import (
    Timing,
    is_brief,
    print_heading,
    print_row,
    run_process,
    time_interleaved,
)
from benchmarks.peers import start_peer
from svmflow.report.style import BLUE, TEXT_COLOR, save_figure

TOL = 1e-3
SOLVERS: dict[str, tuple[str, Any]] = {
    "svmflow": ("svmflow", np.float64),
    "scikit-learn": ("sklearn.svm", np.float64),
    "oneDAL float64": ("sklearnex.svm", np.float64),
    "oneDAL float32": ("sklearnex.svm", np.float32),
}
# With --brief, the variable count from which a peer is skipped: it is slow, and not the fastest.
_BRIEF_LIMITS = {"scikit-learn": 25_000, "oneDAL float64": 100_000}
_SQUARED_REGRESSION_CASES = ("concrete", 30), ("parkinsons", 1), ("parkinsons", 30), ("house", 1)
_AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class SolverComparison:
    case: Case
    fits: dict[str, Timing]
    gaps: dict[str, float]
    batch_predictions: dict[str, Timing]
    row_predictions: dict[str, Timing]

    def compute_fit_speedup(self) -> float:
        """Compare with the fastest peer whose KKT gap is at most 2 * TOL, or else the fastest."""
        peers = [name for name in self.fits if name != "svmflow"]
        converged_peers = [name for name in peers if self.gaps[name] <= 2 * TOL] or peers
        return (
            min(self.fits[name].seconds for name in converged_peers) / self.fits["svmflow"].seconds
        )

    def format_fit_time(self, name: str) -> str:
        return f"{self.fits[name]}{' †' * (self.gaps[name] > 2 * TOL)}" if name in self.fits else ""


def compare_solvers(case: Case, solver_names: Collection[str] = tuple(SOLVERS)) -> SolverComparison:
    with ExitStack() as stack:
        return _compare_solvers(case, solver_names, stack)


def _compare_solvers(
    case: Case, solver_names: Collection[str], stack: ExitStack
) -> SolverComparison:
    X, y = load_arrays(case.data)
    params = case.get_params(X) | {"tol": TOL}
    model = getattr(svmflow, case.estimator)(**params)
    method = "predict" if case.estimator.endswith("SVR") else "decision_function"
    variable_count = len(y) * (2 if case.estimator.endswith("SVR") else 1)
    peers = {
        # oneDAL has no one-class SVM.
        name: stack.enter_context(
            start_peer(
                f"{'sklearn.svm' if case.estimator == 'OneClassSVM' else module}.{case.estimator}",
                params,
            )
        )
        for name, (module, _) in SOLVERS.items()
        if name != "svmflow"
        and name in solver_names
        and not (is_brief() and variable_count >= _BRIEF_LIMITS.get(name, np.inf))
    }
    fit_functions = {"svmflow": model.fit} | {name: peer.fit for name, peer in peers.items()}
    predict_functions = {"svmflow": getattr(model, method)} | {
        name: partial(peer.predict, method) for name, peer in peers.items()
    }
    inputs = {name: X.astype(SOLVERS[name][1]) for name in fit_functions}
    warm_up_indices = np.random.default_rng(0).permutation(len(y))[:2200]
    for name, fit in fit_functions.items():
        fit(inputs[name][warm_up_indices], y[warm_up_indices])
        predict_functions[name](inputs[name][:2])
    fits = time_interleaved(
        {name: partial(fit, inputs[name], y) for name, fit in fit_functions.items()}
    )

    def time_predictions(names: Sequence[str], row_count: int) -> dict[str, Timing]:
        indices = np.arange(row_count) % len(y)
        jobs = {name: partial(predict_functions[name], inputs[name][indices]) for name in names}
        jobs["svmflow"]()  # The first call builds the support vectors' memory layout.
        return time_interleaved(jobs)

    # With many support vectors, scikit-learn predicts tens of times more slowly than oneDAL.
    is_slow = is_brief() and model.support_vectors_.size > 50_000
    batch_names = [name for name in fits if not is_slow or name != "scikit-learn"]
    predictions = time_predictions(batch_names, 10_000), time_predictions(list(fits), 1)
    models = {"svmflow": model} | {name: peer.fetch_model() for name, peer in peers.items()}
    gaps = {
        name: compute_kkt_gap(fitted, X, y, case.compute_gamma(X))
        for name, fitted in models.items()
    }
    if case.estimator == "NuSVC":  # The peers apply `tol` to the gap before they rescale.
        for name, fitted in models.items():
            gaps[name] /= compute_nu_scale(fitted, fitted.dual_coef_, np.ones(len(y)))
    return SolverComparison(case, fits, gaps, *predictions)


def print_fit_table(
    title: str, cases: Sequence[Case], solver_names: Collection[str] = tuple(SOLVERS)
) -> list[SolverComparison]:
    print_heading(title, ["Data", "C", *SOLVERS, "Speed-up", "KKT gap"])
    comparisons = []
    for case in cases:
        comparisons.append(result := compare_solvers(case, solver_names))
        print_row(
            case.name,
            f"{case.C:g}" if case.has_C else "",
            *map(result.format_fit_time, SOLVERS),
            f"{result.compute_fit_speedup():.1f}x",
            f"{result.gaps['svmflow']:.1e}",
        )
    speedups = [result.compute_fit_speedup() for result in comparisons]
    print(f"\nGeometric mean {geometric_mean(speedups):.1f}x; minimum {min(speedups):.1f}x.")
    return comparisons


def print_prediction_table(comparisons: list[SolverComparison]) -> None:
    columns = ["svmflow", "Fastest peer", "Speed-up"]
    print_heading(
        "Decision values for 10,000 rows, and for one, in seconds",
        ["Data", "C", *columns, *(f"One row: {column}" for column in columns)],
    )
    speedups = []
    for result in comparisons:
        cells: list[object] = []
        for candidate, *peers in result.batch_predictions.values(), result.row_predictions.values():
            fastest = min(peers, key=lambda timing: timing.seconds)
            speedups.append(fastest.seconds / candidate.seconds)
            cells += [candidate, fastest, f"{speedups[-1]:.1f}x"]
        print_row(result.case.name, f"{result.case.C:g}", *cells)
    print(f"\nGeometric mean for 10,000 rows {geometric_mean(speedups[::2]):.1f}x.")


def benchmark_avx2() -> None:
    """The standard cases, with the solvers restricted to AVX2."""
    command = [sys.executable, "-m", "benchmarks.fits"]
    subprocess.run(command, cwd=ROOT, env=os.environ | _AVX2_ENVIRONMENT, check=True)


def benchmark_standard() -> None:
    """Fit and predict on the standard cases. skin, mostly duplicate rows, is separate."""
    comparisons = print_fit_table("Fit, in seconds", STANDARD)
    print_prediction_table(comparisons)
    if not is_brief():
        print_fit_table("Fit on mostly duplicate rows, in seconds", [Case("skin")])
    speedups = {
        f"{result.case.name}, C {result.case.C:g}": result.compute_fit_speedup()
        for result in comparisons
    }
    draw_speedups(ROOT / "docs" / "speed.png", speedups)


def benchmark_unusual() -> None:
    """Fit and predict on unusual shapes, widths, costs and kernels."""
    print_prediction_table(print_fit_table("Fit on other shapes, in seconds", OTHER_SHAPES))


def benchmark_quick() -> None:
    """Fit on the fitness table, spambase and magic04, at C = 1."""
    print_fit_table("Fit, in seconds", [STANDARD[0], STANDARD[2], STANDARD[5]])


def benchmark_squared_loss() -> None:
    """The squared loss against the hinge loss, in classification and regression."""
    columns = ["Hinge (s)", "Squared (s)", "Ratio", "Ratio of support vectors", "KKT gap"]
    print_heading("The squared loss", ["Data", "C", *columns])
    regression_cases = [Case(name, C, estimator="SVR") for name, C in _SQUARED_REGRESSION_CASES]
    ratios = []
    for case in [*(STANDARD[index] for index in (0, 1, 2, 4, 5, 9)), *regression_cases]:
        X, y = load_arrays(case.data)
        hinge, squared = (
            getattr(svmflow, case.estimator)(**case.get_params(X), loss=loss).fit(X, y)
            for loss in ("hinge", "squared_hinge")
        )
        timings = time_interleaved(
            {model.loss: partial(model.fit, X, y) for model in (hinge, squared)}
        )
        ratios.append(timings["squared_hinge"].seconds / timings["hinge"].seconds)
        print_row(
            *(case.name, f"{case.C:g}", *timings.values(), f"{ratios[-1]:.1f}x"),
            f"{len(squared.support_) / len(hinge.support_):.1f}x",
            f"{compute_kkt_gap(squared, X, y, squared.gamma):.1e}",
        )
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}x; maximum {max(ratios):.1f}x.")


def benchmark_probabilities() -> None:
    """The test Brier score, as a ratio to that of scikit-learn's calibration."""
    get_params: list[dict[str, Any]] = [
        {"C": C, "class_weight": weights} for weights in (None, "balanced") for C in (0.01, 1, 100)
    ]
    names = [
        f"C {entry['C']}" + (", balanced" if entry["class_weight"] else "") for entry in get_params
    ]
    print_heading(
        "Brier score, as a ratio to CalibratedClassifierCV's",
        ["Data", *names, "Maximum fraction at 0.5"],
    )
    for data in "fitness", "spambase", "htru2", "magic04", "credit_default", "adult", "letter":
        X, y = load_arrays(data)
        sizes = {
            "train_size": min(4000, 7 * len(y) // 10),
            "test_size": min(6000, 3 * len(y) // 10),
        }
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, **sizes, stratify=y, random_state=0
        )
        ratios, fractions_at_half = [], []
        for entry in get_params:
            candidate, baseline = (
                model.fit(X_train, y_train).predict_proba(X_test)
                for model in (
                    svmflow.SVC(**entry, probability=True),
                    CalibratedClassifierCV(sklearn.svm.SVC(**entry), ensemble=False, n_jobs=2),
                )
            )
            ratios.append(brier_score_loss(y_test, candidate) / brier_score_loss(y_test, baseline))
            fractions_at_half.append(np.mean(np.abs(candidate - 0.5).min(axis=1) < 1e-3))
        print_row(data, *(f"{ratio:.3f}" for ratio in ratios), f"{max(fractions_at_half):.1%}")


def benchmark_start_up() -> None:
    """The first fit on a machine, which compiles, and the first in each later process."""
    program = """
import time, numpy
from svmflow import SVC
points, started = numpy.random.default_rng(0).random((3000, 2)), time.perf_counter()
SVC().fit(points, points[:, 0] > 0.5).predict(points)
print(time.perf_counter() - started)
"""
    print_heading("First fit, in seconds", ["On a new machine", "In each new process"])
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            run_process("python", "-c", program, directory=ROOT, NUMBA_CACHE_DIR=cache)
            for _ in range(2)
        ]
    print_row(*(f"{float(entry.output):.2f}" for entry in runs))


def draw_speedups(path: Path, speedups: dict[str, float]) -> None:
    save_figure(path, _plot_speedups, speedups)


def _plot_speedups(axes: Axes, speedups: dict[str, float]) -> None:
    axes.bar_label(
        axes.barh(list(speedups), list(speedups.values()), color=BLUE), fmt="{:.1f}x", padding=3
    )
    axes.axvline(1, color=TEXT_COLOR, linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(title="Speed of a fit", xlabel="Times as fast as the fastest exact peer")


if __name__ == "__main__":
    print_fit_table("Fit with AVX2 at most, in seconds", STANDARD)
