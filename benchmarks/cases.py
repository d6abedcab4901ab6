"""The benchmark cases and their datasets."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, normalize

from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_DATA = ROOT.parent / "shared" / "data"

_TABLES = {
    "fitness": ("fitness_dataset.csv", "is_fit"),
    "spambase": ("spambase.csv", "target"),
    "htru2": ("htru2_cr_endings.csv", "class"),
    "magic04": ("magic04.csv", "class"),
    "credit_default": ("credit_default.csv", "default.payment.next.month"),
    "adult": ("adult.csv", "salary"),
    "letter": ("letter-recognition.csv", "class"),
    "skin": ("skin.csv", "skin"),
    "concrete": ("concrete.csv", "strength"),
    "parkinsons": ("parkinsons.csv", "total_UPDRS"),
    "bike": ("bike.csv", "cnt"),
    "house": ("house.csv", "SalePrice"),
}
REGRESSION_TABLES = ("concrete", "parkinsons", "bike", "house")
_EXCLUDED_COLUMNS = ["ID", "Id", "subject#", "motor_UPDRS", "instant", "dteday"]


@dataclass(frozen=True)
class Case:
    data: str  # A public table's name, or "synthetic ROWSxCOLUMNS [POSITIVE_FRACTION]".
    C: float = 1.0
    sigma: float | None = None  # By default gamma is 1 / columns.
    kernel: str = "rbf"
    estimator: str = "SVC"

    @property
    def name(self) -> str:
        sigma = f", sigma {self.sigma:.3g}" if self.sigma else ""
        estimator = f"{self.estimator}, " if self.estimator not in ("SVC", "SVR") else ""
        return estimator + self.data + sigma + (f", {self.kernel}" if self.kernel != "rbf" else "")

    @property
    def has_C(self) -> bool:
        return self.estimator not in ("NuSVC", "OneClassSVM")

    def compute_gamma(self, X: FeatureMatrix) -> float:
        return 0.5 / self.sigma**2 if self.sigma else 1 / X.shape[1]

    def get_params(self, X: FeatureMatrix) -> dict[str, Any]:
        common_params = {"gamma": self.compute_gamma(X), "kernel": self.kernel, "cache_size": 2000}
        return common_params | ({"C": self.C} if self.has_C else {})


STANDARD = [
    Case("fitness", sigma=1),
    Case("fitness", C=100, sigma=5),
    Case("spambase"),
    Case("spambase", C=100),
    Case("htru2"),
    Case("magic04"),
    Case("magic04", C=100),
    Case("credit_default"),
    Case("adult"),
    Case("letter", C=10),
    Case("synthetic 100000x10"),
]

OTHER_SHAPES = [
    Case("synthetic 30000x20 0.01"),
    Case("synthetic 8000x20", sigma=0.05),
    Case("synthetic 8000x20", sigma=100),
    Case("synthetic 8000x20", C=0.01),
    Case("synthetic 8000x20", C=10_000),
    Case("synthetic 8000x20", kernel="poly"),
    Case("synthetic 8000x20", kernel="sigmoid"),
]


@cache
def load_arrays(data: str) -> tuple[FeatureMatrix, Any]:
    """Return standardized, one-hot encoded `X`, and class indices or a standardized target."""
    if data == "sms_spam":
        table = pd.read_csv(PUBLIC_DATA / "sms_spam.tsv", sep="\t")
        y = pd.factorize(table.label, sort=True)[0]
        return TfidfVectorizer(ngram_range=(1, 2)).fit_transform(table.message), y
    if data.startswith("sparse"):
        row_count, column_count = map(int, data.split()[1].split("x"))
        return make_sparse(row_count, column_count, 100)
    if data.startswith("synthetic"):
        _, shape, *fraction = data.split()
        row_count, column_count = map(int, shape.split("x"))
        return make_synthetic(row_count, column_count, *map(float, fraction))
    file, target = _TABLES[data]
    table = pd.read_csv(PUBLIC_DATA / file).rename(columns=str.strip)
    if data == "fitness":
        table, _ = train_test_split(table, test_size=0.3, stratify=table[target], random_state=42)
        table = table.assign(smokes=table.smokes.isin(["yes", "1"]), gender=table.gender == "M")
    values = table.pop(target)
    table = table.drop(columns=_EXCLUDED_COLUMNS, errors="ignore")
    features = pd.get_dummies(table.fillna(table.median(numeric_only=True))).to_numpy(float)
    X = np.ascontiguousarray(StandardScaler().fit_transform(features))
    if data in REGRESSION_TABLES:
        return X, ((values - values.mean()) / values.std()).to_numpy()
    return X, pd.factorize(values, sort=True)[0]


def make_sparse(
    row_count: int, column_count: int, values_per_row: int
) -> tuple[FeatureMatrix, IndexArray]:
    """Generate unit-norm rows with Zipf-distributed features, and noisy linear labels."""
    rng = np.random.default_rng(0)
    features = (column_count ** rng.random(row_count * values_per_row)).astype(np.int32)
    indptr = np.arange(row_count + 1) * values_per_row
    X = csr_matrix((np.log1p(features, dtype=float), features, indptr), (row_count, column_count))
    X.sum_duplicates()
    X = normalize(X)
    score = X @ rng.standard_normal(column_count) + 0.3 * rng.logistic(size=row_count)
    return X, (score > np.median(score)).astype(np.int64)


def make_synthetic(
    row_count: int, column_count: int, positive_share: float = 0.5
) -> tuple[FloatArray, IndexArray]:
    """Generate Gaussian features, with labels from a linear score plus logistic noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    direction = rng.standard_normal(column_count)
    score = X @ (2 * direction / np.linalg.norm(direction)) + rng.logistic(size=row_count)
    return X, (score > np.quantile(score, 1 - positive_share)).astype(np.int64)
