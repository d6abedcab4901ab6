"""Exact SHAP values of a learned kernel: the sum of those of its terms."""

import itertools
from dataclasses import replace

import numpy as np

from svmflow.inspection.linked import LinkedProductExplainer, label_components
from svmflow.inspection.shapley import ProductExplainer, ValueFunction
from svmflow.model.terms import extract_terms
from svmflow.utils.types import FloatArray

_MAX_COMPONENT_SIZE = 8  # Contrasts link 4 features, but a date has several that can be linked.


def is_enumerable(value_function: ValueFunction) -> bool:
    """Return whether `LearnedExplainer` can enumerate the subsets of all linked columns."""
    return bool(np.bincount(label_components(value_function)).max() <= _MAX_COMPONENT_SIZE)


class LearnedExplainer:
    """The Laplace and RBF terms are products, and the other two are sums over the features.

    In a sum, a column's Shapley value is its own part minus that part's mean over the background.
    A contrast's part depends on two columns, so it is averaged over their two orders.
    """

    batch_size = ProductExplainer.batch_size

    def __init__(self, value_function: ValueFunction) -> None:
        svm, self._value_function = value_function.svm, value_function
        explainer_type = LinkedProductExplainer if value_function.contrasts else ProductExplainer
        self._product_explainers = [
            explainer_type(replace(value_function, svm=term))
            for term in (extract_terms(svm, "laplace"), extract_terms(svm, "rbf"))
        ]
        starts = value_function.column_starts.tolist()
        starts += range(starts[-1] + 1, svm.support_vectors.shape[1] + 1)
        # One for each column, and then for each contrast.
        self._features = list(itertools.starmap(slice, itertools.pairwise(starts)))
        self._models = [
            extract_terms(svm, "additive", "linear", features=features)
            for features in self._features
        ]
        self._means = self._compute_parts(value_function.background).mean(axis=0)

    def __call__(self, X: FloatArray) -> tuple[FloatArray, FloatArray]:
        value_function, errors = self._value_function, np.zeros(len(X))
        changes = self._compute_parts(X) - self._means
        shap_values = changes[:, : value_function.column_count].copy()
        if value_function.contrasts:
            mixed = value_function.mix_contrasts(X)
            for contrast, (first, second) in enumerate(value_function.contrast_columns):
                index = value_function.column_count + contrast
                parts = self._models[index].compute_decision_values(
                    mixed[..., contrast].reshape(-1, 1)
                )
                means = parts.reshape(mixed.shape[:3]).mean(axis=1)
                differences = means[:, 0] - means[:, 1]
                shap_values[:, first] += (changes[:, index] + differences) / 2
                shap_values[:, second] += (changes[:, index] - differences) / 2
        for explainer in self._product_explainers:
            term_values, term_errors = explainer(X)
            shap_values += term_values
            errors += term_errors
        return shap_values, errors

    def _compute_parts(self, X: FloatArray) -> FloatArray:
        X = self._value_function.transform(X)
        return np.hstack(
            [
                model.compute_decision_values(X[:, features])
                for model, features in zip(self._models, self._features, strict=True)
            ]
        )
