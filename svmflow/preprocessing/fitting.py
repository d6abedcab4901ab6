"""Fit a preprocessor, on all training rows or within each fold."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import Dataset, SplitStrategy, TransformedData
from svmflow.kernels.definitions import Kernel
from svmflow.parallel.workers import SMALL_JOB_ENTRIES, Workers
from svmflow.preprocessing.encoding import Encoder, compress_if_sparse
from svmflow.preprocessing.linear import (
    LinearBlock,
    get_dense_block,
    join_blocks,
)
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.preprocessing.scaling import Scaler
from svmflow.preprocessing.screening import get_numeric_target
from svmflow.svm.folds import Fold
from svmflow.svm.predictors import TargetScale
from svmflow.utils.types import FeatureMatrix, IndexArray, TargetArray
lazy from svmflow.preprocessing.learned import fit_learned_kernel  # Both import numba.
lazy from svmflow.preprocessing.weighting import fit_weighted_scaler


@dataclass(frozen=True)
class _PreprocessorCache:
    training_row_count: int | None = None
    by_key: dict[object, Preprocessor] = field(default_factory=dict)


_preprocessor_cache = ContextVar[_PreprocessorCache | None]("preprocessor_cache", default=None)


@contextmanager
def cache_fold_preprocessors(train: Dataset) -> Iterator[None]:
    """Fit each fold's preprocessor once. All datasets in the context must be rows of `train`."""
    token = _preprocessor_cache.set(_PreprocessorCache(len(train.targets)))
    try:
        yield
    finally:
        _preprocessor_cache.reset(token)


def get_preprocessing_key(config: Config) -> tuple[object, ...]:
    """Return a key that is equal for two configurations that fit the same preprocessor."""
    encoding = config.missing_indicator, config.linear_term, config.target_transform
    if config.kernel == "learned":
        return (encoding,)
    is_weighted = config.column_weights == "learned"
    weighting = is_weighted and (Kernel(config.kernel).uses_l1, config.class_weight)
    return encoding, config.scaling, weighting, config.pca


def fit_encoder(train_data: Dataset, config: Config) -> Encoder:
    """Fit both blocks of an encoder.

    Learned column weights enable target encoding, unless there are more than two classes.
    """
    features, targets, class_count = (
        train_data.features,
        train_data.targets,
        len(train_data.classes),
    )
    y = TargetScale.from_targets(targets, config.target_transform).transform(targets)
    use_target_encoding = config.column_weights == "learned" and class_count <= 2
    train_data = replace(train_data, targets=y)
    if config.kernel == "learned":
        encoder = Encoder.fit(
            features, get_numeric_target(train_data), config.missing_indicator, uses_codes=True
        )
    else:
        encoder = Encoder.fit(
            features, y if use_target_encoding else None, config.missing_indicator
        )
    if class_count <= 2:
        encoder = encoder.drop_insignificant_cycles(features, y.astype(float))
    linear = LinearBlock.fit(train_data, config.linear_term, encoder.get_complete_mask())
    return replace(encoder, linear=linear)


def encode_dataset(dataset: Dataset, encoder: Encoder) -> TransformedData:
    X = join_blocks(encoder.transform(dataset.features), encoder.linear.transform(dataset.features))
    return TransformedData(X, dataset.targets, len(dataset.classes), encoder.linear.width)


def fit_unweighted_scaler(encoder: Encoder, encoded: TransformedData, config: Config) -> Scaler:
    dense = get_dense_block(encoded.X, encoded.linear_width)
    return Scaler.fit(dense, encoder.get_one_hot_mask(), config.scaling)


def fit_scaler(
    train_data: Dataset, encoder: Encoder, encoded: TransformedData, config: Config
) -> tuple[Scaler, Kernel | None]:
    """Fit the scaler without PCA, with any column weights or learned kernel."""
    if config.kernel == "learned":
        groups = train_data.group_indices
        if train_data.split_strategy is SplitStrategy.TIME:
            groups = groups[:0]  # They are the few blocks that confidence intervals resample.
        return fit_learned_kernel(encoder, encoded, groups, config.target_transform)
    scaler = fit_unweighted_scaler(encoder, encoded, config)
    if config.column_weights == "learned":
        scaler = fit_weighted_scaler(scaler, encoded, encoder.get_one_hot_mask(), config)
    return scaler, None


