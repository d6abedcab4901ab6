"""Definitions of kernels, of their weighted sums, and of the devices that compute them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from svmflow.errors import InputError

KernelName = Literal["rbf", "laplace", "linear", "poly", "sigmoid"]
KERNEL_NAMES: tuple[KernelName, ...] = get_args(KernelName)


@dataclass(frozen=True)
class LearnedWeights:
    """The parameters of the learned kernel, which is the sum of four terms:

    - laplace_amplitude * exp(-sum of laplace[k] * d[k])
    - rbf_amplitude * exp(-sum of rbf[k] * d[k] ** 2)
    - the sum of additive[k] * (|x[k]| + |z[k]| - d[k]) / 2
    - the sum of linear[k] * x[k] * z[k]

    d[k] is |x[k] - z[k]|. For a category code, d[k] is 0 or 1, |x[k]| is 1/2 and linear[k] is 0.
    """

    is_category: list[bool]
    laplace: list[float]
    rbf: list[float]
    additive: list[float]
    linear: list[float]
    laplace_amplitude: float
    rbf_amplitude: float

    def scale_bandwidth(self, factor: float) -> "LearnedWeights":
        return replace(
            self,
            laplace=[weight / factor for weight in self.laplace],
            rbf=[weight / factor / factor for weight in self.rbf],
        )

    def append_linear_features(self, count: int, weight: float) -> "LearnedWeights":
        """Return this kernel plus `weight` times the dot product of `count` more features."""
        zeros = [0.0] * count
        return replace(
            self,
            is_category=self.is_category + [False] * count,
            laplace=self.laplace + zeros,
            rbf=self.rbf + zeros,
            additive=self.additive + zeros,
            linear=self.linear + [weight] * count,
        )


@dataclass(frozen=True)
class Kernel:
    """A kernel function. A sum and a learned kernel ignore gamma, degree and coef0."""

    name: Literal[KernelName, "learned", "sum", "precomputed"] = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    terms: "list[KernelTerm]" = field(default_factory=list, hash=False)
    learned: LearnedWeights | None = field(default=None, hash=False)

    @classmethod
    def from_terms(cls, terms: "Sequence[KernelTerm]", feature_count: int) -> "Kernel":
        """Return the sum of the `terms` that have columns and a positive weight.

        A single term of weight 1 over all `feature_count` columns gives its own kernel.
        """
        if any(term.stop > feature_count for term in terms):
            raise ValueError(f"a term's stop exceeds feature_count={feature_count}")
        terms = [term for term in terms if term.weight > 0 and term.start < term.stop]
        if not terms:
            raise ValueError("terms must include one with columns and a positive weight")
        if terms == terms[0].kernel.list_terms(feature_count):
            return terms[0].kernel
        return cls("sum", terms=terms)

    def list_terms(self, feature_count: int) -> "list[KernelTerm]":
        """Return the terms of a sum, or this kernel as one term over all columns."""
        return self.terms if self.is_sum else [KernelTerm(self, 1.0, 0, feature_count)]

    def scale_bandwidth(self, factor: float) -> "Kernel":
        """Return this kernel with every sigma multiplied by `factor`."""
        if self.is_sum:
            terms = [replace(t, kernel=t.kernel.scale_bandwidth(factor)) for t in self.terms]
            return replace(self, terms=terms)
        if self.learned:
            return replace(self, learned=self.learned.scale_bandwidth(factor))
        if self.is_linear:
            return self
        return replace(self, gamma=self.gamma / (factor if self.uses_l1 else factor * factor))

    @property
    def linear_terms(self) -> "list[KernelTerm]":
        return [term for term in self.terms if term.kernel.is_linear]

    @property
    def is_sum(self) -> bool:
        return self.name == "sum"

    @property
    def is_precomputed(self) -> bool:
        """Whether `X` holds kernel values against the training rows, instead of features."""
        return self.name == "precomputed"

    @property
    def is_linear(self) -> bool:
        """Whether the decision function is linear in the features, so there is no bandwidth."""
        if self.is_sum:
            return all(term.kernel.is_linear for term in self.terms)
        return self.name == "linear"

    @property
    def is_distance_based(self) -> bool:
        """Whether this is one exponential of a distance, and so a product over the features."""
        return self.name in ("rbf", "laplace")

    @property
    def uses_l1(self) -> bool:
        """Whether sigma scales the Manhattan distance instead of the Euclidean distance."""
        return self.name == "laplace"

    @property
    def is_semidefinite(self) -> bool:
        if self.is_sum:
            return all(term.kernel.is_semidefinite for term in self.terms)
        return self.name != "sigmoid" and not (self.name == "poly" and self.coef0 < 0)


@dataclass(frozen=True)
class KernelTerm:
    """weight * kernel(x[start:stop], z[start:stop]). The ranges of a sum's terms may overlap."""

    kernel: Kernel
    weight: float
    start: int
    stop: int

    def __post_init__(self) -> None:
        if self.kernel.is_sum or self.kernel.is_precomputed:
            raise ValueError(f"a term's kernel must be one function, got {self.kernel.name}")
        if not (0 <= self.weight < math.inf and 0 <= self.start <= self.stop):
            raise ValueError(f"expected a finite weight >= 0 and 0 <= start <= stop, got {self}")

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)


PRECOMPUTED = Kernel("precomputed")


def sigma_to_gamma(name: KernelName, sigma: float) -> float:
    return 1 / sigma if name == "laplace" else 0.5 / sigma / sigma


Device = Literal["cpu", "cuda"]
DEVICES: tuple[Device, ...] = get_args(Device)

_MIN_COMPUTE_CAPABILITY = (8, 0)  # The oldest that Triton supports.


def validate_device(device: Device) -> None:
    """Raise `InputError` unless this process can compute on `device`."""
    if device == "cpu":
        return
    try:
        import torch
        import triton
    except ImportError as error:
        raise InputError(
            f'device "cuda" needs PyTorch and Triton, and the import failed: {error}. '
            'Install the extra svmflow[gpu], or set device to "cpu".'
        ) from error
    if triton.knobs.runtime.interpret:  # TRITON_INTERPRET=1 runs the GPU code without a GPU.
        return
    if not torch.cuda.is_available():
        raise InputError(
            f'device "cuda" needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none. '
            'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set device to "cpu".'
        )
    if (capability := torch.cuda.get_device_capability()) < _MIN_COMPUTE_CAPABILITY:
        raise InputError(
            f'device "cuda" needs compute capability 8.0 or higher, and the GPU '
            f"{torch.cuda.get_device_name()} has {capability[0]}.{capability[1]}. "
            'Set device to "cpu".'
        )
