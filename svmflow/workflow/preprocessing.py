"""The steps from a training dataset to the matrix `X` that the kernel sees."""

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import Dataset, TransformedData
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.fitting import (
    FoldPreprocessors,
    encode_dataset,
    fit_encoder,
    fit_preprocessor,
    fit_preprocessors,
    fit_scaler,
    fit_unweighted_scaler,
)
from svmflow.preprocessing.preprocessor import ColumnWeights, Preprocessor
from svmflow.splitting.folds import AlternativeSplit
from svmflow.svm.folds import Fold


def encode_features(train: Dataset, config: Config) -> tuple[Encoder, TransformedData]:
    """Impute missing values, and encode categories, dates, text and lists.

    Parameters
    ----------
    train : Dataset
        The training rows.
    config : Config
        Gives `missing_indicator` and `linear_term`. `column_weights: learned` adds target encoding,
        and `kernel: learned` encodes a category as one code.

    Returns
    -------
    encoder : Encoder
        The encoder, fitted on `train`.
    encoded : TransformedData
        The encoded training rows.
    """
    encoder = fit_encoder(train, config)
    return encoder, encode_dataset(train, encoder)


def fit_column_weights(
    train: Dataset,
    folds: list[Fold],
    encoder: Encoder,
    encoded: TransformedData,
    config: Config,
    workers: Workers | None = None,
) -> tuple[ColumnWeights, FoldPreprocessors]:
    """Fit the column weights on all training rows, and a preprocessor inside each fold.

    Parameters
    ----------
    train : Dataset
        The training rows.
    folds : list of Fold
        The cross-validation folds.
    encoder, encoded
        The results of `encode_features`.
    config : Config
        Weights are fitted only with `column_weights: learned` or `kernel: learned`.
    workers : Workers, optional
        Where the fits run, and where progress is reported.

    Returns
    -------
    weights : ColumnWeights
        The weights of the final model.
    fold_preprocessors : FoldPreprocessors
        For each fold, a preprocessor that has seen none of its validation rows.
    """
    workers = workers or Workers()
    if config.kernel == "learned":
        subsets = [np.arange(len(train.targets)), *(fold.training_indices for fold in folds)]
        final, *by_fold = fit_preprocessors(train, subsets, config, workers)
        weights = ColumnWeights(final.scaler, np.empty(0), final.learned_kernel)
        return weights, FoldPreprocessors(by_fold)
    fold_preprocessors = FoldPreprocessors.fit(train, folds, config, workers)
    if not config.learns_weights:
        return ColumnWeights.create_empty(), fold_preprocessors
    scaler, _ = fit_scaler(train, encoder, encoded, config)
    return ColumnWeights.from_scaler(scaler, encoder, encoded.X), fold_preprocessors


def fit_scenario_preprocessors(splits: list[AlternativeSplit], config: Config) -> FoldPreprocessors:
    """Return a preprocessor for each split, fitted on its training rows."""
    return FoldPreprocessors([fit_preprocessor(split.train, config) for split in splits])


def scale_features(
    encoder: Encoder, encoded: TransformedData, weights: ColumnWeights, config: Config
) -> tuple[Preprocessor, TransformedData]:
    """Scale and weight the encoded columns, and project them if `pca` is set.

    Parameters
    ----------
    encoder, encoded
        The results of `encode_features`.
    weights : ColumnWeights
        From `fit_column_weights`.
    config : Config
        Gives `scaling` and `pca`.

    Returns
    -------
    preprocessor : Preprocessor
        The whole transformation from a table's features to `X`.
    scaled : TransformedData
        The transformed training rows. A continuous target is standardized.
    """
    scaler = weights.scaler or fit_unweighted_scaler(encoder, encoded, config)
    preprocessor = Preprocessor.from_scaler(
        encoder, scaler, encoded, config.pca, config.target_transform, weights.learned_kernel
    )
    return preprocessor, preprocessor.transform_encoded(encoded)
