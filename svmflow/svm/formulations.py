"""The five SVM formulations as dual problems (Chang and Lin, "LIBSVM", 2011).

`TrainingSpec` combines a formulation with the kernel and the solver settings.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from svmflow.kernels.definitions import Device, Kernel
from svmflow.solver.problem import Problem, Solution, StoppingCriteria
from svmflow.svm.model import Loss
from svmflow.utils.types import FloatArray, IndexArray, TargetArray

MAX_BOUND = 1e100  # Equivalent to an infinite C, but finite in sums and ratios.


@dataclass(frozen=True)
class DecisionFunctions:
    """One decision function per subproblem: sum(coefficient * K(row, x)) + bias."""

    coefficients: FloatArray  # One per row.
    biases: FloatArray
    bounds: FloatArray  # With hinge loss, the maximum |coefficient| of a row of weight 1.
    solution: Solution  # Objectives and KKT gaps are on the scale of `coefficients`.


class Formulation(Protocol):
    """Builds a dual problem, and converts its solution to decision functions.

    `y` is -1 or +1 for classification and real for regression. `starts` divides the rows into
    subproblems. Only classification has more than one, a subproblem per class pair.
    """

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem: ...

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions: ...


@dataclass(frozen=True)
class CSvc:
    C: float
    loss: Loss = "hinge"

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem:
        return _build_loss_problem(
            self.loss, row_indices, y, y * (_clip_bound(self.C) * sample_weight), starts
        )

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions:
        return _build_output(solution.coefficients, solution, self.C)


@dataclass(frozen=True)
class EpsilonSvr:
    C: float
    epsilon: float
    loss: Loss = "hinge"

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem:
        costs = _clip_bound(self.C) * sample_weight
        problem = _build_loss_problem(self.loss, row_indices, y.astype(float), costs, starts)
        return replace(problem, lower=-problem.upper, epsilon=float(self.epsilon))

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions:
        return _build_output(solution.coefficients, solution, self.C)


@dataclass(frozen=True)
class OneClass:
    nu: float

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem:
        problem = _build_box_problem(row_indices, np.zeros(len(row_indices)), sample_weight, starts)
        return replace(problem, totals=np.array([[self.nu * sample_weight.sum()]]))

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions:
        return _build_output(solution.coefficients, solution, 1.0)


@dataclass(frozen=True)
class NuSvc:
    nu: float

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem:
        problem = _build_box_problem(
            row_indices, np.zeros(len(row_indices)), y * sample_weight, starts
        )
        # Clip the totals: a fold of a feasible problem can lack a row of its minority class.
        max_terms = [self.nu * sample_weight / 2, problem.upper, -problem.lower]
        totals = np.add.reduceat(max_terms, starts[:-1], axis=1).min(axis=0)
        return replace(_add_sum_constraints(problem, totals), compute_margins=_compute_margins)

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions:
        margins = np.maximum(_compute_margins(solution.biases), solution.kkt_gaps)
        scales = 1 / np.maximum(margins, 1 / MAX_BOUND)
        scaled = replace(
            solution,
            objectives=solution.objectives * scales * scales,
            kkt_gaps=solution.kkt_gaps * scales,
        )
        coefficients = solution.coefficients * scales.repeat(np.diff(problem.starts))
        return DecisionFunctions(
            coefficients, solution.biases.mean(axis=1) * scales, scales, scaled
        )

    @staticmethod
    def compute_max_nu(class_totals: FloatArray) -> float:
        """Return the largest feasible nu: each class needs nu / 2 of its pair's total weight."""
        totals = class_totals[class_totals > 0]
        return float(2 * totals.min() / (totals.min() + totals.max()))


