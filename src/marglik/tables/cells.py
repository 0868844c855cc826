"""Parse cell text into numbers, missing values and strings."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.tables.affixes import Affix, split_affix

StringArray = NDArray[np.object_]

# "None" and "-" are absent: both are common levels of a factor.
MISSING_VALUE_CODES = frozenset(
    {"", "na", "n/a", "nan", "-nan", "null", "<na>", "#n/a", "#null!", "."}
)
_NON_MISSING_STRINGS = frozenset({"Na", "Nan", "null", "Null"})  # sodium, a person, a genotype
UNCALCULATED = "#UNCALCULATED!"  # replaces a workbook formula that has no cached value
STRICT_DECIMAL_POINT = "plain"  # a decimal point, with any comma treated as ambiguous

_GROUP_SEPARATORS = " \u00a0\u202f\u2009'’"
_SIGN_REGEX, _EXPONENT_REGEX = "[-+−]?", r"(?:[eE][-+−]?\d+)?"
_INFINITY_PATTERN = re.compile(rf"{_SIGN_REGEX}inf(?:inity)?", re.IGNORECASE)


def _compile_number_pattern(mark: str, separators: str) -> re.Pattern[str]:
    grouped = rf"|[1-9]\d{{0,2}}([{separators}])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(
        rf"{_SIGN_REGEX}(?:(?:\d+{grouped})(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT_REGEX}"
    )


_NUMBER_PATTERNS = {
    ".": _compile_number_pattern(".", "," + _GROUP_SEPARATORS),
    ",": _compile_number_pattern(",", "." + _GROUP_SEPARATORS),
    STRICT_DECIMAL_POINT: _compile_number_pattern(".", _GROUP_SEPARATORS),
}
_SEPARATOR_REMOVALS = dict.fromkeys(_GROUP_SEPARATORS, "") | {"−": "-"}
_FLOAT_TRANSLATIONS = {
    ".": str.maketrans(_SEPARATOR_REMOVALS | {",": ""}),
    ",": str.maketrans(_SEPARATOR_REMOVALS | {".": "", ",": "."}),
    STRICT_DECIMAL_POINT: str.maketrans(_SEPARATOR_REMOVALS),
}
_FULL_WIDTH = str.maketrans("．，－＋", ".,-+")  # `float` reads full-width digits itself
_PLAIN_CHARACTER_REMOVALS = str.maketrans("", "", "0123456789+-.eE \n")


@dataclass(frozen=True, slots=True)
class Column:
    """Cells as numbers. `values` is NaN where a cell is missing or is one of `strings`."""

    values: Array
    strings: StringArray | None = None  # "" where the cell is numeric or missing
    is_factor: bool = False  # a data frame declared it categorical
    # the text of the numbers, which distinguishes the levels 1.1 and 1.10
    spellings: StringArray | None = None
    affix: str = ""  # the currency or unit that was stripped
    error: str | None = None  # raised on any use, so that an unused column is harmless
    level_error: str | None = None  # raised on use as a factor

    @property
    def is_string(self) -> Mask:
        if self.strings is None:
            return np.zeros(len(self.values), dtype=bool)
        return np.asarray(self.strings != "")

    @property
    def is_missing(self) -> Mask:
        return np.asarray(np.isnan(self.values) & ~self.is_string)

    @property
    def text(self) -> StringArray:
        if self.strings is not None and np.isnan(self.values).all():
            return self.strings
        if self.spellings is None:
            distinct, inverse = np.unique(self.values + 0.0, return_inverse=True)
            formatted = [
                "" if np.isnan(x) else repr(x).removesuffix(".0") for x in distinct.tolist()
            ]
            text: StringArray = np.array(formatted, dtype=object)[inverse]
        else:
            text = np.where(np.isnan(self.values), "", self.spellings)
        return text if self.strings is None else np.where(self.is_string, self.strings, text)

    def __getitem__(self, rows: Mask | Indices) -> Column:
        return replace(
            self,
            values=self.values[rows],
            strings=None if self.strings is None else self.strings[rows],
            spellings=None if self.spellings is None else self.spellings[rows],
        )

    @staticmethod
    def concatenate(parts: Sequence[Column]) -> Column:
        if len(parts) == 1:
            return parts[0]
        strings = None
        if any(part.strings is not None for part in parts):
            strings = np.concatenate(
                [
                    np.full(len(part.values), "", object) if part.strings is None else part.strings
                    for part in parts
                ]
            )
        spellings = [part.spellings for part in parts if part.spellings is not None]
        return Column(
            np.concatenate([part.values for part in parts]),
            strings,
            any(part.is_factor for part in parts),
            np.concatenate(spellings) if len(spellings) == len(parts) else None,
            parts[0].affix,
        )


def factorize_cells(cells: Sequence[str]) -> tuple[list[str], Indices]:
    """Return the distinct `cells` in order of appearance, and each cell's index among them."""
    index = defaultdict[str, int](count().__next__)
    codes = np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))
    return list(index), codes


