"""`MergedRows` merges duplicate rows with equal targets into one row with their summed weight.

Train an SVM: build its dual problems, solve them and collect the support vectors.
"""

from dataclasses import dataclass, replace

import numpy as np

from svmflow.errors import InputError
from svmflow.kernels.computed import ComputedMatrix
from svmflow.kernels.definitions import validate_device
from svmflow.kernels.factory import build_kernel_matrix, move_to_device
from svmflow.kernels.matrix import CachedMatrix, KernelMatrix, StoredMatrix
from svmflow.kernels.sharded import shard_matrix
from svmflow.kernels.unique_rows import find_unique_rows
from svmflow.parallel.workers import Workers
from svmflow.solver.problem import Problem
from svmflow.solver.slsqp import solve_with_slsqp, validate_slsqp_size
from svmflow.solver.solve import solve
from svmflow.svm.formulations import DecisionFunctions, TrainingSpec
from svmflow.svm.model import DualSolution, SupportVectorModel
from svmflow.svm.multiclass import ClassPairs
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, TargetArray, is_sparse

# The squared loss reads each entry several times. From this many multiply-adds per entry, and this
# many rows, one fit is faster if it stores the matrix.
_MIN_CACHED_ENTRY_WORK, _MIN_CACHED_ROWS = 60, 513


