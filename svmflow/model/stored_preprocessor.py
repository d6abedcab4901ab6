"""The preprocessor's part of the model file. Field names here are the format: never rename."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from svmflow.preprocessing.column_encoders import (
    BinaryEncoder,
    CategoryEncoder,
    CodeEncoder,
    ColumnEncoder,
    ListEncoder,
    NumberEncoder,
    TextEncoder,
)
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.linear import LinearBlock
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.preprocessing.scaling import Contrasts, PiecewiseLinearTransform, Projection, Scaler
from svmflow.preprocessing.screening import Trend
from svmflow.preprocessing.vocabulary import Vocabulary
from svmflow.svm.predictors import TargetScale
from svmflow.utils.storage import convert_record
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_NUMERIC_KINDS = "number", "date"


@dataclass(frozen=True)
class StoredEncoding:
    """A column's encoder, of the class that the column's kind selects."""

    one_hot: bool = False
    fill: float = 0.0
    keys: list[str] = field(default_factory=list)
    pooled: list[str] = field(default_factory=list)
    marks_missing: bool = False
    scores: list[float] = field(default_factory=list)
    cycles: list[Literal["hour", "weekday", "time of year"]] = field(default_factory=list)
    codes: list[float] = field(default_factory=list)

    @classmethod
    def from_encoder(cls, encoder: ColumnEncoder) -> StoredEncoding:
        match encoder:
            case NumberEncoder(fill, marks_missing, cycles, codes):
                return cls(fill=fill, marks_missing=marks_missing, cycles=cycles, codes=codes)
            case CodeEncoder(keys):
                return cls(keys=keys)
            case BinaryEncoder(fill, marks_missing, keys):
                return cls(fill=fill, keys=keys, marks_missing=marks_missing)
            case CategoryEncoder(keys, pooled, marks_missing, scores):
                return cls(True, 0.0, keys, pooled, marks_missing, scores)
            case ListEncoder(tags):
                return cls(keys=tags)
            case TextEncoder():
                return cls()

    def to_encoder(self, kind: str) -> ColumnEncoder:
        match kind:
            case "binary":
                return BinaryEncoder(self.fill, self.marks_missing, self.keys)
            case "category" if not self.one_hot:
                return CodeEncoder(self.keys)
            case "category":
                return CategoryEncoder(self.keys, self.pooled, self.marks_missing, self.scores)
            case "list":
                return ListEncoder(self.keys)
            case "text":
                return TextEncoder()
            case _:
                return NumberEncoder(self.fill, self.marks_missing, self.cycles, self.codes)

    def is_consistent(self, kind: str) -> bool:
        is_code = kind == "category" and not self.one_hot
        return bool(
            (kind == "category" or not self.one_hot)
            and (kind == "number" or not self.codes)
            and np.isfinite(self.codes).all()
            and (np.diff(self.codes) > 0).all()
            and (not is_code or self == StoredEncoding(keys=list(dict.fromkeys(self.keys))))
        )


@dataclass(frozen=True)
class StoredTrend:
    column_index: int
    mean: float
    factor: float
    limit: float

    def is_consistent(self, kinds: list[str]) -> bool:
        return bool(
            0 <= self.column_index < len(kinds)
            and kinds[self.column_index] in _NUMERIC_KINDS
            and np.isfinite([self.mean, self.factor, self.limit]).all()
        )


@dataclass(frozen=True)
class StoredVocabulary:
    column_index: int
    analyzer: Literal["values", "tags", "words", "characters"]
    tokens: list[str]
    idf: FloatArray
    weight: float

    def is_consistent(self, kinds: list[str]) -> bool:
        return bool(
            0 <= self.column_index < len(kinds)
            and self.idf.shape == (len(set(self.tokens)),) == (len(self.tokens),)
            and ((self.idf >= 1) & (self.idf < np.inf)).all()
            and np.isfinite(self.weight)
        )


@dataclass(frozen=True)
class StoredCurves:
    """Column columns[i] goes through the knots and heights from stops[i - 1] to stops[i]."""

    columns: IndexArray
    stops: IndexArray
    knots: FloatArray
    heights: FloatArray

    @classmethod
    def from_transform(cls, curves: PiecewiseLinearTransform) -> StoredCurves:
        return cls(curves.columns, curves.end_offsets, curves.knots, curves.knot_values)

    def to_transform(self) -> PiecewiseLinearTransform:
        return PiecewiseLinearTransform(self.columns, self.stops, self.knots, self.heights)

    def is_consistent(self, width: int) -> bool:
        return bool(
            self.columns.shape == self.stops.shape == (self.stops.size,)
            and self.knots.shape == self.heights.shape == (self.stops.max(initial=0),)
            and ((self.columns >= 0) & (self.columns < width)).all()
            and (np.diff(self.stops, prepend=0) > 0).all()
            and np.isfinite([self.knots, self.heights]).all()
        )


@dataclass(frozen=True)
class StoredContrasts:
    ranks: StoredCurves
    pairs: IndexArray
    signs: FloatArray
    warps: StoredCurves

    @classmethod
    def from_contrasts(cls, contrasts: Contrasts) -> StoredContrasts:
        ranks, warps = map(StoredCurves.from_transform, (contrasts.ranks, contrasts.warps))
        return cls(ranks, contrasts.pairs, contrasts.signs, warps)

    def to_contrasts(self) -> Contrasts:
        return Contrasts(
            self.ranks.to_transform(), self.pairs, self.signs, self.warps.to_transform()
        )

    def is_consistent(self, is_code: BoolArray) -> bool:
        """`is_code` marks the encoded columns that have no rank."""
        count = self.signs.size
        return bool(
            self.ranks.is_consistent(len(is_code))
            and not is_code[self.ranks.columns].any()
            and self.signs.shape == (count or 1,)
            and (np.abs(self.signs) == 1).all()
            and self.pairs.shape == (count, 2)
            and ((self.pairs >= 0) & (self.pairs < self.ranks.columns.size)).all()
            and self.warps.is_consistent(count)
            and np.array_equal(self.warps.columns, np.arange(count))
        )


@dataclass(frozen=True)
class StoredProjection:
    centre: FloatArray
    axes: FloatArray


@dataclass(frozen=True)
class StoredPreprocessor:
    encodings: list[StoredEncoding]
    means: FloatArray
    factors: FloatArray
    projection: StoredProjection | None
    curves: StoredCurves | None
    target_mean: float
    target_deviation: float
    target_sign: int
    target_log_shift: float | None
    trends: list[StoredTrend]
    vocabularies: list[StoredVocabulary]
    contrasts: StoredContrasts | None

    @classmethod
    def from_preprocessor(cls, preprocessor: Preprocessor) -> StoredPreprocessor:
        scaler, target = preprocessor.scaler, preprocessor.target_scale
        projection, curves = scaler.projection, scaler.piecewise_transform
        return cls(
            list(map(StoredEncoding.from_encoder, preprocessor.encoder.column_encoders)),
            scaler.means,
            scaler.factors,
            StoredProjection(projection.mean, projection.components) if projection else None,
            StoredCurves.from_transform(curves) if curves else None,
            target.mean,
            target.deviation,
            target.sign,
            target.log_shift,
            [convert_record(StoredTrend, trend) for trend in preprocessor.linear.trends],
            [convert_record(StoredVocabulary, item) for item in preprocessor.linear.vocabularies],
            StoredContrasts.from_contrasts(scaler.contrasts) if scaler.contrasts else None,
        )

    def to_encoder(self, kinds: list[str]) -> Encoder:
        linear = LinearBlock(
            [convert_record(Trend, trend) for trend in self.trends],
            [convert_record(Vocabulary, vocabulary) for vocabulary in self.vocabularies],
        )
        return Encoder(
            list(map(StoredEncoding.to_encoder, self.encodings, kinds, strict=False)), linear
        )

    def to_preprocessor(self, kinds: list[str]) -> Preprocessor:
        projection, curves = self.projection, self.curves
        return Preprocessor(
            self.to_encoder(kinds),
            Scaler(
                self.means,
                self.factors,
                Projection(projection.centre, projection.axes) if projection else None,
                curves.to_transform() if curves else None,
                self.contrasts.to_contrasts() if self.contrasts else None,
            ),
            TargetScale(
                self.target_mean, self.target_deviation, self.target_sign, self.target_log_shift
            ),
        )

    def is_consistent(self, kinds: list[str], feature_count: int) -> bool:
        """Check against the `kinds` of the table's columns, and the width of the vectors."""
        encoder = self.to_encoder(kinds)
        width, feature_count = encoder.output_count, feature_count - encoder.linear.width
        shapes: list[tuple[FloatArray, tuple[int, ...]]] = [
            (array, (width,)) for array in (self.means, self.factors)
        ]
        if projection := self.projection:
            shapes += [(projection.centre, (width,)), (projection.axes, (width, feature_count))]
        contrast_count = self.contrasts.signs.size if self.contrasts else 0
        numbers = [
            self.target_mean,
            self.target_deviation,
            *(encoding.fill for encoding in self.encodings),
        ]
        numbers += [score for encoding in self.encodings for score in encoding.scores]
        return bool(
            all(array.shape == shape and np.isfinite(array).all() for array, shape in shapes)
            and (self.projection or feature_count == width + contrast_count)
            and len(self.encodings) == len(kinds)
            and all(map(StoredEncoding.is_consistent, self.encodings, kinds, strict=True))
            and all(
                len(code.target_encoding) in (0, code.category_count)
                for code in encoder.column_encoders
                if isinstance(code, CategoryEncoder)
            )
            and all(trend.is_consistent(kinds) for trend in self.trends)
            and all(vocabulary.is_consistent(kinds) for vocabulary in self.vocabularies)
            and feature_count > 0
            and 0 <= (self.target_log_shift or 0) < np.inf
            and (self.curves is None or self.curves.is_consistent(width))
            and (self.contrasts is None or self.contrasts.is_consistent(encoder.get_code_mask()))
            and np.isfinite(numbers).all()
            and self.target_sign in (-1, 0, 1)
        )
