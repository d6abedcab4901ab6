"""Pairwise coupling of class probabilities (Wu, Lin and Weng, 2004, method 2)."""

import numpy as np
from numba import types

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.svm.multiclass import infer_class_count
from svmflow.utils.types import FloatArray


def couple_pairwise_probabilities(pair_probabilities: FloatArray) -> FloatArray:
    """Map pair probabilities of shape (n_samples, n_pairs) to (n_samples, n_classes)."""
    class_count = infer_class_count(pair_probabilities.shape[1])
    probabilities = np.ones((len(pair_probabilities), class_count))
    _solve_coupling_systems(
        np.ascontiguousarray(pair_probabilities),
        np.empty((class_count, class_count)),
        probabilities,
    )
    probabilities = probabilities.clip(min=1e-15)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


@compile_inline
def _solve_by_elimination(system: FloatArray, right_side: FloatArray) -> None:
    """Solve a positive definite system in place, given its upper triangle.

    LAPACK is not used because its rounding depends on the processor.
    """
    for pivot in range(len(right_side)):
        for row in range(pivot + 1, len(right_side)):
            factor = system[pivot, row] / system[pivot, pivot]
            right_side[row] -= factor * right_side[pivot]
            target_row, pivot_row = system[row, row:], system[pivot, row:]
            for column in range(len(target_row)):
                target_row[column] -= factor * pivot_row[column]
    for row in range(len(right_side) - 1, -1, -1):
        remainder = right_side[row]
        for column in range(row + 1, len(right_side)):
            remainder -= system[row, column] * right_side[column]
        right_side[row] = remainder / system[row, row]


@compile_loop((make_readonly_type(types.float64, 2), *[make_writable_type(types.float64, 2)] * 2))
def _solve_coupling_systems(
    pair_probabilities: FloatArray, system: FloatArray, probabilities: FloatArray
) -> None:
    for sample in range(len(probabilities)):
        # Adding 1 to every entry fixes the sum and makes the system nonsingular.
        for class_index in range(len(system)):
            system[class_index, class_index] = 1.0
        pair = 0
        for first in range(len(system)):
            for second in range(first + 1, len(system)):
                probability = pair_probabilities[sample, pair]
                system[first, second] = 1 - probability * (1 - probability)
                system[first, first] += probability * probability
                system[second, second] += (1 - probability) * (1 - probability)
                pair += 1
        _solve_by_elimination(system, probabilities[sample])