@dataclass(frozen=True)
class MergedRows:
    unique_indices: IndexArray  # First row index of each set of duplicates with a positive weight.
    weights: FloatArray
    inverse_indices: IndexArray  # Merged index of each row, or -1 if its weight is zero.
    sample_weight: FloatArray

    @classmethod
    def from_data(cls, X: FeatureMatrix, y: TargetArray, sample_weight: FloatArray) -> "MergedRows":
        unique_indices, merged_indices = find_unique_rows(X, y)
        weights = np.bincount(merged_indices, sample_weight).astype(np.float64, copy=False)
        has_weight = weights > 0
        inverse_indices = np.where(
            sample_weight > 0, (np.cumsum(has_weight) - 1)[merged_indices], -1
        )
        return cls(unique_indices[has_weight], weights[has_weight], inverse_indices, sample_weight)

    def distribute_coefficients(
        self, merged_indices: IndexArray, coefficients: FloatArray, bounds: FloatArray
    ) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Distribute each merged row's coefficient over its duplicates, in proportion to weight.

        `bounds` are per unit of weight. Returns three arrays with an entry per duplicate: its
        position in `merged_indices`, its row index and its coefficient.
        """
        weighted_rows = np.flatnonzero(self.inverse_indices >= 0)
        if len(weighted_rows) == len(self.unique_indices):
            row_indices = np.empty(len(weighted_rows), np.int64)
            row_indices[self.inverse_indices[weighted_rows]] = weighted_rows
            return np.arange(len(merged_indices)), row_indices[merged_indices], coefficients
        weighted_rows = weighted_rows[
            np.argsort(self.inverse_indices[weighted_rows], kind="stable")
        ]
        duplicate_counts = np.bincount(self.inverse_indices[weighted_rows])
        source_indices = np.repeat(np.arange(len(merged_indices)), duplicate_counts[merged_indices])
        offsets = np.arange(len(source_indices)) - np.searchsorted(source_indices, source_indices)
        row_indices = weighted_rows[
            (np.cumsum(duplicate_counts) - duplicate_counts)[merged_indices[source_indices]]
            + offsets
        ]
        # Use fractions of the bound, so that duplicates of a bounded row are exactly at theirs.
        bound_fractions = coefficients / (bounds * self.weights[merged_indices])
        return (
            source_indices,
            row_indices,
            bound_fractions[source_indices]
            * (bounds[source_indices] * self.sample_weight[row_indices]),
        )


def train_svm(
    spec: TrainingSpec,
    X: FeatureMatrix,
    y: TargetArray,
    sample_weight: FloatArray,
    workers: Workers,
    initial_solution: DualSolution | None = None,
    matrix: KernelMatrix | None = None,
) -> SupportVectorModel:
    """Fit an SVM to the rows with a positive weight.

    `initial_solution` is a warm start. `matrix` is the kernel matrix of `X`, if already built.
    """
    validate_device(spec.device)
    if spec.solver == "slsqp":
        validate_slsqp_size(len(y))
    if not is_sparse(X):
        X = np.ascontiguousarray(X, np.float64)
    merged = MergedRows.from_data(X, y, spec.apply_class_weights(y, sample_weight))
    matrix_rows = merged.unique_indices
    if matrix is None and not spec.kernel.is_precomputed:
        X_unique = X if len(matrix_rows) == len(y) else X[matrix_rows]
        is_one_hinge_problem = spec.class_count in (None, 2) and not spec.has_squared_loss
        matrix = build_kernel_matrix(
            spec.kernel, X_unique, spec.max_stored_megabytes, is_one_hinge_problem
        )
        if isinstance(matrix, ComputedMatrix) and _is_worth_caching(spec, matrix):
            matrix = CachedMatrix(matrix)
        matrix_rows = np.arange(len(matrix_rows))
    matrix = move_to_device(matrix or StoredMatrix(X), spec.device)
    job = _TrainingJob(
        spec, matrix, matrix_rows, y[merged.unique_indices], merged, initial_solution
    )

    if spec.class_count is None:
        merged_indices, starts = np.arange(len(matrix_rows)), np.array([0, len(matrix_rows)])
        results = [job.solve(np.zeros(1, np.int64), merged_indices, job.y, starts, workers)]
        solution = _assemble_solution(results, merged, np.zeros(1))
    else:
        pairs = ClassPairs.from_labels(job.y, spec.class_count)
        batches = pairs.split_into_batches(_get_batch_row_count(spec, X))
        sizes = pairs.count_rows(batches[0]) if batches else np.zeros(1, np.int64)
        entry_count = max(
            int(np.square(sizes).sum()), int(np.sort(pairs.class_sizes)[-2:].sum()) ** 2
        )
        results = workers.map(_solve_pairs, (job, pairs), batches, entry_count)
        # A class with no weighted rows gets a bias that loses the vote to any class with rows.
        has_rows = np.sign(pairs.class_sizes).astype(float)
        solution = _assemble_solution(
            results, merged, has_rows[pairs.second_classes] - has_rows[pairs.first_classes]
        )
    vectors = np.empty((0, 0)) if spec.kernel.is_precomputed else X[solution.support]
    return SupportVectorModel(spec.kernel, vectors, solution, spec.stopping.tol, spec.device)


def _is_worth_caching(spec: TrainingSpec, matrix: ComputedMatrix) -> bool:
    return (
        spec.has_squared_loss
        and spec.class_count in (None, 2)  # A pair of many classes reads little of the matrix.
        and matrix.row_count >= _MIN_CACHED_ROWS
        and matrix.estimate_work(1, 1) >= _MIN_CACHED_ENTRY_WORK
        and CachedMatrix.can_store(matrix, spec.max_stored_megabytes)
    )


def _get_batch_row_count(spec: TrainingSpec, X: FeatureMatrix) -> int:
    """Limit a batch: its block stores each dense row, or else an entry per pair of rows."""
    if spec.solver == "slsqp":
        return 1
    if is_sparse(X) or spec.kernel.is_sum or spec.kernel.learned:
        return 2**11
    return min(max(2**20 // X.shape[1], 2**11), 2**14)


@dataclass(frozen=True)
class _BatchResult:
    output_indices: IndexArray  # The outputs that this batch solved.
    output: DecisionFunctions  # Contains only the nonzero coefficients.
    merged_indices: IndexArray  # Merged row of each coefficient.
    subproblem_indices: IndexArray  # Position of each coefficient's output in `output_indices`.


@dataclass(frozen=True)
class _TrainingJob:
    spec: TrainingSpec
    matrix: KernelMatrix
    matrix_rows: IndexArray  # Kernel matrix row of each merged row.
    y: TargetArray
    merged: MergedRows
    initial_solution: DualSolution | None

    def solve(
        self,
        output_indices: IndexArray,
        merged_indices: IndexArray,
        y: FloatArray,
        starts: IndexArray,
        workers: Workers,
    ) -> _BatchResult:
        spec, matrix = self.spec, shard_matrix(self.matrix, workers)
        sample_weight = self.merged.weights[merged_indices]
        problem = spec.formulation.build_problem(
            self.matrix_rows[merged_indices], y, sample_weight, starts
        )
        if problem.ridge is not None and not spec.kernel.is_semidefinite:
            raise InputError(
                "loss squared_hinge may have no optimum with kernel sigmoid, or with poly and a "
                "negative coef0. Set loss to hinge, or choose another kernel."
            )
        if spec.solver == "slsqp":
            solution = solve_with_slsqp(problem, matrix, spec.stopping)
        else:
            initial_coefficients = self._map_initial_solution(output_indices, problem)
            solution = solve(problem, matrix, spec.stopping, workers.progress, initial_coefficients)
        output = spec.formulation.convert_solution(problem, solution)
        support = np.flatnonzero(output.coefficients != 0)
        nonzero_coefficients = output.coefficients[support]
        output = replace(
            output,
            coefficients=nonzero_coefficients,
            solution=replace(output.solution, coefficients=nonzero_coefficients),
        )
        subproblem_indices = np.arange(len(output_indices)).repeat(np.diff(starts))[support]
        return _BatchResult(output_indices, output, merged_indices[support], subproblem_indices)

    def _map_initial_solution(
        self, output_indices: IndexArray, problem: Problem
    ) -> FloatArray | None:
        """Return the warm start's coefficients in the order of `problem`'s variables."""
        if (initial := self.initial_solution) is None:
            return None
        output_range = [output_indices[0], output_indices[-1] + 1]
        terms = slice(*np.searchsorted(initial.output_indices, output_range))
        row_indices = initial.support[initial.support_vector_indices[terms]]
        merged_indices = self.merged.inverse_indices[row_indices]
        # Key each (output, row) pair. Keys ascend, and in NuSVR the sequence occurs twice.
        stride = self.matrix_rows[-1] + 1
        keys = output_indices.repeat(np.diff(problem.starts)) * stride + problem.rows
        unique_keys = keys[: keys.argmax() + 1]
        initial_keys = initial.output_indices[terms] * stride + self.matrix_rows[merged_indices]
        positions = np.searchsorted(unique_keys, initial_keys).clip(max=len(unique_keys) - 1)
        is_matched = (merged_indices >= 0) & (unique_keys[positions] == initial_keys)
        sums = np.bincount(positions, initial.coefficients[terms] * is_matched, len(unique_keys))
        return np.resize(sums.astype(float), len(keys))


def _solve_pairs(
    shared: tuple[_TrainingJob, ClassPairs], output_indices: IndexArray, workers: Workers
) -> _BatchResult:
    job, pairs = shared
    return job.solve(output_indices, *pairs.gather_rows(output_indices), workers)


def _assemble_solution(
    results: list[_BatchResult], merged: MergedRows, biases: FloatArray
) -> DualSolution:
    """Merge the batch results. `biases` supplies the outputs that no batch solved."""
    objectives, gaps, bounds = np.zeros((3, len(biases)))
    iteration_counts = np.zeros(len(biases), np.int64)
    stop_reasons = []
    for result in results:
        indices, output, solution = result.output_indices, result.output, result.output.solution
        biases[indices], bounds[indices] = output.biases, output.bounds
        iteration_counts[indices] = solution.iteration_counts
        objectives[indices], gaps[indices] = solution.objectives, solution.kkt_gaps
        stop_reasons += [
            (gaps[indices[subproblem]], reason)
            for subproblem, reason in solution.stop_reasons.items()
        ]
    no_indices = np.empty(0, np.int64)
    output_indices = np.concatenate(
        [no_indices, *(result.output_indices[result.subproblem_indices] for result in results)]
    )
    source_indices, row_indices, coefficients = merged.distribute_coefficients(
        np.concatenate([no_indices, *(result.merged_indices for result in results)]),
        np.concatenate([np.empty(0), *(result.output.coefficients for result in results)]),
        bounds[output_indices],
    )
    is_support = np.bincount(row_indices) > 0
    return DualSolution(
        support=np.flatnonzero(is_support),
        support_vector_indices=(np.cumsum(is_support) - 1)[row_indices],
        output_indices=output_indices[source_indices],
        coefficients=coefficients,
        biases=biases,
        objectives=objectives,
        kkt_gaps=gaps,
        iteration_counts=iteration_counts,
        stop_reason=max(stop_reasons)[1] if stop_reasons else None,
    )
