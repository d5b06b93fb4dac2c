"""An answer's reasoning is counted here, and closed when its budget is spent."""

from collections.abc import Sequence

from llguidance import LLTokenizer

from snugllm.spec.restrictions import ThinkingBudget

_TAIL = 256  # bytes, which hold the beginning of any marker


class ReasoningTracker:
    """This follows one answer into its reasoning and out of it. All that it knows comes from the answer's tokens."""

    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._read = 0  # tokens of the answer
        self._spent = 0
        self._is_open = False
        self._is_over = False
        self._closing: list[int] = []  # what has been written of a closing
        self._tail = budget.lead
        self._look_for_opener()

    def read(self, answer: Sequence[int]) -> None:
        """Catch up with the answer."""
        for token in answer[self._read :]:
            if self._is_over and not self._closing:
                break
            self._take(token)
        self._read = len(answer)

    def may_be_due(self, unseen: int) -> bool:
        """Say whether a closing may be due after this many more tokens."""
        return bool(self._closing) or (not self._is_over and self._spent + unseen >= self._budget.tokens)

    def due_tokens(self) -> set[int]:
        """Return the tokens that go on with a closing, or none if no closing is due."""
        is_spent = self._is_open and self._spent >= self._budget.tokens
        if not (is_spent or self._closing):
            return set()
        written = len(self._closing)
        return {closing[written] for closing in self._budget.closings if closing[:written] == self._closing}

    def _take(self, token: int) -> None:
        self._closing = [*self._closing, token] if token in self.due_tokens() else []
        if self._closing in self._budget.closings:
            self._closing = []
        spelling = self._budget.spellings.get(token) or self._tokenizer.decode_bytes([token])
        self._tail = self._tail[-_TAIL:] + spelling
        if self._is_open:
            self._spent += 1
        else:
            self._look_for_opener()
        if self._is_open:
            self._look_for_closer()

    def _look_for_opener(self) -> None:
        budget = self._budget
        if budget.last_opener:
            self._is_over |= budget.last_opener in self._tail
        else:
            start = self._tail.lstrip()[: len(budget.opener)]
            self._is_over |= not budget.opener.startswith(start)
        if not self._is_over and budget.opener in self._tail:
            self._is_open = True
            self._tail = self._tail.partition(budget.opener)[2]

    def _look_for_closer(self) -> None:
        if any(closer in self._tail for closer in self._budget.closers):
            self._is_open = False
            self._is_over = self._budget.last_opener is None
