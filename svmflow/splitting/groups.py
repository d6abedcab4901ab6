"""Detect grouped rows: those of one patient, customer or respondent, with or without an id."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from svmflow.data.columns import split_words
from svmflow.data.dataset import combine_hashes, compute_duplicate_fraction, hash_cells
from svmflow.splitting.similarity import Candidate, Certainty, Dependence, Pairs, Similarity
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

MIN_GROUP_COUNT = 5
_MIN_CATEGORY_COUNT = 15
# A patient id and a product code can hold the same values, so the name decides which score leads.
_ENTITY_NAME = re.compile(
    r"(.* )?(patient|subject|participant|person|respondent|customer|client|user|member|student|"
    r"employee|player|speaker|household|account|animal|machine|device|sensor|engine|unit|session)"
    r"( ?(id|#|no|nr|num|number|code|key|name))?"
)
_CATEGORY_NAME = re.compile(r"(.* )?(zip|zipcode|postcode|region|product|model|type|year)( .*)?")
ID_NAME = re.compile(r"(.* )?([psu]?id|uuid|key|#|no|index|row|record)|(id|unnamed|row|column) .*")


def detect_groups(similarity: Similarity) -> Dependence | None:
    labels = [c for c in similarity.candidates.values() if c.is_integer or c.column.is_categorical]
    results = [*filter(None, (_measure_column(item, similarity, len(labels)) for item in labels))]
    if respondents := _detect_respondents(similarity):
        # Columns that a category determines are its attributes, as a breed's size and coat are.
        keys = [result.values for result in results]
        keys += [item.values for item in labels if item.column.kind == "category"]
        if not any(is_determined_by(respondents.values, key) for key in keys):
            results.append(respondents)
    return max(results, default=None)


def compute_groups(columns: list[Any]) -> IndexArray:
    """Number the distinct combinations. With one column, each missing value is its own group."""
    keys, *others = columns
    if others:
        keys = combine_hashes(hash_cells(keys), map(hash_cells, others))
    return np.unique(keys, return_inverse=True, equal_nan=False)[1]


def is_determined_by(values: Any, keys: Any) -> bool:
    """Return whether rows with equal `keys` have equal `values`."""
    return bool(compute_groups([keys, values]).max() < len(np.unique(keys)))


def _measure_column(candidate: Candidate, similarity: Similarity, tests: int) -> Dependence | None:
    """Return the column's groups, if they are correlated and a model could memorize them."""
    name = split_words(candidate.column.name)
    is_entity, is_id = bool(_ENTITY_NAME.fullmatch(name)), bool(ID_NAME.fullmatch(name))
    rows = similarity.sort_rows(candidate.values)
    sizes = rows.counts
    if not _has_groups(sizes, MIN_GROUP_COUNT if is_entity else _MIN_CATEGORY_COUNT):
        return None
    is_code = is_entity or is_id or _has_code_values(candidate, rows.distinct_values)
    if not (is_code or (candidate.column.is_categorical and len(sizes) >= 30)):
        return None
    # Adjacent values of a quantity are correlated too; those of an id are not.
    far = rows.pair_rows(1) if candidate.is_integer and not is_entity else None
    gains = similarity.compute_gains(rows.pair_rows(0), far, 1 if is_entity else tests)
    correlation = gains[0]
    # A category counts half, since one alone is only a hierarchy, such as a town's province.
    gains *= (np.array(similarity.names) != candidate.column.name) / (1 + similarity.is_categorical)
    is_recognizable = gains[1:].sum() >= 0.95
    is_correlated = correlation >= 0.15 or (is_entity and (correlation or is_recognizable))
    is_small = sizes.mean() <= min(len(sizes), 12)
    is_memorizable = correlation >= 0.7 or is_recognizable or is_small
    if not (is_correlated and (is_memorizable or is_id)):
        return None
    # The frequencies of categories are skewed; those of sampled individuals seldom are.
    is_balanced = correlation >= 0.9 or sizes.std() < sizes.mean() * (1 if is_small else 0.35)
    is_individual = is_code and is_memorizable and is_balanced and not candidate.column.is_text
    is_likely = is_entity or (is_individual and not _CATEGORY_NAME.fullmatch(name))
    reason = f"the rows of each of its {len(sizes):,} values are similar"
    certainty, groups = Certainty(int(is_likely)), compute_groups([candidate.values])
    return Dependence(certainty, (is_entity, correlation), [candidate.column.name], reason, groups)


