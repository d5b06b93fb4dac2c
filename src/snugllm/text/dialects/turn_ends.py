"""Configs often name only some of the tokens that end a model's turn, so the vocabulary has the last word."""

from collections.abc import Iterable, Mapping

from snugllm.text.dialects import harmony, xtml

_HARMONY_CALL = "<|call|>"
_TURN_ENDS = (
    "<|im_end|>",  # Qwen3.5's configs name only the end of a document.
    "<turn|>",  # So do Gemma 4's.
    "<|tool_response>",  # Gemma 4 writes it after its calls, and would go on to make up their results.
    "<|return|>",
    _HARMONY_CALL,
    xtml.END_OF_MESSAGE,  # Kimi-K3's tokeniser names only the end of a document.
)
_GLM_RESULTS = "<|observation|>"
_GLM_USER = "<|user|>"  # GLM ends its turn by beginning the next. Other families have this token too.


def turn_ends(named: Iterable[int], added_tokens: Mapping[str, int]) -> set[int]:
    """Return the tokens that end an answer, given those that the model's files name."""
    ends = {*named, *(added_tokens[text] for text in _TURN_ENDS if text in added_tokens)}
    if _HARMONY_CALL in added_tokens and harmony.END in added_tokens:  # It ends only one message of an answer.
        ends.discard(added_tokens[harmony.END])
    if _GLM_RESULTS in added_tokens and _GLM_USER in added_tokens:
        ends.update([added_tokens[_GLM_RESULTS], added_tokens[_GLM_USER]])
    return ends
