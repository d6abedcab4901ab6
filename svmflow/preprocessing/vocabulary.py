"""Sparse TF-IDF features of a column's words, character n-grams, tags or whole values."""

import itertools
import threading
import unicodedata
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from svmflow.data.columns import ColumnSchema, split_tags
from svmflow.data.dataset import Categories
from svmflow.utils.math import log
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

Analyzer = Literal["values", "tags", "words", "characters"]

MAX_TOKENS = 50_000  # Of a column's words, and again of its character n-grams.
_MIN_TOKEN_ROWS = 2
_TEXT_ANALYZERS = "words", "characters"
_NGRAM_LENGTHS = 3, 4, 5
_TAG_SEPARATOR = "\n"  # No key contains it, since whitespace is normalized.


@dataclass(frozen=True)
class Vocabulary:
    """Maps each string to (1 + log(count)) * idf for each token, scaled to the norm `weight`."""

    column_index: int
    analyzer: Analyzer
    tokens: list[str]
    idf: FloatArray
    weight: float

    @classmethod
    def fit(
        cls,
        column_index: int,
        analyzer: Analyzer,
        strings: list[str],
        string_indices: IndexArray,
        weight: float,
        cache: TokenCache | None = None,
    ) -> Vocabulary:
        """Fit on the result of `select_strings`. Only words and n-grams are limited in number."""
        counts, rows = (cache or TokenCache()).count_tokens(analyzer, strings)
        row_counts = _count_rows(counts.matrix, rows[string_indices])
        tokens = list(counts.index_by_token)
        is_limited = analyzer in _TEXT_ANALYZERS
        retained = np.flatnonzero(row_counts >= (_MIN_TOKEN_ROWS if is_limited else 1))
        retained = np.array(sorted(retained.tolist(), key=tokens.__getitem__), np.int64)
        if is_limited:
            ranking = np.argsort(-row_counts[retained], kind="stable")
            retained = retained[np.sort(ranking[:MAX_TOKENS])]
        idf = 1 + log((1 + len(string_indices)) / (1 + row_counts[retained]))
        return cls(
            column_index, analyzer, [tokens[index] for index in retained.tolist()], idf, weight
        )

    def count_rows(self, strings: list[str], string_indices: IndexArray) -> IndexArray:
        """Return the number of rows that contain each token."""
        return np.bincount(
            self._select_counts(strings, string_indices, TokenCache()).indices,
            minlength=len(self.tokens),
        )

    def transform(
        self, strings: list[str], string_indices: IndexArray, cache: TokenCache | None = None
    ) -> FeatureMatrix:
        matrix = self._select_counts(strings, string_indices, cache or TokenCache())
        sublinear_counts = 1 + log(np.arange(1, matrix.data.max(initial=0) + 1))
        values = sublinear_counts[matrix.data - 1] * self.idf[matrix.indices]
        lengths = np.diff(matrix.indptr)
        squares = np.bincount(np.repeat(np.arange(len(lengths)), lengths), values * values)
        values *= self.weight / np.sqrt(squares.repeat(lengths[: len(squares)]))
        return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)

    def _select_counts(
        self, strings: list[str], string_indices: IndexArray, cache: TokenCache
    ) -> FeatureMatrix:
        """Return the count of each of `tokens` in each row, as a canonical CSR matrix."""
        counts, rows = cache.count_tokens(self.analyzer, strings)
        selected = counts.matrix[rows[string_indices]][:, self._find_columns(counts.index_by_token)]
        selected.sort_indices()
        return selected

    def _find_columns(self, index_by_token: dict[str, int]) -> IndexArray:
        """Return the index of each of `tokens`, or `len(index_by_token)` if it is absent."""
        if len(index_by_token) >= len(self.tokens):
            return _look_up_strings(self.tokens, index_by_token)
        # A few rows have far fewer tokens than the vocabulary.
        columns = np.full(len(self.tokens) + 1, len(index_by_token))
        columns[_look_up_strings(index_by_token, self._index_by_token)] = range(len(index_by_token))
        return columns[:-1]

    @cached_property
    def _index_by_token(self) -> dict[str, int]:
        return dict(zip(self.tokens, itertools.count()))


def _look_up_strings(strings: Iterable[str], index_by_string: dict[str, int]) -> IndexArray:
    absent_index = len(index_by_string)
    return np.array([index_by_string.get(string, absent_index) for string in strings], np.int64)


def select_strings(
    column: ColumnSchema, categories: Categories, values: FloatArray
) -> tuple[list[str], IndexArray]:
    """Return the distinct strings of `values`, with "" for missing, and each row's index."""
    unique, string_indices = np.unique(values, return_inverse=True)
    present = unique[~np.isnan(unique)].tolist()
    if column.is_categorical:
        strings = [categories.keys[int(index)] for index in present]
    else:
        strings = [f"{number:z.17g}" for number in present]
    if column.kind == "list":
        strings = [_TAG_SEPARATOR.join(split_tags(text, column.separator)) for text in strings]
    return strings + [""] * (len(unique) - len(present)), string_indices


