"""Run scikit-learn's estimator checks and SVM tests on svmflow's classes."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import sklearn.svm
from sklearn.utils.estimator_checks import check_estimator

import svmflow
from tests.problems import ESTIMATORS
from tests.projects import ROOT

# docs/python.md gives the reasons.
READ_PRIVATE_NAMES = {
    "test_gamma_scale",
    "test_svc_raises_error_internal_representation",
    "test_tweak_params",
}
EXPECT_EXACT_WORDING = {
    "test_libsvm_convergence_warnings",
    "test_negative_sample_weights_mask_all_samples",
    "test_svc_nonfinite_params",
    "test_timeout",
}
EXPECT_DIFFERENT_BEHAVIOR = {
    "test_bad_input",  # A model fitted on dense input accepts sparse input.
    "test_sparse_precomputed",
    "test_negative_weight_equal_coeffs",
    "test_negative_weights_svc_leave_just_one_label",
    "test_negative_weights_svc_leave_two_labels",
    "test_probability_raises_futurewarning",
    "test_svc_nusvc_probA_probB_deprecated",
    "test_svc_ovr_tie_breaking",  # A decision of exactly zero.
    "test_svr_errors",  # `fit` already rejects a kernel matrix of the wrong shape.
}


def find_passed_checks(estimator):
    """Return the passed checks, numbered so that one variant cannot mask another's failure."""
    call_counts, names = Counter(), set()
    for result in check_estimator(estimator, on_fail=None, on_skip=None):
        call_counts[result["check_name"]] += 1
        if result["status"] == "passed":
            names.add((result["check_name"], call_counts[result["check_name"]]))
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        *((class_name, {}) for class_name in ESTIMATORS),
        ("SVC", {"probability": True}),
        ("SVC", {"kernel": "linear"}),
        ("SVR", {"kernel": "precomputed"}),
    ],
)
def test_passes_every_check_that_scikit_learn_passes(class_name, settings):
    expected = find_passed_checks(getattr(sklearn.svm, class_name)(**settings))
    assert len(expected) > 35
    assert expected - find_passed_checks(getattr(svmflow, class_name)(**settings)) == set()


def test_scikit_learn_svm_test_suite_passes(tmp_path):
    program = f"""
import sys, pytest, sklearn.svm
sys.path.insert(0, {str(ROOT)!r})
import svmflow
for name in {ESTIMATORS}:
    setattr(sklearn.svm, name, getattr(svmflow, name))
pytest.main([
    "-rfE", "--tb=no", "-p", "no:cacheprovider", "--rootdir=.", "--config-file=pytest.ini",
    "--pyargs", "sklearn.svm.tests.test_svm", "sklearn.svm.tests.test_sparse",
])
"""
    (tmp_path / "pytest.ini").touch()
    report = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    failed = set(re.findall(r"^(?:FAILED|ERROR) \S*?(?:::(\w+)|$)", report, re.M))
    assert failed <= READ_PRIVATE_NAMES | EXPECT_EXACT_WORDING | EXPECT_DIFFERENT_BEHAVIOR
    assert "test_tweak_params" in failed  # Confirms that svmflow's classes ran.
    assert int(re.search(r"(\d+) passed", report)[1]) > 200
