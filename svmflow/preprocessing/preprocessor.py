"""Transform a table's columns to X: the scaled dense block, followed by the linear block."""

from dataclasses import dataclass, replace

import numpy as np

from svmflow.data.dataset import Features, TransformedData
from svmflow.kernels.definitions import Kernel
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.linear import LinearBlock, get_dense_block, get_linear_block, join_blocks
from svmflow.preprocessing.scaling import Scaler, sample_pairwise_differences
from svmflow.svm.predictors import TargetScale
from svmflow.utils.types import FeatureMatrix, FloatArray


@dataclass(frozen=True)
class Preprocessor:
    encoder: Encoder
    scaler: Scaler  # Includes any learned column weights.
    target_scale: TargetScale
    learned_kernel: Kernel | None = None  # At sigma 1. A model file has only the SVM's kernel.

    @classmethod
    def from_scaler(
        cls,
        encoder: Encoder,
        scaler: Scaler,
        encoded: TransformedData,
        component_count: int | None,
        target_transform: str,
        learned_kernel: Kernel | None = None,
    ) -> Preprocessor:
        """Fit the steps after `scaler`, PCA and target scaling, on the encoded training rows."""
        projected = scaler.fit_pca(
            get_dense_block(encoded.X, encoded.linear_width), component_count
        )
        target_scale = TargetScale.from_targets(encoded.y, target_transform)
        return cls(encoder, projected, target_scale, learned_kernel)

    @property
    def linear(self) -> LinearBlock:
        return self.encoder.linear

    def transform_encoded(self, encoded: TransformedData) -> TransformedData:
        width = encoded.linear_width
        scaled = self.scaler.transform(get_dense_block(encoded.X, width))
        X = join_blocks(scaled, get_linear_block(encoded.X, width))
        y = self.target_scale.transform(encoded.y)
        return replace(encoded, X=X, y=y, learned_kernel=self.learned_kernel)

    def transform(self, features: Features) -> FeatureMatrix:
        scaled = self.scaler.transform(self.encoder.transform(features))
        return join_blocks(scaled, self.linear.transform(features))


@dataclass(frozen=True)
class ColumnWeights:
    scaler: Scaler | None  # Includes the weights. None if column_weights is "none".
    distance_fractions: FloatArray  # Each input column's fraction of the mean L1 distance.
    learned_kernel: Kernel | None = None  # It has the weights, and leaves the fractions empty.

    @classmethod
    def from_scaler(cls, scaler: Scaler, encoder: Encoder, X: FeatureMatrix) -> ColumnWeights:
        encoded = get_dense_block(X, encoder.linear.width)
        distances = np.bincount(
            encoder.get_source_columns(),
            sample_pairwise_differences(scaler.transform(encoded)).sum(axis=0),
        )
        return cls(scaler, distances / (distances.sum() or 1))

    @classmethod
    def create_empty(cls) -> ColumnWeights:
        return cls(None, np.empty(0))
