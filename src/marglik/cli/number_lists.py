"""Lists of numbers typed as the value of a flag."""

import re

from marglik.errors import InputError

MAX_VALUES = 100_000


def parse_number_list(flag: str, texts: list[str]) -> list[float]:
    """Read values separated by commas or spaces. `3:6` stands for 3, 4, 5, 6."""
    values: list[float] = []
    for item in re.split(r"[,;\s]+", ",".join(texts).strip(",; ")):
        # In "1,000" the comma would silently make two values of one.
        if re.fullmatch(r"0\d+", item):
            raise InputError(f"{flag} has the item {item!r}. Write numbers with no separators.")
        start, colon, stop = item.partition(":")
        try:
            span = range(int(start), int(stop) + 1)[: MAX_VALUES + 1] if colon else [float(item)]
        except ValueError:
            span = []
        if not span:
            raise InputError(f"{flag} has the item {item!r}. Pass numbers as 1,2,5 or as 1:10.")
        values += map(float, span)
        if len(values) > MAX_VALUES:
            raise InputError(f"{flag} has more than {MAX_VALUES:,} values. Pass fewer.")
    return values
