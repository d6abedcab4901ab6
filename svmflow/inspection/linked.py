"""Exact SHAP values of a product kernel whose contrasts link some columns.

The kernel is still a product over the connected components of the columns. In Owen's integral (see
shapley.py), a component's factor is the mean of its factors at all subsets of its columns, each of
which is in the subset with probability t.

A subset's factor is the product of three. That of the features inside it depends on the explained
row alone, and that of the features outside it on the background row alone. Only a contrast with one
column on each side needs an exponential for each pair of those rows.
"""

import numpy as np
from numba import types
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from svmflow.inspection.shapley import (
    GROUPS_TYPE,
    MATRIX_TYPE,
    OUTPUT_TYPE,
    VECTOR_TYPE,
    FeatureGroups,
    ProductExplainer,
    ValueFunction,
    write_factors,
)
from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.simd import (
    allocate_zeros,
    broadcast,
    get_lane_count,
    get_width,
    load,
    load_scalar,
    multiply_add,
    store,
)
from svmflow.parallel.threads import raise_if_cancelled
from svmflow.utils.types import FloatArray, IndexArray


def label_components(value_function: ValueFunction) -> IndexArray:
    """Return each column's connected component, numbered from 0."""
    edges, size = value_function.contrast_columns, value_function.column_count
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), (size, size))
    return connected_components(graph, directed=False)[1]


class LinkedProductExplainer(ProductExplainer):
    """A coalition here is a subset of one component's columns, given by a bit mask."""

    def __init__(self, value_function: ValueFunction) -> None:
        super().__init__(value_function)
        labels = label_components(value_function)
        sizes = np.bincount(labels)
        self._bits = np.array([np.sum(labels[:i] == label) for i, label in enumerate(labels)])
        self._component_starts = np.append(0, np.cumsum(2**sizes))
        components = np.arange(len(sizes)).repeat(2**sizes)  # Of each coalition.
        self._masks = np.arange(len(components)) - self._component_starts[components]
        self._member_counts = np.bitwise_count(self._masks).astype(np.int64)
        self._other_counts = sizes[components] - self._member_counts
        is_in_component = components[:, None] == labels
        self._column_entries = np.nonzero(is_in_component)
        is_member = is_in_component & (self._masks[:, None] >> self._bits & 1 > 0)
        # Each feature has two columns, which are equal unless it is a contrast.
        sources, pairs = value_function.source_columns, value_function.contrast_columns
        first, second = (np.append(sources, columns) for columns in pairs.T)
        self._inside, self._outside = (
            FeatureGroups.from_mask(mask[:, first] & mask[:, second])
            for mask in (is_member, is_in_component & ~is_member)
        )
        # These two are in the order of `mix_contrasts`. The second lists groups of the first.
        contrasts = np.tile(np.arange(len(sources), len(first)), 2)
        self._mixed = FeatureGroups(np.arange(len(contrasts) + 1), contrasts)
        self._cuts = FeatureGroups.from_mask(
            is_member[:, pairs.T.ravel()] & ~is_member[:, pairs.T[::-1].ravel()]
        )

    def _integrate(self, X: FloatArray, quadrature: FloatArray) -> FloatArray:
        nodes, node_weights = quadrature[:, :, None]
        probabilities = nodes**self._member_counts * (1 - nodes) ** self._other_counts
        coalitions, columns = self._column_entries
        is_member = self._masks[coalitions] >> self._bits[columns] & 1
        # The derivative of a coalition's probability by the t of one of its component's columns.
        slopes = probabilities[:, coalitions] / np.where(is_member, nodes, nodes - 1)
        parts = self._sum_products(X, probabilities)[..., coalitions] * slopes * node_weights
        return np.array([np.bincount(columns, row_parts.sum(axis=0)) for row_parts in parts])

    def _sum_products(self, X: FloatArray, probabilities: FloatArray) -> FloatArray:
        """Sum, by row, node and coalition, its factor times the other components' mean factors."""
        value_function, lanes = self._value_function, get_lane_count(np.float64)
        background, width = value_function.background, len(self._masks) * lanes
        mixed = value_function.mix_contrasts(X).reshape(len(X), len(background), -1)
        arguments = (
            *(self._component_starts, self._inside, self._outside, self._mixed, self._cuts),
            *(self._by_feature, probabilities),
            value_function.transform(X).take(self._inside.features, axis=1),
            value_function.transform(background).take(self._outside.features, axis=1),
            mixed,
        )
        row_factors = allocate_zeros((len(X), width), np.float64)
        scratch = allocate_zeros((5, max(width, mixed.shape[2] * lanes)), np.float64)
        sums = allocate_zeros((len(X), len(probabilities), width), np.float64)
        for panel in zip(self._vectors, self._weights, strict=True):
            raise_if_cancelled()
            _add_panel(*arguments, *panel, row_factors, scratch, sums)
        return sums.reshape(len(X), *probabilities.shape, lanes).sum(axis=3)


