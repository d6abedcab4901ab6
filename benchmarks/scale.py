"""One large fit: scaling with the row count, and with Dask workers."""

import pickle
import resource
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.cases import ROOT, make_synthetic
from benchmarks.kkt import compute_expansion, compute_kkt_gap
from benchmarks.measure import is_brief, print_heading, print_row, run_process, time_interleaved
from svmflow import SVC
from svmflow.parallel import threads
from svmflow.utils.types import FloatArray, IndexArray

_GAMMA = 0.1
_BRIEF_CHECKED_ROWS = 10_000
_SIMULATED_CORE_COUNT = 16


def _print_scaling_table(*row_counts: int, address: str = "") -> None:
    """Fit in a new process, on the cluster at `address` if there is one."""
    columns = ["Rows", "Seconds", "Support vectors", "Reported gap", "Checked gap", "Checked rows"]
    print_heading("One fit on 10 columns", [*columns, "Peak memory"])
    for row_count in row_counts:
        with TemporaryDirectory() as temporary_directory:
            model_path = Path(temporary_directory, "model.pickle")
            arguments = "-m", "benchmarks.scale", str(row_count), model_path, address
            process = run_process("python", *arguments, directory=ROOT)
            model = pickle.loads(model_path.read_bytes())
        gap, checked_count = _check_gap(model, *make_synthetic(row_count, 10))
        print_row(
            *(f"{row_count:,}", process.output, f"{len(model.support_):,}"),
            *(f"{model.kkt_gap_:.1e}", f"{gap:.1e}", f"{checked_count:,}"),
            f"{process.megabytes:.0f} MB",
        )


def _check_gap(model: SVC, X: FloatArray, y: IndexArray) -> tuple[float, int]:
    """Return the independent KKT gap, and the number of rows that it covers.

    The check takes several times as long as the fit. With --brief it covers the free support
    vectors and a sample of the other rows, and is then a lower bound.
    """
    is_checked = np.arange(len(y)) < (_BRIEF_CHECKED_ROWS if is_brief() else len(y))
    coefficients = model.dual_coef_[0]
    is_checked[model.support_[np.abs(coefficients) < model.C]] = True

    def compute_sums(X_checked: FloatArray, _: FloatArray) -> FloatArray:
        return compute_expansion(model, _GAMMA, X_checked, model.support_vectors_, coefficients)

    gap = compute_kkt_gap(model, X, y, _GAMMA, is_checked.astype(float), compute_sums)
    return gap, int(is_checked.sum())


def benchmark_rows() -> None:
    """Time and peak memory from 25,000 to 200,000 rows."""
    _print_scaling_table(25_000, 50_000, 100_000, 200_000)


