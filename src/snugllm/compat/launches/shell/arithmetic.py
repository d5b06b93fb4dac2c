"""The whole numbers of `$((...))` are calculated."""

import operator
import re
from collections.abc import Callable

from tree_sitter import Node

from snugllm.compat.launches.reading import Reading

_LARGEST = 2**63 - 1
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})")  # A leading zero would make it octal.

# Each gives None where bash, which follows C, would differ from Python or fail.
OPERATORS: dict[str, Callable[[int, int], int | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left // right if left >= 0 and right > 0 else None,
    "%": lambda left, right: left % right if left >= 0 and right > 0 else None,
    "**": lambda left, right: left**right if 0 <= right < 64 else None,
    "<<": lambda left, right: left << right if 0 <= right < 64 else None,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}


def whole_number(text: str | None) -> int | None:
    return int(text) if text and _DECIMAL.fullmatch(text) else None


def calculate(node: Node, operand: Callable[[Node], str | None], reading: Reading) -> int | None:
    """Return an expression's value, or None if it cannot be known."""
    with reading.nested():
        if node.type == "parenthesized_expression" and len(node.named_children) == 1:
            return calculate(node.named_children[0], operand, reading)
        if node.type != "binary_expression":
            return whole_number(operand(node))
        left_node, sign, right_node = node.children[0], node.children[1].type, node.children[-1]
        left = calculate(left_node, operand, reading)
        right = calculate(right_node, operand, reading)
    if left is None or right is None or sign not in OPERATORS:
        return None
    result = OPERATORS[sign](left, right)
    return None if result is None or abs(result) > _LARGEST else int(result)
