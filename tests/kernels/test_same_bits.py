import decimal
import json
import os
import pickle
import platform
import subprocess
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

from benchmarks.cases import make_sparse
from svmflow import SVC
from svmflow.kernels.definitions import Kernel
from svmflow.kernels.factory import build_computed_matrix
from svmflow.parallel.threads import limit_threads
from svmflow.utils.math import exp, log
from tests.fingerprints import compute_fingerprints
from tests.problems import make_noisy_classes
from tests.projects import ROOT

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": " ".join(
        name for name in __cpu_dispatch__ if "512" in name or name == "X86_V4"
    ),
}
OLDEST = {
    "NUMBA_CPU_NAME": "generic",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4",
    "NUMBA_NUM_THREADS": "1",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(("settings", "lanes"), [(OLDEST, 8), (AVX2, 32)], ids=["oldest", "AVX2"])
@pytest.mark.slow
def test_results_are_bit_identical_across_processors(settings, lanes):
    if settings is AVX2 and not __cpu_features__["AVX512F"]:
        pytest.skip("this processor has nothing beyond AVX2")
    command = [sys.executable, "-m", "tests.fingerprints"]
    actual = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | settings))
    with limit_threads(3):
        assert actual == [lanes, compute_fingerprints()]


def test_sparse_gram_matrix_does_not_depend_on_thread_timing():
    matrix = build_computed_matrix(Kernel("linear"), make_sparse(1022, 200, 4)[0])
    with limit_threads(1):
        expected = matrix.compute_padded_gram(np.arange(1022))
    with limit_threads(4):
        for _ in range(100):
            assert (matrix.compute_padded_gram(np.arange(1022)) == expected).all()


def test_pickled_product_omits_packed_panels():
    X, all_indices = make_noisy_classes(500)[0], np.arange(500)
    product = build_computed_matrix(Kernel("rbf", 0.5), X).to_float32().prepare_product(all_indices)
    before, expected = pickle.dumps(product), product(all_indices, X[:, 0].copy())
    assert pickle.dumps(product) == before
    assert (pickle.loads(before)(all_indices, X[:, 0].copy()) == expected).all()


@pytest.mark.parametrize("kernel", ["rbf", "laplace", "poly", "linear"])
@pytest.mark.parametrize(("columns", "classes", "C"), [(5, 2, 1), (5, 2, 300), (230, 13, 1)])
def test_single_row_prediction_is_bit_identical_to_batch(kernel, columns, classes, C):
    X, y = make_noisy_classes(500, columns, classes)
    X[np.abs(X) < 0.3] = 0
    model = SVC(kernel=kernel, C=C, tol=1e-2, decision_function_shape="ovo").fit(X, y)
    single_row_values = [model.decision_function(X[[row]])[0] for row in range(5)]
    assert (single_row_values == model.decision_function(X)[:5]).all()


def test_exp_and_log_are_within_three_ulp():
    random = np.random.default_rng(0)
    exponents = np.concatenate([random.uniform(-700, 700, 500), random.uniform(-1, 1, 500)])
    numbers = np.concatenate([np.exp(exponents), 1 + 1e-9 * exponents, [5e-324]])
    with decimal.localcontext(prec=40):
        powers = [float(decimal.Decimal(item).exp()) for item in exponents]
        logs = [float(decimal.Decimal(item).ln()) for item in numbers]
    np.testing.assert_array_max_ulp(exp(exponents), np.array(powers), 3)
    np.testing.assert_array_max_ulp(log(numbers), np.array(logs), 3)
    edges = [0, -np.inf, np.inf, np.nan]
    np.testing.assert_array_equal(exp([*edges, 800]), [1, 0, np.inf, np.nan, np.inf])
    np.testing.assert_array_equal(log([*edges, 1]), [-np.inf, np.nan, np.inf, np.nan, 0])
