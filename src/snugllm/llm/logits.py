"""`LLM.watch_logits` shows the logits that each token is sampled from."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from snugllm.text.generation import Generation

LogitsCallback: TypeAlias = Callable[[int, int, torch.Tensor], None]
"""It takes an answer's `request_id`, a token's position, and the logits that the token was sampled from."""


class LogitsWatch:
    """The watch holds each row of logits until its token joins an answer, and only then tells the callbacks.

    The engine runs a step ahead, so it may sample past an answer's end, and it may sample a position again.
    """

    def __init__(self) -> None:
        self.callbacks: list[LogitsCallback] = []
        self._rows: dict[int, dict[int, torch.Tensor]] = {}  # by request, then by position

    def hold(self, request_id: int, position: int, logits: torch.Tensor) -> None:
        self._rows.setdefault(request_id, {})[position] = logits

    def report(self, generation: Generation) -> None:
        """Tell the callbacks of the answer's latest token."""
        request_id = generation.job.request_id
        position = len(generation.job.prompt) + len(generation.token_ids) - 1
        logits = self._rows.get(request_id, {}).pop(position, None)
        if logits is not None:
            for callback in self.callbacks:
                callback(request_id, position, logits.clone())  # The engine's tensors are read-only outside it.

    def forget(self, request_id: int) -> None:
        self._rows.pop(request_id, None)

    def clear(self) -> None:
        self._rows.clear()
