"""The ONNX counterpart of `io.expressions`. Results have the same bits, as they may be compared."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from datetime import date
from functools import reduce

import numpy as np

from svmflow.data.columns import ColumnSchema, normalize_text
from svmflow.io.categories import compute_category_key
from svmflow.io.cells import SECONDS_PER_DAY
from svmflow.io.expressions import FeatureError, parse_expression
from svmflow.io.numbers import MAX_MAGNITUDE
from svmflow.io.parsing import find_input_index
from svmflow.model.onnx_graph import Graph, Tensor, compute_exp, compute_log
from svmflow.model.onnx_inputs import StringInput, read_numbers

_EXPONENT_BITS = 11
# Normalization removes quotes around a string, a number's plus sign and an integer's zero decimals.
_REMOVABLE_SUBSTRING = re.compile(r"""["'].*|.*["']|\+[\d.e+-]*|-?\d*[.,]0*|0*""")


def _divide_with_remainder(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return `np.divmod(first, second)`."""
    remainder = first.apply("Mod", second, fmod=1)
    borrow = (remainder.apply("Sign") * second < 0.0).to_float()
    return ((first - remainder) / second - borrow).round(), remainder + borrow * second


def _compute_power(base: Tensor, exponent: Tensor) -> Tensor:
    bits = abs(exponent)
    is_integer = bits.floor().is_equal(bits) & (bits <= 2.0 ** (_EXPONENT_BITS - 1))
    product, square = base.is_nan().where(np.nan, 1.0), base
    for _ in range(_EXPONENT_BITS):
        halves = (bits * 0.5).floor()
        product = (bits > halves * 2.0).where(product * square, product)
        square, bits = square * square, halves
    product = (exponent < 0.0).where(1.0 / product, product)
    return is_integer.where(product, compute_exp(exponent * compute_log(base)))


def _to_truth(values: Tensor) -> Tensor:
    return values.is_nan().where(np.nan, (abs(values) > 0.0).to_float())


def _combine_truths(operands: list[Tensor], decisive: float) -> Tensor:
    truths = [_to_truth(operand) for operand in operands]
    is_decided = reduce(operator.or_, (truth.is_equal(decisive) for truth in truths))
    is_unknown = reduce(operator.or_, (truth.is_nan() for truth in truths))
    return is_decided.where(decisive, is_unknown.where(np.nan, 1 - decisive))


def _compute_date_part(part: str, fractional_days: Tensor) -> Tensor:
    def divide(values: Tensor, divisor: int) -> Tensor:
        return (values / float(divisor)).floor()

    def count_days_before(year: Tensor) -> Tensor:
        past = year - 1.0
        return past * 365.0 + divide(past, 4) - divide(past, 100) + divide(past, 400) - 719_162.0

    seconds = (fractional_days * float(SECONDS_PER_DAY)).round()
    days = divide(seconds, SECONDS_PER_DAY)
    match part:
        case "minute":
            return divide(seconds, 60) - divide(seconds, 3600) * 60.0
        case "hour":
            return divide(seconds, 3600) - days * 24.0
        case "weekday":
            return days + 3.0 - divide(days + 3.0, 7) * 7.0
    year = (days / 365.2425).round() + 1970.0  # The year, or the next one.
    year -= (days < count_days_before(year)).to_float()
    if part == "year":
        return year
    day_index = days - count_days_before(year)
    if part == "day_of_year":
        return day_index + 1.0
    # Count from the first of March, after which months repeat every 153 days.
    since_march = days - count_days_before(year + 1.0) + 306.0
    is_early, months = since_march < 0.0, divide(since_march * 5.0 + 2.0, 153)
    if part == "month":
        return is_early.where(divide(day_index, 31) + 1.0, months + 3.0)
    early_day = day_index - divide(day_index, 31) * 31.0
    return is_early.where(early_day, since_march - divide(months * 153.0 + 2.0, 5)) + 1.0


_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda first, second: _divide_with_remainder(first, second)[0],
    ast.Mod: lambda first, second: _divide_with_remainder(first, second)[1],
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: lambda values: values,
    ast.Not: lambda values: 1.0 - _to_truth(values),
    ast.Eq: Tensor.is_equal,
    ast.NotEq: lambda first, second: ~first.is_equal(second),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "min": lambda first, second: ((first < second) | first.is_nan()).where(first, second),
    "max": lambda first, second: ((first > second) | first.is_nan()).where(first, second),
    "coalesce": Tensor.fill_nan,
}


class FeatureTranslator:
    """Translates one feature. Training has already validated its expression."""

    def __init__(self, graph: Graph, schema: ColumnSchema, inputs: Mapping[str, Tensor]) -> None:
        self._graph, self._name = graph, schema.name
        self._expression = parse_expression(schema.name, schema.expression)
        self._numbers: dict[str, Tensor] = {}
        self._strings: dict[str, StringInput] = {}
        input_names = [source.name for source in schema.inputs]
        for name in self._expression.column_names:
            source = schema.inputs[find_input_index(schema.name, name, input_names)]
            if source.is_categorical:
                self._strings[name] = StringInput(inputs[source.name], source)
            else:
                self._numbers[name] = read_numbers(inputs[source.name], source)

    def translate(self) -> Tensor:
        return self._evaluate(self._expression.tree)

    def _evaluate(self, node: ast.expr) -> Tensor:
        values = self._compute_values(node)
        return (abs(values) <= MAX_MAGNITUDE).where(values, np.nan)

    def _compute_values(self, node: ast.expr) -> Tensor:
        match node:
            case ast.Constant(int() | float() as number):
                return self._add_number(number)
            case ast.Name(name) if name in self._numbers:
                return self._numbers[name]
            case ast.Name(name):
                return self._mask_missing(name, self._strings[name].has_key("1"))
            case ast.BinOp(left, binary, right):
                return _OPERATORS[type(binary)](self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(unary, operand):
                return _OPERATORS[type(unary)](self._evaluate(operand))
            case ast.BoolOp(connective, operands):
                decisive = float(isinstance(connective, ast.Or))
                return _combine_truths([*map(self._evaluate, operands)], decisive)
            case ast.Compare(first, operators, others):
                comparisons = map(self._compare, [first, *others], operators, others, strict=False)
                return _combine_truths([*comparisons], 0.0)
            case ast.IfExp(test, body, otherwise):
                truths = self._evaluate(test)
                values = truths.is_equal(0.0).where(self._evaluate(otherwise), self._evaluate(body))
                return truths.is_nan().where(np.nan, values)
            case ast.Call(ast.Name(function), arguments):
                if result := self._call_function(function, arguments):
                    return result
        raise FeatureError(
            self._name,
            f"ONNX's operators cannot compute {ast.unparse(node)} exactly. "
            "Remove it from features, or compute it as a column of the table, and train again.",
        )

    def _add_number(self, number: float) -> Tensor:
        constant = self._graph.add_constant(float(number))
        if number in (0, 1) or not (abs(number) < 1e-37 or abs(number - 1) < 1e-6):
            return constant
        # ONNX Runtime drops a scalar term or factor that is 0 or 1 as a float32.
        column = [*self._numbers.values(), *(s.strings for s in self._strings.values())][0]
        return constant.apply("Expand", column.apply("Shape"))

    def _compare(self, left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> Tensor:
        if isinstance(right, ast.List | ast.Tuple):
            matches = [self._compare(left, ast.Eq(), item) for item in right.elts]
            is_member = _combine_truths(matches, 1.0)
            return is_member if isinstance(comparison, ast.In) else 1.0 - is_member
        for pair in (left, right), (right, left):
            match comparison, *pair:
                case ast.Eq() | ast.NotEq(), ast.Name(name), ast.Constant(value):
                    if strings := self._strings.get(name):
                        key = compute_category_key(str(value), strings.schema)
                        is_equal = self._mask_missing(name, strings.has_key(key))
                        return is_equal if isinstance(comparison, ast.Eq) else 1.0 - is_equal
        first, second = self._evaluate(left), self._evaluate(right)
        truths = _OPERATORS[type(comparison)](first, second).to_float()
        return (first + second).is_nan().where(np.nan, truths)

    def _call_function(self, function: str, arguments: list[ast.expr]) -> Tensor | None:
        match function, arguments:
            case "abs" | "sqrt" | "floor" | "ceil" | "round", [argument]:
                return self._evaluate(argument).apply(function.capitalize())
            case "log", [argument]:
                return compute_log(self._evaluate(argument))
            case "exp", [argument]:
                return compute_exp(self._evaluate(argument))
            case "min" | "max" | "coalesce", _:
                return reduce(_REDUCTIONS[function], map(self._evaluate, arguments))
            case "year" | "month" | "day" | "day_of_year" | "weekday" | "hour" | "minute", [days]:
                return _compute_date_part(function, self._evaluate(days))
            case "is_missing", [ast.Name(name)] if name in self._strings:
                return self._strings[name].is_missing.to_float()
            case "is_missing", [argument]:
                return self._evaluate(argument).is_nan().to_float()
            case "contains", [ast.Name(name), ast.Constant(str() as text)]:
                strings, substring = self._strings[name], normalize_text(text).casefold()
                if not (strings.schema.yes_no or _REMOVABLE_SUBSTRING.fullmatch(substring)):
                    return self._mask_missing(name, strings.has_substring(substring))
            case "date", [ast.Constant(str() as text)]:
                return self._add_number((date.fromisoformat(text) - date(1970, 1, 1)).days)
        return None

    def _mask_missing(self, name: str, truths: Tensor) -> Tensor:
        return self._strings[name].is_missing.where(np.nan, truths.to_float())
