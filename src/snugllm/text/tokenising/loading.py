"""These functions find a model's tokeniser files, and the class that reads them."""

import logging
from fnmatch import fnmatch
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import GgufSource, HubSource, ModelSource
from snugllm.spec.errors import BadInputError

ADVICE = "Add its files, or use --skip-tokenizer-init and send token ids."

_WHOLE = "tokenizer.json"
_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenizer.model", "tiktoken.model")
_KIMI_CODE = ("tokenization_kimi", "tokenization_moonshot")


def has_tokeniser(source: ModelSource) -> bool:
    """Say whether the model has a vocabulary, or settings that ask for code to make one."""
    if isinstance(source, GgufSource):
        return bool(source.model.vocabulary.tokens)
    return bool({_WHOLE, *_VOCABULARIES}.intersection(source.names()) or source.file("tokenizer_config.json"))


def load_backend(source: ModelSource, settings: Config, *, trusted: bool) -> Any:
    """Return the model's tokeniser as transformers has it. `settings` is its tokenizer_config.json."""
    if isinstance(source, GgufSource):
        from snugllm.text.tokenising.from_gguf import build_backend  # It imports transformers, which takes seconds.

        return build_backend(source.model.vocabulary)
    code = str(settings.only("auto_map").get("auto_map") or "")
    is_kimi = _is_kimi(source, settings, code)
    runs_code = bool(code) and trusted and not is_kimi
    if isinstance(source, HubSource):
        _download(source, is_kimi=is_kimi, runs_code=runs_code)
    # Code may need files that Snug does not know of. Other tokenisers read only what has been downloaded.
    where = {"revision": source.revision, "local_files_only": not runs_code}

    # These take seconds, which prompts of token ids need not wait.
    from transformers import AutoTokenizer, PreTrainedConfig

    from snugllm.text.tokenising.kimi import KimiTokenizer

    try:
        if is_kimi:
            return KimiTokenizer.from_pretrained(source.location, **where)  # type: ignore[arg-type]
        if not code:
            return AutoTokenizer.from_pretrained(source.location, trust_remote_code=False, **where)
        # With the model's own config, transformers would run that config's code too, or swap in another tokeniser.
        backend = AutoTokenizer.from_pretrained(
            source.location, config=PreTrainedConfig(), trust_remote_code=trusted, **where
        )
    except Exception as error:  # transformers has no one type for this
        advice = ADVICE
        if "trust_remote_code" in str(error):
            advice = "If you trust the code that came with the model, pass --trust-remote-code."
        reason = " ".join(str(error).split())[:300]
        raise BadInputError(f"Cannot load the tokeniser of {source.location}. {advice}\n  {reason}") from error
    logging.getLogger(type(backend).__module__).setLevel(logging.ERROR)  # Some warn on every call.
    return backend


def _is_kimi(source: ModelSource, settings: Config, code: str) -> bool:
    """Say whether the tokeniser is Kimi's. tiktoken.model does not say how text is split, so the class must show it."""
    if code:
        is_moonshots = any(module in code for module in _KIMI_CODE)
    else:
        is_moonshots = settings.get("tokenizer_class", str, "") == "TikTokenTokenizer"
    return is_moonshots and source.file("tiktoken.model") is not None


def _download(source: HubSource, *, is_kimi: bool, runs_code: bool) -> None:
    """Fetch the tokeniser's files, because transformers would take one that it fails to fetch for absent."""
    for name in _SETTINGS:
        source.file(name)
    patterns = [_MORE_TEMPLATES]
    if runs_code:
        patterns += ["*.py", _WHOLE, *_VOCABULARIES]
    elif not is_kimi and source.file(_WHOLE) is None:
        for name in _VOCABULARIES:
            source.file(name)
    for name in source.names():
        if any(fnmatch(name, pattern) for pattern in patterns):
            source.file(name)
