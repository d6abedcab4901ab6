"""The ONNX counterpart of `svm`: decision values, votes and calibrated probabilities."""

import operator
from functools import reduce

import numpy as np

from svmflow.errors import InputError
from svmflow.kernels.definitions import Kernel, LearnedWeights
from svmflow.model.onnx_graph import Tensor
from svmflow.model.terms import to_dense
from svmflow.svm.calibration import Calibration
from svmflow.svm.model import SupportVectorModel
from svmflow.svm.multiclass import build_pair_index_matrix, get_class_pairs, infer_class_count
from svmflow.utils.types import FloatArray

_MAX_DISCRETE_VALUES = 4


def compute_nonlinear_terms(X: Tensor, svm: SupportVectorModel) -> Tensor | None:
    """Return the nonlinear terms' part of the decision values, given the dense block `X`."""
    matrices = []
    for term in svm.kernel.list_terms(svm.support_vectors.shape[1]):
        if not term.kernel.is_linear and len(svm.solution.support):
            vectors = to_dense(svm.support_vectors[:, term.columns])
            matrix = _compute_kernel(X.take(np.arange(term.start, term.stop)), vectors, term.kernel)
            matrices.append(matrix if term.weight == 1 else matrix * float(term.weight))
    return _apply_coefficients(reduce(operator.add, matrices), svm) if matrices else None


def _compute_kernel(X: Tensor, vectors: FloatArray, kernel: Kernel) -> Tensor:
    if kernel.learned:
        return _compute_learned_kernel(X, vectors, kernel.learned)
    gamma = float(kernel.gamma)
    match kernel.name:
        case "rbf":
            return _compute_rbf_exponents(X, vectors, np.full(vectors.shape[1], gamma)).apply("Exp")
        case "laplace":
            return (_compute_l1_distances(X, vectors) * -gamma).apply("Exp")
        case "poly":
            return (X @ (gamma * vectors.T) + float(kernel.coef0)).apply("Pow", 1.0 * kernel.degree)
        case "sigmoid":
            return (X @ (gamma * vectors.T) + float(kernel.coef0)).apply("Tanh")
    raise InputError(f"kernel {kernel.name} has no ONNX form. Choose another kernel.", "kernel")


def _compute_rbf_exponents(X: Tensor, vectors: FloatArray, gammas: FloatArray) -> Tensor:
    center = vectors.mean(axis=0)  # It limits the cancellation in the expanded square.
    X, vectors = X - center, vectors - center
    weights = np.vstack([2 * (gammas * vectors).T, np.full(len(vectors), -1.0)])
    offsets = -(gammas * np.square(vectors)).sum(axis=1)
    return X.graph.concatenate([X, (X * X * gammas).sum()]).apply("Gemm", weights, offsets)


def _compute_learned_kernel(X: Tensor, vectors: FloatArray, weights: LearnedWeights) -> Tensor:
    """Return all terms but the linear one, which `compute_primal_weights` includes."""
    is_code = np.array(weights.is_category)
    laplace, rbf, additive = np.array([weights.laplace, weights.rbf, weights.additive])
    additive /= 2
    # A code starts as a mismatch, which adds nothing to the additive term.
    laplace_distances = X.graph.add_constant(laplace[is_code].sum())
    rbf_exponents, total = X.graph.add_constant(-rbf[is_code].sum()), X.graph.add_constant(0.0)
    if len(indices := np.flatnonzero(~is_code)):
        numbers, values = X.take(indices), vectors[:, indices]
        laplace_distances += _compute_l1_distances(
            numbers * laplace[indices], values * laplace[indices]
        )
        rbf_exponents += _compute_rbf_exponents(numbers, values, rbf[indices])
        numbers, values = numbers * additive[indices], values * additive[indices]
        total = abs(numbers).sum() + np.abs(values).sum(axis=1)
        total -= _compute_l1_distances(numbers, values)
    for index in np.flatnonzero(is_code):
        matches = X.take([index]).to_index().is_equal(vectors[:, index].astype(np.int64)).to_float()
        laplace_distances -= matches * laplace[index]
        rbf_exponents += matches * rbf[index]
        total += matches * additive[index]
    total += (-laplace_distances).apply("Exp") * float(weights.laplace_amplitude)
    return total + rbf_exponents.apply("Exp") * float(weights.rbf_amplitude)


