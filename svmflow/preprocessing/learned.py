"""Fit `kernel: learned`: the warps become the scaler, and the weights a sum of kernel terms."""

import itertools
import math

import numpy as np

from svmflow.data.dataset import TransformedData, is_constant
from svmflow.kernel_learning.training import learn_kernel
from svmflow.kernels.additive import LinearMatrix
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.preprocessing.contrasts import CorrelatedPairs
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.linear import get_dense_block
from svmflow.preprocessing.scaling import PiecewiseLinearTransform, Scaler
from svmflow.svm.predictors import TargetScale
from svmflow.utils.types import IndexArray

# Batches are drawn from a pool of rows, whose size these limit.
_MAX_POOL_ROWS, _MIN_POOL_ROWS = 50_000, 512
_MAX_POOL_CELLS = 2**22
_MAX_GRAM_ROWS, _MAX_GRAM_ENTRIES = 2048, 2**25


def fit_learned_kernel(
    encoder: Encoder, encoded: TransformedData, groups: IndexArray, target_transform: str
) -> tuple[Scaler, Kernel]:
    """Return the scaler of the dense block, and the kernel of all of X at sigma 1.

    `groups` is empty if the rows are independent.
    """
    width, row_count = encoder.output_count, len(encoded.y)
    text_terms = _list_text_terms(encoder)
    pool_size = min(_MAX_POOL_ROWS, _MAX_POOL_CELLS // width)
    if text_terms:
        pool_size = min(pool_size, _MAX_GRAM_ROWS, math.isqrt(_MAX_GRAM_ENTRIES // len(text_terms)))
    pool = np.sort(
        np.random.default_rng(0).permutation(row_count)[: max(pool_size, _MIN_POOL_ROWS)]
    )
    X = encoded.X[pool]
    dense, is_category = get_dense_block(X, encoded.linear_width), encoder.get_code_mask()
    dense = np.where(is_constant(dense), dense[0], dense)  # A warp would magnify rounding errors.
    y = TargetScale.from_targets(encoded.y, target_transform).transform(encoded.y[pool])
    pairs = CorrelatedPairs.fit(dense, is_category)
    learned = learn_kernel(
        np.hstack([dense, pairs.differences]),
        np.append(is_category, np.zeros(len(pairs.signs), bool)),
        y,
        encoded.class_count,
        groups[pool] if len(groups) else pool,
        [
            LinearMatrix([term], X).compute_padded_gram(np.arange(len(pool))).astype(np.float32)
            for term in text_terms
        ],
    )
    curves = dict(zip(np.flatnonzero(~is_category).tolist(), learned.curves, strict=False))
    scaler = Scaler(
        np.zeros(width),
        np.ones(width),
        piecewise_transform=PiecewiseLinearTransform.from_columns(curves),
        contrasts=pairs.to_contrasts(curves, learned.curves[len(curves) :]),
    )
    shift = len(pairs.signs)  # The contrasts precede the linear block.
    width += shift
    # Interpolation cannot tell a trend from the other terms, so its weight is not learned.
    terms = [
        KernelTerm(Kernel("learned", learned=learned.weights), 1.0, 0, width),
        KernelTerm(Kernel("linear"), learned.scale, width, width + len(encoder.linear.trends)),
        *(
            KernelTerm(term.kernel, amplitude, term.start + shift, term.stop + shift)
            for term, amplitude in zip(text_terms, learned.gram_amplitudes, strict=True)
        ),
    ]
    return scaler, Kernel.from_terms(terms, X.shape[1] + shift)


def _list_text_terms(encoder: Encoder) -> list[KernelTerm]:
    """Return a linear term for the vocabularies of each column of text or lists."""
    start, terms = encoder.output_count + len(encoder.linear.trends), []
    for _, group in itertools.groupby(encoder.linear.vocabularies, lambda item: item.column_index):
        stop = start + sum(len(vocabulary.tokens) for vocabulary in group)
        terms.append(KernelTerm(Kernel("linear"), 1.0, start, stop))
        start = stop
    return terms
