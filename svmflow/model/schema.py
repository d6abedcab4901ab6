"""Format 3 of the model file. The fields of the stored classes define it: never rename them.

Files of a released format must always open. To change a field, increment `FORMAT`, and add a
migration to files.py.
"""

from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.model.intervals import TREE_DEPTH, ScaleTrees, WidthModel, count_tree_inputs
from svmflow.model.stored_kernel import StoredKernel
from svmflow.model.stored_preprocessor import StoredPreprocessor
from svmflow.model.stored_training import StoredTraining
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.linear import get_dense_block
from svmflow.svm.model import DualSolution
from svmflow.utils.storage import convert_record
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray, is_sparse


@dataclass(frozen=True)
class StoredColumnSchema:
    """The stored form of `ColumnSchema`."""

    name: str
    kind: Literal["number", "date", "binary", "category", "text", "list"]
    yes_no: bool
    case_sensitive: bool
    literal: list[str]
    unit: str
    decimal_comma: bool | None
    day_first: bool | None
    grouped: bool
    symbol: str
    fractions_up_to: float
    clock: Literal["", "h:m", "m:s"]
    repeated: bool
    has_magnitudes: bool
    sentinels: list[float]
    missing_values: list[str]
    legacy_format: Literal[1, 2] | None
    separator: str
    is_code: bool
    expression: str
    inputs: list[StoredColumnSchema]

    def __post_init__(self) -> None:
        is_derived = bool(self.expression)
        if (
            is_derived != bool(self.inputs)
            or (is_derived and self.kind != "number")
            or (self.kind == "list") != bool(self.separator)
        ):
            raise ValueError("inconsistent column schema")

    @classmethod
    def from_schema(cls, column: ColumnSchema) -> StoredColumnSchema:
        return convert_record(
            cls, column, clock=column.time_format, inputs=list(map(cls.from_schema, column.inputs))
        )

    def to_schema(self) -> ColumnSchema:
        inputs = [column.to_schema() for column in self.inputs]
        return convert_record(ColumnSchema, self, time_format=self.clock, inputs=inputs)


def migrate_column_from_format_2(column: dict[str, Any]) -> dict[str, Any]:
    """Turn off the rules that format 3 added. `io/legacy.py` has the others."""
    return column | {
        "has_magnitudes": False,
        "sentinels": [],
        "missing_values": [],
        "legacy_format": 1 if column["as_in_format_1"] else 2,
        "separator": "",
        "is_code": False,
        "expression": "",
        "inputs": [],
    }


FORMAT = 3

type _StopReason = Literal["steps", "time", "rounding", "margin"]


@dataclass(frozen=True)
class StoredFit:
    """Term t adds coefficients[t] * K(vectors[owners[t]], x) to output number outputs[t]."""

    owners: IndexArray
    outputs: IndexArray
    coefficients: FloatArray
    biases: FloatArray  # This and the next three hold one value per output.
    objectives: FloatArray
    kkt_gaps: FloatArray
    steps: IndexArray
    shortfall: _StopReason | None

    @classmethod
    def from_fit(cls, fit: DualSolution) -> StoredFit:
        return cls(
            owners=fit.support_vector_indices,
            outputs=fit.output_indices,
            coefficients=fit.coefficients,
            biases=fit.biases,
            objectives=fit.objectives,
            kkt_gaps=fit.kkt_gaps,
            steps=fit.iteration_counts,
            shortfall=cast("_StopReason | None", fit.stop_reason),
        )

    def to_fit(self, vector_count: int) -> DualSolution:
        return DualSolution(
            np.arange(vector_count),  # The file has no training rows but the support vectors.
            self.owners,
            self.outputs,
            self.coefficients,
            self.biases,
            self.objectives,
            self.kkt_gaps,
            self.steps,
            self.shortfall,
        )


@dataclass(frozen=True)
class StoredCalibration:
    slopes: FloatArray
    intercepts: FloatArray


@dataclass(frozen=True)
class StoredIntervals:
    predictions: FloatArray
    below: FloatArray
    above: FloatArray


