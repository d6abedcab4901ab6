"""The docstrings and the parameter validation of the public classes."""

import doctest
import inspect
import re

import numpy as np
import pytest
import sklearn.svm

import svmflow

CLASS_NAMES = [name for name in svmflow.__all__ if name[0].isupper()]
PLAIN_CLASS_NAMES = [name for name in CLASS_NAMES if hasattr(sklearn.svm, name)]
X, y = np.arange(12.0).reshape(6, 2), np.arange(6) // 3


def find_documented_names(target):
    entries = re.findall(r"^([\w, ]+) : ", inspect.getdoc(target) or "", re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_parameters_and_public_methods_are_documented(class_name):
    cls = getattr(svmflow, class_name)
    assert set(inspect.signature(cls).parameters) <= find_documented_names(cls)
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and method.__module__.startswith("svmflow"):
            assert inspect.getdoc(method), name
            parameters = set(inspect.signature(method).parameters) - {"self"}
            assert parameters <= find_documented_names(method), name


@pytest.mark.parametrize("class_name", PLAIN_CLASS_NAMES)
def test_fitted_attributes_are_documented(class_name):
    model = getattr(svmflow, class_name)(kernel="linear").fit(X, y)
    attributes = {name for name in dir(model) if re.fullmatch(r"[a-z]\w*_", name)}
    assert attributes == {
        name for name in find_documented_names(type(model)) if name.endswith("_")
    } - {"feature_names_in_"}


@pytest.mark.parametrize("class_name", PLAIN_CLASS_NAMES)
def test_docstring_example_gives_its_output(class_name):
    docstring = getattr(svmflow, class_name).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {}, class_name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def is_rejected(cls, name, value):
    try:
        cls(**{name: value}).fit(X[:0], y[:0])  # Valid parameters fail later, on the empty X.
    except ValueError as error:
        return isinstance(error, TypeError) and f"The {name!r} parameter" in str(error)
    raise AssertionError("fit accepted an empty X")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("class_name", PLAIN_CLASS_NAMES)
def test_parameter_validation_matches_scikit_learn(class_name):
    cls, reference = getattr(svmflow, class_name), getattr(sklearn.svm, class_name)
    numbers = [-2, -1, 0, 1, 2**32, 0.5, 1.5, np.float32(1), np.inf, -np.inf, np.nan]
    for name in reference().get_params():
        for value in [*numbers, True, np.True_, None, "auto", "balanced", "ovo", {}, [1]]:
            expected = is_rejected(reference, name, value)
            assert is_rejected(cls, name, value) == expected, (name, value)
