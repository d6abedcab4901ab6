"""Decompose a decision function into its kernel's terms, and measure distances by its weights."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from svmflow.kernels.definitions import Kernel, LearnedWeights
from svmflow.preprocessing.scaling import Contrasts
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.math import exp
from svmflow.utils.types import FloatArray, IndexArray, is_sparse

type TermName = Literal["laplace", "rbf", "additive", "linear"]


def to_dense(matrix: Any) -> FloatArray:
    return matrix.toarray() if is_sparse(matrix) else np.asarray(matrix)


def get_learned_weights(kernel: Kernel) -> LearnedWeights | None:
    """Return the weights of a table model's kernel on the dense block, if it is learned."""
    return (kernel.terms[0].kernel if kernel.is_sum else kernel).learned


def get_contrast_columns(contrasts: Contrasts | None, source_columns: IndexArray) -> IndexArray:
    """Return each contrast's two input columns, given those of the encoded columns."""
    if contrasts is None:
        return np.empty((0, 2), np.int64)
    return source_columns[contrasts.ranks.columns[contrasts.pairs]]


def compute_primal_weights(
    svm: SupportVectorModel, output_weights: FloatArray | None = None
) -> FloatArray:
    """Return the linear terms' total weights, with shape (n_features, n_outputs).

    With `output_weights`, there is a column for each of its rows: that combination of the outputs.
    """
    coefficients = svm.build_coefficient_matrix()
    if output_weights is not None:
        coefficients = output_weights @ coefficients
    weights = np.zeros((svm.support_vectors.shape[1], coefficients.shape[0]))
    for term in svm.kernel.list_terms(len(weights)):
        if (learned := term.kernel.learned) or term.kernel.is_linear:
            products = coefficients @ svm.support_vectors[:, term.columns]
            factors = np.multiply(term.weight, learned.linear if learned else 1.0)
            weights[term.columns] += (factors * to_dense(products)).T
    return weights


def extract_terms(
    svm: SupportVectorModel, *names: TermName, features: slice = slice(None)
) -> SupportVectorModel:
    """Return the terms `names` of `svm`'s learned kernel, as a model of `X[:, features]`."""
    weights = svm.kernel.learned
    assert weights
    is_category = weights.is_category[features]
    zeros = [0.0] * len(is_category)
    selected = LearnedWeights(
        is_category,
        laplace=weights.laplace[features] if "laplace" in names else zeros,
        rbf=weights.rbf[features] if "rbf" in names else zeros,
        additive=weights.additive[features] if "additive" in names else zeros,
        linear=weights.linear[features] if "linear" in names else zeros,
        laplace_amplitude=weights.laplace_amplitude * ("laplace" in names),
        rbf_amplitude=weights.rbf_amplitude * ("rbf" in names),
    )
    return replace(
        svm,
        kernel=Kernel("learned", learned=selected),
        support_vectors=np.ascontiguousarray(svm.support_vectors[:, features]),
    )


def compute_feature_distances(weights: LearnedWeights, differences: FloatArray) -> FloatArray:
    """Return K(x, x) + K(z, z) - 2 K(x, z) for rows that differ in one feature only.

    The last axis of `differences` has each feature's absolute difference.
    """
    distances = np.where(weights.is_category, np.minimum(differences, 1), differences)
    squares = distances * distances
    return (
        2 * weights.laplace_amplitude * (1 - exp(-distances * weights.laplace))
        + 2 * weights.rbf_amplitude * (1 - exp(-squares * weights.rbf))
        + distances * weights.additive
        + squares * weights.linear
    )
