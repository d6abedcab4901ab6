"""The parameters of params.yaml, as one validated, frozen `Config`."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.kernels.definitions import KERNEL_NAMES, Device, KernelName
from svmflow.metrics.scores import METRICS, ThresholdRule
from svmflow.svm.model import LOSSES, Loss
from svmflow.utils.types import Task
from svmflow.utils.yaml_text import parse_yaml

Scaling = Literal["standard", "robust"]
TargetTransform = Literal["none", "log"]
Weighting = Literal["none", "learned"]
KernelChoice = Literal[KernelName, "learned"]

_NULL_VALUES = ("none", "null", "~", "")
_MODEL_KEYS = (
    *("task", "C", "sigma", "kernel", "loss", "scaling", "column_weights", "degree", "coef0"),
    *("class_weight", "threshold", "epsilon", "pca", "solver", "tol", "seed", "data.positive"),
    *("data.drop", "data.numeric", "data.categorical", "data.missing_values", "split.group"),
    *("split.time", "cv.folds", "tune.metric", "data.text", "target_transform"),
    *("missing_indicator", "linear_term", "features"),
)


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_optional(value: Any) -> Any:
    return None if isinstance(value, str) and _normalize_case(value) in _NULL_VALUES else value


def _normalize_none(value: Any) -> Any:
    return "none" if _parse_optional(value) is None else value


def _to_list(value: Any) -> Any:
    if _parse_optional(value) is None:
        return []
    return [value] if isinstance(value, str | int | float) else value


def _to_mapping(value: Any) -> Any:
    return {} if _parse_optional(value) is None else value


def _parse_auto_or_list(value: Any) -> Any:
    return (
        "auto" if isinstance(value, str) and _normalize_case(value) == "auto" else _to_list(value)
    )


def _validate_fold_count(fold_count: int) -> int:
    if fold_count == 1:
        raise ValueError
    return fold_count


def _validate_threshold(text: str) -> str:
    ThresholdRule.parse(text)
    return text


def _join_alternatives(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}"


def _declare(description: str, default: Any = ..., **constraints: Any) -> Any:
    """Return a field. Error messages quote `description` as the accepted values."""
    return Field(default, description=description, **constraints)


_PositiveFloat = Annotated[float, Field(ge=1e-30, le=1e30)]
_Grid = Annotated[list[_PositiveFloat], Field(min_length=1, max_length=100)]
_Strings = Annotated[list[str], BeforeValidator(_to_list)]
_FeatureName = Annotated[str, Field(pattern=r"^\S(.*\S)?$", max_length=200)]
_ANY_CASE = BeforeValidator(_normalize_case)
_POSITIVE = "a number above 0 (from 1e-30 to 1e30)"
_GRID = "a list of 1 to 100 numbers above 0"


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class DataConfig(_Section):
    path: str = _declare("the path of a table", min_length=1, pattern=r"^[^\x00]*$")
    target: str = _declare("the name of a column", min_length=1)
    encoding: str = _declare("auto, or the name of a text encoding", "auto", min_length=1)
    positive: str = _declare("auto, or the name of a class", "auto")
    drop: _Strings = _declare("a list of column names", [])
    numeric: _Strings = _declare("a list of column names", [])
    categorical: _Strings = _declare("a list of column names", [])
    text: _Strings = _declare("a list of column names", [])
    missing_values: _Strings = _declare("a list of cell values, or invalid", [])


class SplitConfig(_Section):
    group: str = _declare("auto, none, or the name of a column", "auto", min_length=1)
    time: str = _declare("auto, none, or the name of a column", "auto", min_length=1)
    test_path: Annotated[str | None, BeforeValidator(_parse_optional)] = _declare(
        "none, or the path of a table", None
    )


class CrossValidationConfig(_Section):
    folds: Annotated[int, AfterValidator(_validate_fold_count)] = _declare(
        "0, or a whole number from 2 to 100", 5, ge=0, le=100
    )


class TuneConfig(_Section):
    sigma: Annotated[Literal["auto"] | _Grid, BeforeValidator(_parse_auto_or_list)] = _declare(
        f"auto, or {_GRID}", [0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0]
    )
    C: Annotated[_Grid, BeforeValidator(_to_list)] = _declare(_GRID, [0.1, 1, 10, 100])
    metric: Annotated[str, _ANY_CASE] = _declare(
        _join_alternatives(METRICS), "accuracy", pattern=f"^({'|'.join(METRICS)})$"
    )
    max_rows: int = _declare("a whole number from 10 up", 5000, ge=10)


class Config(_Section):
    """Every parameter of params.yaml, as an attribute: `config.sigma`, `config.tune.metric`."""

    C: _PositiveFloat = _declare(_POSITIVE)
    sigma: _PositiveFloat = _declare(_POSITIVE)
    test_size: float = _declare("a number above 0 and below 1", gt=0, lt=1)
    seed: int = _declare("a whole number from 0 to 4294967295", ge=0, lt=2**32)
    task: Annotated[Task, _ANY_CASE] = _declare(_join_alternatives(Task), Task.CLASSIFICATION)
    epsilon: float = _declare("a number from 0 to 10", 0.1, ge=0, le=10)
    threshold: Annotated[str, AfterValidator(_validate_threshold), _ANY_CASE] = _declare(
        'margin, best, a probability, "recall 0.8", "precision 0.9" or "cost 5"', "margin"
    )
    kernel: Annotated[KernelChoice, _ANY_CASE] = _declare(
        _join_alternatives([*KERNEL_NAMES, "learned"]), "rbf"
    )
    loss: Annotated[Loss, _ANY_CASE] = _declare(_join_alternatives(LOSSES), "hinge")
    scaling: Annotated[Scaling, _ANY_CASE] = _declare("standard or robust", "standard")
    column_weights: Annotated[Weighting, BeforeValidator(_normalize_none), _ANY_CASE] = _declare(
        "none or learned", "none"
    )
    target_transform: Annotated[TargetTransform, BeforeValidator(_normalize_none), _ANY_CASE] = (
        _declare("none or log", "none")
    )
    missing_indicator: bool = _declare("true or false", False)
    linear_term: bool = _declare("true or false", False)
    degree: int = _declare("a whole number from 1 to 100", 3, ge=1, le=100)
    coef0: float = _declare("a number", 0.0)
    class_weight: Annotated[
        Literal["balanced"] | None, BeforeValidator(_parse_optional), _ANY_CASE
    ] = _declare("none or balanced", None)
    pca: Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_parse_optional)] = _declare(
        "none, or a whole number from 1 up", None
    )
    solver: Annotated[Literal["smo", "slsqp"], _ANY_CASE] = _declare("smo or slsqp", "smo")
    tol: float = _declare("a number from 1e-12 to 1", 1e-3, ge=1e-12, le=1)
    kernel_matrix_mb: float = _declare("a number from 0 up", 128, ge=0)
    device: Annotated[Device, _ANY_CASE] = _declare("cpu or cuda", "cpu")
    features: Annotated[dict[_FeatureName, str], BeforeValidator(_to_mapping)] = _declare(
        "a mapping of up to 100 names to expressions, such as {ratio: area / rooms}",
        {},
        max_length=100,
    )
    data: DataConfig = _declare("a section with path and target")
    split: SplitConfig = _declare("a section with group, time and test_path", SplitConfig())
    cv: CrossValidationConfig = _declare("a section with folds", CrossValidationConfig())
    tune: TuneConfig = _declare("a section with sigma, C, metric and max_rows", TuneConfig())

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Config:
        """Validate nested keys and values. Raise `InputError`, which names the invalid key."""
        try:
            config = cls.model_validate(tree)
        except ValidationError as error:
            # A misspelled key also makes the real one missing, so report the misspelling first.
            first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            raise _to_input_error(first) from None
        _validate_task(config.to_params())
        return config

    def to_params(self) -> dict[str, Any]:
        """Return every value by its dotted key."""
        return flatten_params(self.model_dump(mode="json"))

    def with_params(self, params: Mapping[str, Any]) -> Config:
        """Return a validated copy with these values, given by dotted key."""
        tree = self.model_dump(mode="json")
        for dotted_key, value in params.items():
            section, _, key = dotted_key.partition(".")
            if isinstance(tree.get(section), dict) and dotted_key != "features":
                tree[section] |= value if not key and isinstance(value, dict) else {key: value}
            else:
                tree[dotted_key] = value
        return Config.from_tree(tree)

    def get_model_params(self) -> dict[str, Any]:
        """Return the values that determine a model given its training rows, by dotted key."""
        return {key: attrgetter(key)(self) for key in _MODEL_KEYS}

    @property
    def learns_weights(self) -> bool:
        return "learned" in (self.kernel, self.column_weights)

    @property
    def threshold_rule(self) -> ThresholdRule:
        return ThresholdRule.parse(self.threshold)


DEFAULT_CONFIG = Config(
    C=1,
    sigma=1,
    test_size=0.3,
    seed=42,
    data=DataConfig(path="data/raw/fitness_sample.csv", target="is_fit"),
)


# Text copied from a web page has these. YAML takes them for part of the key or the value.
_UNICODE_SPACE_AT_KEY = re.compile(
    r"(?m)^ *(?:[a-zA-Z_]+:?(?=.(?<=:.)|. *:))?([\xa0\u2000-\u200a\u202f\u3000])"
)


def load_config(path: Path = Path("params.yaml")) -> Config:
    """Read and validate a params.yaml."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Run this from the project's root."
        ) from None
    if match := _UNICODE_SPACE_AT_KEY.search(content.decode(errors="replace")):
        line = match.string.count("\n", 0, match.start()) + 1
        raise InputError(
            f"{path}, line {line}: YAML does not read the {unicodedata.name(match[1]).lower()} "
            f"(U+{ord(match[1]):04X}) as a space. Replace it with a plain one."
        )
    tree = parse_yaml(content, str(path))
    try:
        return Config.from_tree(tree)
    except InputError as error:
        raise InputError(f"{path}: {error}", error.parameter) from None