def _has_groups(sizes: IndexArray, min_count: int) -> bool:
    """Return whether there are `min_count` groups, enough rows repeat one, and none dominates."""
    has_repeats = sizes.sum() - len(sizes) >= max(MIN_GROUP_COUNT, 0.02 * sizes.sum())
    return bool(has_repeats and len(sizes) >= min_count and sizes.max() <= sizes.sum() / 2)


def _has_code_values(candidate: Candidate, distinct: FloatArray) -> bool:
    """Return whether the values are serial numbers, long numbers, codes like P017, or hashes."""
    if candidate.is_integer:
        low, high = distinct[0], distinct[-1]
        is_long = low >= 1000 and high < 10 * low and (distinct % 5).any()
        return bool(low >= 0 and (is_long or len(distinct) > 0.7 * (high - low)))
    keys = candidate.categories.keys[:1000]
    codes = [key for key in keys if re.fullmatch(r"(?![0-9]+ ).*[0-9].*", key)]  # Not "90 min".
    is_hash = len({*map(len, keys)}) == 1
    patterns = Counter("" if is_hash else re.sub(r"[0-9]+", "0", key) for key in codes)
    return max(patterns.values(), default=0) > 0.8 * len(keys)


def _detect_respondents(table: Similarity) -> Dependence | None:
    """Find features that repeat together, as one respondent's attributes do."""
    names, in_file_order = np.array(table.names), np.sort(table.row_indices)
    # With every column as a category, the gain is Cohen's kappa.
    agreement = replace(table, is_categorical=np.ones(len(names), bool))
    match_rates = np.mean(np.diff(table.values[:, table.row_indices[:2000]]) == 0, axis=1)
    # Neither the target nor a date describes a respondent, so they count as constant.
    match_rates[[True, *(table.candidates[name].column.kind == "date" for name in names[1:])]] = 1

    def select_repeating(pairs: Pairs, is_eligible: BoolArray | bool = True) -> BoolArray:
        kappas = agreement.compute_gains(pairs) * is_eligible * (match_rates < 0.98)
        return kappas >= max(0.4, 0.93 * np.sort(kappas)[-3:][0])

    def group_rows(is_key: BoolArray) -> IndexArray:
        return compute_groups([table.candidates[name].values for name in names[is_key]])

    is_fixed = select_repeating((in_file_order[1:], in_file_order[:-1]))
    if is_fixed.sum() < 2:  # With no runs, start from the three finest columns that repeat.
        is_sparse = np.array([compute_duplicate_fraction(values) < 0.9 for values in table.values])
        is_seed = np.isin(names, names[1:][(match_rates + is_sparse)[1:].argsort(stable=True)[:3]])
        is_fixed = select_repeating(table.sort_rows(group_rows(is_seed)).pair_rows(0), ~is_seed)
        if is_fixed.sum() < 2:
            return None
        for is_tested in names == names[is_seed, None]:  # Each seed, given all the others.
            groups = group_rows((is_fixed | is_seed) & ~is_tested)
            is_fixed |= select_repeating(table.sort_rows(groups).pair_rows(0), is_tested)
    rows = table.sort_rows(groups := group_rows(is_fixed))
    sizes, varying_count = rows.counts, len(names) - 1 - is_fixed.sum()
    # A sorted grid has every combination of values, and a sample of people has few.
    is_grid = len(sizes) * match_rates[is_fixed].prod() > (0.5 if is_fixed.sum() > 2 else 0.05)
    is_repeated = _has_groups(sizes, _MIN_CATEGORY_COUNT) and (sizes == 1).sum() <= sizes.sum() / 4
    if is_grid or not (is_repeated and varying_count and table.compute_gains(rows.pair_rows(0))[0]):
        return None
    reason = f"they repeat together in {len(sizes):,} groups of rows with similar targets"
    # Where one column varies, the rows are a parameter sweep rather than a person's answers.
    certainty = Certainty(int(varying_count > 1 and sizes.std() < sizes.mean()))
    return Dependence(certainty, (), names[is_fixed].tolist(), reason, groups)