def benchmark_serial() -> None:
    """The serial fraction of a fit on 100,000 rows."""
    X, y = make_synthetic(100_000, 10)
    model, parallel_sections = SVC(gamma=_GAMMA, n_jobs=_SIMULATED_CORE_COUNT), []
    model.fit(X[:3000], y[:3000])

    def map_serially(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        start_time = time.process_time()
        results = [function(item) for item in items]
        parallel_sections.append(
            (time.process_time() - start_time, min(len(items), _SIMULATED_CORE_COUNT))
        )
        return results

    start_time = time.process_time()
    with patch.object(threads, "parallel_map", map_serially):
        model.fit(X, y)
    total_seconds = time.process_time() - start_time
    serial_seconds = total_seconds - sum(seconds for seconds, _ in parallel_sections)
    estimate = serial_seconds + sum(
        seconds / thread_count for seconds, thread_count in parallel_sections
    )
    columns = ["CPU seconds", "Serial fraction", f"Estimate for {_SIMULATED_CORE_COUNT} cores (s)"]
    print_heading("100,000 rows", columns)
    print_row(f"{total_seconds:.2f}", f"{serial_seconds / total_seconds:.1%}", f"{estimate:.2f}")


def benchmark_million() -> None:
    """One fit on a million rows."""
    _print_scaling_table(1_000_000)


def benchmark_million_cluster(row_count: int = 1_000_000) -> None:
    """One fit on a million rows, on two one-thread workers."""
    from distributed import Client

    from benchmarks.local_cluster import start_local_cluster

    with start_local_cluster(2) as cluster:
        _print_scaling_table(row_count, address=cluster.address)
        with Client(cluster.address, set_as_default=False) as client:
            usages = client.run(resource.getrusage, resource.RUSAGE_SELF)
    megabytes = max(usage.ru_maxrss for usage in usages.values()) * 1024 / 1e6
    print(f"\nThe peak memory above is the client's. A worker's is {megabytes:.0f} MB.")


def benchmark_cluster() -> None:
    """200,000 rows on one and two one-thread workers, and on local threads."""
    from benchmarks.local_cluster import start_local_cluster
    from svmflow.kernels import sharded

    X, y = make_synthetic(200_000, 10)
    with start_local_cluster(1) as single_cluster, start_local_cluster(2) as double_cluster:
        models = {
            "One worker": SVC(gamma=_GAMMA, scheduler=single_cluster.address),
            "Two workers": SVC(gamma=_GAMMA, scheduler=double_cluster.address),
            "Two local threads": SVC(gamma=_GAMMA, n_jobs=2),
        }
        for model in models.values():
            model.fit(X[:50_000], y[:50_000])
        timings = time_interleaved(
            {name: partial(model.fit, X, y) for name, model in models.items()}
        )
        print_heading("200,000 rows on a cluster, in seconds", list(timings))
        print_row(*timings.values())
        single, double, local = (timing.seconds for timing in timings.values())
        gap = compute_kkt_gap(models["Two workers"], X, y, _GAMMA)
        print(
            f"\nTwo workers: {single / double:.2f}x as fast as one, "
            f"in {double / local:.2f}x the local time. Gap {gap:.1e}."
        )

        round_trips = []
        multiply = sharded.ShardedProduct.submit_to_workers

        def record_round_trip(
            product: sharded.ShardedProduct, columns: IndexArray, weights: FloatArray
        ) -> FloatArray:
            start_time = time.perf_counter()
            sums = multiply(product, columns, weights)
            midpoint_time = time.perf_counter()
            multiply(product, columns[:1], weights[:1])  # An empty round trip measures latency.
            round_trips.append(
                (
                    columns.nbytes + weights.nbytes,
                    sums.nbytes,
                    midpoint_time - start_time,
                    time.perf_counter() - midpoint_time,
                )
            )
            return sums

        start_time = time.perf_counter()
        with patch.object(sharded.ShardedProduct, "submit_to_workers", record_round_trip):
            models["Two workers"].fit(X, y)
        client_seconds = time.perf_counter() - start_time - np.array(round_trips)[:, 2:].sum()
    sent, returned, total_seconds, latency = np.median(round_trips, axis=0)
    columns = [
        "Rounds",
        "Sent to each worker",
        "Returned by all",
        "Round trip",
        "Latency",
        "Total client time",
    ]
    print_heading("Rounds on two workers, as medians", columns)
    print_row(
        len(round_trips),
        f"{sent / 1e3:.0f} kB",
        f"{returned / 1e3:.0f} kB",
        f"{total_seconds * 1e3:.0f} ms",
        f"{latency * 1e3:.1f} ms",
        f"{client_seconds:.1f} s",
    )


def _measure_isolated_fit(row_count: int, model_path: Path, address: str) -> None:
    X, y = make_synthetic(row_count, 10)
    SVC().fit(X[:3000], y[:3000])
    start_time = time.perf_counter()
    model = SVC(gamma=_GAMMA, scheduler=address or None).fit(X, y)
    print(f"{time.perf_counter() - start_time:.3g}")
    model_path.write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    _measure_isolated_fit(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
