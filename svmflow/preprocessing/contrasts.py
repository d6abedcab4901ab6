"""Select the pairs of correlated numbers whose difference the learned kernel gets as a feature.

Rows vary far more along two such columns than across them, so a weight for each column cannot
resolve their difference, or their ratio, without making the kernel too narrow.
"""

from dataclasses import dataclass

import numpy as np

from svmflow.data.robust import compute_doubled_ranks
from svmflow.preprocessing.scaling import (
    Contrasts,
    PiecewiseLinearTransform,
    get_evenly_spaced_indices,
    select_knots,
    subtract_ranks,
)
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_MIN_CORRELATION, _MAX_CORRELATION = 0.7, 0.999
_MIN_DISTINCT_VALUES = 20
_MAX_CANDIDATE_COLUMNS = 256  # A wider table gets no contrasts, which would double its time.
_CORRELATION_ROWS = 2000
_MAX_PAIRS_PER_COLUMN = 2
_MAX_LINKED_COLUMNS = 4  # Exact Shapley values enumerate the subsets of linked columns.

type Curve = tuple[FloatArray, FloatArray]  # Knots, and the values at them.


@dataclass(frozen=True)
class CorrelatedPairs:
    rank_curves: dict[int, Curve]  # By encoded column.
    pairs: IndexArray  # Positions in `rank_curves`.
    signs: FloatArray
    differences: FloatArray  # Of the rows that were fitted.

    @classmethod
    def fit(cls, X: FloatArray, is_category: BoolArray) -> CorrelatedPairs:
        curves = {
            column: _fit_rank_curve(values)
            for column in np.flatnonzero(~is_category).tolist()
            if len(np.unique(values := X[:, column])) > _MIN_DISTINCT_VALUES
        }
        if not 2 <= len(curves) <= _MAX_CANDIDATE_COLUMNS:
            return cls({}, np.empty((0, 2), np.int64), np.empty(0), X[:, :0])
        ranks = PiecewiseLinearTransform.from_columns(curves).transform(X)
        pairs, signs = _select_pairs(ranks[get_evenly_spaced_indices(len(X), _CORRELATION_ROWS)])
        positions, used_pairs = np.unique(pairs, return_inverse=True)
        used_columns = np.array(list(curves))[positions].tolist()
        return cls(
            {column: curves[column] for column in used_columns},
            used_pairs.reshape(-1, 2),
            signs,
            subtract_ranks(ranks, pairs, signs),
        )

    def to_contrasts(self, column_warps: dict[int, Curve], warps: list[Curve]) -> Contrasts | None:
        """Return the contrasts as a function of the columns after `column_warps`."""
        if not self.rank_curves:
            return None
        curves = {}
        for column, curve in self.rank_curves.items():
            knots = np.union1d(curve[0], column_warps[column][0])
            curves[column] = np.interp(knots, *column_warps[column]), np.interp(knots, *curve)
        return Contrasts(
            PiecewiseLinearTransform.from_columns(curves),
            self.pairs,
            self.signs,
            PiecewiseLinearTransform.from_columns(dict(enumerate(warps))),
        )


def _fit_rank_curve(values: FloatArray) -> Curve:
    sorted_values = np.sort(values)
    knots = select_knots(sorted_values)
    return knots, compute_doubled_ranks(sorted_values, knots) / len(values) - 1


def _select_pairs(ranks: FloatArray) -> tuple[IndexArray, FloatArray]:
    """Return pairs of columns, greedily by rank correlation, and the sign of each correlation."""
    centered = ranks - ranks.mean(axis=0)
    unit_columns = (centered / np.sqrt(np.square(centered).sum(axis=0) + 1e-300)).T.copy()
    correlations = np.triu(np.einsum("ik,jk->ij", unit_columns, unit_columns), 1)
    strengths = np.abs(correlations)
    candidates = np.argwhere((strengths >= _MIN_CORRELATION) & (strengths <= _MAX_CORRELATION))
    pair_counts, components = np.zeros(len(strengths), np.int64), np.arange(len(strengths))
    selected = []
    for pair in candidates[np.argsort(-strengths[*candidates.T], stable=True)]:
        is_linked = (components == components[pair[0]]) | (components == components[pair[1]])
        if (
            pair_counts[pair].max() < _MAX_PAIRS_PER_COLUMN
            and is_linked.sum() <= _MAX_LINKED_COLUMNS
        ):
            pair_counts[pair] += 1
            components[is_linked] = components[pair[0]]
            selected.append(pair)
    pairs = np.array(selected, np.int64).reshape(-1, 2)
    return pairs, np.sign(correlations[*pairs.T])
