"""Parse and evaluate the expressions under `features`.

An expression is parsed with Python's grammar, but never compiled or executed: `_Evaluator`
interprets a whitelist of syntax nodes on arrays. It uses only operations that IEEE 754 specifies
exactly, so the result is the same on any processor.
"""

import ast
import datetime
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from svmflow.data.columns import ColumnSchema, normalize_text
from svmflow.data.dataset import Categories, to_category_indices
from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.io.categories import compute_category_key
from svmflow.io.cells import SECONDS_PER_DAY
from svmflow.io.numbers import MAX_MAGNITUDE
from svmflow.utils import math
from svmflow.utils.types import FloatArray

type Column = tuple[ColumnSchema, Categories, FloatArray]

MAX_LENGTH = 2000
MAX_DEPTH = 100
_MAX_INTEGER_EXPONENT = 1024
# A string literal, which is kept, or a name in backticks.
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`((?:``|[^`])+)`""")


def _compute_power(base: FloatArray, exponent: FloatArray) -> FloatArray:
    """Use repeated squaring for an integer exponent, so that 3 ** 2 is 9 and (-3) ** 2 exists."""
    is_integer = (exponent % 1 == 0) & (np.abs(exponent) <= _MAX_INTEGER_EXPONENT)
    bits = np.where(is_integer, np.abs(exponent), 0).astype(np.int64)
    product, square = np.where(np.isnan(base), np.nan, 1.0), base
    while bits.any():
        product = np.where(bits & 1, product * square, product)
        square, bits = square * square, bits >> 1
    product = np.where(exponent < 0, 1 / product, product)
    return np.where(is_integer, product, math.exp(exponent * math.log(base)))


def _to_truth(values: FloatArray) -> FloatArray:
    return np.abs(np.sign(values))


def _combine_truths(operands: Iterable[FloatArray], decisive: int) -> FloatArray:
    """Three-valued logic, as in SQL: `0 and x` is 0 and `1 or x` is 1, even if x is missing."""

    def combine(first: FloatArray, second: FloatArray) -> FloatArray:
        is_decided = (first == decisive) | (second == decisive)
        return np.where(is_decided, decisive, np.maximum(first, second))

    return reduce(combine, map(_to_truth, operands))  # Memory does not grow with the operands.


def _count_units(times: Any, unit: str, period: str) -> Any:
    """Return the number of whole `unit`s since the start of each time's `period`."""
    return (times.astype(f"M8[{unit}]") - times.astype(f"M8[{period}]")).astype(np.int64)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: _compute_power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: lambda values: 1 - _to_truth(values),
}
_COMPARISONS: dict[type, np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_UNARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": math.log,
    "exp": math.exp,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "min": np.minimum,
    "max": np.maximum,
    "coalesce": lambda first, second: np.where(np.isnan(first), second, first),
}
_DATE_PARTS: dict[str, Callable[..., Any]] = {
    "year": lambda times: times.astype("M8[Y]").astype(np.int64) + 1970,
    "month": lambda times: _count_units(times, "M", "Y") + 1,
    "day": lambda times: _count_units(times, "D", "M") + 1,
    "day_of_year": lambda times: _count_units(times, "D", "Y") + 1,
    "weekday": lambda times: (times.astype("M8[D]").astype(np.int64) + 3) % 7,
    "hour": lambda times: _count_units(times, "h", "D"),
    "minute": lambda times: _count_units(times, "m", "h"),
}
_USAGES = (
    {name: f"{name}(x)" for name in (*_UNARY_FUNCTIONS, "is_missing")}
    | {name: f"{name}(x, y, ...)" for name in _REDUCTIONS}
    | {name: f"{name}(date_column)" for name in _DATE_PARTS}
    | {"length": "length(text_column)", "contains": 'contains(text_column, "word")'}
    | {"date": 'date("2024-12-31")', "column": 'column("name")'}
)
_NODE_TYPES = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.In, ast.NotIn),
    *(ast.IfExp, ast.Call, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple),
    *_OPERATORS,
    *_COMPARISONS,
)


@dataclass(frozen=True)
class Expression:
    name: str  # Of the feature.
    tree: ast.expr  # Each column is an `ast.Name`.
    column_names: tuple[str, ...]

    def evaluate(self, columns: Mapping[str, Column]) -> FloatArray:
        """Return each row's value, or NaN if it is undefined. `columns` has `column_names`."""
        with np.errstate(all="ignore"):
            return _Evaluator(self.name, columns).evaluate(self.tree)


class FeatureError(InputError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(f"features, {quote_text(name)}: {message}", "features")


@lru_cache(maxsize=256)
def parse_expression(name: str, text: str) -> Expression:
    """Parse the expression of the feature `name`, and check its syntax against the whitelist."""
    if len(text) > MAX_LENGTH:
        raise FeatureError(name, f"the limit is {MAX_LENGTH:,} characters. Shorten it.")
    source = _QUOTED.sub(
        lambda match: f" column({match[1].replace('``', '`')!r}) " if match[1] else match[0], text
    )
    source = " ".join(source.splitlines()).strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise FeatureError(
            name,
            f"{quote_text(text)} is not a valid expression, such as log(area / rooms). "
            "Put a column name with spaces or symbols in backticks: `floor area`.",
        ) from None
    resolver = _ColumnResolver(name, source)
    tree = resolver.visit(tree)
    if not resolver.column_names:
        raise FeatureError(name, f"{quote_text(text)} uses no column. Use at least one.")
    return Expression(name, tree, tuple(dict.fromkeys(resolver.column_names)))


