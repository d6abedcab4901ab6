"""Export a model to ONNX, after checking the graph's outputs against the model's."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from onnx import ModelProto, checker
from onnx.reference import ReferenceEvaluator

from svmflow.data.columns import NO, YES, ColumnSchema
from svmflow.errors import InputError
from svmflow.io.cells import SECONDS_PER_DAY
from svmflow.io.columnar import read_frame
from svmflow.io.expressions import parse_expression
from svmflow.io.parsing import assemble_features, parse_as_trained
from svmflow.model.onnx_inputs import list_missing_numbers
from svmflow.model.onnx_model import build_onnx_model, list_inputs
from svmflow.model.table_model import TableModel
from svmflow.utils.types import BoolArray, Task

type Arrays = Mapping[str, NDArray[Any]]

CHECK_ROW_COUNT = 256
TOLERANCE = 1e-7  # Of a probability, or relative to a predicted value and the target's spread.


def export_model(model: TableModel, class_order: Sequence[int]) -> bytes:
    """Return a verified ONNX file. `class_order` is as for `build_onnx_model`."""
    onnx_model = build_onnx_model(model, class_order)
    if onnx_model.ByteSize() > checker.MAXIMUM_PROTOBUF:
        raise InputError("the graph exceeds ONNX's limit of 2 GB. Set pca, or train on fewer rows.")
    checker.check_model(onnx_model, full_check=True)
    inputs = generate_inputs(model, CHECK_ROW_COUNT)
    validate_outputs(model, class_order, inputs, _run_reference(onnx_model, inputs))
    return onnx_model.SerializeToString()


def _run_reference(onnx_model: ModelProto, inputs: Arrays) -> Arrays:
    evaluator = ReferenceEvaluator(onnx_model)
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, {name: values[:, None] for name, values in inputs.items()})
    return dict(zip(evaluator.output_names, outputs, strict=True))


def generate_inputs(model: TableModel, row_count: int) -> Arrays:
    """Return typical rows, mixed with missing values, unseen categories and outliers."""
    rng, schemas, inputs = np.random.default_rng(0), list_inputs(model), {}
    constants = [
        node.value
        for column in model.columns
        if column.expression
        for node in ast.walk(parse_expression(column.name, column.expression).tree)
        if isinstance(node, ast.Constant)
    ]
    for schema in schemas:
        list_values = _list_strings if schema.is_categorical else _list_numbers
        typical, unusual = list_values(model, schema, constants)
        is_unusual = rng.random(row_count) < min(0.25, 1.5 / len(schemas))
        inputs[schema.name] = np.where(
            is_unusual, rng.choice(unusual, row_count), rng.choice(typical, row_count)
        )
    return inputs


def _list_strings(
    model: TableModel, schema: ColumnSchema, constants: list[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    keys = dict(zip(model.feature_names, model.categories, strict=True)).get(schema.name)
    keys = sorted(YES | NO) if schema.yes_no else keys or ["a", *map(str, constants)]
    unusual = ["", "", "an unseen category", "another", "N/A", "none", *schema.missing_values]
    unusual += [spelling for key in keys[:3] for spelling in (key.upper(), f" {key.title()}  ")]
    return np.array(keys, object), np.array(unusual, object)


def _list_numbers(
    model: TableModel, schema: ColumnSchema, constants: list[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    is_date = schema.kind == "date"
    summary = dict(zip(model.feature_names, model.summaries, strict=True)).get(schema.name)
    if summary and np.isfinite(summary.value_range).all():
        low, high = summary.value_range
        typical = np.append(summary.quantiles or [], np.linspace(low, high, 12))
    elif is_date:  # Only features use the column, so the model has no summary of it.
        typical = np.linspace(15_000, 22_000, 38)
    else:
        numbers = [value for value in constants if not isinstance(value, str)]
        typical = np.array([-2.5, 0, 1, 2, 3, 7.25, 40, 1000, *numbers], float)
    span = np.ptp(typical)
    unusual = np.array([typical.min() - span, typical.max() + span / 20, *schema.sentinels])
    if is_date:  # Whole seconds, within the years that every date parser accepts.
        unusual[:2] = unusual[:2].clip(-25_000, 80_000)
        typical, unusual = (np.rint(days * SECONDS_PER_DAY) for days in (typical, unusual))
    return typical, np.array([np.nan, np.nan, *unusual, *list_missing_numbers(schema)])


def _remove_number_format(schema: ColumnSchema) -> ColumnSchema:
    """The graph's numbers are already in the model's unit."""
    inputs = list(map(_remove_number_format, schema.inputs))
    return replace(schema, unit="", symbol="", time_format="", decimal_comma=False, inputs=inputs)


def validate_outputs(
    model: TableModel, class_order: Sequence[int], inputs: Arrays, outputs: Arrays
) -> None:
    """Raise InputError unless `outputs` are what `model` predicts for the graph's `inputs`."""
    model = replace(model, svm=replace(model.svm, tol=0.0))  # So that it never uses float32.
    frame = pd.DataFrame(dict(inputs))
    for schema in list_inputs(model):
        if schema.kind == "date":
            frame[schema.name] = pd.to_datetime(frame[schema.name], unit="s")
    schemas = list(map(_remove_number_format, model.columns))
    cells = read_frame(frame, list(inputs))
    features = assemble_features(parse_as_trained(cells, schemas, model.categories))
    predicted, is_equal = model.predict(features), dict[str, BoolArray]()
    if model.task is Task.REGRESSION:
        expected = {"predicted": predicted}
        if intervals := model.predict_interval(features, predicted):
            expected |= {"predicted_lower": intervals.lower, "predicted_upper": intervals.upper}
        scale = model.preprocessor.target_scale
        spread = np.ptp(scale.inverse_transform(np.array([0.0, 1.0])))
        for name, values in expected.items():
            is_equal[name] = np.isclose(outputs[name], values, TOLERANCE, TOLERANCE * spread)
    else:
        X = model.preprocessor.transform(features)
        decisions = model.svm.compute_decision_values(X)
        is_tied = (np.abs(decisions - model.threshold) < 1e-12).any(axis=1)  # Rounding decides.
        is_equal["predicted"] = is_tied | (
            outputs["predicted"] == np.take(model.classes, predicted)
        )
        if model.calibration:
            probabilities = model.classifier.predict_probabilities(X)[:, class_order]
            errors = np.abs(outputs["probabilities"] - probabilities)
            is_equal["probabilities"] = errors.max(axis=1) <= TOLERANCE
    for name, mask in is_equal.items():
        if not mask.all():
            raise InputError(
                f"the graph's output {name} differs from the model's in {np.sum(~mask)} of "
                f"{len(mask)} test rows, so nothing was written. This is a bug in svmflow: "
                "report it, and serve the model with load_model meanwhile."
            )
