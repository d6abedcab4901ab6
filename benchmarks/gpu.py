"""Time fits on the GPU, on the CPU and with ThunderSVM: python -m benchmarks.gpu [CASE ...]

One float64 checker, which shares no code with svmflow's GPU back end, computes every KKT gap.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.cases import Case, load_arrays
from benchmarks.kkt import compute_kkt_gap
from svmflow import SVC
from svmflow.errors import InputError
from svmflow.kernels.definitions import validate_device
from svmflow.utils.types import FloatArray, IndexArray

CASES = {
    "100000x10": Case("synthetic 100000x10"),
    "100000x200": Case("synthetic 100000x200"),
    "60000x784": Case("synthetic 60000x784", C=10),
    "1000000x10": Case("synthetic 1000000x10"),
}
TOL = 1e-3
_MAX_REPEATED_SECONDS = 5  # A slower fit is timed once.
_CHECKER_BLOCK_ENTRIES = 2**27

# (X, y, C, gamma) -> the seconds of one fit, and a model with scikit-learn's attributes.
FitFunction = Callable[[FloatArray, IndexArray, float, float], tuple[float, Any]]


def fit_svmflow(
    device: Any, X: FloatArray, y: IndexArray, C: float, gamma: float
) -> tuple[float, Any]:
    started = time.perf_counter()
    model = SVC(C=C, gamma=gamma, tol=TOL, device=device).fit(X, y)
    return time.perf_counter() - started, model


def fit_thundersvm(X: FloatArray, y: IndexArray, C: float, gamma: float) -> tuple[float, Any]:
    """Time the training call alone: the wrapper then copies the model in slow Python loops."""
    import thundersvm

    class TimedSVC(thundersvm.SVC):
        def _dense_fit(self, *arguments: Any) -> None:
            started = time.perf_counter()
            super()._dense_fit(*arguments)
            self.seconds = time.perf_counter() - started

    peer = TimedSVC(C=C, gamma=gamma, tol=TOL, max_mem_size=40_000).fit(X, y)
    model = SVC(C=C)  # Only a holder of the attributes that the checker reads.
    model.support_, model.dual_coef_, model.classes_ = peer.support_, peer.dual_coef_, np.unique(y)
    return peer.seconds, model


def compute_rbf_sums(gamma: float, X: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Return K @ coefficients in float64, by PyTorch's matrix product."""
    import torch

    support = np.flatnonzero(coefficients)
    points = torch.tensor(X, device="cuda")
    vectors, weights = points[support], torch.tensor(coefficients[support], device="cuda")
    vector_norms, sums = vectors.square().sum(1), []
    for batch in points.split(_CHECKER_BLOCK_ENTRIES // len(support) + 1):
        distances = torch.addmm(vector_norms, batch, vectors.T, alpha=-2)
        distances += batch.square().sum(1, keepdim=True)
        sums.append(distances.mul_(-gamma).exp_() @ weights)
    return torch.cat(sums).cpu().numpy()


def measure_case(case: Case, fit: FitFunction, repeat_count: int) -> tuple[list[float], float]:
    """Return the seconds of each fit, and the checked KKT gap of the last."""
    X, y = load_arrays(case.data)
    gamma, durations = case.compute_gamma(X), list[float]()
    while len(durations) < repeat_count and max(durations, default=0) < _MAX_REPEATED_SECONDS:
        seconds, model = fit(X, y, case.C, gamma)
        durations.append(seconds)
    return durations, compute_kkt_gap(model, X, y, gamma, sums=partial(compute_rbf_sums, gamma))


def main() -> None:
    solvers: dict[str, FitFunction] = {
        "cuda": partial(fit_svmflow, "cuda"),
        "cpu": partial(fit_svmflow, "cpu"),
        "thundersvm": fit_thundersvm,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--solvers", nargs="+", choices=solvers, default=list(solvers))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    try:
        validate_device("cuda")
    except InputError as error:
        parser.error(str(error))
    import torch

    if "thundersvm" in arguments.solvers and find_spec("thundersvm") is None:
        print("ThunderSVM is not installed, so it is not measured.")
        arguments.solvers.remove("thundersvm")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, PyTorch {torch.__version__}\n")
    print(
        "| Case | Solver | Warm-up, s | Median, s | Range, s | Fits | KKT gap |\n"
        + "|---" * 7
        + "|"
    )
    is_exact = True
    for name in arguments.cases or CASES:
        case = CASES[name]
        X, y = load_arrays(case.data)
        for solver in arguments.solvers:
            # A small fit of the same width compiles the code, and starts the device.
            warm_up, _ = solvers[solver](X[:8000], y[:8000], case.C, case.compute_gamma(X))
            durations, gap = measure_case(case, solvers[solver], arguments.repeats)
            is_exact &= gap <= TOL or solver == "thundersvm"
            print(
                f"| {name}, C {case.C:g} | {solver} | {warm_up:.1f} "
                f"| {statistics.median(durations):.3f} "
                f"| {min(durations):.3f} to {max(durations):.3f} | {len(durations)} | {gap:.2e} |",
                flush=True,
            )
    if not is_exact:
        raise SystemExit(f"A KKT gap of svmflow exceeds tol = {TOL:g}.")


if __name__ == "__main__":
    main()
