"""Digests of fits that together run the compiled loops: `python -m tests.fingerprints`."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import svmflow
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.kernels.simd import get_lane_count
from svmflow.utils.math import exp, log
from tests.models import make_review_table
from tests.problems import fit_with_kernel

# The estimator, its parameters, and the row count, feature count, class count and density.
FITS = {
    "working sets": ("SVC", {"C": 30, "probability": True}, (2200, 3, 2, 1)),
    "small pairs": ("SVC", {"kernel": "laplace", "probability": True}, (150, 5, 7, 0.6)),
    "squared": ("SVR", {"kernel": "laplace", "loss": "squared_hinge"}, (1100, 4, 9, 1)),
    "cached": ("SVC", {"loss": "squared_hinge"}, (900, 50, 2, 1)),
    "nu": ("NuSVC", {"kernel": "poly", "coef0": 1}, (600, 4, 2, 1)),
    "nu pairs": ("NuSVC", {"kernel": "sigmoid", "nu": 0.7, "gamma": 0.1}, (90, 4, 4, 1)),
    "linear": ("NuSVR", {"kernel": "linear"}, (300, 6, 9, 1)),
    "far": ("OneClassSVM", {"gamma": 300}, (600, 2, 2, 1)),
    "wide": ("SVC", {}, (200, 230, 2, 1)),
    "sparse": ("SVC", {}, (600, 400, 2, 0.02)),
    "dense sum": ("SVR", {"kernel": "sum"}, (600, 8, 9, 1)),
    "sparse sum": ("SVC", {"kernel": "sum"}, (600, 400, 2, 0.09)),
}


def compute_digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(item).tobytes() for item in arrays)).hexdigest()[:12]


def compute_fingerprint(estimator_name, options, shape):
    rows, columns, classes, density = shape
    random = np.random.default_rng(0)
    # Values on a grid produce ties, and need no processor-dependent function.
    X = random.integers(-20, 21, (rows, columns)) / 10 * (random.random((rows, columns)) < density)
    order = np.argsort(X.sum(axis=1) + 2 * random.random(rows), kind="stable")
    targets = np.argsort(order) * classes // rows
    X = csr_array(X) if density < 0.1 else X
    estimator_class = getattr(svmflow, estimator_name)
    if options.get("kernel") == "sum":
        terms = [KernelTerm(Kernel(), 0.7, 0, 5), KernelTerm(Kernel("linear"), 0.1, 5, columns)]
        model = fit_with_kernel(estimator_class(), Kernel.from_terms(terms, columns), X, targets)
    else:
        model = estimator_class(**options).fit(X, targets)
    decide = getattr(model, "decision_function", model.predict)
    coefficients = model.dual_coef_.data if density < 0.1 else model.dual_coef_
    return {
        "fit": compute_digest(coefficients, model.intercept_, model.kkt_gap_, model.objective_),
        "decisions": compute_digest(decide(X), decide(X[:1])),
        "probabilities": compute_digest(model.predict_proba(X)) if "probability" in options else "",
    }


def compute_learned_fingerprint(row_count, class_count):
    """Digest the model file of a table with ties, signed zeros, a contrast, codes and text."""
    random = np.random.default_rng(0)
    numbers = (random.integers(-400, 401, (row_count, 3)) / 1000).round(2)
    table = pd.DataFrame(
        {
            "first": numbers[:, 0],
            "correlated": numbers[:, 0] + numbers[:, 1] / 4,
            "coarse": numbers[:, 2].round(1),
            "category": random.choice(list("abcde"), row_count),
            "review": make_review_table(row_count).review,
        }
    )
    scores = numbers.sum(axis=1) + (table.category == "a") + random.random(row_count)
    ranks = np.argsort(np.argsort(scores.to_numpy(), kind="stable"))
    params = {"kernel": "learned", "loss": "squared_hinge", "cv.folds": 0}
    if class_count:
        model = svmflow.AutoSVC(params=params).fit(table, ranks * class_count // row_count)
    else:
        model = svmflow.AutoSVR(params=params).fit(table, scores, np.arange(row_count) % 9)
    assert model.model_.preprocessor.scaler.contrasts and model.model_.svm.kernel.linear_terms
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.npz"))
        with np.load(path) as arrays:
            digests = {name: compute_digest(arrays[name]) for name in arrays}
    decide = getattr(model, "decision_function", model.predict)
    return digests | {"decisions": compute_digest(decide(table))}


def compute_fingerprints():
    values = np.arange(-3000, 3000) / 7
    actual = {name: compute_fingerprint(*fit) for name, fit in FITS.items()}
    # From 512 rows, half of a batch is nearest neighbors.
    actual["learned classes"] = compute_learned_fingerprint(520, 3)
    actual["learned regression"] = compute_learned_fingerprint(100, 0)
    return actual | {"elementary": compute_digest(exp(values), log(np.abs(values)))}


if __name__ == "__main__":
    print(json.dumps([get_lane_count(np.float32), compute_fingerprints()]))
