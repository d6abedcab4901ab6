"""`svmflow export`: write a model as an ONNX graph."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from svmflow.cli.inputs import open_model
from svmflow.cli.output import print_to_stderr, resolve_output_path
from svmflow.errors import InputError
from svmflow.estimators.auto import parse_labels
from svmflow.utils.storage import atomic_write
lazy from svmflow.model.onnx_export import export_model


def export(model: Path, output: Path) -> None:
    if find_spec("onnx") is None:
        raise InputError(
            "export needs the package onnx, which is svmflow's extra `onnx`. "
            "Install it in this environment: python -m pip install onnx"
        )
    table_model = open_model(model)
    destination = resolve_output_path(output, [model])
    if output.suffix.lower() != ".onnx":
        raise InputError(f"{output}: the output is ONNX. Give it a name that ends in .onnx.")
    class_order = np.argsort(parse_labels(table_model.classes), kind="stable").tolist()
    content = export_model(table_model, class_order)
    with atomic_write(destination) as file:
        file.write(content)
    print_to_stderr(
        f"Wrote {output} ({len(content):,} bytes). It holds training rows: protect it like "
        "the table."
    )
