"""Small problems, and float64 reference implementations."""

from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist

from svmflow.kernels.definitions import Kernel, KernelTerm

ESTIMATORS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def make_noisy_classes(rows=300, columns=4, classes=2, seed=0):
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns))
    scores = X @ random.standard_normal((columns, classes))
    y = (scores + 0.5 * random.gumbel(size=scores.shape)).argmax(axis=1)
    y[:classes] = np.arange(classes)
    return X, y


def make_targets(estimator_name, X, seed=0):
    """A noisy linear score or, for a classifier, whether it lies in the upper half."""
    random = np.random.default_rng(seed)
    score = X @ random.standard_normal(X.shape[1])
    score = score / (score.std() or 1) + 0.3 * random.standard_normal(len(score))
    return (score > np.median(score)).astype(int) if estimator_name.endswith("SVC") else score


def compute_reference_kernel(kernel, left, right):
    if kernel.is_sum:
        return sum(
            term.weight
            * compute_reference_kernel(term.kernel, left[:, term.columns], right[:, term.columns])
            for term in kernel.terms
        )
    if kernel.learned:
        return compute_reference_learned_kernel(kernel.learned, left, right)
    if kernel.name == "rbf":
        return np.exp(-kernel.gamma * cdist(left, right, "sqeuclidean"))
    if kernel.name == "laplace":
        return np.exp(-kernel.gamma * cdist(left, right, "cityblock"))
    if kernel.name == "linear":
        return left @ right.T
    argument = kernel.gamma * left @ right.T + kernel.coef0
    return argument**kernel.degree if kernel.name == "poly" else np.tanh(argument)


def compute_reference_learned_kernel(weights, left, right):
    is_category, x, z = np.array(weights.is_category), left[:, None], right[None]
    distances = np.where(is_category, x != z, np.abs(x - z))
    # The covariance of Brownian motion from zero, or whether two categories match.
    overlaps = np.where(is_category, (x == z) / 2, np.minimum(abs(x), abs(z)) * (x * z > 0))
    return (
        weights.laplace_amplitude * np.exp(-distances @ weights.laplace)
        + weights.rbf_amplitude * np.exp(-(distances**2) @ weights.rbf)
        + overlaps @ weights.additive
        + (x * z) @ weights.linear
    )


def get_coefficients(model, row_count):
    coefficients = np.zeros(row_count)
    coefficients[model.support_] = model.dual_coef_[0]
    return coefficients


def compute_gap_and_objective(gram, y, bounds, coefficients):
    signs = 2.0 * y - 1
    alpha, residual = coefficients * signs, signs - gram @ coefficients
    assert (alpha >= 0).all() and (alpha <= bounds).all()
    assert abs(coefficients.sum()) <= 1e-9 * max(alpha.sum(), 1)
    is_up = np.where(signs > 0, alpha < bounds, alpha > 0)
    is_low = np.where(signs > 0, alpha > 0, alpha < bounds)
    gap = residual[is_up].max() - residual[is_low].min()
    return gap, coefficients @ gram @ coefficients / 2 - alpha.sum()


def make_mixed_features(row_count, sparse_count=600, seed=0):
    """Return 6 dense columns, then a sparse block with Zipf frequencies, and a sum over them."""
    random = np.random.default_rng(seed)
    is_present = random.random((row_count, sparse_count)) < 0.8 / np.arange(1, sparse_count + 1)
    block = is_present * random.random(is_present.shape)
    X = np.hstack([random.standard_normal((row_count, 6)), block])
    terms = [
        KernelTerm(Kernel("rbf", 0.2), 0.7, 0, 6),
        KernelTerm(Kernel("linear"), 0.1, 4, 6),
        KernelTerm(Kernel("linear"), 1.5, 6, X.shape[1]),
    ]
    return X, Kernel.from_terms(terms, X.shape[1])


def fit_with_kernel(estimator, kernel, X, y):
    """Fit `estimator` with a `Kernel` that its parameters cannot express."""
    with mock.patch("svmflow.estimators.base.build_kernel", return_value=kernel):
        return estimator.fit(X, y)