@dataclass(frozen=True)
class StoredWidthModel:
    input_indices: IndexArray
    thresholds: FloatArray
    leaf_factors: FloatArray
    conformal_factor: float
    excess_limits: FloatArray
    slopes: FloatArray

    @classmethod
    def from_model(cls, model: WidthModel) -> StoredWidthModel:
        return cls(
            input_indices=model.trees.input_indices,
            thresholds=model.trees.thresholds,
            leaf_factors=model.trees.leaf_factors,
            conformal_factor=model.conformal_factor,
            excess_limits=model.excess_limits,
            slopes=model.slopes,
        )

    def to_model(self) -> WidthModel:
        trees = ScaleTrees(self.input_indices, self.thresholds, self.leaf_factors)
        return WidthModel(trees, self.conformal_factor, self.excess_limits, self.slopes)

    def is_consistent(self, encoder: Encoder) -> bool:
        tree_count, indices = self.input_indices.size // TREE_DEPTH, self.input_indices
        magnitudes = self.leaf_factors, self.conformal_factor, self.excess_limits, self.slopes
        return bool(
            indices.shape == self.thresholds.shape == (tree_count, TREE_DEPTH)
            and self.leaf_factors.shape == (tree_count, 2**TREE_DEPTH)
            and self.excess_limits.shape == self.slopes.shape == (len(encoder.column_encoders) + 1,)
            and ((indices >= 0) & (indices < count_tree_inputs(encoder))).all()
            and all(np.all(np.isfinite(values) & (values >= 0)) for values in magnitudes)
        )


@dataclass(frozen=True)
class StoredModel:
    target: StoredColumnSchema
    classes: list[str]  # Empty for regression.
    readings: list[StoredColumnSchema]
    preprocessor: StoredPreprocessor
    kernel: StoredKernel
    vectors: FeatureMatrix
    fit: StoredFit
    tol: float
    calibration: StoredCalibration | None
    cut: float
    intervals: StoredIntervals | None
    training: StoredTraining | None
    params: str | None  # The training configuration, as JSON.
    width_model: StoredWidthModel | None

    def is_consistent(self) -> bool:
        """Validate every index and shape, which the compiled loops do not check."""
        fit, kernel, class_count = self.fit, self.kernel, len(self.classes)
        if self.vectors.ndim != 2 or class_count == 1:
            return False
        vector_count, feature_count = self.vectors.shape
        per_output, per_term = (class_count * (class_count - 1) // 2 or 1,), (fit.owners.size,)
        shapes = [
            *[(array, per_term) for array in (fit.owners, fit.outputs, fit.coefficients)],
            *[(array, per_output) for array in (fit.biases, fit.objectives, fit.kkt_gaps)],
        ]
        if calibration := self.calibration:
            shapes += [(calibration.slopes, per_output), (calibration.intercepts, per_output)]
        if intervals := self.intervals:
            per_knot = (intervals.predictions.size or 1,)
            shapes += [(array, per_knot) for array in vars(intervals).values()]
        kinds: list[str] = [column.kind for column in self.readings]
        if not self.preprocessor.is_consistent(kinds, feature_count):
            return False
        encoder = self.preprocessor.to_encoder(kinds)
        is_code = encoder.get_code_mask()
        width, linear_width = encoder.output_count, encoder.linear.width
        return bool(
            all(array.shape == shape and np.isfinite(array).all() for array, shape in shapes)
            and np.isfinite(self.vectors.data if is_sparse(self.vectors) else self.vectors).all()
            and ((fit.owners >= 0) & (fit.owners < vector_count)).all()
            and ((fit.outputs >= 0) & (fit.outputs < per_output[0])).all()
            and kernel.is_consistent(is_code, feature_count - linear_width, feature_count)
            and (not self.training or self.training.is_consistent(kinds, width, linear_width))
            and (not self.width_model or (self.training and self.intervals))
            and (not self.width_model or self.width_model.is_consistent(encoder))
            and np.isfinite(self.cut)
            and not (self.intervals if class_count else self.calibration)
            and (not kernel.learned or self._has_valid_codes(is_code, linear_width))
            and (kernel.learned or not self.preprocessor.contrasts)
        )

    def _has_valid_codes(self, is_code: BoolArray, linear_width: int) -> bool:
        """The learned kernel needs unprojected columns, and codes that are unscaled integers."""
        preprocessor = self.preprocessor
        blocks = [get_dense_block(self.vectors, linear_width)]
        blocks += [self.training.background] if self.training else []
        return bool(
            preprocessor.projection is None
            and not (preprocessor.curves and is_code[preprocessor.curves.columns].any())
            and not preprocessor.means[is_code].any()
            and (preprocessor.factors[is_code] == 1).all()
            and not any((block[:, np.flatnonzero(is_code)] % 1).any() for block in blocks)
        )
