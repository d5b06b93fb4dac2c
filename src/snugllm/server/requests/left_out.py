"""A history that began with another provider may hold steps which only that provider can read.

A client sends its whole history with each request, so they are left out, and not refused.
"""

import logging
from functools import cache

logger = logging.getLogger(__name__)


@cache  # Every later request has the same steps.
def warn_of_left_out_steps() -> None:
    logger.warning(
        "A conversation holds a step of another provider's, such as the work of a hosted tool. "
        "Snug leaves such steps out of the prompt, and keeps the answers that followed them."
    )
