"""The real Triton programs: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pickle
from collections import Counter

import numpy as np
import pytest
from scipy.sparse import csr_array

import svmflow
from benchmarks.kkt import compute_kkt_gap
from svmflow.kernels.computed import compute_error_growth
from svmflow.kernels.definitions import KERNEL_NAMES, Kernel, LearnedWeights
from svmflow.kernels.factory import build_computed_matrix
from svmflow.svm import multiclass
from tests.problems import (
    ESTIMATORS,
    compute_reference_kernel,
    fit_with_kernel,
    make_mixed_features,
    make_noisy_classes,
    make_targets,
)

SKIP_REASON = "the extra svmflow[gpu] is not installed"
torch = pytest.importorskip("torch", reason=SKIP_REASON)
INTERPRET = str(int(not torch.cuda.is_available()))
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("TRITON_INTERPRET", INTERPRET)  # Triton reads it when a program is defined.
    pytest.importorskip("triton", reason=SKIP_REASON)
    from svmflow.kernels.cuda import matrix as cuda
    from svmflow.kernels.cuda import operands, packing


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """How often each operation has run on the device."""
    monkeypatch.setenv("TRITON_INTERPRET", INTERPRET)
    counts = Counter()
    for name in "multiply", "tabulate", "multiply_sparse":

        def count_call(*arguments, name=name, method=getattr(operands.Evaluator, name)):  # noqa: B008
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(operands.Evaluator, name, count_call)
    return counts


@pytest.fixture
def forced_device(monkeypatch):
    """Send work of any size to the device."""
    for name in "MIN_PRODUCT_WORK", "MIN_MATRIX_WORK", "MIN_PREDICTION_COLUMNS":
        monkeypatch.setattr(cuda, name, 1)


def make_features(shape_name, feature_count):
    random = np.random.default_rng(0)
    X = random.standard_normal((200, feature_count))
    match shape_name:
        case "clusters":  # Far apart, so that dot products would lose the distances.
            X[::2] += 1e4
        case "skewed":  # Terms of one sign, which truncation would make err in one direction.
            X = np.abs(X) * np.where(np.arange(200) % 3, 0.1, 3)[:, None]
        case "mixed_lengths":  # Beyond the range of float16.
            X *= np.logspace(-9, 0.5, 200)[:, None]
            X[0] = 0
    return X


def make_learned_kernel(X):
    """Replace every third column of `X` by category codes. Returns a kernel and its Gram matrix."""
    random, is_category = np.random.default_rng(2), np.arange(X.shape[1]) % 3 == 1
    X[:, is_category] = random.integers(5, size=X[:, is_category].shape)
    laplace, rbf, additive, linear = weights = random.random((4, X.shape[1])) / X.shape[1]
    linear[is_category] = 0
    distances = np.where(is_category, X[:, None] != X, np.abs(X[:, None] - X))
    magnitudes = np.where(is_category, 0.5, np.abs(X))
    gram = 0.7 * np.exp(-distances @ laplace) + 1.3 * np.exp(-(distances**2) @ rbf)
    gram += (magnitudes[:, None] + magnitudes - distances) @ additive / 2 + (X * linear) @ X.T
    learned = LearnedWeights(is_category.tolist(), *weights.tolist(), 0.7, 1.3)
    return Kernel("learned", learned=learned), gram


@pytest.mark.parametrize("name", [*KERNEL_NAMES, "learned"])
@pytest.mark.parametrize(
    ("shape_name", "feature_count"),
    [("normal", 3), ("normal", 150), ("clusters", 5), ("skewed", 64), ("mixed_lengths", 20)],
)
def test_entries_and_products_stay_within_the_rounding_estimate(
    forced_device, monkeypatch, launches, name, shape_name, feature_count
):
    monkeypatch.setattr(cuda, "MIN_BLOCK_FEATURES", 1)
    X, random = make_features(shape_name, feature_count), np.random.default_rng(1)
    if name == "learned":
        kernel, gram = make_learned_kernel(X)
    else:
        kernel = Kernel(name, 1 / feature_count, coef0=0.5)
        gram = compute_reference_kernel(kernel, X, X)
    host = build_computed_matrix(kernel, X)
    rows, columns = random.permutation(200)[:150], random.permutation(200)[:131]
    weights, float64_matrix = random.standard_normal(131), cuda.CudaMatrix(host)
    expected_product = host.prepare_product(rows)(columns, weights)
    for matrix in float64_matrix, float64_matrix.to_float32():
        # The reference has float64 rounding errors too.
        entry_errors = matrix.estimate_errors(rows) + host.estimate_errors(rows)
        entries = matrix.build_block(rows).matrix[:150, :150]
        errors = np.abs(entries - gram[np.ix_(rows, rows)])
        assert entries.dtype == matrix.host.dtype
        assert (errors <= entry_errors[:, None] * matrix.get_magnitude_bounds(rows)).all()
        magnitudes = np.abs(weights) * matrix.get_magnitude_bounds(columns)
        errors = np.abs(matrix.prepare_product(rows)(columns, weights) - expected_product)
        assert (
            errors
            <= entry_errors * compute_error_growth(np.square(magnitudes).sum(), magnitudes.sum())
        ).all()
    assert launches == {"multiply": 2, "tabulate": 2}


@pytest.mark.parametrize(
    ("estimator_name", "feature_count", "options"),
    [
        *[(name, 4, {}) for name in ESTIMATORS],
        *[("SVC", 4, {"kernel": name}) for name in KERNEL_NAMES[1:]],
        ("SVC", 50, {"loss": "squared_hinge"}),
        ("SVR", 50, {"loss": "squared_hinge"}),
        ("SVC", 50, {"tol": 1e-9}),
    ],
)
def test_fit_is_exact_and_predicts_as_on_the_cpu(
    forced_device, launches, estimator_name, feature_count, options
):
    X, _ = make_noisy_classes(600, feature_count)
    y, gamma = make_targets(estimator_name, X), 0.5 / feature_count
    model = getattr(svmflow, estimator_name)(gamma=gamma, device="cuda", **options).fit(X, y)
    assert launches["multiply"] and bool(launches["tabulate"]) == (feature_count == 50)
    assert (
        compute_kkt_gap(model, X, y, gamma) <= model.kkt_gap_ + 1e-12
        and model.kkt_gap_ <= model.tol
    )
    method_name = "predict" if estimator_name.endswith("SVR") else "decision_function"
    launches.clear()
    actual = getattr(model, method_name)(X[:100])
    assert launches["multiply"] or model.kernel == "linear"
    launches.clear()
    restored = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    np.testing.assert_allclose(actual, getattr(restored, method_name)(X[:100]), atol=model.tol)
    assert not launches


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("free_bytes", [2**30, 800_000])
def test_any_class_count_and_memory_size(
    forced_device, monkeypatch, launches, class_count, free_bytes
):
    monkeypatch.setattr(operands, "get_free_bytes", lambda: free_bytes)
    monkeypatch.setattr(multiclass, "_MAX_BATCHED_PAIR_ROWS", 100)  # Solve each pair separately.
    copied_row_counts, pack = [], packing.FormulaEvaluator.pack

    def record_pack(evaluator, X_case, norms):
        copied_row_counts.append(len(X_case))
        return pack(evaluator, X_case, norms)

    monkeypatch.setattr(packing.FormulaEvaluator, "pack", record_pack)
    X, y = make_noisy_classes(280 * class_count, classes=class_count)
    model = svmflow.SVC(C=0.1, gamma=0.25, decision_function_shape="ovo", device="cuda").fit(X, y)
    assert compute_kkt_gap(model, X, y, 0.25) <= 1e-3
    actual = model.decision_function(X[:200])
    assert launches["multiply" if class_count == 2 else "multiply_sparse"]
    assert max(copied_row_counts) == len(X) if free_bytes == 2**30 else max(copied_row_counts) < 300
    expected = model.set_params(device="cpu").decision_function(X[:200])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("sparse_count", [3, 300])
def test_sum_of_kernels_runs_its_dense_term_on_the_device(forced_device, launches, sparse_count):
    X, kernel = make_mixed_features(600, sparse_count)
    y = make_targets("SVC", X)
    model = fit_with_kernel(svmflow.SVC(device="cuda"), kernel, csr_array(X), y)
    assert launches["multiply"]
    gram = compute_reference_kernel(kernel, X, X)
    assert compute_kkt_gap(model, X, y, 0, sums=lambda X, c: gram @ c) <= model.kkt_gap_ <= 1e-3
    launches.clear()
    expected = (model.dual_coef_ @ gram[model.support_, :100])[0] + model.intercept_
    np.testing.assert_allclose(model.decision_function(csr_array(X[:100])), expected, atol=1e-3)
    assert launches["multiply"]


@pytest.mark.parametrize("estimator_name", ["SVC", "SVR"])
def test_learned_kernel_fits_and_predicts_on_the_device(forced_device, launches, estimator_name):
    X, _ = make_noisy_classes(600)
    (kernel, gram), y = make_learned_kernel(X), make_targets(estimator_name, X)
    model = fit_with_kernel(getattr(svmflow, estimator_name)(C=0.1, device="cuda"), kernel, X, y)
    assert launches["multiply"] and launches["tabulate"]
    assert compute_kkt_gap(model, X, y, 0, sums=lambda X, c: gram @ c) <= model.kkt_gap_ <= 1e-3
    launches.clear()
    expected = (model.dual_coef_ @ gram[model.support_, :100])[0] + model.intercept_
    predict = model.decision_function if estimator_name == "SVC" else model.predict
    np.testing.assert_allclose(predict(X[:100]), expected, atol=1e-3)
    assert launches["multiply"]


def test_small_and_sparse_work_stays_on_the_cpu(launches):
    X, y = make_noisy_classes(600)
    sparse_X = csr_array(np.kron(np.eye(50), X[:80]))
    for X_case, y_case in (X, y), (sparse_X, np.tile(y[:80], 50)):
        actual = svmflow.SVC(device="cuda").fit(X_case, y_case).decision_function(X_case)
        expected = svmflow.SVC().fit(X_case, y_case).decision_function(X_case)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not launches


def test_matrix_can_be_sent_to_a_cluster_worker(forced_device):
    X, rows, weights = make_features("normal", 3), np.arange(200), np.ones(200)
    matrix = cuda.CudaMatrix(build_computed_matrix(Kernel(), X))
    expected = matrix.prepare_product(rows)(rows, weights)
    payload = pickle.dumps(matrix)
    assert b"torch" not in payload
    assert (pickle.loads(payload).prepare_product(rows)(rows, weights) == expected).all()
