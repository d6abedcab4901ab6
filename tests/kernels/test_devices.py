"""The choice of a device, where there is no GPU."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import svmflow
from svmflow.errors import InputError
from tests.problems import ESTIMATORS, make_noisy_classes
from tests.projects import ROOT


@pytest.mark.parametrize("estimator_name", ESTIMATORS)
def test_cuda_without_the_extra_is_an_error_even_for_a_small_fit(monkeypatch, estimator_name):
    monkeypatch.setitem(sys.modules, "torch", None)
    X, y = make_noisy_classes(30)
    estimator = getattr(svmflow, estimator_name)(device="cuda")
    with pytest.raises(InputError, match=r"svmflow\[gpu\]"):
        estimator.fit(X, y)
    estimator.set_params(device="cpu").fit(X, y).set_params(device="cuda")
    with pytest.raises(InputError, match=r"svmflow\[gpu\]"):
        estimator.predict(X)
    assert len(estimator.set_params(device="cpu").predict(X)) == 30


@pytest.mark.parametrize(("is_available", "message"), [(False, "finds none"), (True, "has 7.5")])
def test_missing_or_old_gpu_is_an_error(monkeypatch, is_available, message):
    cuda = SimpleNamespace(
        is_available=lambda: is_available,
        get_device_capability=lambda: (7, 5),
        get_device_name=lambda: "T4",
    )
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, __version__="2"))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(knobs=knobs))
    with pytest.raises(InputError, match=message):
        svmflow.SVC(device="cuda").fit(*make_noisy_classes(30))


def test_unknown_device_is_an_error():
    X, y = make_noisy_classes(30)
    with pytest.raises(ValueError, match="'device' parameter"):
        svmflow.SVC(device="gpu").fit(X, y)
    with pytest.raises(ValueError, match="'device' parameter"):
        svmflow.SVC().fit(X, y).set_params(device="gpu").predict(X)


def test_default_device_imports_neither_torch_nor_triton():
    program = """
import sys
from svmflow import SVC
from tests.problems import make_noisy_classes

X, y = make_noisy_classes(4000)
SVC().fit(X, y).predict(X)
print(list(sys.modules.keys() & {"torch", "triton", "svmflow.kernels.cuda"}))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output.strip() == "[]"
