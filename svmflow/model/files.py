"""Write and read the model file, and migrate the manifests of earlier formats."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from svmflow.data.columns import NO, YES
from svmflow.errors import InputError
from svmflow.model import schema
from svmflow.model.schema import StoredColumnSchema, migrate_column_from_format_2
from svmflow.model.stored_kernel import StoredKernel
from svmflow.model.stored_preprocessor import StoredPreprocessor
from svmflow.model.stored_training import StoredTraining
from svmflow.model.table_model import TableModel
from svmflow.svm.calibration import Calibration
from svmflow.svm.model import SupportVectorModel
from svmflow.svm.predictors import ResidualQuantiles
from svmflow.utils import storage

Content = dict[str, Any]


def _migrate_from_format_1(old: Content) -> Content:
    svm, fit = old["machine"], old["machine"]["fit"]
    # Columns must parse as they did in training, even where newer parsing rules are better.
    schema_defaults = {"grouped": False, "symbol": "", "fractions_up_to": 0.0, "clock": ""}
    schema_defaults |= {"repeated": False, "as_in_format_1": True}
    return {
        **{name: old[name] for name in ("classes", "calibration")},
        "target": _infer_target_schema(old["target"], old["classes"]) | schema_defaults,
        "readings": [column | schema_defaults for column in old["columns"]],
        "preprocessor": {
            **old["scaler"],
            "encodings": [code | {"scores": []} for code in old["encoder"]["codes"]],
            "curves": None,
            "target_mean": 0.0,
            "target_deviation": 1.0,
        },
        **{name: svm[name] for name in ("kernel", "vectors", "tol")},
        "fit": fit | {"owners": fit["rows"], "outputs": fit["pairs"], "shortfall": None},
        "cut": 0.0,
        "intervals": None,
        "training": None,
    }


def _infer_target_schema(name: str, classes: list[str]) -> Content:
    """Infer the parsing rules from the class names, which are all that format 1 stores."""
    words = [spelling.casefold() for spelling in classes]
    return {
        "name": name,
        "kind": "category",
        "yes_no": len(words) == 2 and not YES.isdisjoint(words) and not NO.isdisjoint(words),
        "case_sensitive": len(set(words)) < len(words),
        "literal": words,  # A class that is named "none" is not a missing value.
        "unit": "",
        "decimal_comma": None,
        "day_first": None,
    }


def _migrate_from_format_2(old: Content) -> Content:
    if training := old["training"]:
        training |= {"rows": training["rows"] | {"sketches": None}, "groups": None}
        training["linear_means"] = None
    return old | {
        "target": migrate_column_from_format_2(old["target"]),
        "readings": list(map(migrate_column_from_format_2, old["readings"])),
        "preprocessor": old["preprocessor"]
        | {
            "encodings": [
                encoding | {"cycles": [], "codes": []}
                for encoding in old["preprocessor"]["encodings"]
            ],
            "target_sign": 0,  # No clipping.
            "target_log_shift": None,
            "contrasts": None,
            "trends": [],
            "vocabularies": [],
        },
        "kernel": old["kernel"] | {"learned": None, "linear_terms": []},
        "params": None,
        "width_model": None,
    }


# The first migration starts from format 1.
MIGRATIONS: list[Callable[[Content], Content]] = [_migrate_from_format_1, _migrate_from_format_2]


_MAX_DAYS = 2**62


def write_model(path: Path, model: TableModel) -> None:
    storage.save_record(path, _to_stored_model(model), schema.FORMAT)


def read_model(path: Path) -> TableModel:
    stored = storage.load_record(path, schema.StoredModel, MIGRATIONS)
    with suppress(json.JSONDecodeError):  # In `params`.
        if stored.is_consistent() and _has_valid_dates(model := _to_table_model(stored)):
            return model
    raise InputError(
        f"{path} is damaged: its fields are inconsistent. Run `dvc repro` to make it again."
    )


def _has_valid_dates(model: TableModel) -> bool:
    """Warnings print the range of a date column, so it must fit numpy's datetime64."""
    days: list[float] = []
    for column, summary in zip(model.columns, model.summaries, strict=True):
        if column.kind == "date":
            days += summary.quantiles
            if summary.bounds:
                days += [summary.bounds.central.low, summary.bounds.central.high]
    return all(abs(day) < _MAX_DAYS for day in days)


def _to_stored_model(model: TableModel) -> schema.StoredModel:
    calibration, quantiles = model.calibration, model.residual_quantiles
    return schema.StoredModel(
        target=StoredColumnSchema.from_schema(model.target_schema),
        classes=model.classes,
        readings=[StoredColumnSchema.from_schema(column) for column in model.columns],
        preprocessor=StoredPreprocessor.from_preprocessor(model.preprocessor),
        kernel=StoredKernel.from_kernel(model.svm.kernel, model.svm.support_vectors.shape[1]),
        vectors=model.svm.support_vectors,
        fit=schema.StoredFit.from_fit(model.svm.solution),
        tol=model.svm.tol,
        calibration=(
            schema.StoredCalibration(calibration.slopes, calibration.intercepts)
            if calibration
            else None
        ),
        cut=model.threshold,
        intervals=(
            schema.StoredIntervals(quantiles.knots, quantiles.below, quantiles.above)
            if quantiles
            else None
        ),
        training=StoredTraining.from_record(model.training) if model.training else None,
        params=None if model.params is None else json.dumps(model.params),
        width_model=schema.StoredWidthModel.from_model(model.width_model)
        if model.width_model
        else None,
    )


def _to_table_model(stored: schema.StoredModel) -> TableModel:
    calibration, intervals = stored.calibration, stored.intervals
    preprocessor = stored.preprocessor.to_preprocessor([column.kind for column in stored.readings])
    feature_count, is_code = stored.vectors.shape[1], preprocessor.encoder.get_code_mask()
    svm = SupportVectorModel(
        stored.kernel.to_kernel(is_code, feature_count - preprocessor.linear.width, feature_count),
        stored.vectors,
        stored.fit.to_fit(stored.vectors.shape[0]),
        stored.tol,
    )
    return TableModel(
        target_schema=stored.target.to_schema(),
        classes=stored.classes,
        columns=[reading.to_schema() for reading in stored.readings],
        preprocessor=preprocessor,
        svm=svm,
        calibration=Calibration(calibration.slopes, calibration.intercepts)
        if calibration
        else None,
        threshold=stored.cut,
        residual_quantiles=(
            ResidualQuantiles(intervals.predictions, intervals.below, intervals.above)
            if intervals
            else None
        ),
        training=stored.training.to_record() if stored.training else None,
        params=None if stored.params is None else json.loads(stored.params),
        width_model=stored.width_model.to_model() if stored.width_model else None,
    )
