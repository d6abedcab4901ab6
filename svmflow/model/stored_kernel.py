"""The kernel's part of the model file. Field names here are the format: never rename."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from svmflow.kernels.definitions import Kernel, KernelTerm, LearnedWeights
from svmflow.utils.storage import convert_record
from svmflow.utils.types import BoolArray


@dataclass(frozen=True)
class StoredLearnedWeights:
    """`LearnedWeights` without `is_category`, which follows from the encodings."""

    laplace: list[float]
    rbf: list[float]
    additive: list[float]
    linear: list[float]
    laplace_amplitude: float
    rbf_amplitude: float

    def is_consistent(self, is_code: BoolArray) -> bool:
        by_term = self.laplace, self.rbf, self.additive, self.linear
        values = np.concatenate([*by_term, [self.laplace_amplitude, self.rbf_amplitude]])
        return bool(
            all(len(weights) == len(is_code) for weights in by_term)
            and ((values >= 0) & (values < np.inf)).all()
            and not np.compress(is_code, self.linear).any()
        )


@dataclass(frozen=True)
class StoredLinearTerm:
    """`weight` times the dot product of the vectors' columns from `start` to `stop`."""

    weight: float
    start: int
    stop: int


@dataclass(frozen=True)
class StoredKernel:
    """The term on the dense block, plus `linear_terms` on the linear block."""

    name: Literal["rbf", "laplace", "linear", "poly", "sigmoid", "learned"]
    gamma: float
    degree: int
    coef0: float
    learned: StoredLearnedWeights | None
    linear_terms: list[StoredLinearTerm]

    @classmethod
    def from_kernel(cls, kernel: Kernel, feature_count: int) -> StoredKernel:
        dense, *linear_terms = kernel.list_terms(feature_count)
        return convert_record(
            cls,
            dense.kernel,
            learned=convert_record(StoredLearnedWeights, dense.kernel.learned),
            linear_terms=[convert_record(StoredLinearTerm, term) for term in linear_terms],
        )

    def to_kernel(self, is_code: BoolArray, dense_width: int, feature_count: int) -> Kernel:
        is_category = _append_contrasts(is_code, dense_width).tolist()
        learned = convert_record(LearnedWeights, self.learned, is_category=is_category)
        dense = Kernel(self.name, self.gamma, self.degree, self.coef0, learned=learned)
        terms = [KernelTerm(dense, 1.0, 0, dense_width)]
        terms += [convert_record(KernelTerm, t, kernel=Kernel("linear")) for t in self.linear_terms]
        return Kernel.from_terms(terms, feature_count)

    def is_consistent(self, is_code: BoolArray, dense_width: int, feature_count: int) -> bool:
        """`is_code` marks the encoded columns that only a learned kernel can compare."""
        is_code = _append_contrasts(is_code, dense_width)
        bounds = [bound for term in self.linear_terms for bound in (term.start, term.stop)]
        bounds = [dense_width, *bounds, feature_count]
        return bool(
            (self.name == "learned") == (self.learned is not None)
            and (self.learned.is_consistent(is_code) if self.learned else not is_code.any())
            and bounds == sorted(bounds)
            and all(0 < t.weight < np.inf and t.start < t.stop for t in self.linear_terms)
            and 0 <= self.gamma < np.inf
            and np.isfinite(self.coef0)
            and 0 <= self.degree <= 100
        )


def _append_contrasts(is_code: BoolArray, dense_width: int) -> BoolArray:
    """Extend the encoded columns' mask to `dense_width`: a contrast is no code."""
    return np.pad(is_code, (0, max(dense_width - len(is_code), 0)))
