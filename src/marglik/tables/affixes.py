"""Currency symbols and units that are written in the same cell as a number."""

import re
from collections import Counter
from collections.abc import Iterable

Affix = tuple[str, str]  # the prefix and the suffix; one of them is empty

_CURRENCY = (
    r"[A-Z]{0,3}[$£¥¢֏؋৳฿៛₠-⃀￠￡￥￦]|kr\.?|Rs\.?|Rp|zł|Kč|Fr\.|"
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|"
    "MXN|MYR|NGN|NOK|NZD|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_BASE_UNIT = (
    r"(?:[kcdmµμun]?(?:m|g|l|L|s|mol)|[kMGmµμ]?(?:Hz|Pa|Wh?|V|J)|[mµμn]M|[kMGT]B|mA|dB|mmHg|"
    r"k?cal|ppm|ppb|bpm|rpm|mph|psi|bar|in|ft|mi|lbs?|oz|ha|h|hrs?|min|sec|yrs?|"
    r"(?:second|minute|hour|day|week|month|year|percent|gram|meter|metre)s?)[²³]?"
)
_UNIT = rf"[%‰]|[°º] ?[CF]?|{_BASE_UNIT}(?:/{_BASE_UNIT})*|{_CURRENCY}"
_DIGITS = r"[.,]?\d(?:[\d.,'’\s]*\d)?"
# Only a currency is a prefix: "S1" and "Week 1" are labels. So is "2a", unlike "2 apples".
_PREFIXED = re.compile(rf"([-+−]?)({_CURRENCY})\s?([-+−]?{_DIGITS})")
_SUFFIXED = re.compile(rf"([-+−]?{_DIGITS})(?:\s?({_UNIT})|\s([^\W\d]+(?:/[^\W\d]+)?))")
_UNIT_LABEL = re.compile(rf"(?:in )?[(\[]?(?:{_UNIT})[)\]]?")


def split_affix(cell: str) -> tuple[str, Affix | None]:
    """Return a stripped cell's numeric part and its affix, or the cell and `None`."""
    if match := _PREFIXED.fullmatch(cell):
        return match[1] + match[3], (match[2], "")
    if match := _SUFFIXED.fullmatch(cell):
        return match[1], ("", match[2] or match[3])
    return cell, None


def find_common_affix(cells: Iterable[str]) -> Affix | None:
    """Return the affix of more than half of the stripped, non-missing `cells`, if any."""
    counts = Counter(split_affix(cell)[1] for cell in cells)
    return next((affix for affix, count in counts.items() if 2 * count > counts.total()), None)


def is_unit(text: str) -> bool:
    """Return whether `text` is a unit or a currency, such as "cm", "(kg)" or "in EUR"."""
    return bool(_UNIT_LABEL.fullmatch(text))
