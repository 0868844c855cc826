"""The levels of a text column: spelling variants, and "NA" as a level."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from marglik.tables.cells import Column

_REGION = re.compile(r"AF|AN|AS|EU|OC|SA|ME|AP|EMEA|APAC|APJ|LATAM|MEA|MENA|ANZ|ROW|ASIA|EUR")
_INITIALS = frozenset("mfwynt")  # male, female, woman, yes, no, true
_LISTED_VARIANT_COUNT = 5


def resolve_levels(
    column: Column, name: str, kept_values: Collection[str], notes: list[str]
) -> Column:
    """Return `column` with one spelling for each level, or with `level_error` if ambiguous."""
    if not column.is_string.any():
        return column
    return _merge_variants(_resolve_na(column, name, notes), name, kept_values, notes)


def _resolve_na(column: Column, name: str, notes: list[str]) -> Column:
    """Among upper-case codes, "NA" may be North America, Namibia or negative affect."""
    if column.spellings is None or column.strings is None or not np.isnan(column.values).all():
        return column
    is_na = (column.spellings == "NA") & column.is_missing
    if not is_na.any():
        return column
    levels = set(column.strings.tolist()) - {""}
    if 2 * sum(bool(_REGION.fullmatch(level.upper())) for level in levels) > len(levels):
        notes.append(f"Column {name!r}: 'NA' was read as a region; --missing '{name}=NA' drops it.")
        return replace(column, strings=np.where(is_na, "NA", column.strings))
    is_genotype = all(re.fullmatch(r"[ABCGT]{2}", level) for level in levels)
    if is_genotype or not all(re.fullmatch(r"[A-Z]{2}", level) for level in levels):
        return column
    return replace(
        column,
        level_error=f"Column {name!r} has 'NA' beside the code {min(levels)!r}, so it may be a "
        f"level or a missing value. Pass --keep-values '{name}=NA' or --missing '{name}=NA'.",
    )


def _merge_variants(
    column: Column, name: str, kept_values: Collection[str], notes: list[str]
) -> Column:
    assert column.strings is not None
    strings = column.strings.tolist()
    groups = defaultdict[str, list[str]](list)
    for level in dict.fromkeys(strings):
        if level and level not in kept_values:
            key = " ".join(unicodedata.normalize("NFKC", level).rstrip(".").split()).casefold()
            groups[key].append(level)
    if all(len(variants) == 1 for variants in groups.values()):
        return column
    counts, replacements = Counter(strings), dict[str, str]()
    for key, variants in groups.items():
        is_genotype = len(key) == 2 and key[0] == key[1] and key.title() in variants
        if len(variants) == 1 or is_genotype:
            continue
        variants.sort(key=lambda level: (-counts[level], len(level), level))
        if _is_case_significant(key, variants, len(groups)):
            return replace(
                column,
                level_error=f"Column {name!r} has both {variants[0]!r} and {variants[1]!r}. If "
                "they are one level, use one spelling; if they are two, pass --keep-values "
                f"'{name}={variants[1]}'.",
            )
        replacements |= dict.fromkeys(variants[1:], variants[0])
    if not replacements:
        return column
    pairs = [f"{variant!r} as {level!r}" for variant, level in replacements.items()]
    listed = ", ".join(pairs[:_LISTED_VARIANT_COUNT]) + ", …" * (len(pairs) > _LISTED_VARIANT_COUNT)
    notes.append(f"Column {name!r}: read {listed}.")
    return replace(
        column,
        strings=np.array([replacements.get(string, string) for string in strings], np.object_),
    )


def _is_case_significant(key: str, variants: Collection[str], level_count: int) -> bool:
    """Return whether case may distinguish short labels, as in the alleles A and a, or mM and MM."""
    if re.search(r"[^\W\d]{3}", key) or key in _INITIALS:
        return False
    is_irregular = any(v not in (v.lower(), v.upper(), v.title()) for v in variants)
    return len(set(key)) == 1 or level_count == 1 or is_irregular