def _compute_l1_distances(X: Tensor, vectors: FloatArray) -> Tensor:
    """Accumulate feature by feature, so that no tensor exceeds (n_rows, n_vectors)."""
    # A discrete feature has few distinct distances, which a matrix product distributes.
    uniques = [np.unique(column) for column in vectors.T]
    is_discrete = np.array([len(values) <= _MAX_DISCRETE_VALUES for values in uniques])
    continuous = np.flatnonzero(~is_discrete)
    if len(discrete := np.flatnonzero(is_discrete)):
        columns = discrete.repeat([len(uniques[index]) for index in discrete])
        values = np.concatenate([uniques[index] for index in discrete])
        distances = abs(X.take(columns) - values) @ (vectors[:, columns] == values).T.astype(float)
    else:
        distances = abs(X.take(continuous[:1]) - vectors[:, continuous[0]])
        continuous = continuous[1:]
    if not len(continuous):
        return distances

    def add_feature(index: Tensor, total: Tensor) -> Tensor:
        column = X.take(index.look_up(continuous[:, None]))
        return total + abs(column - index.look_up(vectors.T[continuous]))

    return X.graph.add_loop(len(continuous), distances, add_feature)


def _apply_coefficients(kernel_matrix: Tensor, svm: SupportVectorModel) -> Tensor:
    solution = svm.solution
    class_count = infer_class_count(len(solution.biases))
    if class_count <= 3:
        return kernel_matrix @ to_dense(svm.build_coefficient_matrix()).T
    # A support vector is in only its own class's pairs, so each class has one small dense block.
    first, second = get_class_pairs(class_count)
    pairs = solution.output_indices
    classes = np.where(solution.coefficients > 0, second[pairs], first[pairs])
    opponents, blocks = first[pairs] + second[pairs] - classes, []
    for class_index in range(class_count):
        is_member = classes == class_index
        members = solution.support_vector_indices[is_member]
        vectors = np.union1d(members, [0])  # Never empty.
        block = np.zeros((len(vectors), class_count))
        cells = np.searchsorted(vectors, members), opponents[is_member]
        np.add.at(block, cells, solution.coefficients[is_member])
        blocks.append(kernel_matrix.take(vectors) @ block)
    sums = kernel_matrix.graph.concatenate(blocks)
    return sums.take(first * class_count + second) + sums.take(second * class_count + first)


def _to_pair_matrices(second_wins: Tensor, class_count: int) -> Tensor:
    """Return for each row the matrix of class i's score against class j, with a zero diagonal."""
    is_second = np.tri(class_count, k=-1)
    scores = second_wins.take(build_pair_index_matrix(class_count))
    return scores * (is_second - is_second.T) + is_second.T


def decide_labels(decisions: Tensor, class_count: int, threshold: float) -> Tensor:
    """Return each row's class index as a float. A tied vote goes to the first class."""
    if class_count == 2:
        return (decisions > float(threshold)).to_float()
    votes = _to_pair_matrices((decisions > 0.0).to_float(), class_count).sum(2, keepdims=False)
    return votes.to_index().apply("ArgMax", axis=1).to_float()


def compute_probabilities(decisions: Tensor, calibration: Calibration, class_count: int) -> Tensor:
    graph = decisions.graph
    logits = (decisions * calibration.slopes + calibration.intercepts).clip(-30.0, 30.0)
    pair_probabilities = 1.0 / (1.0 + (-logits).apply("Exp"))
    if class_count == 2:
        return graph.concatenate([1.0 - pair_probabilities, pair_probabilities])
    # The system of `svm.coupling` is positive definite, so Gauss-Jordan needs no row exchanges.
    wins, identity = _to_pair_matrices(pair_probabilities, class_count), np.eye(class_count)
    system = 1.0 - wins * wins.apply("Transpose", perm=[0, 2, 1]) + (wins * wins).sum() * identity
    augmented = system.apply("Pad", [0, 0, 0, 0, 0, 1], 1.0)

    def eliminate_column(index: Tensor, matrices: Tensor) -> Tensor:
        row, column = (matrices.take(index.reshape(1), axis) for axis in (1, 2))
        factors = column - index.look_up(identity[:, :, None])
        return matrices - factors * (row / row.take(index.reshape(1), 2))

    solutions = graph.add_loop(class_count, augmented, eliminate_column).take(class_count, 2)
    solutions = solutions.apply("Max", 1e-15)
    return solutions / solutions.sum()
