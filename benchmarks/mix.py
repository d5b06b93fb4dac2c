"""This is the mix of requests that serving.py sends over HTTP, and end_to_end.py gives to engines in process."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

REQUESTS = 512
CLIENTS = 64
PROMPTS = (32, 8192)  # the least and the most tokens
ANSWERS = (16, 512)
SAMPLING = {"temperature": 0.7, "top_p": 0.9}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def log_uniform(rng: random.Random, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def draw_requests(
    count: int, vocab_size: int, prompts: Sequence[int] = PROMPTS, answers: Sequence[int] = ANSWERS, seed: int = 0
) -> list[Request]:
    """Lengths are spread evenly on a log scale, and no two prompts share a prefix."""
    rng = random.Random(seed)
    return [
        Request(rng.choices(range(vocab_size), k=log_uniform(rng, *prompts)), log_uniform(rng, *answers))
        for _ in range(count)
    ]
