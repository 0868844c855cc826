"""Expand a model formula into its terms."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from marglik.errors import InputError
from marglik.regression_models.formula_parser import Node, parse_sides

MAX_TERMS = 1000

Term = tuple[Node, ...]  # the variables that are multiplied


@dataclass(frozen=True, slots=True)
class RandomTerm:
    """An effect of `slope` that varies over the levels of `grouping`; () is the intercept."""

    slope: Term
    grouping: Term

    def __str__(self) -> str:
        return _format_random_terms([self])[0]


@dataclass(frozen=True, slots=True)
class Formula:
    """A response and its terms, sorted by degree. The intercept is implicit."""

    response: Node
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()
    random_terms: tuple[RandomTerm, ...] = ()

    @property
    def predictors(self) -> tuple[Node, ...]:
        terms = [*self.terms, *(term.slope + term.grouping for term in self.random_terms)]
        return tuple(dict.fromkeys([*self.offsets, *(node for term in terms for node in term)]))

    @property
    def columns(self) -> tuple[str, ...]:
        nodes = [self.response, *self.predictors]
        return tuple(dict.fromkeys(name for node in nodes for name in node.columns))

    def format_submodels(self, term_lists: Iterable[Sequence[str]]) -> list[str]:
        """Return this formula's text with each of `term_lists` as its fixed terms."""
        left, offsets = f"{self.response} ~ ", [f"offset({node})" for node in self.offsets]
        random = "".join(f" + {text}" for text in _format_random_terms(self.random_terms))
        return [left + (" + ".join([*terms, *offsets]) or "1") + random for terms in term_lists]

    def __str__(self) -> str:
        return self.format_submodels([list(map(format_term, self.terms))])[0]


def _format_random_terms(terms: Sequence[RandomTerm]) -> list[str]:
    """Return one text for each grouping, such as "(1 + shape|ID)"."""
    slopes: dict[Term, list[Term]] = {}
    for term in terms:
        slopes.setdefault(term.grouping, []).append(term.slope)
    return [
        f"({' + '.join([str(int(() in items)), *map(format_term, filter(None, items))])}"
        f"|{format_term(grouping)})"
        for grouping, items in slopes.items()
    ]


def format_term(term: Term) -> str:
    return ":".join(map(str, term))


def parse_formula(text: str, names: Sequence[str], find: Callable[[str], str]) -> Formula:
    """Parse `text`. `names` lists the columns; `find` returns a canonical name or raises."""
    response, right = parse_sides(text, names, find)
    if response.kind == "operator" or not response.columns:
        raise InputError(
            f"The left of {text!r} must be one column, or a function of columns such as "
            "log(y) or I(after - before). Put a name that contains operators between `backticks`."
        )
    other_columns: list[Term] = [
        (Node("column", name),) for name in names if name not in response.columns
    ]
    terms = sorted(_expand_terms(right, other_columns), key=len)
    offsets = [t[0] for t in terms if len(t) == 1 and (t[0].kind, t[0].text) == ("call", "offset")]
    if any(len(node.operands) != 1 for node in offsets):
        raise InputError("offset() takes one argument, as in offset(log(exposure)).")
    fixed_terms, random_terms = _split_random_terms(
        [term for term in terms if term and not (len(term) == 1 and term[0] in offsets)]
    )
    formula = Formula(response, fixed_terms, (), random_terms)
    if any(set(response.columns) <= set(node.columns) for node in formula.predictors):
        raise InputError(f"{text!r} predicts {response} from itself. Remove it from the right.")
    return replace(formula, offsets=tuple(node.operands[0] for node in offsets))


def _split_random_terms(terms: list[Term]) -> tuple[tuple[Term, ...], tuple[RandomTerm, ...]]:
    """Separate the fixed terms from the random ones. Given (1|ID), shape:ID is random too."""
    random_terms, plain_terms = [], []
    for term in terms:
        if all(node.kind != "random" for node in term):
            plain_terms.append(term)
        elif len(term) == 1:
            random_terms += _expand_random_term(term[0])
        else:
            raise InputError(
                f"{format_term(term)} crosses a random term. Join random terms with +, and write "
                "a random slope as (x|subject)."
            )
    random_factors = {term.grouping[0] for term in random_terms if len(term.grouping) == 1}
    fixed_terms = []
    for term in plain_terms:
        slope = tuple(node for node in term if unwrap_factor(node) not in random_factors)
        if grouping := tuple(unwrap_factor(node) for node in term if node not in slope):
            random_terms.append(RandomTerm(slope, grouping))
        else:
            fixed_terms.append(term)
    distinct: dict[tuple[frozenset[Node], frozenset[Node]], RandomTerm] = {}
    for item in sorted(random_terms, key=lambda term: len(term.slope)):
        distinct.setdefault((frozenset(item.slope), frozenset(item.grouping)), item)
    return tuple(fixed_terms), tuple(distinct.values())