def parse_number(cell: str, mark: str) -> float | None:
    """Parse a stripped `cell` with the decimal `mark`; return `None` if it is not a number."""
    if _NUMBER_PATTERNS[mark].fullmatch(cell) or _INFINITY_PATTERN.fullmatch(cell):
        return float(cell.translate(_FLOAT_TRANSLATIONS[mark]))
    return None


def is_number(cell: str) -> bool:
    """Return whether a stripped cell is a number with either decimal mark."""
    return bool(
        _NUMBER_PATTERNS["."].fullmatch(cell)
        or _NUMBER_PATTERNS[","].fullmatch(cell)
        or _INFINITY_PATTERN.fullmatch(cell)
    )


def is_quantity(cell: str) -> bool:
    """Return whether a stripped cell is a number, with or without a currency or unit affix."""
    return is_number(cell) or is_number(split_affix(cell)[0])


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the most common decimal mark among the unambiguous `cells`, if any."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if "." in cell or "," in cell:
            matching_marks = [
                mark for mark in ".," if _NUMBER_PATTERNS[mark].fullmatch(cell.strip())
            ]
            if len(matching_marks) == 1:
                votes[matching_marks[0]] += 1
                if votes[matching_marks[0]] == 100:
                    break
    return votes.most_common(1)[0][0] if votes else None


