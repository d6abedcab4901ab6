"""An encoder for each kind of column."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, to_category_indices
from svmflow.preprocessing.cycles import Cycle, compute_sine, count_turns, select_cycles
from svmflow.preprocessing.screening import estimate_prior_rows, has_integer_codes
from svmflow.preprocessing.vocabulary import Vocabulary, list_tags, select_strings
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray

MAX_CATEGORIES = 100  # In the dense block. The linear block has a column for every category.
_MIN_CATEGORY_ROWS = 5
_MIN_CATEGORY_FREQUENCY = 0.01


@dataclass(frozen=True)
class NumberEncoder:
    """A number or a date: its imputed value, the sine and cosine of each cycle, an indicator."""

    fill_value: float  # The median.
    has_missing_indicator: bool
    cycles: list[Cycle]
    # The ascending values of a column of integer codes. If not empty, it adds their index.
    codes: list[float] = field(default_factory=list)

    @classmethod
    def fit(cls, values: FloatArray, is_date: bool, missing_indicator: bool) -> NumberEncoder:
        non_missing = values[~np.isnan(values)]
        return cls(
            float(np.median(non_missing)) if len(non_missing) else 0.0,
            missing_indicator and len(non_missing) < len(values),
            select_cycles(np.unique(non_missing)) if is_date else [],
        )

    @property
    def output_names(self) -> list[str]:
        cycles = [cycle for cycle in self.cycles for _ in range(2)]
        return [
            "",
            *cycles,
            *["code"] * bool(self.codes),
            *["missing"] * self.has_missing_indicator,
        ]

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        is_missing = np.isnan(values)
        out[:, 0] = days = np.where(is_missing, self.fill_value, values)
        for index, cycle in enumerate(self.cycles):
            turns = count_turns(days, cycle)
            out[:, 2 * index + 1] = np.where(is_missing, 0, compute_sine(turns))
            out[:, 2 * index + 2] = np.where(is_missing, 0, compute_sine(turns + 0.25))
        if self.codes:
            codes = np.array(self.codes)
            indices = np.searchsorted(codes, values).clip(max=len(codes) - 1)
            out[:, 2 * len(self.cycles) + 1] = np.where(codes[indices] == values, indices, -1)
        if self.has_missing_indicator:
            out[:, -1] = is_missing


@dataclass(frozen=True)
class BinaryEncoder:
    """Two categories: 0 or 1, and an indicator."""

    fill_value: float  # The index of the mode.
    has_missing_indicator: bool
    categories: list[str]

    @classmethod
    def fit(
        cls, categories: Categories, values: FloatArray, missing_indicator: bool
    ) -> BinaryEncoder:
        counts = _count_rows(categories, values)
        return cls(
            float(counts[counts > 0].argmax()) if counts.any() else 0.0,
            missing_indicator and int(counts.sum()) < len(values),
            [key for key, count in zip(categories.keys, counts, strict=True) if count],
        )

    @property
    def output_names(self) -> list[str]:
        return ["", *["missing"] * self.has_missing_indicator]

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        indices = _look_up(self.categories, categories, values, -1, -1)
        out[:, 0] = np.where(indices >= 0, indices, self.fill_value)
        if self.has_missing_indicator:
            out[:, 1] = indices < 0


@dataclass(frozen=True)
class CategoryEncoder:
    """One-hot columns for the frequent categories, any infrequent one and a missing value."""

    categories: list[str]
    infrequent_categories: list[str]
    has_missing_indicator: bool
    # The standardized mean target for each one-hot column. If not empty, it adds an output.
    target_encoding: list[float]

    @classmethod
    def fit(
        cls, categories: Categories, values: FloatArray, y: TargetArray | None
    ) -> CategoryEncoder:
        counts, keys = _count_rows(categories, values), np.array(categories.keys, object)
        min_count = min(_MIN_CATEGORY_ROWS, _MIN_CATEGORY_FREQUENCY * len(values))
        is_frequent = _select_frequent(counts, min_count)
        encoder = cls(
            list(keys[is_frequent]),
            list(keys[~is_frequent & (counts > 0)]),
            int(counts.sum()) < len(values),
            [],
        )
        if y is None:
            return encoder
        indices = encoder.get_category_indices(categories, values)
        return replace(
            encoder, target_encoding=_fit_target_encoding(indices, encoder.category_count, y)
        )

    @property
    def category_count(self) -> int:
        return len(self.categories) + bool(self.infrequent_categories) + self.has_missing_indicator

    @property
    def output_names(self) -> list[str]:
        return [
            *self.categories,
            *["infrequent"] * bool(self.infrequent_categories),
            *["missing"] * self.has_missing_indicator,
            *["target encoding"] * bool(self.target_encoding),
        ]

    def get_category_indices(self, categories: Categories, values: FloatArray) -> IndexArray:
        """Return each row's one-hot column, or -1 if it has none."""
        infrequent_index = len(self.categories) if self.infrequent_categories else -1
        missing_index = self.category_count - 1 if self.has_missing_indicator else -1
        return _look_up(self.categories, categories, values, infrequent_index, missing_index)

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        indices = self.get_category_indices(categories, values)
        row_indices = np.flatnonzero(indices >= 0)
        out[row_indices, indices[row_indices]] = 1
        if self.target_encoding:
            out[row_indices, -1] = np.take(self.target_encoding, indices[row_indices])


