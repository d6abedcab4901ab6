"""Each kernel in the form that the compiled loops use: a nonlinearity of a sum over features."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from svmflow.errors import InputError
from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.definitions import Kernel
from svmflow.kernels.simd import exp2, get_width, load, select_if_greater, store
from svmflow.utils.types import FloatArray

EXPONENTIAL, POWER, TANH = range(3)
# 2 ** -80 is far below any tolerance, and its products avoid slow subnormal numbers.
_EXPONENT_LIMIT = 80.0


class KernelParams(NamedTuple):
    """K(x, z) = nonlinearity(inner(u, v) + offset(u) + offset(v)), with u = (x - center) * scale.

    `inner` is u·v or, for the L1 distance, |u|₁ + |v|₁ - |u - v|₁. A feature that is zero in either
    row contributes nothing to it. The norm of a row is |u|², or |u|₁.
    """

    nonlinearity: int
    degree: int
    scale: float
    norm_weight: float  # offset(u) = norm_weight * norm + half_coef0
    half_coef0: float
    is_l1: bool = False
    uses_differences: bool = False  # Sum over u - v, to avoid cancellation at large norms.


KERNEL_PARAMS_TYPE = types.NamedTuple(
    [types.int64] * 2 + [types.float64] * 3 + [types.boolean] * 2, KernelParams
)


def build_kernel_params(kernel: Kernel) -> KernelParams:
    gamma, half_coef0 = float(kernel.gamma), float(kernel.coef0) / 2
    match kernel.name:
        case "rbf":
            return KernelParams(EXPONENTIAL, 1, math.sqrt(2 * gamma / math.log(2)), -0.5, 0.0)
        case "laplace":
            return KernelParams(EXPONENTIAL, 1, gamma / math.log(2), -1.0, 0.0, is_l1=True)
        case "linear":
            return KernelParams(POWER, 1, 1.0, 0.0, 0.0)
        case "poly":
            return KernelParams(POWER, int(kernel.degree), math.sqrt(gamma), 0.0, half_coef0)
        case "sigmoid":
            return KernelParams(TANH, 1, math.sqrt(gamma), 0.0, half_coef0)
    raise ValueError(f"kernel {kernel.name} is not a single function of the features")


def compute_magnitude_bounds(params: KernelParams, norms: FloatArray) -> FloatArray:
    """Return `bounds` such that |K[i, j]| <= bounds[i] * bounds[j]."""
    if params.nonlinearity != POWER:
        return np.ones_like(norms)
    root, magnitudes = np.sqrt(norms + 2 * abs(params.half_coef0)), np.ones_like(norms)
    with np.errstate(over="ignore"):
        for _ in range(params.degree):  # The last bits of `**` depend on the processor.
            magnitudes = magnitudes * root
    return magnitudes


def raise_if_overflowing(params: KernelParams, max_norm: float) -> None:
    if not (max_norm < 1e150 and compute_magnitude_bounds(params, np.array(max_norm)) < 1e75):
        raise InputError("the kernel's values overflow. Scale the features, or lower gamma.")


def count_roundings(
    params: KernelParams,
    norms: FloatArray,
    max_norm: float,
    summand_count: float,
    extra_roundings: float,
) -> FloatArray:
    """Estimate each row's entry error, in unit roundoffs per unit of the column's magnitude bound.

    `extra_roundings` are those that a device adds to the sum over the features.
    """
    # Rounding errors accumulate as a random walk.
    sum_roundings = math.sqrt(summand_count) + extra_roundings
    if params.nonlinearity == EXPONENTIAL:
        # Only columns near the row have significant entries, so the row's norm sets the scale.
        is_squared_distance = params.uses_differences and not params.is_l1
        return 8 + sum_roundings * (np.sqrt(norms) if is_squared_distance else norms)
    with np.errstate(over="ignore", invalid="ignore"):
        if params.nonlinearity == TANH:
            return (8 + sum_roundings) * (
                np.sqrt(norms * max_norm) + 2 * abs(params.half_coef0) + 1
            )
        return (8 + sum_roundings * params.degree) * compute_magnitude_bounds(params, norms)


@compile_inline
def clamp(lanes: Any, lower: float, upper: float) -> Any:
    lanes = select_if_greater(lanes, lower, lanes, lower)
    return select_if_greater(upper, lanes, lanes, upper)


@compile_inline
def apply_nonlinearity(params: KernelParams, argument: Any) -> Any:
    if params.nonlinearity == EXPONENTIAL:
        return exp2(select_if_greater(argument, -_EXPONENT_LIMIT, argument, -_EXPONENT_LIMIT))
    if params.nonlinearity == TANH:
        exponent = clamp(argument * (2 / math.log(2)), -_EXPONENT_LIMIT, _EXPONENT_LIMIT)
        return 1.0 - 2.0 / (exp2(exponent) + 1.0)
    power = argument * 0.0 + 1.0
    for _ in range(params.degree):
        power = power * argument
    return power


@compile_loop(
    (
        KERNEL_PARAMS_TYPE,
        make_readonly_type(types.float64),
        types.float64,
        make_writable_type(types.float64),
    )
)
def apply_nonlinearity_to_array(
    params: KernelParams, arguments: FloatArray, factor: float, out: FloatArray
) -> None:
    """Write the nonlinearity of `factor * arguments` to `out`. Both are padded to whole lanes."""
    for start in range(0, len(out), get_width(out)):
        store(out, start, apply_nonlinearity(params, load(arguments, start) * factor))
