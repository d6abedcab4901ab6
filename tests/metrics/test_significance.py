import numpy as np
import pytest
from scipy import stats

from svmflow.metrics.scores import METRICS, Predictions
from svmflow.metrics.significance import Difference, compute_confidence_interval

ACCURACY, NO_GROUPS = METRICS["accuracy"], np.empty(0, np.int64)


def make_classification_predictions(is_correct):
    return Predictions(np.ones(len(is_correct), np.int64), is_correct.astype(np.int64), 2)


def make_regression_predictions(errors):
    return Predictions(errors, np.zeros(len(errors)), 0)


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (3, 12), (20, 20), (4000, 4200)])
def test_mcnemar_and_wilson_match_scipy(gained, lost):
    first, second = np.repeat(
        [[True, False], [False, True], [True, True]], [gained, lost, 50], axis=0
    ).T
    difference = Difference.from_predictions(
        ACCURACY,
        make_classification_predictions(first),
        make_classification_predictions(second),
        NO_GROUPS,
    )
    assert difference.p_value == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    assert difference.low < difference.value == (gained - lost) / len(first) < difference.high
    wilson = stats.binomtest(int(first.sum()), len(first)).proportion_ci(method="wilson")
    assert compute_confidence_interval(
        ACCURACY, make_classification_predictions(first), NO_GROUPS
    ) == pytest.approx(wilson)


def test_paired_interval_has_nominal_coverage():
    intervals = [
        Difference.from_predictions(
            ACCURACY,
            make_classification_predictions(draw > 0.05),
            make_classification_predictions((draw < 0.05) | (draw > 0.13)),
            NO_GROUPS,
        )
        for draw in np.random.default_rng(0).random((1000, 600))
    ]
    assert (
        0.93 < np.mean([difference.low < 0.03 < difference.high for difference in intervals]) < 0.97
    )


def test_equal_groups_match_paired_t_test():
    candidate, baseline = np.random.default_rng(0).exponential([[[1.0]], [[1.2]]], (2, 15, 8))
    groups = np.repeat(np.arange(15) * 7, 8)
    difference = Difference.from_predictions(
        METRICS["mae"],
        make_regression_predictions(candidate.ravel()),
        make_regression_predictions(baseline.ravel()),
        groups,
    )
    expected = stats.ttest_rel(candidate.mean(axis=1), baseline.mean(axis=1))
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert (difference.low, difference.high) == pytest.approx(expected.confidence_interval())


def test_grouped_interval_keeps_coverage_on_correlated_rows():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    draws = [
        make_classification_predictions(rng.random(600) < rng.beta(1.4, 0.6, 20)[groups])
        for _ in range(200)
    ]

    def compute_coverage(groups):
        return np.mean(
            [
                low < 0.7 < high
                for low, high in (
                    compute_confidence_interval(ACCURACY, predictions, groups)
                    for predictions in draws
                )
            ]
        )

    assert compute_coverage(NO_GROUPS) < 0.6 and 0.9 < compute_coverage(groups) < 0.99


def test_roc_auc_interval_matches_sampling_variance():
    rng, y_true, roc_auc = np.random.default_rng(0), np.arange(500) % 10 // 9, METRICS["roc_auc"]
    draws = [
        Predictions(y_true, y_true, 2, np.outer(y_true + rng.standard_normal(500), [-1, 1]))
        for _ in range(300)
    ]
    widths = [
        np.ptp(compute_confidence_interval(roc_auc, predictions, NO_GROUPS))
        for predictions in draws[:10]
    ]
    assert np.mean(widths) == pytest.approx(
        4 * np.std([roc_auc.compute(predictions) for predictions in draws]), rel=0.15
    )


def test_two_minority_rows_or_one_group_are_not_significant():
    y_true = (np.arange(300) < 2).astype(np.int64)
    detected, missed = (Predictions(y_true, y_pred, 2) for y_pred in (y_true, 0 * y_true))
    assert not Difference.from_predictions(
        METRICS["balanced_accuracy"], detected, missed, NO_GROUPS
    ).is_significant
    assert not Difference.from_predictions(
        ACCURACY, detected, missed, np.zeros(300, np.int64)
    ).is_significant


def test_perfect_score_on_few_groups_has_no_interval():
    assert np.isnan(
        compute_confidence_interval(
            ACCURACY, make_classification_predictions(np.ones(30, bool)), np.arange(30) // 5
        )
    ).all()
