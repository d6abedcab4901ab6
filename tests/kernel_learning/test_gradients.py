"""The learner's gradient, against finite differences of a loss that refits for each row."""

import numpy as np
import pytest
from scipy.special import log_softmax

from svmflow.kernel_learning.training import _Objective
from tests.problems import compute_reference_learned_kernel

IS_CATEGORY = np.array([False, True, False, False])


def refit_without_each_group(gram, targets, groups):
    """Return the leave-one-group-out predictions of kernel ridge regression with a free bias."""
    row_count = len(gram)
    system = np.pad(gram, (0, 1), constant_values=1)
    system[-1, -1] = 0
    predictions = np.empty(targets.shape)
    for row in range(row_count):
        kept = np.append(groups != groups[row], True)
        right_side = np.pad(targets, ((0, 0), (0, 1)))[:, kept].T
        predictions[:, row] = system[row, kept] @ np.linalg.solve(system[kept][:, kept], right_side)
    return predictions


def compute_predictions(objective, vector, X, targets, grams, groups):
    """Use only the kernel that `vector` exports, whose ridge is that of C = 1."""
    learned, X = objective.build_kernel(vector), X.copy()
    for column, curve in zip(np.flatnonzero(~IS_CATEGORY), learned.curves, strict=True):
        X[:, column] = np.interp(X[:, column], *curve)
    gram = compute_reference_learned_kernel(learned.weights, X, X)
    gram += np.tensordot(learned.gram_amplitudes, grams, 1) + 0.5 * np.eye(len(X))
    return refit_without_each_group(gram, targets, groups)


# A batch is padded to a multiple of 32 rows, and 53 distinct values exceed a warp's knots.
@pytest.mark.parametrize(
    ("class_count", "row_count", "group_count"),
    [(0, 53, 53), (2, 32, 32), (3, 21, 21), (0, 32, 3), (3, 21, 8)],
)
def test_gradient_matches_finite_differences(class_count, row_count, group_count):
    rng, groups = np.random.default_rng(0), np.arange(row_count) % group_count
    X = rng.normal(size=(row_count, 4))
    X[:, 1], X[:, 2] = rng.integers(0, 4, row_count), rng.poisson(2, row_count)
    y = targets = np.sin(2 * X[:, 0]) + (X[:, 1] == 1) + rng.normal(0, 0.3, row_count)
    if class_count:
        y = y.argsort().argsort() * class_count // row_count
        targets = 2 * np.eye(class_count)[:, y] - 1
    factors = rng.normal(0, 0.4, (2, row_count, 3))
    grams = (factors @ factors.mT).astype(np.float32)
    objective = _Objective(X, IS_CATEGORY, y, class_count, groups, list(grams))
    point = objective.get_initial_parameters()
    point += rng.normal(0, 0.3, len(point))
    gradient, targets = objective.compute_gradient(point), np.atleast_2d(targets)
    # The width of the pseudo-Huber loss is a constant of each step.
    width = np.abs(
        targets - compute_predictions(objective, point, X, targets, grams, groups)
    ).mean()

    def compute_loss(vector):
        predictions = compute_predictions(objective, vector, X, targets, grams, groups)
        if not class_count:
            return np.log(np.hypot(width, targets - predictions).sum())
        parameters = objective._unflatten(vector)
        logits = np.exp(parameters.slope) * predictions + parameters.intercepts[:, None]
        return -log_softmax(logits, axis=0)[y, np.arange(row_count)].mean()

    for name, indices in objective._unflatten(np.arange(len(point)))._asdict().items():
        direction = np.zeros(len(point))
        direction[indices] = rng.normal(size=indices.shape)
        step = 1e-5 * direction
        expected = (compute_loss(point + step) - compute_loss(point - step)) / 2e-5
        assert gradient @ direction == pytest.approx(expected, rel=2e-3, abs=2e-6), name
