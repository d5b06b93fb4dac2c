"""These functions find a model's tokeniser files, and the class that reads them."""

import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import GgufSource, HubSource, ModelSource
from snugllm.spec.errors import BadInputError

ADVICE = "Add its files, or use --skip-tokenizer-init and send token ids."

_WHOLE = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenizer.model", "tiktoken.model")
_KIMI_CODE = ("tokenization_kimi", "tokenization_moonshot")
_PORTABLE = "tokenizer-compat/"  # Qwen4's own tokeniser and chat format are code. This folder has both as data.
# Qwen's files name Qwen2's class, which splits text in another way. transformers corrects that only for other types.
_WITH_WRONG_CLASS = ("qwen3_5_text", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text")


def has_tokeniser(source: ModelSource) -> bool:
    """Say whether the model has a vocabulary, or settings that ask for code to make one."""
    if isinstance(source, GgufSource):
        return bool(source.model.vocabulary.tokens)
    return bool({_WHOLE, *_VOCABULARIES}.intersection(source.names()) or source.file(_CONFIG))


def read_settings(source: ModelSource) -> Config:
    """Return the tokenizer_config.json of the tokeniser that `load_backend` gives."""
    return source.settings(_folder(source) + _CONFIG)


def load_backend(source: ModelSource, settings: Config, *, trusted: bool) -> Any:
    """Return the model's tokeniser as transformers has it. `settings` come from `read_settings`."""
    if isinstance(source, GgufSource):
        from snugllm.text.tokenising.from_gguf import build_backend  # It imports transformers, which takes seconds.

        return build_backend(source.model.vocabulary)
    folder = _folder(source)
    as_written = _whole_to_trust(source, folder)
    code = str(settings.only("auto_map").get("auto_map") or "")
    is_kimi = _is_kimi(source, settings, code)
    runs_code = bool(code) and trusted and not is_kimi and not as_written
    if isinstance(source, HubSource):
        _download(source, folder, is_kimi=is_kimi, runs_code=runs_code)
    # Code may need files that Snug does not know of. Other tokenisers read only what has been downloaded.
    where = {"revision": source.revision, "local_files_only": not runs_code}

    # These take seconds, which prompts of token ids need not wait.
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    from snugllm.text.tokenising.kimi import KimiTokenizer

    try:
        if as_written:
            return PreTrainedTokenizerFast.from_pretrained(as_written.parent)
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


def _folder(source: ModelSource) -> str:
    """Return what stands before the names of the tokeniser's files."""
    is_qwen4 = _model_type(source).startswith("qwen4")
    return _PORTABLE if is_qwen4 and source.file(_PORTABLE + _WHOLE) else ""


def _model_type(source: ModelSource) -> str:
    return source.settings("config.json").get("model_type", str, "")


def _whole_to_trust(source: ModelSource, folder: str) -> Path | None:
    """Return tokenizer.json if it is to be taken as it is, whichever class the settings name."""
    if folder or _model_type(source) in _WITH_WRONG_CLASS:
        return source.file(folder + _WHOLE)
    return None


def _is_kimi(source: ModelSource, settings: Config, code: str) -> bool:
    """Say whether the tokeniser is Kimi's. tiktoken.model does not say how text is split, so the class must show it."""
    if code:
        is_moonshots = any(module in code for module in _KIMI_CODE)
    else:
        is_moonshots = settings.get("tokenizer_class", str, "") == "TikTokenTokenizer"
    return is_moonshots and source.file("tiktoken.model") is not None


def _download(source: HubSource, folder: str, *, is_kimi: bool, runs_code: bool) -> None:
    """Fetch the tokeniser's files, because transformers would take one that it fails to fetch for absent."""
    for name in _SETTINGS:
        source.file(folder + name)
    patterns = [folder + _MORE_TEMPLATES]
    if runs_code:
        patterns += ["*.py", _WHOLE, *_VOCABULARIES]
    elif not is_kimi and source.file(folder + _WHOLE) is None:
        for name in _VOCABULARIES:
            source.file(name)
    for name in source.names():
        if any(fnmatch(name, pattern) for pattern in patterns):
            source.file(name)
