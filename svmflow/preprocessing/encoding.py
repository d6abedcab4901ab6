"""The encoders of all columns, which together give the dense block of the matrix X."""

from dataclasses import dataclass, field, replace

import numpy as np
lazy from scipy.sparse import csr_array

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Features
from svmflow.errors import InputError
from svmflow.preprocessing.column_encoders import (
    BinaryEncoder,
    CategoryEncoder,
    CodeEncoder,
    ColumnEncoder,
    NumberEncoder,
    fit_column_encoder,
)
from svmflow.preprocessing.cycles import Cycle, compute_period, has_effect
from svmflow.preprocessing.linear import LinearBlock
from svmflow.preprocessing.screening import SegmentRegression
from svmflow.utils.types import (
    BoolArray,
    FeatureMatrix,
    FloatArray,
    IndexArray,
    TargetArray,
    is_sparse,
)

MAX_ENCODED_COLUMNS = 10_000
_MIN_SPARSE_FEATURES = 500
_MAX_SPARSE_DENSITY = 0.05


@dataclass(frozen=True)
class Encoder:
    """The methods describe the dense block, and `linear` is the linear block."""

    column_encoders: list[ColumnEncoder]
    linear: LinearBlock = field(default_factory=LinearBlock)

    @classmethod
    def fit(
        cls,
        features: Features,
        y: TargetArray | None = None,
        missing_indicator: bool = False,
        uses_codes: bool = False,
    ) -> Encoder:
        """Fit the dense block, with target encoding where it is significant if `y` is given.

        With `uses_codes`, a category is one code instead, and `y` only identifies integer codes.
        """
        encoder = cls(
            [
                fit_column_encoder(*column_data, y, missing_indicator, uses_codes)
                for column_data in features.iterate_columns()
            ]
        )
        if encoder.output_count > MAX_ENCODED_COLUMNS:
            raise InputError(
                f"the table has {encoder.output_count:,} columns once encoded, and the limit is "
                f"{MAX_ENCODED_COLUMNS:,}. List some columns under data.drop."
            )
        return encoder

    def drop_insignificant_cycles(self, features: Features, y: FloatArray) -> Encoder:
        """Retain the cycles that explain some of what the numbers and dates leave of `y`."""
        encoders, regression = list(self.column_encoders), None
        for index, encoder in enumerate(encoders):
            if isinstance(encoder, NumberEncoder) and encoder.cycles:
                regression = regression or SegmentRegression.fit(features, y)
                days, residuals = (
                    features.values[regression.row_indices, index],
                    regression.residuals,
                )
                cycles = [cycle for cycle in encoder.cycles if has_effect(cycle, days, residuals)]
                encoders[index] = replace(encoder, cycles=cycles)
        return replace(self, column_encoders=encoders)

    @property
    def output_count(self) -> int:
        return sum(self._count_outputs())

    def _count_outputs(self) -> list[int]:
        return [len(encoder.output_names) for encoder in self.column_encoders]

    def get_one_hot_mask(self) -> BoolArray:
        """Return which outputs need no scaling: the 0/1 columns and the cycles."""
        masks = []
        for encoder, count in zip(self.column_encoders, self._count_outputs(), strict=True):
            indices = np.arange(count)
            if isinstance(encoder, CategoryEncoder):
                masks.append(indices < encoder.category_count)
            else:
                masks.append(indices > 0)
        return np.concatenate(masks)

    def get_code_mask(self) -> BoolArray:
        """Return which outputs are category codes, which only the learned kernel compares."""
        return np.array(
            [
                name == "code" and isinstance(encoder, CodeEncoder | NumberEncoder)
                for encoder in self.column_encoders
                for name in encoder.output_names
            ]
        )

    def get_source_columns(self) -> IndexArray:
        """Return the index of the input column that each encoded column derives from."""
        return np.repeat(np.arange(len(self.column_encoders)), self._count_outputs())

    def get_cycles(self, index: int) -> list[Cycle]:
        """Return the cycles that are encoded from input column `index`."""
        encoder = self.column_encoders[index]
        return encoder.cycles if isinstance(encoder, NumberEncoder) else []

    def compute_periods(self) -> FloatArray:
        """Return the days after which each input column's cycles recur: 0 if it has none."""
        indices = range(len(self.column_encoders))
        return np.array([compute_period(self.get_cycles(index)) for index in indices], float)

    def get_categories(self) -> list[list[str]]:
        """Return the keys of each column's training categories: none for other kinds."""
        return [
            encoder.categories + encoder.infrequent_categories
            if isinstance(encoder, CategoryEncoder)
            else encoder.categories
            if isinstance(encoder, BinaryEncoder | CodeEncoder)
            else []
            for encoder in self.column_encoders
        ]

    def get_complete_mask(self) -> list[bool]:
        """Return which input columns have every one of their categories in the dense block."""
        return [
            isinstance(encoder, CodeEncoder)
            or (isinstance(encoder, NumberEncoder) and bool(encoder.codes))
            or (isinstance(encoder, CategoryEncoder) and not encoder.infrequent_categories)
            for encoder in self.column_encoders
        ]

    def transform(self, features: Features) -> FloatArray:
        encoded = np.zeros((len(features.values), self.output_count))
        blocks = np.hsplit(encoded, np.cumsum(self._count_outputs())[:-1])
        for encoder, (column, categories, values), block in zip(
            self.column_encoders, features.iterate_columns(), blocks, strict=True
        ):
            encoder.transform(column, categories, values, block)
        return encoded

    def transform_ordinal(self, features: Features) -> FloatArray:
        """Encode for tree models: a category is one code, and missing numbers stay NaN."""
        blocks = []
        for encoder, (column, categories, values) in zip(
            self.column_encoders, features.iterate_columns(), strict=True
        ):
            if isinstance(encoder, CategoryEncoder):
                indices = encoder.get_category_indices(categories, values)
                block = np.where(indices >= 0, indices, np.nan)[:, None]
            else:
                block = np.zeros((len(values), len(encoder.output_names)))
                encoder.transform(column, categories, values, block)
                block[np.isnan(values), 0] = np.nan
            blocks.append(block)
        return np.hstack(blocks)

    def get_ordinal_source_columns(self) -> IndexArray:
        """Return the input column of each column of `transform_ordinal`."""
        counts = np.where(self._get_category_mask(), 1, self._count_outputs())
        return np.repeat(np.arange(len(counts)), counts)

    def get_ordinal_mask(self) -> BoolArray:
        """Return which columns of `transform_ordinal` are category codes."""
        return self._get_category_mask()[self.get_ordinal_source_columns()]

    def _get_category_mask(self) -> BoolArray:
        return np.array([isinstance(encoder, CategoryEncoder) for encoder in self.column_encoders])

    def get_notes(self, columns: list[ColumnSchema]) -> list[str]:
        return self.linear.get_notes(columns)


def compress_if_sparse(X: FeatureMatrix) -> FeatureMatrix:
    """Return `X` as a CSR matrix if it is wide and sparse enough to fit faster that way."""
    if is_sparse(X) or X.shape[1] < _MIN_SPARSE_FEATURES:
        return X
    is_nonzero = X != 0
    if np.count_nonzero(is_nonzero) > _MAX_SPARSE_DENSITY * X.size:
        return X
    flat_indices = np.flatnonzero(is_nonzero)
    # scikit-learn requires int32 indices.
    coordinates = np.array(np.divmod(flat_indices, X.shape[1]), np.int32)
    return csr_array((X.ravel()[flat_indices], coordinates), X.shape)
