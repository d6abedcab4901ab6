"""A kernel matrix whose products are sharded by row across the workers of a cluster."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from svmflow.kernels.additive import SumMatrix
from svmflow.kernels.computed import ComputedMatrix
from svmflow.kernels.matrix import Block, KernelMatrix, Product
from svmflow.parallel.workers import Workers
from svmflow.utils.types import FloatArray, IndexArray

if TYPE_CHECKING:
    from svmflow.parallel.dask_cluster import Tasks

# In multiply-adds: about what one core does during a round trip through the scheduler.
MIN_REMOTE_WORK = 3e8


def shard_matrix(matrix: KernelMatrix, workers: Workers) -> KernelMatrix:
    """Return the form of `matrix` that one fit on `workers` should use."""
    if isinstance(matrix, SumMatrix):
        return matrix.map_providers(lambda provider: shard_matrix(provider, workers))
    if workers.tasks is not None and isinstance(matrix, ComputedMatrix):
        return ShardedMatrix(matrix, workers.tasks)
    return matrix


class ShardedMatrix:
    """Bit-identical to `local`, since a row's sum does not depend on the worker."""

    def __init__(
        self, local: ComputedMatrix, tasks: "Tasks", float64_matrix: "ShardedMatrix | None" = None
    ) -> None:
        self.local = local
        self.tasks = tasks
        self._float64_matrix = float64_matrix

    @cached_property
    def remote(self) -> Any:
        """The matrix on the cluster. It is uploaded on first use, once for both precisions."""
        return (
            self.tasks.upload(self.local)
            if self._float64_matrix is None
            else self._float64_matrix.remote
        )

    def build_block(self, rows: IndexArray) -> Block:
        return self.local.build_block(rows)

    def prepare_product(self, rows: IndexArray) -> Product:
        return ShardedProduct(self, rows, is_float32=self._float64_matrix is not None)

    def to_float32(self) -> "ShardedMatrix":
        local = self.local.to_float32()
        return (
            self if local is self.local else ShardedMatrix(local, self.tasks, float64_matrix=self)
        )

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self.local.estimate_errors(rows)

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self.local.get_magnitude_bounds(columns)


class ShardedProduct:
    def __init__(self, matrix: ShardedMatrix, rows: IndexArray, is_float32: bool) -> None:
        self._matrix = matrix
        self._rows = rows
        self._is_float32 = is_float32
        self._local = matrix.local.prepare_product(rows)

    @cached_property
    def _shards(self) -> list[Any]:
        tasks, remote = self._matrix.tasks, self._matrix.remote
        addresses = tasks.list_thread_addresses()
        return [
            tasks.submit(_prepare_shard, remote, rows, self._is_float32, worker_address=address)
            for address, rows in zip(
                addresses, np.array_split(self._rows, len(addresses)), strict=True
            )
        ]

    def __call__(self, columns: IndexArray, weights: FloatArray) -> FloatArray:
        if self._matrix.local.estimate_work(len(self._rows), len(columns)) < MIN_REMOTE_WORK:
            return self._local(columns, weights)
        return self.submit_to_workers(columns, weights)

    def submit_to_workers(self, columns: IndexArray, weights: FloatArray) -> FloatArray:
        return np.concatenate(
            self._matrix.tasks.call_remote_functions(self._shards, columns, weights)
        )


def _prepare_shard(matrix: ComputedMatrix, rows: IndexArray, is_float32: bool) -> Product:
    return (matrix.to_float32() if is_float32 else matrix).prepare_product(rows)
