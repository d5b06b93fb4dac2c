"""These limits say how large one request's grammar may be.

llguidance cannot be interrupted, and it overflows its stack or takes gigabytes before some of its own limits apply.
So everything that costs it time or memory is counted here first.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from snugllm.spec.errors import BadInputError


class CannotFollowError(BadInputError):
    """No grammar of Snug's can express a format or a tool's schema."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Snug cannot follow the requested format: {cause}")


class Limit(NamedTuple):
    most: int
    what: str
    advice: str

    def require(self, count: int) -> None:
        if count > self.most:
            raise CannotFollowError(f"it has more than {self.most:,} {self.what}. {self.advice}")


_SMALLER = "Use a smaller schema, or fewer tools."
_SIMPLER = "Use a simpler expression."

# These limits are on one thing.
SCHEMA_TEXT = Limit(2**22, "characters in its schema", _SMALLER)
CHAIN = Limit(128, "levels of definitions that lead to one another", "Flatten the schema.")
RULE_CHAIN = Limit(4 * CHAIN.most, "rules that lead to one another", CHAIN.advice)
PROPERTIES = Limit(5_000, "properties in one object, or items in one tuple", _SMALLER)
REPETITIONS = Limit(1_000, "repetitions and empty alternatives in one regular expression", _SIMPLER)
CONDITIONS = Limit(32, "patterns, formats or multiples for one value", _SMALLER)
TRIED_TEXT = Limit(2**15, "characters in a key or a constant that must also match a pattern", _SMALLER)
GROUPS = Limit(32, "levels of groups in a pattern", _SIMPLER)
GBNF_TEXT = Limit(2**16, "characters in its grammar", "Use a smaller grammar.")
GBNF_PARTS = Limit(50_000, "parts in a rule, with the rules that it names written out", GBNF_TEXT.advice)
GBNF_COUNT = Limit(10_000, "repetitions of one part of its grammar", "Use * or +.")

# These limits are on a whole grammar.
SUBSCHEMAS = Limit(20_000, "subschemas, with each combination of anyOf, oneOf and allOf counted", _SMALLER)
CHOICES = Limit(50_000, "choices and values of enum", "List fewer.")
CONSTANTS = Limit(4 * CHOICES.most, "uses of keys and of values of enum", "List fewer.")
COMPARISONS = Limit(200_000, "comparisons between the alternatives of oneOf", "Use anyOf.")
RANGES = Limit(2_000, "different ranges and lengths", _SMALLER)
TRIALS = Limit(400_000, "microseconds of processor time in its patterns and ranges", _SMALLER)
REGEX_TEXT = Limit(32_768, "characters of regular expressions", _SIMPLER)
UNICODE_CLASSES = Limit(256, r"Unicode classes, such as \p{L}", _SIMPLER)
CASELESS_CLASSES = Limit(32, "character classes in expressions that ignore case", "List both cases instead.")
LITERAL_TEXT = Limit(2**20, "characters of names, choices and constants", _SMALLER)
RULES = Limit(20_000, "rules as a grammar", _SMALLER)
GRAMMAR_TEXT = Limit(2**21, "characters as a grammar", _SMALLER)


class Budget:
    """A budget counts what one grammar has used of each limit."""

    def __init__(self) -> None:
        self._spent: Counter[Limit] = Counter()

    def spend(self, limit: Limit, count: int = 1) -> None:
        spent = self._spent[limit] + count
        limit.require(spent)
        self._spent[limit] = spent

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Count this thread's time. What a pattern costs is known only once it has been tried."""
        before = self._spent[TRIALS]
        TRIALS.require(before)
        started = time.thread_time_ns()
        try:
            yield
        finally:
            self._spent[TRIALS] = before + (time.thread_time_ns() - started) // 1000  # This covers inner trials.
