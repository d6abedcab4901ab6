"""The schema of a column, and the normalization of column names and cell values."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from svmflow.utils.types import FloatArray, IndexArray

ColumnKind = Literal["number", "date", "binary", "category", "text", "list"]


@dataclass(frozen=True)
class ColumnSchema:
    """How to parse one column. Prediction follows this schema, and infers nothing again."""

    name: str
    kind: ColumnKind
    yes_no: bool = False  # Every spelling of no and yes becomes "0" or "1".
    case_sensitive: bool = False
    # Markers such as "na" that are not missing here: they are categories or, among numbers, 0.
    literal: list[str] = field(default_factory=list)
    unit: str = ""  # The suffix of "72 kg". Other units are converted to it.
    # How training resolved 1,234 and 01/02/2024, for later files that have no evidence.
    decimal_comma: bool | None = None
    day_first: bool | None = None
    grouped: bool = False  # Training had thousands separators.
    symbol: str = ""  # A currency, or %.
    fractions_up_to: float = 0.0  # A workbook stores 45% as 0.45, so such numbers need no %.
    time_format: Literal["", "h:m", "m:s"] = (
        ""  # For durations, which become seconds: what 12:30 means.
    )
    repeated: bool = False  # The training file had later columns of the same name.
    has_magnitudes: bool = False  # K, M and B are multipliers, as in 4.3K.
    sentinels: list[float] = field(default_factory=list)  # Numbers or days that mean missing.
    missing_values: list[str] = field(default_factory=list)  # From data.missing_values.
    legacy_format: Literal[1, 2] | None = None  # Selects the parsing rules of an old model format.
    separator: str = ""  # Each of these characters separates the tags of a list.
    is_code: bool = False  # The numbers may be labels, as postcodes are, and so categories too.
    # A column under `features` is not in the file: it is computed from the columns in `inputs`.
    expression: str = ""
    inputs: list[ColumnSchema] = field(default_factory=list)

    @property
    def is_categorical(self) -> bool:
        """Whether the values are indices into the column's distinct strings."""
        return self.kind in ("binary", "category") or self.is_text

    @property
    def is_text(self) -> bool:
        """Whether the strings consist of words or tags, so that new rows bring new strings."""
        return self.kind in ("text", "list")

    def format_value(self, number: float) -> str:
        """Format one of the column's numbers or dates for display."""
        if self.kind == "date":
            return str(np.datetime64(math.floor(number), "D"))
        if self.symbol == "%":
            return f"{100 * number:.4g}%"
        has_five_digits = 1e4 <= abs(number) < 1e5 and number % 1 == 0  # It may be a postcode.
        if self.is_code or (has_five_digits and not (self.grouped or self.symbol)):
            return f"{number:.0f}"
        return f"{number:,.0f}" if 1e4 <= abs(number) < 1e12 else f"{number:.4g}"


def get_input_names(columns: Sequence[ColumnSchema]) -> list[str]:
    """Return the names that a file must have to supply `columns`."""
    sources = (source for column in columns for source in column.inputs or [column])
    return list(dict.fromkeys(source.name for source in sources))


YES = frozenset({"1", "yes", "y", "true", "t"})
NO = frozenset({"0", "no", "n", "false", "f"})

_MIN_PEAK_Z_SCORE = 4
_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)[.,](?:0|00|0{4,})")  # 1.000 may be a thousand.


def normalize_text(text: str) -> str:
    """Normalize Unicode and whitespace, and write 1.0 as 1."""
    normalized = " ".join(unicodedata.normalize("NFC", text).split())
    integer = _INTEGER_WITH_DECIMALS.fullmatch(normalized)
    return integer[1] if integer else normalized


def has_round_number_peaks(values: FloatArray, counts: FloatArray | IndexArray) -> bool:
    """Whether multiples of 10 are significantly more frequent than the other distinct `values`.

    Measured quantities are often rounded. A code's frequency is independent of its last digit.
    """
    is_round, is_frequent = values % 10 == 0, counts > np.median(counts)
    round_rate, frequent_rate = is_round.mean(), is_frequent.mean()
    covariance = (is_round & is_frequent).mean() - round_rate * frequent_rate
    variance = round_rate * (1 - round_rate) * frequent_rate * (1 - frequent_rate) / len(values)
    return bool(covariance > _MIN_PEAK_Z_SCORE * math.sqrt(variance))


def split_tags(text: str, separators: str) -> list[str]:
    """Return the distinct tags of a list cell, such as `red|blue` or `['red', 'blue']`."""
    text = text.strip("[]{}")
    for separator in separators[1:]:
        text = text.replace(separator, separators[0])
    tags = (tag.strip(" \"'") for tag in text.split(separators[0]))
    return [tag for tag in dict.fromkeys(tags) if tag]


def normalize_name(name: str) -> str:
    return normalize_text(name.replace("_", " ").strip().strip("\"'\ufeff")).casefold()


def split_words(name: str) -> str:
    """Split a name into lowercase words: patientID is "patient id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.lower()))


def is_column_name(setting: str) -> bool:
    return setting.strip().casefold() not in ("auto", "none")


def match_names(required: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Map each required name to its index in `names`: by exact match, or else by a unique key."""
    exact = {name: index for index, name in enumerate(names)}
    indices = {name: exact.pop(name) for name in required if name in exact}
    unmatched_keys = {name: normalize_name(name) for name in required if name not in indices}
    indices_by_key = defaultdict(list)
    for name, index in exact.items() if unmatched_keys else ():
        indices_by_key[normalize_name(name)].append(index)
    key_counts = Counter(unmatched_keys.values())
    return indices | {
        name: indices_by_key[key][0]
        for name, key in unmatched_keys.items()
        if len(indices_by_key[key]) == key_counts[key] == 1
    }


def get_natural_sort_key(key: str) -> tuple[int, float, str]:
    """Return a sort key that orders numbers by value, and then words."""
    is_number = re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", key)
    return (0, float(key), key) if is_number else (1, 0.0, key)