def _validate_task(params: dict[str, Any]) -> None:
    task, metric = params["task"], params["tune.metric"]
    is_regression = task == Task.REGRESSION
    valid_metrics = [name for name in METRICS if METRICS[name].task == task]
    if metric not in valid_metrics:
        raise InputError(
            f"tune.metric {metric} does not suit {task}. Use {_join_alternatives(valid_metrics)}.",
            "tune.metric",
        )
    for key, default in ("threshold", "margin"), ("class_weight", None):
        if is_regression and params[key] != default:
            raise InputError(
                f"{key} is for classes, and task is regression. Set it to {default or 'none'}.", key
            )
    if not is_regression and params["target_transform"] != "none":
        raise InputError(
            "target_transform is for regression, and task is classification. Set it to none.",
            "target_transform",
        )
    if params["kernel"] == "learned" and params["pca"]:
        raise InputError(
            "kernel learned has a weight for each column, and pca would mix the columns. "
            "Set pca to none, or choose another kernel.",
            "pca",
        )
    if METRICS[metric].needs_probabilities and not params["cv.folds"]:
        raise InputError(
            f"tune.metric {metric} needs probabilities, which are calibrated by cross-validation. "
            "Set cv.folds to 2 or more.",
            "cv.folds",
        )


def get_builtin_defaults(section: type[BaseModel] = Config) -> dict[str, Any]:
    """Return the value of each omitted key. A new key's default must preserve older models."""
    defaults: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Section):
            defaults[name] = get_builtin_defaults(field.annotation)
        elif not field.is_required():
            defaults[name] = str(field.default) if field.annotation is Task else field.default
    return flatten_params(defaults)


def flatten_params(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested parameters by the dotted keys that DVC uses. `features` is one value."""
    params: dict[str, Any] = {}
    for key, value in tree.items():
        params |= (
            {f"{key}.{inner_key}": item for inner_key, item in value.items()}
            if isinstance(value, dict) and key != "features"
            else {key: value}
        )
    return params


def _to_input_error(detail: Any) -> InputError:
    keys = [key for key in detail["loc"] if isinstance(key, str)][:2]  # A union adds its branch.
    keys = keys[:1] if keys[0] == "features" else keys
    section: Any = Config if len(keys) == 1 else Config.model_fields[keys[0]].annotation
    parameter = ".".join(keys)
    if detail["type"] == "extra_forbidden":
        suggestions = format_close_matches(keys[-1], section.model_fields)
        return InputError(
            f"{quote_text(parameter)} is not a parameter. The nearest: {suggestions}."
        )
    accepted = section.model_fields[keys[-1]].description
    if detail["type"] == "missing":
        return InputError(f"{parameter} is missing. It must be {accepted}.", parameter)
    value = detail["input"]
    actual = f", not {quote_text(value)}" if isinstance(value, str | int | float) else ""
    return InputError(f"{parameter} must be {accepted}{actual}.", parameter)