class _WordBoundaries(dict[int, str]):
    """A table for `str.translate` that leaves spaces between words, in any script."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)[0]
        if category not in "LMNS":  # Letters, marks, numbers and symbols.
            replacement = " "
        elif category == "S" or unicodedata.east_asian_width(character) == "W":
            # Chinese and Japanese have no spaces, so their characters count as words.
            replacement = f" {character} "
        else:
            replacement = character
        self[code_point] = replacement
        return replacement


_WORD_BOUNDARIES = _WordBoundaries()


def split_into_words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_WORD_BOUNDARIES).split()


def list_tags(string: str) -> list[str]:
    """Return the tags of a list, as `select_strings` returns it."""
    return string.split(_TAG_SEPARATOR) if string else []


def _list_words_and_pairs(text: str) -> list[str]:
    words = split_into_words(text)
    return words + list(map(" ".join, itertools.pairwise(words)))


def _list_ngrams(word: str) -> list[str]:
    padded = f" {word} "
    return [
        padded[start : start + length]
        for length in _NGRAM_LENGTHS
        for start in range(len(padded) - length + 1)
    ]


_TOKENIZERS: dict[Analyzer, Callable[[str], Iterable[str]]] = {
    "values": lambda text: [text] if text else [],
    "tags": list_tags,
    "words": _list_words_and_pairs,
}


@dataclass(frozen=True)
class _TokenCounts:
    matrix: FeatureMatrix  # CSR, with an empty last column.
    row_by_string: dict[str, int]
    index_by_token: dict[str, int]

    @classmethod
    def create_empty(cls) -> _TokenCounts:
        return cls(csr_array((0, 1), dtype=np.int32), {}, {})

    def with_strings(self, analyzer: Analyzer, strings: list[str]) -> _TokenCounts:
        """Return a copy with a row for each of `strings`, which must be new and distinct."""
        index_by_token = self.index_by_token.copy()
        if analyzer == "characters":
            # N-grams lie within words, so each distinct word is split only once.
            words: dict[str, int] = {}
            word_counts = _build_counts(map(split_into_words, strings), words)
            matrix = word_counts[:, :-1] @ _build_counts(map(_list_ngrams, words), index_by_token)
        else:
            matrix = _build_counts(map(_TOKENIZERS[analyzer], strings), index_by_token)
        if row_count := len(self.row_by_string):
            arrays = self.matrix.data, self.matrix.indices, self.matrix.indptr
            matrix = vstack([csr_array(arrays, (row_count, matrix.shape[1])), matrix])
        rows = dict(zip(strings, itertools.count(row_count)))
        return _TokenCounts(matrix, self.row_by_string | rows, index_by_token)


class TokenCache:
    """Tokenizes each string of one column once, for all the folds that contain it."""

    def __init__(self) -> None:
        self._counts: dict[Analyzer, _TokenCounts] = {}
        self._max_string_count = 0
        self._lock = threading.Lock()

    @staticmethod
    def from_categories(categories: Categories) -> TokenCache:
        """Return the cache that lives as long as `categories`, which a table's subsets share."""
        # Not an attribute of `categories`, which would send it to every Dask worker.
        cache = _caches.setdefault(id(categories), new_cache := TokenCache())
        if cache is new_cache:
            weakref.finalize(categories, _caches.pop, id(categories))
        return cache

    def count_tokens(
        self, analyzer: Analyzer, strings: list[str]
    ) -> tuple[_TokenCounts, IndexArray]:
        """Return counts that include `strings`, and the row of each."""
        with self._lock:
            counts = self._counts.pop(analyzer, None) or _TokenCounts.create_empty()
            missing = [string for string in strings if string not in counts.row_by_string]
            # A fold has half of the rows or more. The batches of a large file must not accumulate.
            self._max_string_count = max(self._max_string_count, 2 * len(strings))
            if len(counts.row_by_string) + len(missing) > self._max_string_count:
                counts, missing = _TokenCounts.create_empty(), strings
            if missing:
                counts = counts.with_strings(analyzer, list(dict.fromkeys(missing)))
            self._counts[analyzer] = counts
        return counts, _look_up_strings(strings, counts.row_by_string)


_caches: dict[int, TokenCache] = {}


def _build_counts(
    documents: Iterable[Iterable[str]], index_by_token: dict[str, int]
) -> FeatureMatrix:
    """Return the counts, with an empty last column. New tokens are added to `index_by_token`."""
    indices: list[int] = []
    offsets = [0]
    for tokens in documents:
        indices += [index_by_token.setdefault(token, len(index_by_token)) for token in tokens]
        offsets.append(len(indices))
    structure = np.array(indices, np.int32), np.array(offsets, np.int32)
    shape = len(offsets) - 1, len(index_by_token) + 1
    counts = csr_array((np.ones(len(indices), np.int32), *structure), shape)
    counts.sum_duplicates()
    return counts


def _count_rows(counts: FeatureMatrix, string_indices: IndexArray) -> IndexArray:
    repeats = np.bincount(string_indices, minlength=counts.shape[0]).repeat(np.diff(counts.indptr))
    return np.bincount(counts.indices, repeats, counts.shape[1]).astype(np.int64)
