"""Partial derivatives of the decision function of a model with the Laplace kernel."""

import numpy as np
from numba import types

from svmflow.kernels.compiling import compile_loop, make_readonly_type, make_writable_type
from svmflow.kernels.expansion import Expansion
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.types import FloatArray, IndexArray, is_sparse


def compute_squared_gradients(
    model: SupportVectorModel, X: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the squared right and left derivatives over gamma ** 2, summed over the outputs.

    Each has shape (n_features, n_samples). They differ where a support vector has the same
    feature value as the sample.
    """
    assert model.kernel.uses_l1
    solution, vector_count = model.solution, model.support_vectors.shape[0]
    squares = np.zeros((2, X.shape[1], len(X)))
    if vector_count:
        indices = np.arange(vector_count)
        identity_expansion = Expansion(
            model.kernel,
            model.support_vectors,
            indices,
            indices,
            np.ones(vector_count),
            np.zeros(vector_count),
        )
        _accumulate_squares(
            np.ascontiguousarray(X.T),
            model.support_vectors.toarray()
            if is_sparse(model.support_vectors)
            else model.support_vectors,
            np.ascontiguousarray(identity_expansion.evaluate(X, model.tol)),
            np.searchsorted(solution.output_indices, np.arange(len(solution.biases) + 1)),
            solution.support_vector_indices,
            solution.coefficients,
            np.empty((2 * X.shape[1] + 1, len(X))),
            squares,
        )
    return squares[0], squares[1]


_MATRIX_TYPE, _INDICES_TYPE = make_readonly_type(types.float64, 2), make_readonly_type(types.int64)
_OUTPUT_TYPES = make_writable_type(types.float64, 2), make_writable_type(types.float64, 3)


@compile_loop(
    (
        _MATRIX_TYPE,
        _MATRIX_TYPE,
        _MATRIX_TYPE,
        _INDICES_TYPE,
        _INDICES_TYPE,
        make_readonly_type(types.float64),
        *_OUTPUT_TYPES,
    )
)
def _accumulate_squares(
    coordinates: FloatArray,
    support_vectors: FloatArray,
    kernel_values: FloatArray,
    starts: IndexArray,
    support_vector_indices: IndexArray,
    coefficients: FloatArray,
    sums: FloatArray,
    squares: FloatArray,
) -> None:
    """Add each output's squared derivatives to `squares`.

    A derivative is the sum of the terms whose support vector has a larger feature value than the
    sample, minus the sum of the others. The sums start as if every support vector were zero, so
    only nonzero values cost time.
    """
    feature_count, sample_count = coordinates.shape
    total = sums[2 * feature_count]
    for output in range(len(starts) - 1):
        sums[:] = 0.0
        for term in range(starts[output], starts[output + 1]):
            kernel, coefficient = kernel_values[support_vector_indices[term]], coefficients[term]
            for sample in range(sample_count):
                total[sample] += coefficient * kernel[sample]
            for feature in range(feature_count):
                vector_value = support_vectors[support_vector_indices[term], feature]
                if vector_value == 0:
                    continue
                feature_values, above, not_below = (
                    coordinates[feature],
                    sums[feature],
                    sums[feature_count + feature],
                )
                for sample in range(sample_count):
                    sample_value, term_value = feature_values[sample], coefficient * kernel[sample]
                    above[sample] += (term_value if vector_value > sample_value else 0.0) - (
                        term_value if sample_value < 0 else 0.0
                    )
                    not_below[sample] += (term_value if vector_value >= sample_value else 0.0) - (
                        term_value if sample_value <= 0 else 0.0
                    )
        for feature in range(feature_count):
            for sample in range(sample_count):
                sample_value, term_sum = coordinates[feature, sample], total[sample]
                right_derivative = 2 * sums[feature, sample] + (
                    term_sum if sample_value < 0 else -term_sum
                )
                left_derivative = 2 * sums[feature_count + feature, sample] + (
                    term_sum if sample_value <= 0 else -term_sum
                )
                squares[0, feature, sample] += right_derivative * right_derivative
                squares[1, feature, sample] += left_derivative * left_derivative
