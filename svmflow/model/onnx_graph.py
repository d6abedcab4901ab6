"""Build an ONNX graph from array expressions, with the numerical functions that ONNX lacks."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from svmflow.utils import math as exact
from svmflow.utils.types import FloatArray

type Operand = Tensor | ArrayLike

DOUBLE, INT64, BOOL = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL
_OPSETS = {"": 21, "ai.onnx.ml": 4}
OPSET_IMPORTS = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]


def _define_operator(op_type: str, is_reflected: bool = False) -> Callable[..., Tensor]:
    def apply_operator(tensor: Tensor, *others: Operand) -> Tensor:
        operands = (*others, tensor) if is_reflected else (tensor, *others)
        return tensor.graph.add_node(op_type, *operands)

    return apply_operator


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. Nothing is cast: a float operand is float64, and an int is int64."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # So that `array * tensor` calls `__rmul__`.
    __add__, __radd__ = _define_operator("Add"), _define_operator("Add", True)
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", True)
    __mul__, __rmul__ = _define_operator("Mul"), _define_operator("Mul", True)
    __truediv__, __rtruediv__ = _define_operator("Div"), _define_operator("Div", True)
    __lt__, __le__ = _define_operator("Less"), _define_operator("LessOrEqual")
    __gt__, __ge__ = _define_operator("Greater"), _define_operator("GreaterOrEqual")
    __and__, __or__ = _define_operator("And"), _define_operator("Or")
    __neg__, __abs__ = _define_operator("Neg"), _define_operator("Abs")
    __invert__ = _define_operator("Not")
    # ONNX Runtime fuses a scalar factor into MatMul as a float32, but not into Gemm.
    __matmul__ = _define_operator("Gemm")
    is_equal, is_nan = _define_operator("Equal"), _define_operator("IsNaN")
    floor, round = _define_operator("Floor"), _define_operator("Round")
    where = _define_operator("Where")

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        return self.graph.add_node(op_type, self, *others, **attributes)

    def to_float(self) -> Tensor:
        return self.apply("Cast", to=DOUBLE)

    def to_index(self) -> Tensor:
        return self.apply("Cast", to=INT64)

    def reshape(self, *shape: int) -> Tensor:
        return self.apply("Reshape", shape)

    def take(self, indices: Operand, axis: int = 1) -> Tensor:
        return self.apply("Gather", indices, axis=axis)

    def look_up(self, table: ArrayLike) -> Tensor:
        """Return `table[self]`."""
        return self.graph.add_node("Gather", table, self)

    def sum(self, axis: int = 1, keepdims: bool = True) -> Tensor:
        return self.apply("ReduceSum", [axis], keepdims=int(keepdims))

    def clip(self, low: Operand, high: Operand) -> Tensor:
        """Unlike the operator Clip, this takes arrays, and every runtime preserves NaN."""
        return (self < low).where(low, (self > high).where(high, self))

    def fill_nan(self, value: Operand) -> Tensor:
        return self.is_nan().where(value, self)


class Graph:
    """Collects nodes. Constants are stored once, in the outermost graph."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.nodes: list[NodeProto] = []
        self._constants: dict[tuple[Any, ...], TensorProto] = {}
        self._used_names: set[str] = set()
        reserved = set(reserved_names)
        names = (f"_{number}" for number in itertools.count())
        self._names = (name for name in names if name not in reserved)

    def add_constant(self, value: Operand) -> Tensor:
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value)
        array = array.astype({"i": np.int64, "U": object}.get(array.dtype.kind, array.dtype))
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        key = array.dtype, array.shape, hashlib.sha256(content).digest()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, next(self._names))
        return Tensor(self, self._constants[key].name)

    def get_initializers(self) -> list[TensorProto]:
        """Return the constants that a node reads. ONNX Runtime warns of any other."""
        return [tensor for tensor in self._constants.values() if tensor.name in self._used_names]

    def add_node(
        self, op_type: str, *operands: Operand, output_name: str = "", **attributes: Any
    ) -> Tensor:
        inputs = [self.add_constant(operand).name for operand in operands]
        self._used_names.update(inputs)
        output = Tensor(self, output_name or next(self._names))
        self.nodes.append(helper.make_node(op_type, inputs, [output.name], **attributes))
        return output

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=axis)

    def add_loop(
        self, count: Operand, initial: Tensor, update: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the float64 state after `state = update(index, state)` for `count` indices."""
        index, condition, state = (Tensor(self, next(self._names)) for _ in range(3))
        inputs = [_describe(index, INT64, []), _describe(condition, BOOL, []), _describe(state)]
        body = self._build_subgraph(inputs, lambda: update(index, state), condition)
        return self.add_node("Loop", count, True, initial, body=body)

    def add_map(self, count: Operand, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Stack the float64 results of `function(index)`, which must have equal shapes."""
        index, condition = (Tensor(self, next(self._names)) for _ in range(2))
        inputs = [_describe(index, INT64, []), _describe(condition, BOOL, [])]
        body = self._build_subgraph(inputs, lambda: function(index), condition)
        return self.add_node("Loop", count, True, body=body)

    def add_branch(
        self, condition: Tensor, function: Callable[[], Tensor], otherwise: Tensor
    ) -> Tensor:
        """Return `function()`, which runs only if the scalar `condition` holds, or `otherwise`."""
        then_branch = self._build_subgraph([], function)
        else_branch = self._build_subgraph([], lambda: otherwise)
        return self.add_node("If", condition, then_branch=then_branch, else_branch=else_branch)

    def _build_subgraph(
        self,
        inputs: list[ValueInfoProto],
        function: Callable[[], Tensor],
        condition: Tensor | None = None,
    ) -> GraphProto:
        outer_nodes, self.nodes = self.nodes, []
        outputs = [_describe(condition.apply("Identity"), BOOL, [])] if condition else []
        outputs.append(_describe(function().apply("Identity")))
        nodes, self.nodes = self.nodes, outer_nodes
        return helper.make_graph(nodes, next(self._names), inputs, outputs)


def _describe(tensor: Tensor, dtype: int = DOUBLE, shape: Any = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, dtype, shape)


def search_sorted(tables: Sequence[FloatArray], values: Tensor) -> Tensor:
    """Binary search: for column j, find the last entry of `tables[j]` that is at most the value.

    Return its index in the concatenated tables, or that of the table's first entry if none is.
    """
    sizes = np.array(list(map(len, tables)))
    entries, last_indices = np.concatenate(tables), np.cumsum(sizes) - 1
    indices = values.graph.add_node("Expand", last_indices + 1 - sizes, values.apply("Shape"))
    for bit in reversed(range(int(sizes.max() - 1).bit_length())):
        candidates = (indices + (1 << bit)).apply("Min", last_indices)
        indices = (candidates.look_up(entries) <= values).where(candidates, indices)
    return indices


def interpolate(
    values: Tensor, knots: Sequence[FloatArray], knot_values: Sequence[FloatArray]
) -> Tensor:
    """Apply `np.interp` to each column of `values`, with that column's knots."""
    values = values.clip([row[0] for row in knots], [row[-1] for row in knots])
    slopes = [
        np.append(np.divide(np.diff(y), np.diff(x), np.zeros(len(x) - 1), where=np.diff(x) > 0), 0)
        for x, y in zip(knots, knot_values, strict=True)
    ]
    indices = search_sorted(knots, values)
    slope, knot, value = (indices.look_up(np.concatenate(t)) for t in (slopes, knots, knot_values))
    return slope * (values - knot) + value


def evaluate_polynomial(coefficients: list[float], values: Tensor) -> Tensor:
    total = values * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * values
    return total + coefficients[0]


def compute_exp(values: Tensor) -> Tensor:
    """Return the bits of `utils.math.exp`, for results that are rounded or compared afterwards."""
    clipped = values.clip(-750.0, 750.0)
    exponents = (clipped / exact.LOG_2).round()
    remainder = clipped - exponents * exact.LOG_2_HIGH - exponents * exact.LOG_2_LOW
    powers = values.graph.add_node("Pow", 2.0, exponents)
    return evaluate_polynomial(exact.EXP_SERIES, remainder) * powers


def compute_log(values: Tensor) -> Tensor:
    """Return the bits of `utils.math.log`."""
    estimates = values.apply("Log")
    exponents = (estimates / exact.LOG_2).floor()
    mantissas = values / values.graph.add_node("Pow", 2.0, exponents)
    is_high = (mantissas >= 2 * math.sqrt(0.5)).to_float()
    mantissas, exponents = mantissas / (is_high + 1.0), exponents + is_high
    ratios = (mantissas - 1.0) / (mantissas + 1.0)
    remainder = 2.0 * ratios * evaluate_polynomial(exact.ARTANH_SERIES, ratios * ratios)
    logs = exponents * exact.LOG_2_HIGH + (remainder + exponents * exact.LOG_2_LOW)
    return (values > 0.0).where(logs, estimates)
