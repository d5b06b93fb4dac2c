"""This fills the host's buffers."""

from collections.abc import Sequence

import numpy as np


def fill(target: np.ndarray, values: np.ndarray | Sequence[float], padding: int) -> None:
    """Put the values at the start of the target, and the padding in the rest of it."""
    target[: len(values)] = values
    target[len(values) :] = padding
