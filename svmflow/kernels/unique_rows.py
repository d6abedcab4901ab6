"""Find duplicate rows by hashing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.utils.math import mix_bits
from svmflow.utils.types import BoolArray, FeatureMatrix, IndexArray, is_sparse

_BATCH_VALUES = 2**15


def find_unique_rows(
    X: FeatureMatrix, targets: NDArray[Any] | None = None
) -> tuple[IndexArray, IndexArray]:
    """Return the first index of each unique (row, target), ascending, and the inverse indices."""
    row_count = X.shape[0]
    targets = np.zeros(row_count) if targets is None else targets.astype(np.float64)
    keys = _hash_rows(X) + mix_bits(targets.view(np.uint64))
    sorted_keys = np.sort(keys)
    if (sorted_keys[1:] != sorted_keys[:-1]).all():
        return np.arange(row_count), np.arange(row_count)

    order = np.argsort(keys, kind="stable")
    collisions = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1]) + 1
    rows, previous_rows = order[collisions], order[collisions - 1]
    is_new_row = np.ones(row_count, bool)
    is_new_row[collisions] = _compare_rows(X, rows, previous_rows) | (
        targets[rows] != targets[previous_rows]
    )
    first_indices = np.empty(row_count, np.int64)
    first_indices[order] = order[is_new_row][np.cumsum(is_new_row) - 1]
    is_first = first_indices == np.arange(row_count)
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first_indices]


def _hash_rows(X: FeatureMatrix) -> NDArray[np.uint64]:
    if is_sparse(X):
        summands = _fold_bits(X.data) * _compute_multipliers(X.indices)
        return np.diff(np.cumulative_sum(summands, include_initial=True)[X.indptr])
    hashes = np.empty(len(X), np.uint64)
    multipliers = _compute_multipliers(np.arange(X.shape[1]))
    batch_size = _BATCH_VALUES // X.shape[1] + 1
    for start in range(0, len(X), batch_size):
        batch = slice(start, start + batch_size)
        hashes[batch] = np.einsum("ij,j->i", _fold_bits(X[batch]), multipliers)
    return hashes


def _compare_rows(X: FeatureMatrix, rows: IndexArray, other_rows: IndexArray) -> BoolArray:
    if is_sparse(X):
        return np.diff((X[rows] != X[other_rows]).indptr) > 0
    batch_size = _BATCH_VALUES // X.shape[1] + 1
    batches = [slice(start, start + batch_size) for start in range(0, len(rows), batch_size)]
    return np.concatenate(
        [(X[rows[batch]] != X[other_rows[batch]]).any(axis=1) for batch in batches]
    )


def _fold_bits(values: NDArray[np.float64]) -> NDArray[Any]:
    """Round numbers differ only in their high bits, which a multiplication would discard."""
    bits = values.view(np.uint64)
    return bits ^ (bits >> 32)


def _compute_multipliers(features: NDArray[Any]) -> NDArray[np.uint64]:
    return mix_bits(features.astype(np.uint64) + 1) | np.uint64(1)