def _expand_random_term(node: Node) -> list[RandomTerm]:
    """Expand (slopes|grouping). The intercept is implicit, unless the slopes start with 0 +."""
    slopes, grouping = node.operands
    is_sum = (slopes.kind, slopes.text) == ("operator", "+")
    summands = slopes.operands if is_sum else (slopes,)
    has_intercept = not (is_sum and summands[0] == Node("number", "0"))
    if not has_intercept:
        summands = summands[1:]
    slope_terms = [term for summand in summands for term in _expand_terms(summand, [])]
    groupings = [tuple(map(unwrap_factor, term)) for term in _expand_terms(grouping, [])]
    is_valid = all(term and all(part.kind == "column" for part in term) for term in groupings)
    if not (groupings and is_valid) or any(p.kind == "random" for t in slope_terms for p in t):
        raise InputError(
            f"The random term {node} is invalid. Write (1|subject), (x|subject), (1|school:class) "
            "or (1|school/class), with column names after the bar."
        )
    slope_terms = _deduplicate_terms([()] * has_intercept + slope_terms)
    return [RandomTerm(slope, term) for term, slope in product(groupings, slope_terms)]


def unwrap_factor(node: Node) -> Node:
    """Return x for C(x), and any other node unchanged."""
    is_wrapped = node.kind == "call" and node.text in ("C", "factor") and len(node.operands) == 1
    return node.operands[0] if is_wrapped else node


def _expand_terms(node: Node, other_columns: list[Term]) -> list[Term]:
    """Expand a subtree of the right side into terms. The empty term is the intercept."""
    if node.kind == "others":
        return _deduplicate_terms(other_columns)
    if node.kind in ("column", "call", "random"):
        return [(node,)]
    if node.kind == "number" and float(node.text) == 1:
        return [()]
    if node.kind == "number" and float(node.text) != 0:
        raise InputError(
            f"The number {node.text} is not a term. Write arithmetic inside I(), as in I(2*x), "
            "and a numeric column name between `backticks`."
        )
    if node.text == "^":
        return _expand_power(_expand_terms(node.operands[0], other_columns), node)
    parts = [_expand_terms(operand, other_columns) for operand in node.operands]
    if len(parts) < 2 or (node.text == "-" and () in parts[1]):
        raise InputError(
            "The priors require an intercept in every model. Remove the 0 or the -1, "
            "and subtract a term only from other terms."
        )
    if node.text == "+":
        return _deduplicate_terms([term for part in parts for term in part])
    left, right = parts
    if node.text == "-":
        removed = set(map(frozenset, right))
        if removed.isdisjoint(map(frozenset, left)):
            raise InputError(
                f"In a formula - removes terms, and {node.operands[1]} is not among those before "
                "it. For a difference of columns write I(a - b)."
            )
        return [term for term in left if frozenset(term) not in removed]
    if node.text == "/":
        outer = tuple(dict.fromkeys(variable for term in left for variable in term))
        return _deduplicate_terms(left + _cross_terms([outer], right))
    return _deduplicate_terms(
        (left + right if node.text == "*" else []) + _cross_terms(left, right)
    )


def _expand_power(base: list[Term], node: Node) -> list[Term]:
    exponent = node.operands[1]
    if len(base) == 1 or exponent.kind != "number" or not exponent.text.isdecimal():
        raise InputError(
            f"In a formula ^ crosses terms, as in (a + b + c)^2. For a power write I({node})."
        )
    terms = base
    for _ in range(min(int(exponent.text), len(base)) - 1):
        terms = _deduplicate_terms(terms + _cross_terms(terms, base))
    return terms


def _cross_terms(left: list[Term], right: list[Term]) -> list[Term]:
    if len(left) * len(right) > 20 * MAX_TERMS:
        raise _make_too_many_terms_error(has_interactions=True)
    return [tuple(dict.fromkeys(a + b)) for a, b in product(left, right)]


def _deduplicate_terms(terms: list[Term]) -> list[Term]:
    first: dict[frozenset[Node], Term] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    if len(first) > MAX_TERMS:
        raise _make_too_many_terms_error(has_interactions=any(len(term) > 1 for term in terms))
    return list(first.values())


def _make_too_many_terms_error(has_interactions: bool) -> InputError:
    remedy = "interactions" if has_interactions else "predictors"
    return InputError(f"The formula expands to over {MAX_TERMS:,} terms. Use fewer {remedy}.")
