"""Assemble the results of the training steps into a `TableModel`."""

from svmflow.config import Config
from svmflow.data.dataset import Dataset
from svmflow.evaluation.conformal import add_prediction_intervals
from svmflow.metrics.scores import METRICS
from svmflow.model.table_model import TableModel, TrainingRecord
from svmflow.model_selection.out_of_fold import OutOfFoldResults
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.types import Task


def build_table_model(
    train: Dataset,
    preprocessor: Preprocessor,
    solution: SupportVectorModel,
    out_of_fold: OutOfFoldResults,
    config: Config,
) -> tuple[TableModel, dict[str, float]]:
    """Return the model and its cross-validation scores, which are empty with `cv.folds` 0.

    The decision threshold and the prediction intervals are fitted on `out_of_fold`.
    """
    metric, rule = METRICS[config.tune.metric], config.threshold_rule
    metric.validate_targets(train.targets)
    threshold = out_of_fold.select_threshold(rule, metric)
    cv_scores = out_of_fold.compute_scores(rule, metric)
    all_scores = out_of_fold.compute_pooled_scores(rule, metric) | cv_scores
    model = TableModel(
        train.target_schema,
        train.classes,
        train.features.columns,
        preprocessor,
        solution,
        out_of_fold.calibration,
        threshold,
        None,
        TrainingRecord.from_dataset(train, preprocessor, metric.name, all_scores),
        config.get_model_params(),
    )
    if out_of_fold.folds and train.task is Task.REGRESSION:
        model = add_prediction_intervals(model, train, out_of_fold)
    return model, cv_scores
