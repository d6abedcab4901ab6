"""Translate a `TableModel` into one ONNX graph: preprocessing, the SVM and prediction intervals."""

import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from onnx import ModelProto, TensorProto, helper

import svmflow
from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories
from svmflow.errors import InputError, quote_text
from svmflow.model import intervals
from svmflow.model.distances import DISTANCE_RESOLUTION, RowMetric
from svmflow.model.onnx_expressions import FeatureTranslator
from svmflow.model.onnx_graph import (
    DOUBLE,
    OPSET_IMPORTS,
    Graph,
    Tensor,
    compute_log,
    evaluate_polynomial,
    interpolate,
    search_sorted,
)
from svmflow.model.onnx_inputs import StringInput, read_numbers
from svmflow.model.onnx_svm import (
    compute_nonlinear_terms,
    compute_probabilities,
    decide_labels,
)
from svmflow.model.table_model import TableModel
from svmflow.model.terms import compute_primal_weights
from svmflow.preprocessing.column_encoders import NumberEncoder
from svmflow.preprocessing.cycles import CYCLE_DAYS, SINE_SERIES
from svmflow.preprocessing.scaling import PiecewiseLinearTransform
from svmflow.preprocessing.vocabulary import Vocabulary
from svmflow.utils.math import log
from svmflow.utils.types import FloatArray, Task

_IR_VERSION = 10
_MAX_BATCH_VALUES = 2**18  # In one intermediate tensor, so that it stays in the cache.
_MIN_BATCH_ROWS = 16
_UNSEEN_KEY = "\n"  # No key contains it.
# Another encoding, decoded as Windows-1252, gives runs of that code page's non-ASCII characters.
_HIGH_CHARACTERS = bytes(range(128, 256)).decode("cp1252", "replace")
_GARBLED_KEY = re.compile("[{0}]{{2}}|^[{0}]$".format(_HIGH_CHARACTERS + _HIGH_CHARACTERS.lower()))
INPUT_CONTRACT = (
    "One input for each column, of shape [rows, 1]. Numbers are float64 in the unit of training, "
    "with NaN for missing: a percentage is a fraction, a duration is in seconds, and a date is in "
    'seconds since 1970 in UTC. Categories are UTF-8 strings with "" for missing. As in svmflow, '
    "letter case, spacing, yes/no spellings, missing-value words and sentinels are recognized. "
    "Text must be correctly decoded and in Unicode NFC, and a number that stands for a missing "
    "category must be written without an exponent."
)


def list_inputs(model: TableModel) -> list[ColumnSchema]:
    """Return the schema of each input of the graph."""
    sources = (source for column in model.columns for source in column.inputs or [column])
    return list({source.name: source for source in sources}.values())


def build_onnx_model(model: TableModel, class_order: Sequence[int]) -> ModelProto:
    """`class_order` has the index in `model.classes` of each column of `probabilities`."""
    schemas, output_names = list_inputs(model), ["predicted"]
    output_names += ["probabilities"] * bool(model.calibration)
    output_names += ["predicted_lower", "predicted_upper"] * bool(model.residual_quantiles)
    _validate_exportable(model, output_names)
    graph = Graph(schema.name for schema in schemas)
    results = _ModelTranslator(graph, model).translate_in_batches()
    outputs = []
    for index, name in enumerate(output_names):
        dtype, shape = DOUBLE, list[str | int](["rows"])
        if name == "probabilities":
            result, shape = results.take(np.add(class_order, 1)), ["rows", len(class_order)]
        elif model.task is Task.CLASSIFICATION:
            result, dtype = results.take(0).to_index().look_up(model.classes), TensorProto.STRING
        else:
            result = results.take(index)
        graph.add_node("Identity", result, output_name=name)
        outputs.append(helper.make_tensor_value_info(name, dtype, shape))
    inputs = [
        helper.make_tensor_value_info(
            schema.name, TensorProto.STRING if schema.is_categorical else DOUBLE, ["rows", 1]
        )
        for schema in schemas
    ]
    onnx_model = helper.make_model(
        helper.make_graph(graph.nodes, "svmflow", inputs, outputs, graph.get_initializers()),
        opset_imports=OPSET_IMPORTS,
        ir_version=_IR_VERSION,
        producer_name="svmflow",
        producer_version=svmflow.__version__,
        doc_string="This file holds training rows, as support vectors. Protect it like the table.",
    )
    columns = [{"name": s.name, "kind": s.kind, "unit": s.unit or s.symbol} for s in schemas]
    metadata = {
        "target": model.target,
        "classes": json.dumps([model.classes[index] for index in class_order]),
        "columns": json.dumps(columns),
        "input_contract": INPUT_CONTRACT,
    }
    helper.set_model_props(onnx_model, metadata)
    return onnx_model


