"""The linear block of the matrix X: trends, and sparse features of text, lists and categories.

The kernel adds the dot product of these columns to its nonlinear term on the dense block. Each
feature's weight in that sum is part of its values. A learned kernel also weights ranges of them.
"""

from dataclasses import dataclass, field, replace

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, Features
from svmflow.errors import quote_text
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.preprocessing.screening import Trend, fit_trends, get_numeric_target, has_integer_codes
from svmflow.preprocessing.vocabulary import Analyzer, TokenCache, Vocabulary, select_strings
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, Task, is_sparse

# A row's norm in each vocabulary. The nonlinear term gives every row a norm of 1.
_WEIGHTS: dict[Analyzer, float] = {"values": 0.3, "tags": 0.5, "words": 0.35, "characters": 0.35}


@dataclass(frozen=True)
class LinearBlock:
    trends: list[Trend] = field(default_factory=list)
    vocabularies: list[Vocabulary] = field(default_factory=list)

    @classmethod
    def fit(
        cls, train: Dataset, with_trends: bool, is_complete: list[bool] | None = None
    ) -> LinearBlock:
        """Fit on `train`. `is_complete` marks the columns that need no sparse features."""
        features, vocabularies, y = train.features, [], get_numeric_target(train)
        for index, (column, categories, values) in enumerate(features.iterate_columns()):
            if is_complete and is_complete[index]:
                continue
            for analyzer in _select_analyzers(column, categories, values, y):
                strings, string_indices, cache = _select_column_strings(features, index)
                vocabularies.append(
                    Vocabulary.fit(
                        index, analyzer, strings, string_indices, _WEIGHTS[analyzer], cache
                    )
                )
        trends = fit_trends(features, y) if with_trends and train.task is Task.REGRESSION else []
        return cls(trends, [vocabulary for vocabulary in vocabularies if vocabulary.tokens])

    @property
    def width(self) -> int:
        return len(self.trends) + sum(len(vocabulary.tokens) for vocabulary in self.vocabularies)

    def get_source_columns(self) -> IndexArray:
        indices = [trend.column_index for trend in self.trends]
        for vocabulary in self.vocabularies:
            indices += [vocabulary.column_index] * len(vocabulary.tokens)
        return np.array(indices, np.int64)

    def transform(self, features: Features) -> FeatureMatrix:
        """Return the block, as a CSR matrix if there is a vocabulary."""
        trends = np.empty((len(features.values), len(self.trends)))
        for index, trend in enumerate(self.trends):
            trends[:, index] = trend.transform(features.values[:, trend.column_index])
        return join_blocks(
            trends,
            *(
                vocabulary.transform(*_select_column_strings(features, vocabulary.column_index))
                for vocabulary in self.vocabularies
            ),
        )

    def get_notes(self, columns: list[ColumnSchema]) -> list[str]:
        notes = [
            f"Encoded {quote_text(columns[vocabulary.column_index].name)} as "
            f"{len(vocabulary.tokens):,} sparse features of its {vocabulary.analyzer}."
            for vocabulary in self.vocabularies
        ]
        if names := [quote_text(columns[trend.column_index].name) for trend in self.trends]:
            notes.append(f"The linear term extrapolates along {', '.join(names)}.")
        return notes


def add_linear_term(kernel: Kernel, feature_count: int, linear_width: int) -> Kernel:
    """Return `kernel` on the dense block + the dot product of the last `linear_width` columns."""
    start = feature_count - linear_width
    terms = (
        KernelTerm(kernel, 1.0, 0, start),
        KernelTerm(Kernel("linear"), 1.0, start, feature_count),
    )
    return Kernel.from_terms(terms, feature_count)


def join_blocks(*blocks: FeatureMatrix) -> FeatureMatrix:
    """Stack `blocks` side by side, as a CSR matrix if any of them is sparse."""
    nonempty = [block for block in blocks if block.shape[1]] or [blocks[0]]
    if len(nonempty) == 1:
        return nonempty[0]
    if any(map(is_sparse, nonempty)):
        return hstack([csr_array(block) for block in nonempty], format="csr")
    return np.hstack(nonempty)


def get_dense_block(X: FeatureMatrix, linear_width: int) -> FloatArray:
    block = X[:, : X.shape[1] - linear_width]
    return block.toarray() if is_sparse(block) else np.ascontiguousarray(block)


def extract_dense_model(svm: SupportVectorModel, linear_width: int) -> SupportVectorModel:
    """Return `svm` without the linear term, as a model of the dense block with the same biases."""
    if not linear_width:
        return svm
    support_vectors = get_dense_block(svm.support_vectors, linear_width)
    return replace(svm, kernel=svm.kernel.terms[0].kernel, support_vectors=support_vectors)


def get_linear_block(X: FeatureMatrix, linear_width: int) -> FeatureMatrix:
    return X[:, X.shape[1] - linear_width :]


def _select_column_strings(
    features: Features, index: int
) -> tuple[list[str], IndexArray, TokenCache]:
    categories = features.categories[index]
    strings = select_strings(features.columns[index], categories, features.values[:, index])
    return *strings, TokenCache.from_categories(categories)


def _select_analyzers(
    column: ColumnSchema, categories: Categories, values: FloatArray, y: FloatArray
) -> list[Analyzer]:
    match column.kind:
        case "text":
            return ["words", "characters"]
        case "list":
            return ["tags"]
        case "number" if has_integer_codes(column, values, y):
            return ["values"]
        case "category":
            return ["values"]
        case _:
            return []