@dataclass(frozen=True)
class NuSvr:
    C: float
    nu: float

    def build_problem(
        self, row_indices: IndexArray, y: FloatArray, sample_weight: FloatArray, starts: IndexArray
    ) -> Problem:
        bounds = _clip_bound(self.C) * sample_weight
        # Each row has two variables: above the tube and below it.
        problem = _build_box_problem(
            np.tile(row_indices, 2), np.tile(y, 2), np.concatenate([bounds, -bounds]), 2 * starts
        )
        return _add_sum_constraints(problem, np.array([self.nu * bounds.sum() / 2]))

    def convert_solution(self, problem: Problem, solution: Solution) -> DecisionFunctions:
        above, below = np.split(solution.coefficients, 2)
        return _build_output(above + below, solution, self.C)


def _clip_bound(C: float) -> float:
    return min(C, MAX_BOUND)


def _build_box_problem(
    row_indices: IndexArray, linear: FloatArray, signed_bounds: FloatArray, starts: IndexArray
) -> Problem:
    """Bound each variable between zero and its signed bound, with a sum of zero."""
    lower, upper = np.minimum(signed_bounds, 0), np.maximum(signed_bounds, 0)
    groups, totals = np.zeros(len(row_indices), np.int64), np.zeros((len(starts) - 1, 1))
    return Problem(row_indices, linear, lower, upper, groups, totals, starts)


def _build_loss_problem(
    loss: Loss,
    row_indices: IndexArray,
    linear: FloatArray,
    signed_costs: FloatArray,
    starts: IndexArray,
) -> Problem:
    """Use the costs as bounds for hinge loss, and as a ridge term for squared hinge loss."""
    if loss == "hinge":
        return _build_box_problem(row_indices, linear, signed_costs, starts)
    ridge = 0.5 / np.maximum(np.abs(signed_costs), 1 / MAX_BOUND)
    signed_bounds = np.copysign(MAX_BOUND, signed_costs)
    return replace(_build_box_problem(row_indices, linear, signed_bounds, starts), ridge=ridge)


def _add_sum_constraints(problem: Problem, totals: FloatArray) -> Problem:
    """Constrain each subproblem's positive and negative variables to sum to +total and -total."""
    groups = (problem.lower < 0).astype(np.int64)
    return replace(problem, groups=groups, totals=np.column_stack([totals, -totals]))


def _build_output(coefficients: FloatArray, solution: Solution, C: float) -> DecisionFunctions:
    biases = solution.biases.sum(axis=1) / solution.biases.shape[1]
    return DecisionFunctions(coefficients, biases, np.full(len(biases), _clip_bound(C)), solution)


def _compute_margins(biases: FloatArray) -> FloatArray:
    return (biases[:, 1] - biases[:, 0]) / 2


@dataclass(frozen=True)
class TrainingSpec:
    formulation: Formulation
    kernel: Kernel
    # If set, y contains class indices and each class pair is a subproblem.
    class_count: int | None = None
    class_weights: Literal["balanced"] | tuple[float, ...] | None = None
    stopping: StoppingCriteria = field(default_factory=StoppingCriteria)
    solver: Literal["smo", "slsqp"] = "smo"
    matrix_megabytes: float = 512  # A larger kernel matrix is never stored.
    device: Device = "cpu"  # Computes the kernel products, of the fit and of its predictions.

    @property
    def max_stored_megabytes(self) -> float:
        """Zero on a GPU, which recomputes entries faster than the CPU reads stored ones."""
        return self.matrix_megabytes if self.device == "cpu" else 0

    @property
    def has_squared_loss(self) -> bool:
        return isinstance(self.formulation, CSvc | EpsilonSvr) and self.formulation.loss != "hinge"

    def apply_class_weights(self, y: TargetArray, sample_weight: FloatArray) -> FloatArray:
        """Return `sample_weight` multiplied by the weight of each row's class."""
        if self.class_weights is None:
            return sample_weight
        is_balanced = self.class_weights == "balanced"
        class_weights = compute_balanced_weights(y) if is_balanced else np.array(self.class_weights)
        return sample_weight * class_weights[y]


def compute_balanced_weights(y: IndexArray) -> FloatArray:
    """Return class weights that give every class present in `y` the same total weight."""
    counts = np.bincount(y)
    return len(y) / (np.count_nonzero(counts) * np.maximum(counts, 1))