def _validate_exportable(model: TableModel, output_names: list[str]) -> None:
    if names := [quote_text(column.name) for column in model.columns if column.is_text]:
        raise InputError(
            f"cannot export the free text or lists in {', '.join(names)}: ONNX's operators cannot "
            "tokenize them as the model does. List each under data.drop or data.categorical, and "
            'train again. Keywords can stay, under features: contains(column, "word").',
            "data.drop",
        )
    for schema, keys in zip(model.columns, model.categories, strict=True):
        if schema.legacy_format == 1 and any(map(_GARBLED_KEY.search, keys)):
            raise InputError(
                f"cannot export the column {quote_text(schema.name)}: format 1 may have stored its "
                "categories wrongly decoded, which only svmflow can match. Train the model again."
            )
    for schema in list_inputs(model):
        if schema.name in output_names:
            raise InputError(
                f"cannot export the column {quote_text(schema.name)}: an output has that name. "
                "Rename it or list it under data.drop, and train again.",
                "data.drop",
            )


@dataclass(frozen=True)
class _Columns:
    numbers: Tensor | None  # The number and date columns, side by side. NaN is missing.
    # By column index: the result of `StringInput.find_indices`, with shape (n_rows,).
    category_indices: dict[int, Tensor]


class _ModelTranslator:
    def __init__(self, graph: Graph, model: TableModel) -> None:
        self._graph, self._model = graph, model
        self._numeric = [i for i, column in enumerate(model.columns) if not column.is_categorical]
        self._weights = compute_primal_weights(model.svm)

    def translate_in_batches(self) -> Tensor:
        """Return a row of results for each input row. Equal batches of rows bound the memory."""
        graph, model = self._graph, self._model
        inputs = {schema.name: Tensor(graph, schema.name) for schema in list_inputs(model)}
        width = max(
            0 if model.svm.kernel.is_linear else len(model.svm.solution.support),
            model.preprocessor.encoder.output_count,
            len(model.classes) ** 2,
            len(model.training.background) if model.training else 0,
        )
        max_rows = max(_MAX_BATCH_VALUES // width, _MIN_BATCH_ROWS)
        row_count = next(iter(inputs.values())).apply("Shape").take(0, axis=0)
        batch_count = ((row_count + (max_rows - 1)) / max_rows).apply("Max", 1)
        batch_size = (row_count + batch_count - 1) / batch_count
        offsets = graph.add_node("Range", 0, batch_size, 1)

        def translate_batch(index: Tensor) -> Tensor:
            row_indices = (offsets + index * batch_size).apply("Min", row_count - 1)
            batch = {name: tensor.take(row_indices, axis=0) for name, tensor in inputs.items()}
            return self._compute_results(self._read_columns(batch))

        result_count = 1 + len(model.classes) * bool(model.calibration)
        result_count += 2 * bool(model.residual_quantiles)
        results = graph.add_map(batch_count, translate_batch).reshape(-1, result_count)
        return results.apply("Slice", [0], row_count.reshape(1))

    def _read_columns(self, inputs: Mapping[str, Tensor]) -> _Columns:
        numbers, category_indices = [], {}
        for index, schema in enumerate(self._model.columns):
            if schema.expression:
                numbers.append(FeatureTranslator(self._graph, schema, inputs).translate())
            elif schema.is_categorical:
                strings, keys = StringInput(inputs[schema.name], schema), self._model.categories
                category_indices[index] = strings.find_indices(keys[index]).reshape(-1)
            else:
                numbers.append(read_numbers(inputs[schema.name], schema))
        return _Columns(self._graph.concatenate(numbers) if numbers else None, category_indices)

    def _compute_results(self, columns: _Columns) -> Tensor:
        model = self._model
        if model.task is Task.REGRESSION:
            results = [self._predict_values(columns)]
            if model.residual_quantiles:
                results += self._compute_bounds(columns, results[0])
        else:
            decisions, class_count = self._compute_decisions(columns), len(model.classes)
            results = [decide_labels(decisions, class_count, model.threshold)]
            if model.calibration:
                results.append(compute_probabilities(decisions, model.calibration, class_count))
        return self._graph.concatenate(results)

    def _get_numbers(self, columns: _Columns, column_indices: Sequence[int]) -> Tensor:
        assert columns.numbers
        return columns.numbers.take(np.searchsorted(self._numeric, column_indices))

    def _encode(self, columns: _Columns) -> Tensor:
        """The counterpart of `Encoder.transform`."""
        encoders, blocks = self._model.preprocessor.encoder.column_encoders, []
        count = len(self._numeric)
        if columns.numbers:
            fill_values = [float(e.fill_value) for e in encoders if isinstance(e, NumberEncoder)]
            blocks += [columns.numbers.fill_nan(fill_values), columns.numbers.is_nan().to_float()]
        order, width = [], 2 * count  # The position in `blocks` of each output, and their width.
        for index, encoder in enumerate(encoders):
            if isinstance(encoder, NumberEncoder):
                position = self._numeric.index(index)
                derived_width = 2 * len(encoder.cycles) + bool(encoder.codes)
                order += [position, *range(width, width + derived_width)]
                order += [count + position] * encoder.has_missing_indicator
                if encoder.cycles:
                    blocks.append(_encode_cycles(self._get_numbers(columns, [index]), encoder))
                if encoder.codes:
                    numbers = self._get_numbers(columns, [index])
                    blocks.append(_find_numbers(numbers, np.array(encoder.codes), -1).to_float())
                width += derived_width
            else:  # The encoder itself fills a table with a row for each key.
                keys = [*self._model.categories[index], _UNSEEN_KEY]
                values = np.append(np.arange(len(keys)), np.nan)
                table = np.zeros((len(values), len(encoder.output_names)))
                encoder.transform(self._model.columns[index], Categories(keys), values, table)
                table, inverse = np.unique(table, axis=0, return_inverse=True)
                blocks.append(columns.category_indices[index].look_up(inverse).look_up(table))
                order += range(width, width + table.shape[1])
                width += table.shape[1]
        return self._graph.concatenate(blocks).take(order)

    def _scale(self, encoded: Tensor) -> Tensor:
        """The counterpart of `Scaler.transform`, without the projection or the contrasts."""
        scaler = self._model.preprocessor.scaler
        if (curves := scaler.piecewise_transform) and len(curves.columns):
            order = np.arange(len(scaler.means))
            order[curves.columns] = len(order) + np.arange(len(curves.columns))
            transformed = _apply_curves(encoded, curves)
            encoded = self._graph.concatenate([encoded, transformed]).take(order)
        return (encoded - scaler.means) * scaler.factors

    def _compute_decisions(self, columns: _Columns) -> Tensor:
        preprocessor, svm = self._model.preprocessor, self._model.svm
        X = self._scale(self._encode(columns))
        if projection := preprocessor.scaler.projection:
            X = (X - projection.mean) @ projection.components
        if contrasts := preprocessor.scaler.contrasts:
            ranks, (first, second) = _apply_curves(X, contrasts.ranks), contrasts.pairs.T
            differences = ranks.take(first) - ranks.take(second) * contrasts.signs
            X = self._graph.concatenate([X, _apply_curves(differences, contrasts.warps)])
        start = len(self._weights) - preprocessor.linear.width
        terms = [X.apply("Gemm", self._weights[:start], svm.solution.biases)]
        if nonlinear_terms := compute_nonlinear_terms(X, svm):
            terms.append(nonlinear_terms)
        for trend in preprocessor.linear.trends:
            values = self._get_numbers(columns, [trend.column_index])
            values = ((values - float(trend.mean)) * float(trend.factor)).fill_nan(0.0)
            terms.append(values.clip(-1.0 * trend.limit, 1.0 * trend.limit) * self._weights[start])
            start += 1
        for vocabulary in preprocessor.linear.vocabularies:
            weights = self._weights[start : start + len(vocabulary.tokens)]
            terms.append(self._apply_vocabulary(columns, vocabulary, weights))
            start += len(weights)
        return reduce(operator.add, terms)

    def _apply_vocabulary(
        self, columns: _Columns, vocabulary: Vocabulary, weights: FloatArray
    ) -> Tensor:
        """Return the linear term of a column whose tokens are its whole values."""

        def build_table(strings: list[str]) -> FloatArray:
            return vocabulary.transform(strings, np.arange(len(strings))) @ weights

        index = vocabulary.column_index
        if index in columns.category_indices:
            table = build_table([*self._model.categories[index], _UNSEEN_KEY, ""])
            return columns.category_indices[index].look_up(table)
        tokens = sorted(vocabulary.tokens, key=float)
        numbers, values = np.array(list(map(float, tokens))), self._get_numbers(columns, [index])
        indices = _find_numbers(values, numbers, len(tokens))
        return indices.reshape(-1).look_up(build_table([*tokens, ""]))

    def _predict_values(self, columns: _Columns) -> Tensor:
        scale = self._model.preprocessor.target_scale
        values = self._compute_decisions(columns) * float(scale.deviation) + float(scale.mean)
        return self._clip_target(self._invert_log(values))

    def _invert_log(self, values: Tensor) -> Tensor:
        shift = self._model.preprocessor.target_scale.log_shift
        return values if shift is None else values.clip(-300.0, 300.0).apply("Exp") - float(shift)

    def _clip_target(self, values: Tensor) -> Tensor:
        sign = float(self._model.preprocessor.target_scale.sign)
        return (values * sign < 0.0).where(0.0, values)

    def _compute_offsets(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        quantiles = self._model.residual_quantiles
        assert quantiles
        below = interpolate(centers, [quantiles.knots], [quantiles.below])
        return below, interpolate(centers, [quantiles.knots], [quantiles.above])

    def _join_columns(self, numbers: Tensor | None, categories: Mapping[int, Tensor]) -> Tensor:
        """Return values for the numeric and the categorical columns in the table's order."""
        blocks = [numbers, *categories.values()] if numbers else list(categories.values())
        return self._graph.concatenate(blocks).take(np.argsort([*self._numeric, *categories]))

    def _flag_categories(self, columns: _Columns, offset: int) -> dict[int, Tensor]:
        """Flag the unseen categories for `offset` 0, and the missing ones for 1."""
        return {
            index: indices.is_equal(len(self._model.categories[index]) + offset)
            .to_float()
            .reshape(-1, 1)
            for index, indices in columns.category_indices.items()
        }

    def _compute_bounds(self, columns: _Columns, predicted: Tensor) -> list[Tensor]:
        """The counterpart of `TableModel.predict_interval`."""
        model, graph, width_model = self._model, self._graph, self._model.width_model
        if width_model is None:
            below, above = self._compute_offsets(predicted)
            return [predicted - below, predicted + above]
        assert model.training
        nearest, centers, excess, is_missing = columns, predicted, None, None
        if numbers := columns.numbers:
            low, high = model.ranges.minimums[self._numeric], model.ranges.maximums[self._numeric]
            limits = width_model.excess_limits[self._numeric]
            excess = abs(numbers - numbers.clip(low, high))
            excess = (excess > abs(numbers) * float(np.finfo(np.float32).eps)).where(excess, 0.0)
            periods = model.periods[self._numeric]
            nearest = replace(columns, numbers=_clip(numbers, low - limits, high + limits, periods))
            is_missing = numbers.is_nan().to_float()
        excess = self._join_columns(excess, self._flag_categories(columns, 0))
        is_missing = self._join_columns(is_missing, self._flag_categories(columns, 1))
        if columns.numbers:
            clipped_counts = (excess > width_model.excess_limits[:-1]).to_float().sum()
            centers = graph.add_branch(
                clipped_counts.sum(axis=0) > 0.0,
                lambda: (clipped_counts > 0.0).where(self._predict_values(nearest), predicted),
                predicted,
            )
        if (shift := model.preprocessor.target_scale.log_shift) is not None:
            centers = compute_log(centers + float(shift))
        encoded = self._encode(nearest)
        distances = _compute_nearest_distances(
            self._scale(encoded), model.training.background, model.row_metric
        )
        extrapolation = (excess * width_model.slopes[:-1]).sum()
        indicators, encoder = [is_missing], model.preprocessor.encoder
        if (is_code := encoder.get_code_mask()).any():
            indices, codes = intervals.list_code_indicators(encoder)
            indicators.append(encoded.take(indices).is_equal(codes).to_float())
            encoded = ((encoded < 0.0) & is_code).where(intervals.UNSEEN_RANK, encoded)
        tree_inputs = graph.concatenate([centers, distances, extrapolation, encoded, *indicators])
        scales = _predict_scales(tree_inputs, width_model)
        uncalibrated = graph.concatenate([excess, distances]) - width_model.excess_limits
        margins = (uncalibrated.apply("Max", 0.0) * width_model.slopes).sum()
        below, above = (scales * offsets + margins for offsets in self._compute_offsets(centers))
        lower = self._invert_log(centers - below).apply("Min", predicted)
        upper = self._invert_log(centers + above).apply("Max", predicted)
        return [self._clip_target(lower), self._clip_target(upper)]


def _clip(numbers: Tensor, low: FloatArray, high: FloatArray, periods: FloatArray) -> Tensor:
    """The counterpart of `TrainingRanges.clip`."""
    clipped = numbers.clip(low, high)
    if not periods.any():
        return clipped
    turns = (numbers - clipped) / np.where(periods > 0, periods, 1)
    shifted = numbers - turns.apply("Sign") * abs(turns).floor() * periods
    return numbers.graph.add_constant(periods > 0).where(shifted, clipped)


def _apply_curves(X: Tensor, curves: PiecewiseLinearTransform) -> Tensor:
    """The counterpart of `PiecewiseLinearTransform.transform`."""
    _, knots, knot_values = zip(*curves, strict=True)
    return interpolate(X.take(curves.columns), knots, knot_values)


def _find_numbers(values: Tensor, numbers: FloatArray, default_index: int) -> Tensor:
    """Return the index of each of `values` in the ascending `numbers`, or `default_index`."""
    indices = search_sorted([numbers], values)
    return indices.look_up(numbers).is_equal(values).where(indices, default_index)


def _encode_cycles(days: Tensor, encoder: NumberEncoder) -> Tensor:
    """Return the sine and cosine of each cycle, with the bits of `NumberEncoder.transform`."""
    cycles = [cycle for cycle in encoder.cycles for _ in range(2)]
    times = days.graph.concatenate([days, days.floor()]).take([int(c == "weekday") for c in cycles])
    turns = times / [float(CYCLE_DAYS[cycle]) for cycle in cycles] + [0, 0.25] * len(encoder.cycles)
    angles = 2 * math.pi * (turns - turns.round())
    return (angles * evaluate_polynomial(SINE_SERIES, angles * angles)).fill_nan(0.0)


def _compute_nearest_distances(X: Tensor, X_reference: FloatArray, metric: RowMetric) -> Tensor:
    scaled, reference = X * metric.scales, X_reference * metric.scales
    squares = scaled.apply("Gemm", -2 * reference.T, np.square(reference).sum(axis=1))
    for index, weight in zip(metric.code_indices, metric.code_weights, strict=True):
        squares += X.take([index]).is_equal(X_reference[:, index]).where(0.0, weight)
    minimums = (squares.apply("ReduceMin", [1]) + (scaled * scaled).sum()).apply("Max", 0.0)
    return ((minimums / DISTANCE_RESOLUTION).round() * DISTANCE_RESOLUTION).apply("Sqrt")


def _predict_scales(tree_inputs: Tensor, width_model: intervals.WidthModel) -> Tensor:
    trees, graph = width_model.trees, tree_inputs.graph
    factor = graph.add_constant(float(width_model.conformal_factor))
    if not len(trees.leaf_factors):
        return factor
    leaves = graph.add_constant(np.arange(len(trees.leaf_factors)) << intervals.TREE_DEPTH)
    for level in range(intervals.TREE_DEPTH):
        is_above = tree_inputs.take(trees.input_indices[:, level]) > trees.thresholds[:, level]
        leaves += is_above.to_index() * (1 << level)
    return factor * leaves.look_up(log(trees.leaf_factors).ravel()).sum().apply("Exp")