@dataclass(frozen=True)
class CodeEncoder:
    """A category as its rank by frequency. Missing follows the last, and an unseen one is -1."""

    categories: list[str]

    @classmethod
    def fit(cls, categories: Categories, values: FloatArray) -> CodeEncoder:
        counts = _count_rows(categories, values)
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return cls([categories.keys[index] for index in order])

    @property
    def output_names(self) -> list[str]:
        return ["code"]

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        out[:, 0] = _look_up(self.categories, categories, values, -1, len(self.categories))


@dataclass(frozen=True)
class ListEncoder:
    """A list: the square root of its length, and a 0/1 column for each frequent tag."""

    tags: list[str]

    @classmethod
    def fit(cls, column: ColumnSchema, categories: Categories, values: FloatArray) -> ListEncoder:
        strings, string_indices = select_strings(column, categories, values)
        vocabulary = Vocabulary.fit(0, "tags", strings, string_indices, 1)
        counts = vocabulary.count_rows(strings, string_indices)
        min_count = max(_MIN_CATEGORY_ROWS, _MIN_CATEGORY_FREQUENCY * len(values))
        return cls(list(np.array(vocabulary.tokens, object)[_select_frequent(counts, min_count)]))

    @property
    def output_names(self) -> list[str]:
        return ["length", *self.tags]

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        strings, string_indices = select_strings(column, categories, values)
        index_by_tag = {tag: index for index, tag in enumerate(self.tags, 1)}
        encoded = np.zeros((len(strings), out.shape[1]))
        for row, tags in zip(encoded, map(list_tags, strings), strict=True):
            row[0] = math.sqrt(len(tags))
            row[[index_by_tag[tag] for tag in tags if tag in index_by_tag]] = 1
        out[:] = encoded[string_indices]


@dataclass(frozen=True)
class TextEncoder:
    """A text: the square root of its length, which the normalized TF-IDF rows lack."""

    @property
    def output_names(self) -> list[str]:
        return ["length"]

    def transform(
        self, column: ColumnSchema, categories: Categories, values: FloatArray, out: FloatArray
    ) -> None:
        strings, string_indices = select_strings(column, categories, values)
        out[:, 0] = np.sqrt(list(map(len, strings)))[string_indices]


type ColumnEncoder = (
    NumberEncoder | BinaryEncoder | CategoryEncoder | CodeEncoder | ListEncoder | TextEncoder
)


def fit_column_encoder(
    column: ColumnSchema,
    categories: Categories,
    values: FloatArray,
    y: TargetArray | None,
    missing_indicator: bool,
    uses_codes: bool,
) -> ColumnEncoder:
    match column.kind:
        case "number" if uses_codes and y is not None and has_integer_codes(column, values, y):
            codes = np.unique(values[~np.isnan(values)]).tolist()
            return replace(NumberEncoder.fit(values, False, missing_indicator), codes=codes)
        case "category" if uses_codes:
            return CodeEncoder.fit(categories, values)
        case "number" | "date":
            return NumberEncoder.fit(values, column.kind == "date", missing_indicator)
        case "binary":
            return BinaryEncoder.fit(categories, values, missing_indicator)
        case "category":
            return CategoryEncoder.fit(categories, values, y)
        case "list":
            return ListEncoder.fit(column, categories, values)
        case "text":
            return TextEncoder()


def _count_rows(categories: Categories, values: FloatArray) -> IndexArray:
    return np.bincount(values[~np.isnan(values)].astype(np.int64), minlength=len(categories.keys))


def _select_frequent(counts: IndexArray, min_count: float) -> BoolArray:
    is_frequent = counts >= min_count
    is_frequent[np.argsort(-counts, kind="stable")[MAX_CATEGORIES:]] = False
    return is_frequent


def _look_up(
    keys: list[str],
    categories: Categories,
    values: FloatArray,
    default_index: int,
    missing_index: int,
) -> IndexArray:
    """Return the index in `keys` of each row's category."""
    index_by_key = {key: index for index, key in enumerate(keys)}
    lookup = [*(index_by_key.get(key, default_index) for key in categories.keys), missing_index]
    return np.array(lookup)[to_category_indices(values)]


def _fit_target_encoding(indices: IndexArray, category_count: int, y: TargetArray) -> list[float]:
    """Return the shrunk mean target per category, or [] if one-way ANOVA is not significant."""
    prior_rows = estimate_prior_rows(indices, y) if category_count >= 3 else None
    if prior_rows is None:
        return []
    sums = np.bincount(indices, (y - y.mean()) / y.std(), category_count)
    return (sums / (np.bincount(indices, minlength=category_count) + prior_rows)).tolist()
