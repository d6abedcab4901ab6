"""The dual problem of every SVM formulation, and its solution.

Minimize c K c / 2 - linear · c + epsilon |c|₁, subject to lower <= c <= upper and a fixed sum of c
in each group. c is LIBSVM's y * alpha, and the negative gradient is linear - K c. I_up contains the
variables below their upper bound, and I_low those above their lower bound. The KKT gap is the
largest, over the groups, of the maximum negative gradient in I_up minus the minimum in I_low, each
less the one-sided derivative of the L1 term. It is at most zero at the optimum.

Small independent subproblems, such as those of the class pairs, are batched in one `Problem` to
amortize Python's overhead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from svmflow.utils.types import FloatArray, IndexArray

# Why a solution's gap is above `tol`.
StopReason = Literal["steps", "time", "rounding", "margin"]


@dataclass(frozen=True)
class Problem:
    rows: IndexArray  # Each variable's row of the kernel matrix. Rows may repeat.
    linear: FloatArray
    lower: FloatArray  # lower <= 0 <= upper.
    upper: FloatArray
    groups: IndexArray  # Numbered from 0 in each subproblem.
    totals: FloatArray  # Shape (n_subproblems, n_groups).
    starts: IndexArray  # Each subproblem's first variable, then the number of variables.
    # Maps the biases to the divisor of each subproblem's solution, and so of its gap.
    compute_margins: Callable[[FloatArray], FloatArray] = lambda biases: np.ones(len(biases))
    ridge: FloatArray | None = None  # Added to K's diagonal. A subproblem's rows are then unique.
    epsilon: float = 0.0

    def get_slice(self, subproblem: int) -> slice:
        return slice(self.starts[subproblem], self.starts[subproblem + 1])

    def extract_subproblem(self, subproblem: int) -> "Problem":
        span = self.get_slice(subproblem)
        return replace(
            self,
            rows=self.rows[span],
            linear=self.linear[span],
            lower=self.lower[span],
            upper=self.upper[span],
            groups=self.groups[span],
            totals=self.totals[subproblem : subproblem + 1],
            starts=self.starts[subproblem : subproblem + 2] - span.start,
            ridge=None if self.ridge is None else self.ridge[span],
        )

    def compute_target_gaps(self, biases: FloatArray, tol: float) -> FloatArray:
        return tol * np.minimum(self.compute_margins(biases), 1)


@dataclass(frozen=True)
class StoppingCriteria:
    tol: float = 1e-3
    max_iter: int | None = None  # The default exceeds what a well-posed problem needs.
    deadline: float = math.inf  # In time.time(), the only clock that a cluster's machines share.


@dataclass(frozen=True)
class Solution:
    coefficients: FloatArray
    biases: FloatArray  # The mean negative gradient of the free variables, by subproblem and group.
    objectives: FloatArray  # This field and the next two have one value per subproblem.
    kkt_gaps: FloatArray  # Including the bound on rounding errors.
    iteration_counts: IndexArray
    stop_reasons: dict[int, StopReason]  # For the subproblems that did not converge.

    def update_subproblem(self, problem: Problem, subproblem: int, solution: "Solution") -> None:
        """Copy in the `solution` of one subproblem."""
        self.coefficients[problem.get_slice(subproblem)] = solution.coefficients
        self.biases[subproblem] = solution.biases[0]
        self.objectives[subproblem] = solution.objectives[0]
        self.kkt_gaps[subproblem] = solution.kkt_gaps[0]
        self.iteration_counts[subproblem] = solution.iteration_counts[0]
        if solution.stop_reasons:
            self.stop_reasons[subproblem] = solution.stop_reasons[0]
