"""Load a table with a few settings and no params.yaml, for benchmarks and tests."""

from pathlib import Path
from typing import Any

from svmflow.config import DEFAULT_CONFIG, Config, SplitConfig
from svmflow.data.dataset import Dataset
from svmflow.io.loading import load_dataset


def build_table_config(path: Path, target: str, **options: Any) -> Config:
    """`options` are keys of the sections `data` and `split`."""
    params = {
        f"{'split' if key in SplitConfig.model_fields else 'data'}.{key}": (
            str(value) if isinstance(value, Path) else value
        )
        for key, value in {"path": path, "target": target, **options}.items()
    }
    return DEFAULT_CONFIG.with_params(params)


def load_table(path: Path, target: str, task: str = "classification", **options: Any) -> Dataset:
    """`task` is classification, regression or auto."""
    config = build_table_config(path, target, **options)
    if task == "regression":
        config = config.with_params({"task": task, "tune.metric": "rmse"})
    return load_dataset(config, infer_task=task == "auto")
