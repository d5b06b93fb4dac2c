"""These regular expressions match a range's numbers in scientific notation, which llguidance's ranges leave out."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import floor, inf, log10

_COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_MOST_EXPONENT = 307  # Up to here, no number overflows a double or loses digits.

# Each fraction comes with its least and its greatest text. A double keeps 15 digits, so none is rounded to a bound.
_FRACTIONS = {r"(?:\.0{1,14})?": ("", ""), r"\.[0-9]{0,13}[1-9]": (".00000000000001", ".99999999999999")}


def scientific(*, lower: Mapping[str, float], upper: Mapping[str, float]) -> Iterator[str]:
    """Yield expressions for numbers such as `2.5e-05` that lie within these bounds, which are a schema's keywords."""
    lowest = max(lower.values(), default=-inf)
    highest = min(upper.values(), default=inf)
    bounds = {**lower, **upper}

    def fits(text: str) -> bool:
        return all(_COMPARISONS[keyword](float(text), bound) for keyword, bound in bounds.items())

    if highest > 0:
        yield from _of_one_sign("", range(_exponent_of(lowest), _exponent_of(highest) + 1), fits)
    if lowest < 0:
        yield from _of_one_sign("-", range(_exponent_of(-highest), _exponent_of(-lowest) + 1), fits)


def _exponent_of(size: float) -> int:
    return floor(log10(min(max(size, 2 * 10.0**-_MOST_EXPONENT), 2 * 10.0**_MOST_EXPONENT)))


def _of_one_sign(sign: str, exponents: range, fits: Callable[[str], bool]) -> Iterator[str]:
    """Yield the expressions of one sign. Any digits go with the exponents in the middle, and only some at the ends."""

    def takes_any_digits(exponent: int) -> bool:
        return fits(f"{sign}1e{exponent}") and fits(f"{sign}10e{exponent}")

    while exponents and not takes_any_digits(exponents[0]):
        yield from _at_an_end(sign, exponents[0], fits)
        exponents = exponents[1:]
    while exponents and not takes_any_digits(exponents[-1]):
        yield from _at_an_end(sign, exponents[-1], fits)
        exponents = exponents[:-1]
    if exponents:
        yield rf"{sign}[1-9](?:\.[0-9]{{1,17}})?{_exponents(first=exponents[0], last=exponents[-1])}"


def _at_an_end(sign: str, exponent: int, fits: Callable[[str], bool]) -> Iterator[str]:
    digits: dict[str, str] = defaultdict(str)
    for digit in "123456789":
        for fraction, extremes in _FRACTIONS.items():
            if all(fits(f"{sign}{digit}{extreme}e{exponent}") for extreme in extremes):
                digits[fraction] += digit
    if digits:
        forms = "|".join(f"[{firsts}]{fraction}" for fraction, firsts in digits.items())
        yield f"{sign}(?:{forms}){_exponents(first=exponent, last=exponent)}"


def _exponents(first: int, last: int) -> str:
    forms = []
    if first < 0:
        negative = "|".join(_integers(first=max(-last, 1), last=-first))
        forms.append(f"-0?(?:{negative})")
    if last >= 0:
        positive = "|".join(_integers(first=max(first, 0), last=last))
        forms.append(rf"\+?0?(?:{positive})")
    return f"[eE](?:{'|'.join(forms)})"


def _integers(first: int, last: int) -> Iterator[str]:
    """Yield expressions for the integers from `first` to `last`, each of which covers a run that one digit counts."""
    while first <= last:
        free = 0  # digits at the end that may be any
        while first and first % 10 ** (free + 1) == 0 and first + 10 ** (free + 1) <= last + 1:
            free += 1
        prefix, digit = divmod(first // 10**free, 10)
        count = min(10 - digit, (last + 1 - first) // 10**free)
        yield f"{prefix or ''}[{digit}-{digit + count - 1}]{'[0-9]' * free}"
        first += count * 10**free
