"""A fitted SVM: its dual solution and its decision function.

Decision values are computed in batches, to bound memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from svmflow.kernels.definitions import Device, Kernel, KernelTerm
from svmflow.parallel.workers import Workers
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

Loss = Literal["hinge", "squared_hinge"]
LOSSES: tuple[Loss, ...] = get_args(Loss)


_STOP_MESSAGES = {
    "steps": "the solver reached its step limit at a KKT gap of {gap:.3g}, above tol = {tol:g}.",
    "time": "the solver ran out of time at a KKT gap of {gap:.3g}, above tol = {tol:g}.",
    "rounding": (
        "float64 cannot tell whether the KKT gap is within tol = {tol:g}: it may be {gap:.3g}. "
        "The likely cause is features of a huge size, a huge C, or a tiny tol."
    ),
    "margin": (
        "the classes overlap too much for so small a nu, and leave almost no margin: the KKT gap "
        "is {gap:.3g}, above tol = {tol:g}."
    ),
}


@dataclass(frozen=True)
class DualSolution:
    """The nonzero dual coefficients and the convergence status of each decision function.

    There is one decision function (output) per class pair, or one in total without classes. Term
    t adds coefficients[t] * K(support vector support_vector_indices[t], x) to output
    output_indices[t]. Terms are sorted by output.
    """

    support: IndexArray  # Training row index of each support vector, ascending.
    support_vector_indices: IndexArray
    output_indices: IndexArray
    coefficients: FloatArray
    biases: FloatArray  # This field and the next three have one value per output.
    objectives: FloatArray
    kkt_gaps: FloatArray
    iteration_counts: IndexArray
    stop_reason: str | None = (
        None  # Why the largest gap exceeds `tol`. None if the solver converged.
    )

    def summarize(self) -> dict[str, float]:
        """Return the solver metrics: objectives are summed and the KKT gap is the maximum."""
        return {
            "objective": float(self.objectives.sum()),
            "kkt_gap": float(self.kkt_gaps.max()),
            "support_vectors": len(self.support),
            **({"bias": float(self.biases[0])} if len(self.biases) == 1 else {}),
        }

    def format_warning(self, tol: float) -> str | None:
        """Return the convergence warning, or None if the solver converged."""
        if self.stop_reason is None:
            return None
        return _STOP_MESSAGES[self.stop_reason].format(gap=self.kkt_gaps.max(), tol=tol)


if TYPE_CHECKING:
    from svmflow.kernels.expansion import Expansion, SumExpansion

_MAX_BATCH_VALUES = 2**21  # With many classes, all decision values would not fit in memory.
_MAX_BATCH_ENTRIES = 2**28  # About 0.1 s of work, which amortizes a Dask task's overhead.
_MIN_BATCH_ROWS = 8192  # Enough panels for many threads.
_GPU_BATCH_FACTOR = 8  # Each batch copies its weights to the GPU.
LOCAL_WORKERS = Workers()


@dataclass(frozen=True)
class SupportVectorModel:
    kernel: Kernel
    support_vectors: FeatureMatrix
    solution: DualSolution
    tol: float
    device: Device = "cpu"  # Computes the decision values. A model file does not record it.

    def to_device(self, device: Device) -> "SupportVectorModel":
        return self if device == self.device else replace(self, device=device)

    def compute_decision_values(
        self, X: FeatureMatrix, workers: Workers = LOCAL_WORKERS
    ) -> FloatArray:
        """Return decision values of shape (n_samples, n_outputs)."""
        return self.map_decision_values(np.transpose, X, workers=workers)

    def map_decision_values(
        self,
        transform: Callable[..., Any],
        X: FeatureMatrix,
        *row_arrays: Any,
        workers: Workers = LOCAL_WORKERS,
        signs_only: bool = False,
    ) -> Any:
        """Return `transform(decision_values, *row_arrays)`, concatenated over batches of `X`.

        `transform` receives decision values of shape (n_outputs, batch_size), and returns an
        array or a tuple of arrays.
        """
        row_count, vector_count = X.shape[0], len(self.solution.support)
        values_per_row = (
            len(self.solution.biases)
            if self.kernel.is_precomputed
            else self._expansion.values_per_sample
        )
        scale = _GPU_BATCH_FACTOR if self.device == "cuda" else 1
        batch_size = min(
            scale * _MAX_BATCH_VALUES // values_per_row,
            scale * max(_MAX_BATCH_ENTRIES // (vector_count + 1), _MIN_BATCH_ROWS),
        )
        batch_size += 64 - batch_size % 64  # Round up to whole panels.
        if row_count <= batch_size:
            return _evaluate_batch((self, transform, signs_only), [X, *row_arrays], workers)
        batches = [
            [array[start : start + batch_size] for array in (X, *row_arrays)]
            for start in range(0, row_count, batch_size)
        ]
        results = workers.map(
            _evaluate_batch, (self, transform, signs_only), batches, batch_size * vector_count
        )
        if isinstance(results[0], tuple):
            return tuple(map(np.concatenate, zip(*results, strict=True)))
        return np.concatenate(results)

    def warm_up(self) -> None:
        """Compile every loop that decision values can need."""
        self._expansion.warm_up()

    def build_coefficient_matrix(self) -> Any:
        """Return the dual coefficients as a sparse matrix of shape (n_outputs, n_SV)."""
        from scipy.sparse import csr_array

        solution = self.solution
        shape = (len(solution.biases), len(solution.support))
        return csr_array(
            (solution.coefficients, (solution.output_indices, solution.support_vector_indices)),
            shape,
        )

    def split_terms(self) -> list[tuple[KernelTerm, "SupportVectorModel"]]:
        """Return each kernel term, with a model of `X[:, term.columns]` that has zero biases.

        The decision values of these models, plus `solution.biases`, add up to those of this one.
        """
        from svmflow.kernels.factory import select_columns  # Lazy: it imports numba.

        solution, models = self.solution, []
        for term in self.kernel.list_terms(self.support_vectors.shape[1]):
            term_solution = replace(
                solution,
                coefficients=term.weight * solution.coefficients,
                biases=np.zeros_like(solution.biases),
            )
            vectors = select_columns(self.support_vectors, term)
            model = replace(
                self, kernel=term.kernel, support_vectors=vectors, solution=term_solution
            )
            models.append((term, model))
        return models

    def _evaluate_expansion(self, X: FeatureMatrix, signs_only: bool) -> FloatArray:
        if self.kernel.is_precomputed:
            return (
                self.build_coefficient_matrix() @ X[:, self.solution.support].T
                + self.solution.biases[:, None]
            )
        return self._expansion.evaluate(X, self.tol, signs_only)

    @cached_property
    def _expansion(self) -> "Expansion | SumExpansion":
        from svmflow.kernels.expansion import Expansion, SumExpansion  # Lazy: they import numba.
        from svmflow.kernels.factory import merge_linear_term

        solution, kernel = self.solution, merge_linear_term(self.kernel, self.support_vectors)
        if kernel.is_sum:
            operands = self.support_vectors, self.build_coefficient_matrix(), solution.biases
            return SumExpansion(kernel, *operands, self.device)
        terms = solution.support_vector_indices, solution.output_indices, solution.coefficients
        return Expansion(kernel, self.support_vectors, *terms, solution.biases, self.device)

    def __getstate__(self) -> dict[str, Any]:
        # The expansion's memory layout is specific to the processor, and it is cheap to rebuild.
        return {name: value for name, value in vars(self).items() if name != "_expansion"}


def _evaluate_batch(
    shared: tuple[SupportVectorModel, Callable[..., Any], bool], batch: list[Any], workers: Workers
) -> Any:
    model, transform, signs_only = shared
    X, *row_arrays = batch
    return transform(model._evaluate_expansion(X, signs_only), *row_arrays)
