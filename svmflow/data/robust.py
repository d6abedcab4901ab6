"""Outlier-resistant scores of values within a sorted column, which transforms are built from."""

import numpy as np
from numpy.typing import ArrayLike

from svmflow.data.dataset import ROUNDING_TOLERANCE
from svmflow.data.profile import compute_inlier_range
from svmflow.utils.types import FloatArray, IndexArray

_MAX_Z_SCORE = 3  # The asymptote of the soft clipping.
_MAX_ROUNDING_FRACTION = 1e-9  # Of a column's range, so that a large offset merges no values.


def find_distinct_values(values: ArrayLike) -> FloatArray:
    """As `np.unique`, but values that differ by rounding error are one. A rank would jump there."""
    unique = np.unique(np.asarray(values, np.float64))
    return unique[np.diff(unique, prepend=-np.inf) > _estimate_rounding_errors(unique)]


def _estimate_rounding_errors(knots: FloatArray) -> FloatArray:
    return np.minimum(ROUNDING_TOLERANCE * np.abs(knots), _MAX_ROUNDING_FRACTION * np.ptp(knots))


def take_quantiles(sorted_values: FloatArray, segment_count: int) -> FloatArray:
    return sorted_values[np.arange(segment_count + 1) * (len(sorted_values) - 1) // segment_count]


def compute_doubled_ranks(sorted_values: FloatArray, knots: FloatArray) -> IndexArray:
    """Return twice each knot's mid-rank, from 0 to 2 * len(sorted_values)."""
    margins = _estimate_rounding_errors(knots)
    below = np.searchsorted(sorted_values, knots - margins)
    return below + np.searchsorted(sorted_values, knots + margins, "right")


def compute_clipped_z_scores(sorted_values: FloatArray, knots: FloatArray) -> FloatArray:
    """Return each knot's soft-clipped z-score among the winsorized values."""
    winsorized = sorted_values.clip(*compute_inlier_range(sorted_values))
    z_scores = ((knots - winsorized.mean()) / max(winsorized.std(), 1e-100)).clip(-1e9, 1e9)
    return z_scores / np.sqrt(1 + np.square(z_scores / _MAX_Z_SCORE))
