"""The SVM's features, in the form that each kind of baseline takes.

Dense learners cannot take a column for every token. They get SVD components of a text or list,
and a target encoding of a column with many categories.
"""

from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import numpy as np
from scipy.sparse import vstack
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from svmflow.config import Config
from svmflow.data.dataset import Dataset
from svmflow.preprocessing.encoding import Encoder, compress_if_sparse
from svmflow.preprocessing.linear import LinearBlock, join_blocks
from svmflow.preprocessing.scaling import Scaler
from svmflow.preprocessing.vocabulary import Vocabulary
from svmflow.svm.predictors import TargetScale
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray, Task

_MAX_COLUMN_COMPONENTS, _MAX_TOTAL_COMPONENTS = 30, 300
_POWER_ITERATIONS = 4
_MAX_ENCODED_CLASSES = 10  # A target encoding has a column for each class.
_MAX_SPARSE_COEFFICIENTS = 10**6  # Features times classes, in the linear model on TF-IDF.
_MAX_MAGNITUDE = 1e15  # The forest works in float32.


@dataclass(frozen=True)
class LabeledRows:
    """A dataset, and its feature matrix for one kind of baseline."""

    dataset: Dataset
    X: FeatureMatrix

    def take(self, indices: IndexArray) -> LabeledRows:
        return LabeledRows(self.dataset.take(indices), self.X[indices])


@dataclass(frozen=True)
class _TokenColumn:
    """One input column's tokens. Both matrices have the training rows, then the test rows."""

    index: int
    is_text: bool
    sparse: FeatureMatrix
    compact: FloatArray


@dataclass(frozen=True)
class BaselineFeatures:
    """Each `build_*` method returns training rows and test rows."""

    train: Dataset
    test: Dataset
    sample: IndexArray  # The training rows for every baseline except boosting.
    encoder: Encoder
    token_columns: list[_TokenColumn]

    @classmethod
    def fit(
        cls, train: Dataset, test: Dataset, sample: IndexArray, config: Config
    ) -> BaselineFeatures:
        encoder = Encoder.fit(train.features, None, config.missing_indicator)
        y = TargetScale.from_targets(train.targets, config.target_transform).transform(
            train.targets
        )
        scaled = replace(train, targets=y)
        vocabularies = LinearBlock.fit(scaled, False, encoder.get_complete_mask()).vocabularies
        by_column = [list(group) for _, group in groupby(vocabularies, attrgetter("column_index"))]
        component_count = min(
            -(-_MAX_TOTAL_COMPONENTS // (len(by_column) or 1)), _MAX_COLUMN_COMPONENTS
        )
        columns = [
            _encode_tokens(group, scaled, test, sample, component_count) for group in by_column
        ]
        return cls(train, test, sample, encoder, columns)

    @property
    def has_text(self) -> bool:
        return any(column.is_text for column in self.token_columns)

    @property
    def source_columns(self) -> IndexArray:
        """The input column of each column of `build_ordinal`."""
        compact = [np.full(column.compact.shape[1], column.index) for column in self.token_columns]
        return np.concatenate([self.encoder.get_ordinal_source_columns(), *compact])

    @property
    def categorical_mask(self) -> BoolArray:
        """Which columns of `build_ordinal` are category codes."""
        mask = self.encoder.get_ordinal_mask()
        return np.pad(mask, (0, len(self.source_columns) - len(mask)))

    def build_ordinal(self) -> tuple[LabeledRows, LabeledRows]:
        """For tree models: all training rows, with category codes and NaN for missing values."""
        datasets = self.train, self.test
        ordinal = np.vstack([self.encoder.transform_ordinal(data.features) for data in datasets])
        X = np.hstack([ordinal, *(column.compact for column in self.token_columns)])
        return _split_rows(self.train, self.test, X.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE))

    def build_scaled(self) -> tuple[LabeledRows, LabeledRows]:
        """For the other dense learners: imputed, one-hot encoded and standardized."""
        compact = [column.compact[self._row_indices] for column in self.token_columns]
        X = compress_if_sparse(self._standardize(compact))
        return _split_rows(self.train.take(self.sample), self.test, X)

    def build_sparse(self) -> tuple[LabeledRows, LabeledRows]:
        """For the linear model on TF-IDF: the standardized columns, and the tokens."""
        tokens = join_blocks(*(column.sparse[self._row_indices] for column in self.token_columns))
        max_width = _MAX_SPARSE_COEFFICIENTS // max(len(self.train.classes), 1)
        if tokens.shape[1] > max_width:
            counts = np.bincount(tokens[: len(self.sample)].indices, minlength=tokens.shape[1])
            tokens = tokens[:, np.sort(np.argsort(-counts, kind="stable")[:max_width])]
        X = join_blocks(self._standardize([]), tokens)
        return _split_rows(self.train.take(self.sample), self.test, X)

    @property
    def _row_indices(self) -> IndexArray:
        return np.append(self.sample, len(self.train.targets) + np.arange(len(self.test.targets)))

    def _standardize(self, extra_blocks: list[FloatArray]) -> FloatArray:
        features = self.train.features.take(self.sample), self.test.features
        X = np.hstack([np.vstack(list(map(self.encoder.transform, features))), *extra_blocks])
        is_one_hot = self.encoder.get_one_hot_mask()
        is_one_hot = np.pad(is_one_hot, (0, X.shape[1] - len(is_one_hot)))
        scaled = Scaler.fit(X[: len(self.sample)], is_one_hot).transform(X)
        return scaled.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=scaled)