@compile_inline
def _add_node(
    starts: IndexArray,
    probabilities: FloatArray,
    weights: FloatArray,
    factors: FloatArray,
    scratch: FloatArray,
    sums: FloatArray,
) -> None:
    """Accumulate one quadrature node, using prefix and suffix products over the components."""
    means, prefixes, lanes, product = scratch[0], scratch[1], get_width(sums), load(weights, 0)
    for component in range(len(starts) - 1):
        mean = broadcast(sums, 0.0)
        for coalition in range(starts[component], starts[component + 1]):
            probability = load_scalar(probabilities, coalition)
            mean = multiply_add(load(factors, coalition * lanes), probability, mean)
        store(means, component * lanes, mean)
        store(prefixes, component * lanes, product)
        product = product * mean
    product = broadcast(sums, 1.0)
    for component in range(len(starts) - 2, -1, -1):
        others = load(prefixes, component * lanes) * product
        for coalition in range(starts[component], starts[component + 1]):
            start = coalition * lanes
            store(sums, start, multiply_add(load(factors, start), others, load(sums, start)))
        product = product * load(means, component * lanes)


@compile_loop(
    (
        make_readonly_type(types.int64),
        *[GROUPS_TYPE] * 4,
        *[MATRIX_TYPE] * 4,
        make_readonly_type(types.float64, 3),
        *[VECTOR_TYPE] * 2,
        *[OUTPUT_TYPE] * 2,
        make_writable_type(types.float64, 3),
    )
)
def _add_panel(
    component_starts: IndexArray,
    inside: FeatureGroups,
    outside: FeatureGroups,
    mixed: FeatureGroups,
    cuts: FeatureGroups,
    by_feature: FloatArray,
    probabilities: FloatArray,
    inside_values: FloatArray,
    outside_values: FloatArray,
    mixed_values: FloatArray,
    vectors: FloatArray,
    weights: FloatArray,
    row_factors: FloatArray,
    scratch: FloatArray,
    sums: FloatArray,
) -> None:
    factors, background_factors, mixed_factors = scratch[2], scratch[3], scratch[4]
    lanes = get_width(sums)
    for row in range(len(sums)):
        write_factors(by_feature, inside, inside_values[row], vectors, row_factors[row])
    for index in range(len(outside_values)):
        write_factors(by_feature, outside, outside_values[index], vectors, background_factors)
        for row in range(len(sums)):
            write_factors(by_feature, mixed, mixed_values[row, index], vectors, mixed_factors)
            for coalition in range(len(cuts.starts) - 1):
                start = coalition * lanes
                factor = load(row_factors[row], start) * load(background_factors, start)
                for entry in range(cuts.starts[coalition], cuts.starts[coalition + 1]):
                    factor = factor * load(mixed_factors, load_scalar(cuts.features, entry) * lanes)
                store(factors, start, factor)
            for node in range(len(probabilities)):
                _add_node(
                    component_starts,
                    probabilities[node],
                    weights,
                    factors,
                    scratch,
                    sums[row, node],
                )
