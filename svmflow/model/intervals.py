"""The width of a row's prediction interval, from gradient-boosted oblivious trees."""

from dataclasses import dataclass

import numpy as np

from svmflow.data.dataset import Features
from svmflow.preprocessing.column_encoders import CodeEncoder, NumberEncoder
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.utils.types import FloatArray, IndexArray

TREE_DEPTH = 2
UNSEEN_RANK = 2.0**53
_MAX_CODE_INDICATORS = 32  # For each column.


@dataclass(frozen=True)
class ScaleTrees:
    """The scale is the product of one leaf factor from each tree; with no trees it is 1.

    Level d of tree t sets bit d of the leaf index if input_indices[t, d] exceeds thresholds[t, d].
    """

    input_indices: IndexArray
    thresholds: FloatArray
    leaf_factors: FloatArray

    def predict(self, inputs: FloatArray) -> FloatArray:
        leaves = np.zeros((len(self.leaf_factors), len(inputs)), np.uint8)
        for level in range(TREE_DEPTH):
            is_above = inputs.T[self.input_indices[:, level]] > self.thresholds[:, level, None]
            leaves += is_above * np.uint8(1 << level)
        return np.take_along_axis(self.leaf_factors, leaves, axis=1).prod(axis=0)


@dataclass(frozen=True)
class WidthModel:
    trees: ScaleTrees  # On the result of `build_tree_inputs`.
    conformal_factor: float
    # Each has a value for each of the table's columns, and a last one for the distance to the
    # training rows. Cross-validation has calibrated an excess up to `excess_limits`; each unit
    # beyond that may change the target by `slopes`.
    excess_limits: FloatArray
    slopes: FloatArray

    def predict_scales(self, tree_inputs: FloatArray) -> FloatArray:
        """Return the factor by which each row multiplies the residual quantiles."""
        return self.conformal_factor * self.trees.predict(tree_inputs)

    def compute_margins(self, excess: FloatArray, distances: FloatArray) -> FloatArray:
        """Return the error that extrapolation may add, in the target's unit."""
        uncalibrated = np.column_stack([excess, distances]) - self.excess_limits
        return _sum_weighted(np.maximum(uncalibrated, 0), self.slopes)


def _sum_weighted(values: FloatArray, weights: FloatArray) -> FloatArray:
    # A row sum has the same bits in any batch only if the rows are contiguous.
    return np.multiply(values, weights, order="C").sum(axis=1)


def build_tree_inputs(
    preprocessor: Preprocessor,
    features: Features,
    predicted: FloatArray,
    distances: FloatArray,
    excess: FloatArray,
    slopes: FloatArray,
) -> FloatArray:
    """Stack prediction, distance, weighted excess, encoded columns and 0/1 indicators.

    A category's code is its rank by frequency, so an unseen one goes after the rarest.
    """
    encoder, is_missing = preprocessor.encoder, np.isnan(features.values)
    encoded, (indices, codes) = encoder.transform(features), list_code_indicators(encoder)
    encoded[encoder.get_code_mask() & (encoded < 0)] = UNSEEN_RANK
    is_category = encoded[:, indices] == codes
    extrapolation = _sum_weighted(excess, slopes[:-1])
    return np.column_stack([predicted, distances, extrapolation, encoded, is_missing, is_category])


def list_code_indicators(encoder: Encoder) -> tuple[IndexArray, FloatArray]:
    """Return the encoded column and the code of each category that has its own tree input."""
    counts = [
        len(column.categories if isinstance(column, CodeEncoder) else column.codes)
        for column in encoder.column_encoders
        if isinstance(column, CodeEncoder) or (isinstance(column, NumberEncoder) and column.codes)
    ]
    counts = [min(count, _MAX_CODE_INDICATORS) for count in counts]
    codes = np.array([code for count in counts for code in range(count)], float)
    return np.flatnonzero(encoder.get_code_mask()).repeat(np.array(counts, np.int64)), codes


def count_tree_inputs(encoder: Encoder) -> int:
    indicator_count = len(list_code_indicators(encoder)[0])
    return 3 + encoder.output_count + len(encoder.column_encoders) + indicator_count