class CellParser:
    """Reads cells under one column's `missing` codes; `kept_values` are never missing."""

    def __init__(self, missing: Sequence[str] = (), kept_values: Sequence[str] = ()) -> None:
        codes = [code for code in map(str.strip, missing) if code not in kept_values]
        self.kept_values, self.kept_numbers = set(kept_values), _parse_codes(kept_values)
        self._codes = {code.casefold() for code in codes}
        self._numbers = [code for code in _parse_codes(codes) if code not in self.kept_numbers]

    def is_missing(self, cell: str) -> bool:
        folded = cell.casefold()
        is_default = (
            folded in MISSING_VALUE_CODES
            and cell not in _NON_MISSING_STRINGS
            and cell not in self.kept_values
        )
        return is_default or folded in self._codes

    def convert_numbers(self, values: NDArray[np.generic]) -> Column:
        numbers = np.asarray(values, dtype=np.float64)
        if not self._numbers:
            return Column(numbers)
        # A code such as -99.9 must be rounded as the stored values were.
        codes = np.array(self._numbers, values.dtype if values.dtype.kind == "f" else np.float64)
        return Column(np.where(np.isin(values, codes), np.nan, numbers))

    def parse_text(
        self,
        cells: Sequence[str],
        mark: str,
        affix: Affix | None = None,
        keep_spellings: bool = False,
    ) -> Column:
        """Parse `cells` with the decimal `mark`. With an `affix`, each number must have it."""
        if not (keep_spellings or affix) and (column := self._parse_plain(cells, mark)):
            return column
        texts, codes = factorize_cells(cells)
        stripped = [text.strip().strip("\0") for text in texts]
        plain = None if affix else self._parse_plain(stripped, mark)
        distinct = plain or self._parse_distinct(stripped, mark, affix)
        if keep_spellings:
            # A plain number changes only if it ends in "0" or ".".
            is_plain = plain is not None and not self._codes
            spellings = [
                cell if is_plain and cell[-1] not in "0." else self._normalize_spelling(cell, mark)
                for cell in stripped
            ]
            distinct = replace(distinct, spellings=np.array(spellings, dtype=object))
        return distinct[codes]

    def convert_levels(self, cells: Sequence[str]) -> Column:
        """Read the declared levels of a categorical column: each is text, and "NA" is a level."""
        texts, codes = factorize_cells(cells)
        levels = [unicodedata.normalize("NFC", text.strip()) for text in texts]
        numbers = np.array(
            [parse_number(level, STRICT_DECIMAL_POINT) for level in levels], dtype=np.float64
        )
        values = self.convert_numbers(numbers).values
        spellings = np.array(["" if c.casefold() in self._codes else c for c in levels], object)
        strings = np.where(np.isnan(numbers), spellings, "")
        distinct = Column(values, strings if strings.any() else None, True, spellings)
        return distinct[codes]

    def _parse_plain(self, cells: Sequence[str], mark: str) -> Column | None:
        if mark == "," or "".join(cells).translate(_PLAIN_CHARACTER_REMOVALS):
            return None
        try:
            return self.convert_numbers(np.fromiter(map(float, cells), np.float64, len(cells)))
        except ValueError:  # an empty cell or a date
            return None

    def _parse_distinct(self, cells: Sequence[str], mark: str, affix: Affix | None) -> Column:
        values = np.full(len(cells), np.nan)
        strings = np.full(len(cells), "", dtype=object)
        for i, cell in enumerate(cells):
            if self.is_missing(cell):
                continue
            digits, cell_affix = split_affix(cell) if affix else (cell, None)
            number = parse_number(digits.translate(_FULL_WIDTH), mark)
            # Zero and a missing-value code have no unit.
            if number is None or (cell_affix != affix and number not in (0, *self._numbers)):
                strings[i] = unicodedata.normalize("NFC", cell)
            else:
                values[i] = number
        return Column(
            self.convert_numbers(values).values,
            strings if strings.any() else None,
            affix="".join(affix or ()),
        )

    def _normalize_spelling(self, cell: str, mark: str) -> str:
        """Return a number's text as a level. An integer is the same level with ".0" appended."""
        if cell.casefold() in self._codes:
            return ""
        if mark == "," and "." not in cell:
            cell = cell.replace(",", ".")
        integer, _, fraction = cell.partition(".")
        return (cell if fraction.strip("0") else integer or "0").replace("−", "-")


def _parse_codes(codes: Iterable[str]) -> list[float]:
    numbers = (parse_number(code.replace(",", "."), STRICT_DECIMAL_POINT) for code in codes)
    return [number for number in numbers if number is not None]


def format_non_numeric_message(cell: str, name: str, location: str, affix: str = "") -> str:
    """Return the error message for a non-numeric `cell` in a column whose numbers have `affix`."""
    digits, cell_affix = split_affix(cell)
    start = f"Column {name!r} has {cell[:60]!r} at {location}"
    if cell == UNCALCULATED:
        return (
            f"Column {name!r} has a formula with no cached value at {location}. Open the workbook "
            "in a spreadsheet program and save it, so that the formulas are calculated."
        )
    if is_number(digits) and "".join(cell_affix or ()) == affix:
        return (
            f"{start}, which is ambiguous as a number. Specify the decimal mark with "
            "--decimal '.' or --decimal ','."
        )
    if re.match(r"[<>≤≥]", cell):
        remedy = (
            "It is a censored value: put each row's bounds in two columns, and pass those to "
            "`fit` as --lower and --upper."
        )
    elif is_number(digits):
        remedy = "Use one unit or currency in the whole column, or none."
    elif re.search(r"\d", cell) and not cell.startswith("#"):
        remedy = "Write the number alone, with no other text and with any sign in front."
    else:
        remedy = (
            "Correct or delete it, or pass it to --missing if it means a missing value. "
            "--skip-rows skips further header rows."
        )
    return f"{start}, which is not a number. {remedy}"