class _ColumnResolver(ast.NodeTransformer):
    """Validates each node, and replaces `column("x")` with the name x."""

    def __init__(self, name: str, source: str) -> None:
        self._name, self._source, self._depth = name, source, 0
        self.column_names: list[str] = []

    def visit(self, node: ast.AST) -> Any:
        if self._depth >= MAX_DEPTH:
            raise FeatureError(self._name, f"the limit is {MAX_DEPTH} nested operations.")
        match node:
            case ast.Name():  # Python normalizes `node.id`, which would turn m² into m2.
                return self._add_column(ast.get_source_segment(self._source, node) or node.id)
            case ast.Call(ast.Name("column"), [ast.Constant(str() as column_name)], []):
                return self._add_column(column_name)
            case ast.Call(ast.Name(function)) if function not in _USAGES:
                matches = format_close_matches(function, _USAGES)
                message = f"{quote_text(function)} is not a function. The nearest: {matches}."
                raise FeatureError(self._name, message)
            case ast.Call(ast.Name(), arguments, []):
                self._depth += 1
                node.args = [self.visit(argument) for argument in arguments]
            case _ if isinstance(node, _NODE_TYPES) and not isinstance(node, ast.Call):
                self._depth += 1
                self.generic_visit(node)
            case _:
                syntax = ast.get_source_segment(self._source, node) or type(node).__name__
                raise FeatureError(
                    self._name,
                    f"{quote_text(syntax)} is not allowed. Use columns, numbers, + - * / // % **, "
                    f"comparisons, and, or, not, if-else, and the functions {', '.join(_USAGES)}.",
                )
        self._depth -= 1
        return node

    def _add_column(self, name: str) -> ast.Name:
        self.column_names.append(name)
        return ast.Name(name)


