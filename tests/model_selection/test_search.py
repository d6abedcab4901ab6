import numpy as np
import pytest
import sklearn.svm
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmflow.config import DEFAULT_CONFIG
from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, Features
from svmflow.model_selection.results import SearchResult
from svmflow.model_selection.search import search_hyperparameters
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.fitting import FoldPreprocessors
from svmflow.splitting.folds import SearchSample
from svmflow.svm.folds import Fold
from svmflow.workflow.cross_validation import cross_validate
from tests.problems import make_noisy_classes


@pytest.mark.parametrize(
    ("column_count", "class_count", "metric"),
    [(4, 2, "accuracy"), (4, 3, "balanced_accuracy"), (80, 2, "roc_auc"), (80, 2, "f1")],
)
def test_search_and_cross_validation_match_grid_search_cv(column_count, class_count, metric):
    X, y = make_noisy_classes(450, column_count, class_count)
    X *= np.arange(1, column_count + 1)
    features = Features(
        [ColumnSchema("c", "number")] * column_count, [Categories()] * column_count, X
    )
    dataset = Dataset(features, "y", list("abc")[:class_count], y, np.arange(450), [])
    splitter, sigmas = PredefinedSplit(np.arange(450) % 3), [3, 9]
    folds = [Fold(*fold_data) for fold_data in splitter.split()]

    config = DEFAULT_CONFIG.with_params(
        {"class_weight": "balanced", "tol": 1e-5, "sigma": 3}
        | {"tune.sigma": sigmas, "tune.C": [10, 1], "tune.metric": metric}
    )
    actual = search_hyperparameters(SearchSample(dataset, folds), config)
    expected = GridSearchCV(
        make_pipeline(StandardScaler(), sklearn.svm.SVC(class_weight="balanced", tol=1e-5)),
        {"svc__C": [1, 10], "svc__gamma": [0.5 / sigma**2 for sigma in sigmas]},
        scoring=metric,
        cv=splitter,
    ).fit(X, y)
    np.testing.assert_allclose(
        actual.mean_scores.T.ravel(), expected.cv_results_["mean_test_score"], atol=0.003
    )
    preprocessors = FoldPreprocessors.fit(dataset, folds, config, Workers())
    out_of_fold = cross_validate(dataset, folds, preprocessors, config)
    accuracies = [fold_data.is_correct.mean() for fold_data in out_of_fold.by_fold]
    np.testing.assert_allclose(accuracies, actual.default_metric_scores[0, 0])


@pytest.mark.parametrize(
    ("best_index", "expected"),
    [
        ((1, 1), []),
        (
            (2, 0),
            [
                "The best candidate is on the grid boundary: "
                "try tune.sigma above 5 and tune.C below 0.1."
            ],
        ),
    ],
)
def test_best_candidate_on_boundary_gives_warning(best_index, expected):
    scores = np.zeros((3, 3, 2))
    scores[best_index] = 1
    result = SearchResult(
        [1, 2, 5], [0.1, 1, 10], "accuracy", 9, scores, scores, np.zeros((3, 3), bool)
    )
    assert result.get_warnings() == expected
