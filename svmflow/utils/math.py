"""A hash, and bitwise reproducible exp and log, accurate to a few units in the last place.

The last bits of numpy's functions depend on the SIMD instruction set, and those of `math` on the C
library. These use only operations that IEEE 754 specifies exactly.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from svmflow.utils.types import FloatArray

LOG_2 = 0.6931471805599453
LOG_2_HIGH = 2977044471 / 2**32  # 32 bits, so its product with any exponent is exact.
LOG_2_LOW = 1.9082149292705877e-10
EXP_SERIES = [1 / math.factorial(power) for power in range(14)]
ARTANH_SERIES = [1 / (2 * power + 1) for power in range(11)]


def exp(values: ArrayLike) -> FloatArray:
    clipped = np.clip(np.asarray(values, np.float64), -750, 750)
    exponents = np.rint(clipped / LOG_2)
    remainder = clipped - exponents * LOG_2_HIGH - exponents * LOG_2_LOW
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ldexp(_evaluate_polynomial(EXP_SERIES, remainder), exponents.astype(np.int32))


def log(values: ArrayLike) -> FloatArray:
    numbers = np.asarray(values, np.float64)
    is_positive_finite = (numbers > 0) & (numbers < np.inf)
    mantissas, exponents = np.frexp(np.where(is_positive_finite, numbers, 1.0))
    is_low = mantissas < math.sqrt(0.5)
    mantissas, exponents = mantissas + mantissas * is_low, exponents - is_low
    ratios = (mantissas - 1) / (mantissas + 1)
    remainder = 2 * ratios * _evaluate_polynomial(ARTANH_SERIES, ratios * ratios)
    logs = exponents * LOG_2_HIGH + (remainder + exponents * LOG_2_LOW)
    if is_positive_finite.all():
        return logs
    return np.select(
        [is_positive_finite, numbers == 0, numbers > 0], [logs, -np.inf, np.inf], np.nan
    )


def _evaluate_polynomial(coefficients: list[float], values: FloatArray) -> FloatArray:
    total = values * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= values
    return total + coefficients[0]


def mix_bits(bits: NDArray[Any]) -> NDArray[Any]:
    """Apply the SplitMix64 finalizer to uint64 values. Model files store these hashes."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