class _Evaluator:
    def __init__(self, name: str, columns: Mapping[str, Column]) -> None:
        self._name, self._columns = name, columns
        self._row_count = len(next(iter(columns.values()))[2])

    def evaluate(self, node: ast.expr) -> FloatArray:
        values = np.asarray(self._compute_values(node), float)
        # Adding 0.0 removes the sign of a zero, which min and max leave to the processor.
        return np.where(np.abs(values) <= MAX_MAGNITUDE, values + 0.0, np.nan)

    def _compute_values(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number) if abs(number) <= MAX_MAGNITUDE:
                return np.full(self._row_count, float(number))
            case ast.Name(name) if not self._columns[name][0].is_categorical:
                return self._columns[name][2]
            case ast.Name(name) if self._columns[name][0].yes_no:
                return self._map_strings(name, lambda key: key == "1")
            case ast.Name(name):
                hint = 'Compare it, as in x == "value", or list it under data.numeric.'
                raise FeatureError(self._name, f"{quote_text(name)} holds no numbers. {hint}")
            case ast.BinOp(left, operator, right):
                return _OPERATORS[type(operator)](self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(unary_operator, operand):
                return _OPERATORS[type(unary_operator)](self.evaluate(operand))
            case ast.BoolOp(connective, operands):
                decisive = int(isinstance(connective, ast.Or))
                return _combine_truths(map(self.evaluate, operands), decisive)
            case ast.Compare(first, operators, others):
                comparisons = map(self._compare, [first, *others], operators, others, strict=False)
                return _combine_truths(comparisons, 0)
            case ast.IfExp(test, body, otherwise):
                truths = _to_truth(self.evaluate(test))
                branches = [self.evaluate(body), self.evaluate(otherwise)]
                return np.select([truths == 1, truths == 0], branches, np.nan)
            case ast.Call(ast.Name(function), arguments):
                return self._call_function(function, arguments)
        message = f"expected a number up to {MAX_MAGNITUDE:g}, not {quote_text(ast.unparse(node))}."
        raise FeatureError(self._name, message)

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> FloatArray:
        if isinstance(operator, ast.In | ast.NotIn):
            items = right.elts if isinstance(right, ast.List | ast.Tuple) else []
            if not items or not isinstance(left, ast.Name):
                raise FeatureError(self._name, 'write `in` as in region in ["north", "east"].')
            is_member = _combine_truths((self._compare(left, ast.Eq(), item) for item in items), 1)
            return is_member if isinstance(operator, ast.In) else 1 - is_member
        compare = _COMPARISONS[type(operator)]
        for pair in (left, right), (right, left):
            match operator, *pair:
                case ast.Eq() | ast.NotEq(), ast.Name(name), ast.Constant(value):
                    if (schema := self._columns[name][0]).is_categorical:
                        key = compute_category_key(str(value), schema)
                        is_equal = self._map_strings(name, lambda other, key=key: other == key)
                        return is_equal if compare is np.equal else 1 - is_equal
        first, second = self.evaluate(left), self.evaluate(right)
        return np.where(np.isnan(first + second), np.nan, compare(first, second))

    def _call_function(self, function: str, arguments: list[ast.expr]) -> Any:
        first = arguments[0] if arguments else None
        schema = self._columns[first.id][0] if isinstance(first, ast.Name) else None
        has_strings = schema is not None and schema.is_categorical
        match function, arguments:
            case _, [argument] if function in _UNARY_FUNCTIONS:
                return _UNARY_FUNCTIONS[function](self.evaluate(argument))
            case _, [_, _, *_] if function in _REDUCTIONS:
                return reduce(_REDUCTIONS[function], map(self.evaluate, arguments))
            case _, [argument] if function in _DATE_PARTS and schema and schema.kind == "date":
                days = self.evaluate(argument)
                times = np.rint(np.nan_to_num(days) * SECONDS_PER_DAY).astype("M8[s]")
                return np.where(np.isnan(days), np.nan, _DATE_PARTS[function](times))
            case "is_missing", [ast.Name(name)]:
                return np.isnan(self._columns[name][2])
            case "is_missing", [argument]:
                return np.isnan(self.evaluate(argument))
            case "length", [ast.Name(name)] if has_strings:
                return self._map_strings(name, len)
            case "contains", [ast.Name(name), ast.Constant(str() as text)] if has_strings:
                substring = normalize_text(text).casefold()
                return self._map_strings(name, lambda key: substring in key.casefold())
            case "date", [ast.Constant(str() as text)] if (day := _parse_date(text)) is not None:
                return np.full(self._row_count, day)
        raise FeatureError(self._name, f"invalid arguments. Write {_USAGES[function]}.")

    def _map_strings(self, name: str, function: Callable[..., float]) -> FloatArray:
        _, categories, values = self._columns[name]
        return np.array([*map(function, categories.keys), np.nan])[to_category_indices(values)]


def _parse_date(text: str) -> int | None:
    try:
        return (datetime.date.fromisoformat(text) - datetime.date(1970, 1, 1)).days
    except ValueError:
        return None
