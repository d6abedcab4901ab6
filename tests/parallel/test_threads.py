import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from svmflow import SVC
from svmflow.parallel.threads import (
    call_unlocked,
    get_thread_count,
    hold_interpreter,
    limit_threads,
    parallel_map,
)
from tests.problems import make_noisy_classes
from tests.projects import ROOT


def fit_and_serialize(n_jobs=2, classes=2):
    X, y = make_noisy_classes(5000, classes=classes)
    model = SVC(C=10, probability=True, n_jobs=n_jobs).fit(X, y)
    arrays = (
        model.dual_coef_,
        model.intercept_,
        model.decision_function(X),
        model.predict_proba(X),
    )
    return b"".join(array.tobytes() for array in arrays)


@pytest.mark.parametrize("classes", [2, 4])
def test_results_are_bit_identical_on_any_number_of_threads(classes):
    assert (
        fit_and_serialize(1, classes)
        == fit_and_serialize(2, classes)
        == fit_and_serialize(5, classes)
    )


def test_concurrent_callers_get_the_same_result():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fit_and_serialize, [2] * 4)) == {fit_and_serialize()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_fit():
    expected = fit_and_serialize()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fit_and_serialize).get(timeout=60) == expected


@pytest.mark.parametrize(("rows", "classes"), [(400_000, 2), (12_000, 3)])
def test_sigint_stops_long_fit(rows, classes):
    """Each thread may finish its current round, but must not start another."""
    program = f"""
import os, signal
from svmflow import SVC
from svmflow.solver import decomposition
from tests.problems import make_noisy_classes
rounds, run_smo = [], decomposition.run_smo
def count_round(*arguments):
    rounds.append(None)
    if len(rounds) == 5:
        os.kill(os.getpid(), signal.SIGINT)
    return run_smo(*arguments)
decomposition.run_smo = count_round
try:
    SVC(C=1e6, n_jobs=2).fit(*make_noisy_classes({rows}, classes={classes}))
finally:
    import atexit
    atexit.register(lambda: print(len(rounds)))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=100
    )
    assert result.returncode == -signal.SIGINT
    assert int(result.stdout) < 15


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_default_thread_count_follows_affinity_and_joblib_limit(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    assert get_thread_count() == len(cores)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert get_thread_count() == 1
        with SVC(n_jobs=-1)._limit_threads():
            assert get_thread_count() == 1
    finally:
        os.sched_setaffinity(0, cores)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "7")
    assert get_thread_count() == 7


def test_thread_that_outlives_the_main_thread_can_fit_and_predict():
    program = """
import threading
from svmflow import SVC
from tests.problems import make_noisy_classes

X, y = make_noisy_classes(3000, classes=3)
model = SVC(n_jobs=2).fit(X, y)
expected = model.decision_function(X)

def compare_results():
    threading.main_thread().join()
    for estimator in model, SVC(n_jobs=2).fit(X, y):
        print((estimator.decision_function(X) == expected).all())

threading.Thread(target=compare_results).start()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert result.stdout.split() == ["True", "True"], result.stderr


def test_nested_call_uses_idle_threads_within_the_limit():
    barrier = threading.Barrier(2, timeout=10)

    def run_job(index):
        if index:
            return []
        deadline = time.monotonic() + 10
        while get_thread_count() == 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        # The barrier opens only if two threads run the nested items at once.
        nested = parallel_map(lambda _: (barrier.wait(), get_thread_count())[1], range(2))
        return [*nested, get_thread_count()]

    with limit_threads(2):
        assert parallel_map(run_job, range(2)) == [[1, 1, 2], []]


def test_jobs_that_hold_the_interpreter_overlap_only_in_unlocked_calls():
    barrier, events = threading.Barrier(2, timeout=10), []

    @hold_interpreter()
    def run_job(index):
        call_unlocked(barrier.wait)
        events.append(index)
        time.sleep(0.02)  # Releases the GIL, as NumPy does.
        events.append(index)

    with limit_threads(2):
        parallel_map(run_job, range(2))
    assert events in ([0, 0, 1, 1], [1, 1, 0, 0])
