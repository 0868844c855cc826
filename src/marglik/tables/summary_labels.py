"""Recognise labels such as "Total" and "Std. dev.", and compute the statistics that they name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from marglik.numerics.arrays import Array

_DEVIATION = r"(?:std?|standard)\.? ?"
_PATTERNS = {
    "total": r"(?:grand |sub-? ?|zwischen)?(?:totals?|totale|totaal|sum|summe|suma|soma|somme|"
    r"gesamt\w*)|overall|合计|合計|итого",
    "mean": r"means?|averages?|avg|mittelwert|durchschnitt|moyenne|m[eé]dia|promedio|gemiddelde|"
    r"平均值?|среднее",
    "median": r"median[ae]?|médiane|mdn|50%",
    "sd": rf"s\.?d|stdev[ps]?|{_DEVIATION}dev(?:iation)?|std(?!\.? ?err)|standardabweichung|"
    r"[eé]cart[- ]type|desviaci[oó]n (?:est[aá]ndar|t[ií]pica)",
    "se": rf"s\.?e\.?m|s\.?e|{_DEVIATION}err(?:or)?(?: of(?: the)? mean)?|standardfehler",
    "variance": r"var|variance|varianz",
    "count": r"n|count|anzahl|sample size",
    "min": r"min|minimum",
    "max": r"max|maximum",
    "range": r"range",
    "cv": r"cv|rsd|coefficient of variation",
    "quartile": r"q[13]|[27]5%|(?:1st|3rd|lower|upper) quartile",
    "iqr": r"iqr|interquartile range",
    "other": r"skew(?:ness)?|kurtosis|mode|(?:9\d ?% ?)?ci|confidence (?:interval|level)",
}
_KEYWORD = re.compile(
    rf"(?<!\w)(?:{'|'.join(f'(?P<{name}>{pattern})' for name, pattern in _PATTERNS.items())})(?!\w)"
)
# Also names, ratings, calendar quarters or percentages: these alone do not identify a summary.
_WEAK_LABEL = re.compile(r"min|max|q[13]|\d\d%|mode|range|media|overall|ci|var|cv")
STATISTICS = tuple(_PATTERNS)
_LEADING_LABEL = re.compile(r"total|sum|gesamt|mean|average|avg|median|mittel", re.IGNORECASE)
_MAX_PARSED_LABELS = 2000
_MAX_RUN_LENGTH = 20
_QUALIFIABLE = ("total", "mean", "median", "sd", "se")
_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True, slots=True)
class SummaryLabel:
    statistic: str  # a key of _PATTERNS
    is_qualified: bool  # it has further words, as in "Total for site B" or "Total Recall"
    is_weak: bool


@lru_cache(maxsize=4096)
def parse_summary_label(cell: str) -> SummaryLabel | None:
    """Return the statistic that `cell` names, if any."""
    text = " ".join(cell.casefold().replace("_", " ").split()).strip(" .:=*")
    if not 0 < len(text) <= _MAX_LABEL_LENGTH:
        return None
    if match := _KEYWORD.fullmatch(text):
        return SummaryLabel(str(match.lastgroup), False, bool(_WEAK_LABEL.fullmatch(text)))
    for match in _KEYWORD.finditer(text):
        is_at_edge = match.start() == 0 or match.end() == len(text)
        is_word = len(match[0]) > 2 and not _WEAK_LABEL.fullmatch(match[0])
        if is_at_edge and ((is_word and match.lastgroup in _QUALIFIABLE) or "(" in text):
            return SummaryLabel(str(match.lastgroup), True, not is_word)
    return None


def find_summary_labels(cells: Sequence[str]) -> dict[str, SummaryLabel]:
    """Return the distinct `cells` that name a statistic."""
    distinct = set(cells)
    if len(distinct) > _MAX_PARSED_LABELS:  # identifiers: parse only near the end or a common label
        starts = [i for i, cell in enumerate(cells) if _LEADING_LABEL.search(cell)]
        distinct = {
            cell
            for i in [*starts, len(cells) - 1]
            for cell in cells[max(i - _MAX_RUN_LENGTH, 0) : i + _MAX_RUN_LENGTH]
        }
    labels = {cell: label for cell in distinct if (label := parse_summary_label(cell))}
    # APA style writes the mean as M, which is "male" unless SD or SE follows.
    if labels and "M" in distinct:
        following = labels.get(next(iter(cells[cells.index("M") + 1 :]), ""))
        if following and following.statistic in ("sd", "se"):
            labels["M"] = SummaryLabel("mean", is_qualified=False, is_weak=True)
    return labels


class RunningStatistics:
    """Column statistics of the rows added so far. NaN cells are ignored."""

    MAX_STORED_CELLS = 2**20  # beyond this the quantiles are unknown

    def __init__(self, column_count: int) -> None:
        self.row_count = 0
        self.count, self.total, self.squares = np.zeros((3, column_count))
        self.low, self.high = np.full((2, column_count), np.nan)
        self._parts: list[Array] | None = []

    @property
    def rows(self) -> Array | None:
        """All rows, shape (row_count, column_count), or `None` past `MAX_STORED_CELLS`."""
        return np.concatenate(self._parts) if self._parts else None

    @property
    def mean(self) -> Array:
        return self.total / np.maximum(self.count, 1)

    def add_rows(self, rows: Array) -> None:
        """Add `rows`, shape (n, column_count), by the pairwise update of Chan et al. (1983)."""
        if not len(rows):
            return
        count, total, squares = np.array([_compute_moments(column) for column in rows.T]).T
        weight = self.count * count / np.maximum(self.count + count, 1)
        self.squares += squares + weight * (total / np.maximum(count, 1) - self.mean) ** 2
        self.count += count
        self.total += total
        self.low = np.fmin(self.low, np.fmin.reduce(rows))
        self.high = np.fmax(self.high, np.fmax.reduce(rows))
        self.row_count += len(rows)
        if self._parts is not None and self.row_count * rows.shape[1] <= self.MAX_STORED_CELLS:
            self._parts.append(rows)
        else:
            self._parts = None

    def compute_candidates(self, statistic: str) -> Sequence[Array]:
        """Return each conventional value of `statistic` by column; none if it is unknown."""
        variances = [self.squares / (self.count - 1), self.squares / self.count]
        match statistic:
            case "total":  # a pivot table labels its overall mean "Total"
                return [self.total, self.mean]
            case "mean":
                return [self.mean]
            case "variance":
                return variances
            case "sd":
                return list(np.sqrt(variances))
            case "se":
                return list(np.sqrt(variances / self.count))
            case "cv":
                return [k * sd / self.mean for sd in np.sqrt(variances) for k in (1, 100)]
            case "count":
                return [self.count, np.full_like(self.count, self.row_count)]
            case "min" | "max":
                return [self.low if statistic == "min" else self.high]
            case "range":
                return [self.high - self.low]
            case "median" | "quartile" | "iqr" if (rows := self.rows) is not None:
                rows = np.where(self.count > 0, rows, 0)
                if statistic == "median":
                    return [np.nanmedian(rows, axis=0)]
                # Excel's QUARTILE.INC and QUARTILE.EXC.
                low, high = np.stack(
                    [
                        np.nanquantile(rows, [0.25, 0.75], axis=0),
                        np.nanquantile(rows, [0.25, 0.75], axis=0, method="weibull"),
                    ],
                    axis=1,
                )
                return list(high - low) if statistic == "iqr" else [*low, *high]
        return []


def _compute_moments(values: Array) -> tuple[int, float, float]:
    """Return the count, the sum and the sum of squared deviations of the values other than NaN."""
    if np.isnan(total := values.sum()):
        values = values[~np.isnan(values)]
        total = values.sum()
    deviations = values - total / max(len(values), 1)
    return len(values), float(total), float(np.einsum("i,i", deviations, deviations))
