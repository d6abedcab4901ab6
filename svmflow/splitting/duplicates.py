"""Detect duplicate rows: exact copies, jittered copies, and rows interpolated by SMOTE."""

import numpy as np
lazy from scipy.sparse import coo_array, csgraph
lazy from scipy.spatial import KDTree

from svmflow.data.dataset import Dataset, combine_hashes, hash_cells, hash_rows
from svmflow.splitting.similarity import Similarity
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, Task

_BATCH_SIZE = 1000
_NEIGHBOR_COUNT = 64
# Radians from a straight line, by dimension count. In few dimensions, chance comes closer.
_MAX_ANGLES = {3: 0.01, 4: 0.02, 5: 0.03, 6: 0.05, 7: 0.08, 8: 0.1}


def detect_exact_duplicates(dataset: Dataset) -> IndexArray | None:
    """Return the index of each row's first copy, or None if chance explains the repeats."""
    hashes = hash_rows(dataset.features, dataset.targets)
    _, firsts, sets, sizes = np.unique(hashes, True, True, True)
    copy_count = 0
    # Oversampling copies one class, which the chance repeats of the others could hide.
    for members in _split_by_class(dataset, firsts):
        is_repeated, others = sizes[members] > 1, np.delete(sizes, members) > 1
        if len(members) < 5 or not (count := is_repeated.sum()):
            continue
        expected, near_misses = _estimate_chance_repeats(dataset.take(firsts[members]))
        rate, row_count = is_repeated.mean(), sizes[members].sum()
        # Correlated columns repeat more often than independent ones, hence the factor of 30.
        is_copied = count >= 30 * expected and near_misses <= count * max(0.03, 0.15 * rate)
        is_oversampled = len(others) > 50 and rate > max(0.5, 4 * others.mean())
        if is_copied or (is_oversampled and count > max(near_misses, expected)):
            copy_count += int(row_count) - len(members)
            # Fewer copies than 1% of the table and 5% of the class cannot move a score.
            if copy_count >= max(3, min(len(sets) / 100, row_count / 20)):
                return firsts[sets]
    return None