def fit_preprocessor(train_data: Dataset, config: Config) -> Preprocessor:
    """Fit the encoder, scaler, column weights, PCA and target scale on `train_data`."""
    encoder = fit_encoder(train_data, config)
    # Only learned weights depend on the linear block, whose text is slow to transform.
    encoded = encode_dataset(
        train_data, encoder if config.learns_weights else Encoder(encoder.column_encoders)
    )
    scaler, learned_kernel = fit_scaler(train_data, encoder, encoded, config)
    # A fold may have fewer rows or encoded columns than `config.pca`.
    component_count = config.pca and min(config.pca, len(encoded.y), encoder.output_count)
    return Preprocessor.from_scaler(
        encoder, scaler, encoded, component_count, config.target_transform, learned_kernel
    )


@dataclass(frozen=True)
class FoldPreprocessors:
    """One preprocessor per fold, fitted without its validation rows to prevent leakage."""

    preprocessors: list[Preprocessor]

    @classmethod
    def fit(
        cls, dataset: Dataset, folds: list[Fold], config: Config, workers: Workers
    ) -> FoldPreprocessors:
        subsets = [fold.training_indices for fold in folds]
        cache, row_count = _preprocessor_cache.get(), len(dataset.targets)
        if config.kernel == "learned" and cache and cache.training_row_count == row_count:
            subsets.append(np.arange(row_count))  # The final model would learn its kernel alone.
        return cls(fit_preprocessors(dataset, subsets, config, workers)[: len(folds)])


def fit_preprocessors(
    dataset: Dataset, subsets: list[IndexArray], config: Config, workers: Workers
) -> list[Preprocessor]:
    """Fit a preprocessor on each of `subsets` of the rows, concurrently."""
    cache = (_preprocessor_cache.get() or _PreprocessorCache()).by_key
    settings = get_preprocessing_key(config)
    keys = [(settings, dataset.row_indices[rows].tobytes()) for rows in subsets]
    pending = {key: rows for key, rows in zip(keys, subsets, strict=True) if key not in cache}
    # Learning a kernel is serial, and takes about as long with any number of rows.
    kernel_entries = SMALL_JOB_ENTRIES if config.kernel == "learned" else len(dataset.targets) ** 2
    fitted = workers.map(_fit_subset, (dataset, config), list(pending.values()), kernel_entries)
    cache.update(zip(pending, fitted, strict=True))
    return [cache[key] for key in keys]


def _fit_subset(context: tuple[Dataset, Config], rows: IndexArray, _: Workers) -> Preprocessor:
    dataset, config = context
    return fit_preprocessor(dataset.take(rows), config)


@dataclass(frozen=True)
class TransformedFold:
    """A fold's training and validation data after preprocessing."""

    train: TransformedData
    target_scale: TargetScale
    X_validation: FeatureMatrix
    y_validation: TargetArray  # Not standardized.

    @classmethod
    def from_preprocessor(
        cls, dataset: Dataset, fold: Fold, preprocessor: Preprocessor
    ) -> TransformedFold:
        train_data = dataset.take(fold.training_indices)
        return cls.from_datasets(train_data, dataset.take(fold.validation_indices), preprocessor)

    @classmethod
    def from_datasets(
        cls, train_data: Dataset, validation_data: Dataset, preprocessor: Preprocessor
    ) -> TransformedFold:
        X_train, X_validation = (
            compress_if_sparse(preprocessor.transform(dataset.features))
            for dataset in (train_data, validation_data)
        )
        y_train = preprocessor.target_scale.transform(train_data.targets)
        train = TransformedData(
            X_train,
            y_train,
            len(train_data.classes),
            preprocessor.linear.width,
            preprocessor.learned_kernel,
        )
        return cls(train, preprocessor.target_scale, X_validation, validation_data.targets)

    @classmethod
    def transform_folds(
        cls, dataset: Dataset, folds: list[Fold], fold_preprocessors: FoldPreprocessors
    ) -> list[TransformedFold]:
        pairs = zip(folds, fold_preprocessors.preprocessors, strict=True)
        return [cls.from_preprocessor(dataset, *pair) for pair in pairs]
