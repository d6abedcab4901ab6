"""A numba type for a short vector of floats in SIMD registers.

LLVM vectorizes neither an exponential nor an argmax, and keeps no tile of sums in registers. With
this type, a loop is written as for one number and runs on up to 64 (float32, AVX-512). Arithmetic
is elementwise, and scalars are broadcast. The lane count depends on the processor, so no result may
depend on it.

Without an FMA instruction, LLVM would call the C library for each lane. The emulation here is much
faster, and bit-identical (Boldo and Melquiond, IEEE Trans. Computers 57, 2008).
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray


def _emit_native_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    bits = 32 if a.type.element == ir.FloatType() else 64
    prototype = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fma.v{a.type.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), [a, b, c])


def _emit_emulated_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if a.type.element == ir.FloatType():
        wide = ir.VectorType(ir.DoubleType(), a.type.count)
        product = builder.fmul(builder.fpext(a, wide), builder.fpext(b, wide))
        return builder.fptrunc(_add_round_to_odd(builder, product, builder.fpext(c, wide)), a.type)
    product = builder.fmul(a, b)
    product_error = builder.fneg(product)
    b_halves = _split_significand(builder, b)
    for a_half in _split_significand(builder, a):
        for b_half in b_halves:
            product_error = builder.fadd(product_error, builder.fmul(a_half, b_half))
    total, total_error = _add_with_error(builder, c, product)
    return builder.fadd(total, _add_round_to_odd(builder, total_error, product_error))


def _split_significand(builder: Any, value: Any) -> tuple[Any, Any]:
    """Split `value` into two parts of 26 bits, whose products are exact."""
    scaled = builder.fmul(value, value.type(2.0**27 + 1))
    high = builder.fsub(scaled, builder.fsub(scaled, value))
    return high, builder.fsub(value, high)


def _add_with_error(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    total = builder.fadd(a, b)
    b_rounded = builder.fsub(total, a)
    a_rounded = builder.fsub(total, b_rounded)
    return total, builder.fadd(builder.fsub(a, a_rounded), builder.fsub(b, b_rounded))


def _add_round_to_odd(builder: Any, a: Any, b: Any) -> Any:
    """Return a + b truncated, with the last bit set if inexact, so that double rounding is safe."""
    total, error = _add_with_error(builder, a, b)
    integers = ir.VectorType(ir.IntType(64), a.type.count)
    bits = builder.bitcast(total, integers)
    is_inexact = builder.zext(builder.fcmp_ordered("!=", error, a.type(0.0)), integers)
    is_rounded_away = builder.lshr(
        builder.xor(bits, builder.bitcast(error, integers)), integers(63)
    )
    truncated = builder.sub(bits, builder.and_(is_rounded_away, is_inexact))
    return builder.bitcast(builder.or_(truncated, is_inexact), a.type)


# The return value of a numba intrinsic: a signature and a code generator.
TypedIntrinsic = tuple[Any, Callable[..., Any]]

_CONFIGURED_FEATURES = numba.config.CPU_FEATURES
_FEATURES = (
    get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
).split(",")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_HAS_FMA = "+fma" in _FEATURES or not _IS_X86
_emit_fma = _emit_native_fma if _HAS_FMA else _emit_emulated_fma
# Four registers at a time hide the latency of a multiply-add, and leave room for the rest.
_LANES_BYTES = 32 if not _HAS_FMA else 256 if "+avx512f" in _FEATURES else 128

TILE_SIZE = 8

# Minimax polynomials for 2 ** x on [-0.5, 0.5] with p(0) = 1. The errors are 1e-7 and 4e-18.
_EXP2_COEFFICIENTS = {
    32: (
        *(1.0, 0.6931469776111373, 0.2402224209516051, 0.05550733723250986),
        *(0.009671512330553907, 0.0013264733830804746),
    ),
    64: (
        *(1.0, 0.6931471805599453, 0.2402265069591013, 0.055504108664820084),
        *(0.009618129107594119, 0.0013333558146774568, 0.00015403530457112853),
        *(1.5252733493178487e-05, 1.3215435281968927e-06, 1.0178199550542055e-07),
        *(7.073783301705166e-09, 4.4347744879883704e-10),
    ),
}


def get_lane_count(dtype: DTypeLike) -> int:
    return _LANES_BYTES // np.dtype(dtype).itemsize


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array aligned to a cache line, so that no load spans two."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    array = allocate_aligned(shape, dtype)
    array.fill(0)
    return array


class Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        self.count = _LANES_BYTES * 8 // element.bitwidth
        super().__init__(f"Lanes({element})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def _broadcast(builder: Any, scalar: Any, count: int) -> Any:
    undefined = ir.VectorType(scalar.type, count)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(ir.IntType(32), count)(None))


def _to_lanes(context: Any, builder: Any, value: Any, value_type: Any, lanes: Lanes) -> Any:
    if isinstance(value_type, Lanes):
        return value
    return _broadcast(builder, context.cast(builder, value, value_type, lanes.element), lanes.count)


def _define_elementwise(function: Callable[..., Any], arity: int, emit: Callable[..., Any]) -> None:
    """Define `function` for any mix of lanes and scalars, with the instructions from `emit`."""

    def get_result_type(a: Any, b: Any, c: Any = None, d: Any = None) -> Lanes | None:
        return next((operand for operand in (a, b, c, d) if isinstance(operand, Lanes)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args, strict=True)
        lanes = signature.return_type
        return emit(builder, *(_to_lanes(context, builder, *pair, lanes) for pair in operands))

    if arity == 2:
        type_callable(function)(lambda context: lambda a, b: get_result_type(a, b))
        for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
            lower_builtin(function, *operands)(lower)
    else:
        type_callable(function)(lambda context: get_result_type)
        lower_builtin(function, *[types.Any] * arity)(lower)


def select_if_greater(left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` where `left > right`, and `otherwise` elsewhere."""
    return np.where(left > right, then, otherwise)


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c with one rounding. No other operation is fused or reordered."""
    raise TypeError("only compiled code can call this")


_define_elementwise(operator.add, 2, ir.IRBuilder.fadd)
_define_elementwise(operator.sub, 2, ir.IRBuilder.fsub)
_define_elementwise(operator.mul, 2, ir.IRBuilder.fmul)
_define_elementwise(operator.truediv, 2, ir.IRBuilder.fdiv)
_define_elementwise(multiply_add, 3, _emit_fma)
_define_elementwise(
    select_if_greater,
    4,
    lambda builder, a, b, then, other: builder.select(builder.fcmp_ordered(">", a, b), then, other),
)


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, values[0])
    vector = context.get_value_type(Lanes(array_type.dtype))
    return builder.bitcast(builder.gep(array.data, [values[1]]), vector.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> TypedIntrinsic:
    """Load the lanes at `array[start:]`, without a bounds check."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, values), align=1)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def load_scalar(typing: Any, array: Any, index: Any) -> TypedIntrinsic:
    """Return `array.flat[index]`, without numba's strides and its test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.load(builder.gep(data, [values[1]]))

    return array.dtype(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, lanes: Any) -> TypedIntrinsic:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _get_address(context, builder, signature, values), align=1)

    return types.none(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def mirror_tile(typing: Any, matrix: Any, row: Any, column: Any) -> TypedIntrinsic:
    """Write the transpose of the TILE_SIZE square at `matrix[row, column]` to `[column, row]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        vector = ir.VectorType(context.get_value_type(matrix.dtype), TILE_SIZE)
        width, half = builder.extract_value(array.shape, 1), TILE_SIZE // 2

        def get_address(first_row: Any, offset: int, first_column: Any) -> Any:
            start = builder.mul(builder.add(first_row, cgutils.intp_t(offset)), width)
            element = builder.gep(array.data, [builder.add(start, first_column)])
            return builder.bitcast(element, vector.as_pointer())

        def interleave(a: Any, b: Any, start: int) -> Any:
            lanes = [start + lane // 2 + lane % 2 * TILE_SIZE for lane in range(TILE_SIZE)]
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), TILE_SIZE)(lanes))

        rows = [
            builder.load(get_address(values[1], offset, values[2]), align=1)
            for offset in range(TILE_SIZE)
        ]
        for _ in range(half.bit_length()):  # log2(TILE_SIZE) perfect shuffles transpose it.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [interleave(a, b, start) for a, b in pairs for start in (0, half)]
        for offset, lanes in enumerate(rows):
            builder.store(lanes, get_address(values[2], offset, values[1]), align=1)

    return types.none(matrix, types.intp, types.intp), emit


@intrinsic
def broadcast(typing: Any, array: Any, number: Any) -> TypedIntrinsic:
    """Return lanes of the dtype of `array`, all equal to `number`."""
    lanes = Lanes(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _to_lanes(context, builder, values[1], signature.args[1], lanes)

    return lanes(array, types.unliteral(number)), emit


@intrinsic
def get_width(typing: Any, array: Any) -> TypedIntrinsic:
    """Return the lane count for the dtype of `array`."""
    return types.intp(array), lambda *_: cgutils.intp_t(Lanes(array.dtype).count)


def _bind_llvm_function(name: str, lanes: Lanes, result: Any) -> TypedIntrinsic:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(context.get_value_type(result), [values[0].type])
        full_name = f"llvm.{name}.v{lanes.count}f{lanes.element.bitwidth}"
        function = cgutils.get_or_insert_function(builder.module, prototype, full_name)
        return builder.call(function, values, fastmath=("nnan",))

    return result(lanes), emit


@intrinsic
def reduce_max(typing: Any, lanes: Any) -> TypedIntrinsic:
    return _bind_llvm_function("vector.reduce.fmax", lanes, lanes.element)


@intrinsic
def find_first(typing: Any, lanes: Any, number: Any) -> TypedIntrinsic:
    """Return the index of the first lane that equals `number`, or else the lane count."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = _to_lanes(context, builder, values[1], number, lanes)
        is_equal = builder.fcmp_ordered("==", values[0], numbers)
        bits = builder.bitcast(is_equal, ir.IntType(lanes.count))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), cgutils.intp_t)

    return types.intp(lanes, number), emit


@intrinsic
def compute_abs(typing: Any, lanes: Any) -> TypedIntrinsic:
    return _bind_llvm_function("fabs", lanes, lanes)


@intrinsic
def exp2(typing: Any, exponent: Any) -> TypedIntrinsic:
    """2 ** exponent to within three roundings, for exponents that give a normal number."""
    bits = exponent.element.bitwidth
    mantissa_bits, coefficients = {32: 23, 64: 52}[bits], _EXP2_COEFFICIENTS[bits]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = values
        integers = ir.VectorType(ir.IntType(bits), exponent.count)

        def make_constant(number: float, vector: Any = value.type) -> Any:
            return _broadcast(builder, vector.element(number), exponent.count)

        # Adding this rounds to an integer, and leaves that integer in the lowest bits.
        shifter = make_constant(1.5 * 2.0**mantissa_bits)
        shifted = builder.fadd(value, shifter)
        fraction = builder.fsub(value, builder.fsub(shifted, shifter))
        power = make_constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            power = _emit_fma(builder, power, fraction, make_constant(coefficient))
        exponent_bits = builder.shl(
            builder.bitcast(shifted, integers), make_constant(mantissa_bits, integers)
        )
        return builder.bitcast(
            builder.add(builder.bitcast(power, integers), exponent_bits), value.type
        )

    return exponent(exponent), emit