def detect_near_duplicates(dataset: Dataset, similarity: Similarity) -> IndexArray | None:
    """Return each row's cluster, if tight clusters reveal the target and their neighbors do not."""
    X, firsts, inverse = _project_rows(dataset)
    if X.shape[1] < 2 or len(X) < max(_NEIGHBOR_COUNT, 0.75 * len(similarity.row_indices)):
        return None
    tree, count = KDTree(X, balanced_tree=False), min(_NEIGHBOR_COUNT, len(X) // 4)

    def find_clusters(rows: IndexArray, radius: float) -> tuple[FloatArray, IndexArray, IndexArray]:
        """Return distances, neighbors, and how many neighbors precede a jump of 2x in distance."""
        distances, neighbors = tree.query(X[rows], count + 1, 0.2, distance_upper_bound=radius)
        ratios = distances[:, 2:].clip(max=radius) / distances[:, 1:-1]
        return distances, neighbors, (ratios.argmax(axis=1) + 1) * (ratios.max(axis=1) >= 2)

    for members in (classes := _split_by_class(dataset, firsts)):
        probes = members[: 20 + _BATCH_SIZE // len(classes)]
        distances, neighbors, sizes = find_clusters(probes, np.inf)
        if len(hits := np.flatnonzero(sizes)) < max(10, len(probes) / 4):
            continue
        rows, inside, outside = (neighbors[hits, rank] for rank in (0, 1, sizes[hits] + 1))
        pairs = firsts[rows], firsts[inside]
        # Rows that are far apart in some numeric column are distinct observations.
        is_near = similarity.compute_gains(pairs)[1:][~similarity.is_categorical[1:]] >= 0.8
        # Among integer codes, rows that share most of their values are common.
        is_moved = np.mean(X[rows] != X[inside]) >= 0.5
        is_perturbed = is_moved or (dataset.features.values[firsts[rows]] % 1 > 0).any()
        leak = similarity.compute_gains(pairs, (firsts[rows], firsts[outside]))[0]
        if is_perturbed and leak >= 0.1 and is_near.sum() >= 0.9 * len(is_near):
            radius = 4 * np.quantile(distances[hits, sizes[hits]], 0.9)
            _, neighbors, sizes = find_clusters(np.arange(len(X)), radius)
            rows, ranks = np.nonzero(np.arange(count + 1) <= sizes[:, None])
            return _find_components(rows, neighbors[rows, ranks])[inverse]
    return None


def detect_interpolated_rows(dataset: Dataset) -> IndexArray | None:
    """Return the two rows that each row lies between; a real row names itself twice."""
    X, firsts, inverse = _project_rows(dataset)
    if dataset.task is Task.REGRESSION or X.shape[1] < 3:
        return None
    classes = [rows for rows in _split_by_class(dataset, firsts) if len(rows) > _NEIGHBOR_COUNT / 2]
    rates = np.array([_find_segments(X, rows[:200], rows)[0].mean() for rows in classes])
    # Points on a grid are collinear in every class; SMOTE leaves the largest class alone.
    oversampled = np.flatnonzero(rates > max(0.1, 10 * rates.min(initial=1)))
    sources = np.full((len(X), 2), -1)
    for index in oversampled:
        real = classes[index]
        for _ in range(3):  # Each pass reveals segments whose ends were not among the neighbors.
            real = real[~_find_segments(X, real, real)[0]]
        # Rounding hides the direction of a row that nearly coincides with its source.
        distances, neighbors = KDTree(X[real]).query(X[real], 2)
        is_close = distances[:, 1] < 0.1 * np.quantile(distances[:, 1], 0.75)
        real = real[~is_close | (firsts[real[neighbors[:, 1]]] > firsts[real])]
        synthetic = np.setdiff1d(classes[index], real)
        sources[synthetic] = firsts[_find_segments(X, synthetic, real)[1]]
    sources = np.where(sources[inverse] < 0, np.arange(len(inverse))[:, None], sources[inverse])
    return dataset.row_indices[sources] if len(oversampled) else None


def join_groups(groups: IndexArray, sets: IndexArray) -> IndexArray:
    """Join groups that have a copy of the same row, unless that joins most of the groups."""
    joined = _find_components(groups, groups[sets])
    return joined[groups] if joined.max() >= groups.max() / 2 else groups


def _find_components(first: IndexArray, second: IndexArray) -> IndexArray:
    """Return each node's connected component in the graph with these edges."""
    graph = coo_array((np.ones(len(first)), (first, second)), (first.max() + 1,) * 2)
    return np.asarray(csgraph.connected_components(graph)[1], np.int64)


def _estimate_chance_repeats(distinct: Dataset) -> tuple[float, float]:
    """Return the equal pairs expected of independent columns, and the near misses per column.

    A near miss is two rows one step apart in one column. Chance makes them; copying does not.
    """
    columns, size = [*distinct.features.values.T, distinct.targets * 1.0], len(distinct.targets)
    frequencies = (np.unique(values, return_counts=True)[1] for values in columns)
    match_rates = np.array([np.sum(n * (n - 1)) / (size * (size - 1)) for n in frequencies])
    cells = [combine_hashes(hash_cells(x), ()) * (2 * i + 1) for i, x in enumerate(columns)]
    total, counts = np.sum(cells, axis=0), []
    for index in match_rates[:-1].argsort(stable=True)[:16]:
        column, others = distinct.features.columns[index], total - cells[index]
        ranks = np.unique(columns[index], return_inverse=True)[1]
        order = np.lexsort((ranks, others))
        is_step = (column.is_categorical or np.diff(ranks[order]) == 1) & (not column.is_text)
        counts.append(np.count_nonzero(is_step & (np.diff(others[order]) == 0)))
    return float(size * (size - 1) / 2 * match_rates.prod()), float(np.mean(counts))


def _split_by_class(dataset: Dataset, rows: IndexArray) -> list[IndexArray]:
    """Return the indices into `rows` of each class, or all of them for regression."""
    labels = dataset.targets[rows] * (dataset.task is Task.CLASSIFICATION)
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _project_rows(dataset: Dataset) -> tuple[FloatArray, IndexArray, IndexArray]:
    """Return the distinct rows of the 8 finest columns, standardized and in random order.

    A projection preserves near duplicates, and keeps a k-d tree fast. The other results are each
    point's first row, and each row's point.
    """
    sample = dataset.features.take(slice(None, None, 1 + len(dataset.targets) // 5000))
    columns = sample.iterate_columns()
    counts = np.array([0 if c.is_categorical else len(np.unique(x)) for c, _, x in columns])
    values = dataset.features.values.T[np.argsort(-counts, kind="stable")[: sum(counts >= 20)][:8]]
    values /= np.nanmax(np.abs(values), axis=1, keepdims=True)
    values -= np.nanmean(values, axis=1, keepdims=True)
    values = np.nan_to_num(values / np.nanstd(values, axis=1, keepdims=True))
    hashes = combine_hashes(np.zeros(len(dataset.targets), np.int64), map(hash_cells, values))
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return values.T[firsts], firsts, inverse


def _find_segments(
    X: FloatArray, rows: IndexArray, ends: IndexArray
) -> tuple[BoolArray, IndexArray]:
    """Return whether each row lies between two nearby rows of `ends`, and the best such pair."""
    tree, count = KDTree(X[ends], balanced_tree=False), min(_NEIGHBOR_COUNT, len(ends))
    is_between, segments = np.empty(len(rows), bool), np.empty((len(rows), 2), np.int64)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        distances, neighbors = tree.query(X[rows[batch]], range(1, count + 1), eps=0.5)
        offsets = X[ends[neighbors]] - X[rows[batch], None]
        directions = (offsets / np.maximum(distances, 1e-300)[..., None]).transpose(2, 0, 1)
        cosines = np.reshape(sum(x[:, :, None] * x[:, None] for x in directions), (-1, count**2))
        is_between[batch] = cosines.min(axis=1) < _MAX_ANGLES[X.shape[1]] ** 2 / 2 - 1
        pairs = np.column_stack(np.divmod(cosines.argmin(axis=1), count))
        pairs[~is_between[batch], 0] = 0  # The nearest row is the best estimate of one end.
        segments[batch] = ends[np.take_along_axis(neighbors, pairs, axis=1)]
    return is_between, segments
