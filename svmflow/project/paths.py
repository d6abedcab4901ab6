"""The path of each file, relative to the project's root. dvc.yaml names the same files."""

from pathlib import Path

PARAMS = Path("params.yaml")
PIPELINE = Path("dvc.yaml")
LOCK = Path("dvc.lock")
SAMPLE = Path("data/raw/fitness_sample.csv")
VERSIONS = Path("versions.json")
REQUIREMENTS = Path("requirements.txt")
WHEELS = Path("wheels")
MANIFEST = Path("svmflow.lock")

_INTERIM = Path("data/interim")
TABLE = _INTERIM / "table.npz"
PROFILE = _INTERIM / "profile.npz"
TRAIN = _INTERIM / "train.npz"
TEST = _INTERIM / "test.npz"
TEST_ROWS = _INTERIM / "test_rows.npz"
ALTERNATIVE_SPLITS = _INTERIM / "alternative_splits.npz"
FOLDS = _INTERIM / "folds.npz"
SEARCH_SAMPLE = _INTERIM / "search_sample.npz"
ENCODER = _INTERIM / "encoder.npz"
ENCODED_TRAIN = _INTERIM / "encoded_train.npz"
COLUMN_WEIGHTS = _INTERIM / "column_weights.npz"
FOLD_PREPROCESSORS = _INTERIM / "fold_preprocessors.npz"
SCENARIO_PREPROCESSORS = _INTERIM / "scenario_preprocessors.npz"
PREPROCESSOR = _INTERIM / "preprocessor.npz"
SCALED_TRAIN = _INTERIM / "scaled_train.npz"
KERNEL = _INTERIM / "kernel.npz"
SOLUTION = _INTERIM / "solution.npz"
OUT_OF_FOLD = _INTERIM / "held_out.npz"
SCENARIOS = _INTERIM / "scenarios.npz"
SELECTION = _INTERIM / "choice.npz"
SEARCH = _INTERIM / "search.npz"
BASELINES = _INTERIM / "baselines.npz"
EVALUATION = _INTERIM / "assessment.npz"

MODEL = Path("models/model.npz")

_METRICS = Path("metrics")
SUMMARY = _METRICS / "summary.json"
SCORES = _METRICS / "scores.json"
SOLVER_METRICS = _METRICS / "solver.json"
CV_METRICS = _METRICS / "cv.json"
TUNING_METRICS = _METRICS / "tuning.json"
BASELINE_METRICS = _METRICS / "baselines.json"
CLASSIFICATION_REPORT = _METRICS / "classification_report.csv"

_PLOTS = Path("plots")
PREDICTIONS = _PLOTS / "predictions.csv"
CONFUSION = _PLOTS / "confusion.csv"
ROC = _PLOTS / "roc.csv"
PRECISION_RECALL = _PLOTS / "precision_recall.csv"
GRID = _PLOTS / "search.csv"
CONFUSION_FIGURE = _PLOTS / "confusion_matrix.png"
DISTRIBUTION_FIGURE = _PLOTS / "prediction_distribution.png"
COMPARISON_FIGURE = _PLOTS / "real_vs_predicted.png"
DECISION_FIGURE = _PLOTS / "decision_function.png"
HEAT_MAP_FIGURE = _PLOTS / "search_heat_map.png"
SIGMA_FIGURE = _PLOTS / "search_by_sigma.png"
REPORT = _PLOTS / "report.html"