def _split_rows(train: Dataset, test: Dataset, X: FeatureMatrix) -> tuple[LabeledRows, LabeledRows]:
    train_count = len(train.targets)
    return LabeledRows(train, X[:train_count]), LabeledRows(test, X[train_count:])


def _encode_tokens(
    vocabularies: list[Vocabulary],
    train: Dataset,
    test: Dataset,
    sample: IndexArray,
    component_count: int,
) -> _TokenColumn:
    """Encode one input column, given its vocabularies."""
    blocks, compact, text_blocks = [], [], []
    for vocabulary in vocabularies:
        linear = LinearBlock([], [replace(vocabulary, weight=1.0)])
        block = vstack([linear.transform(data.features) for data in (train, test)], format="csr")
        blocks.append(block)
        if vocabulary.analyzer == "values":
            compact.append(_compute_target_encoding(block, train))
        else:
            text_blocks.append(block)
    if text_blocks:
        text = join_blocks(*text_blocks)
        compact.append(text @ compute_svd_basis(text[sample], component_count))
    index = vocabularies[0].column_index
    return _TokenColumn(index, bool(text_blocks), join_blocks(*blocks), np.hstack(compact))


def _compute_target_encoding(one_hot: FeatureMatrix, train: Dataset) -> FloatArray:
    """Encode the training rows out of fold, and the rows after them from all training rows."""
    codes = np.rint(one_hot @ np.arange(1.0, one_hot.shape[1] + 1))[:, None]  # 0 if unseen.
    y, target_type = train.targets, "continuous"
    if train.task is Task.CLASSIFICATION:
        ranks = np.argsort(np.argsort(-train.count_classes(), kind="stable"))
        y, target_type = ranks[y].clip(max=_MAX_ENCODED_CLASSES - 1), "auto"
    folds = KFold(min(5, len(y)), shuffle=True, random_state=0)
    encoder = TargetEncoder(target_type=target_type, smooth=1.0, cv=folds)
    return np.vstack(
        [encoder.fit_transform(codes[: len(y)], y), encoder.transform(codes[len(y) :])]
    )


def compute_svd_basis(X: FeatureMatrix, component_count: int) -> FloatArray:
    """Approximate the leading right singular vectors of the sparse `X`, as columns.

    This is subspace iteration without BLAS, whose last bits depend on the processor and would
    change the splits of a tree.
    """
    left = np.random.default_rng(0).uniform(-1, 1, (min(component_count, *X.shape), X.shape[0]))
    for _ in range(_POWER_ITERATIONS):
        left = _orthonormalize((X @ (X.T @ left.T)).T)
    return _orthonormalize((X.T @ left.T).T).T


def _orthonormalize(vectors: FloatArray) -> FloatArray:
    """Apply Gram-Schmidt to the rows of `vectors`. A linearly dependent row becomes zero."""
    vectors = np.array(vectors, order="C")
    min_norm = 1e-9 * np.sqrt(np.square(vectors).sum(axis=1).max())
    for index, vector in enumerate(vectors):
        norm = np.sqrt(np.square(vector).sum())
        vector *= 1 / norm if norm > min_norm else 0
        remaining = vectors[index + 1 :]
        remaining -= np.outer((remaining * vector).sum(axis=1), vector)
    return vectors
