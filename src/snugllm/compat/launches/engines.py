"""A command that starts an engine is told from the others."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from snugllm.compat.launches.containers import Container
from snugllm.compat.launches.words import Word
from snugllm.compat.table import ARGPARSE_TABLE, LLAMA_CPP_TABLE


@dataclass(frozen=True)
class ForeignEngine:
    table: str
    port: int  # on which it listens by default
    variables: str  # a pattern for the variables that it takes in place of flags


VLLM = ForeignEngine(ARGPARSE_TABLE, 8000, "VLLM_API_KEY")
SGLANG = ForeignEngine(ARGPARSE_TABLE, 30000, "VLLM_API_KEY")  # and KTransformers, which is built on it
LLAMA_CPP = ForeignEngine(LLAMA_CPP_TABLE, 8080, r"LLAMA_ARG_\w+|LLAMA_API_KEY|LLAMA_CHAT_TEMPLATE_KWARGS")

_MODULE = re.compile(
    r"(\S*/)?(sglang[./]launch_server|vllm[./]entrypoints[./]\S*api_server|ktransformers[./]server[./]main"
    r"|(ktransformers\.)?local_chat)(\.py)?"
)
_SUBCOMMANDS = {("sglang", "serve"): SGLANG, ("vllm", "serve"): VLLM, ("kt", "run"): SGLANG}
_LLAMA_PROGRAM = re.compile(r"llama-(server|cli)(\.exe)?")
_LLAMA_MODEL_FLAG = re.compile(r"-m|--model|-hf|-hfr|--hf-repo|-mu|--model-url|--models-dir|--models-preset")
_ONLY_LLAMA_FLAG = re.compile(r"-ngl|-hf|-hfr|--hf-repo|--(n[-_])?gpu[-_]layers|--ctx[-_]size|--n[-_]cpu[-_]moe")
_MODEL_FLAG = re.compile(r"--model([-_]path)?(=.*)?")
_ONLY_MENTIONS = ("echo", "printf", "pkill", "pgrep", "grep", "killall", "which", "type", "command")
_STARTS_NOTHING = {"--help", "--version", "--list-devices"}
_LONGEST_PROGRAM = 512


def is_module(text: str) -> bool:
    """Tell whether a word names an engine's Python module or file."""
    return len(text) <= _LONGEST_PROGRAM and bool(_MODULE.fullmatch(text))


def find_engine(words: list[Word]) -> tuple[ForeignEngine, int] | None:
    """Return the engine that a command starts, and where its arguments begin."""
    texts = [word.text for word in words]
    if texts[0] in _ONLY_MENTIONS or _STARTS_NOTHING.intersection(texts):
        return None
    if texts[0].startswith("-"):
        return _engine_of_flags(texts), 0
    names = [PurePosixPath(text).name for text in texts]
    names_model = any(map(_LLAMA_MODEL_FLAG.fullmatch, texts))
    for at, (before, text) in enumerate(zip(["", *names], texts, strict=False)):
        if is_module(text):
            return VLLM if "vllm" in text.rpartition("api_server")[0] else SGLANG, at + 1
        if (before, text) in _SUBCOMMANDS:
            return _SUBCOMMANDS[before, text], at + 1
        if _LLAMA_PROGRAM.fullmatch(names[at]) and (names_model or before in ("", "exec", "nohup")):
            return LLAMA_CPP, at + 1
    # Folders and environments are called ktransformers too, but no --model_path follows them.
    if "ktransformers" in texts and any(re.match("--model[_-]path", text) for text in texts):
        return SGLANG, texts.index("ktransformers") + 1
    return _unresolved_engine(words, texts)


def engine_of_image(container: Container) -> tuple[ForeignEngine, int] | None:
    """Some images start their server themselves, so its arguments come with no program."""
    image = Word(container.image).text.lower()
    texts = [Word(word).text for word in container.command]
    if container.entrypoint or _STARTS_NOTHING.intersection(texts):
        return None
    if re.search(r"vllm-openai|vllm/vllm(?!-router)", image):
        return VLLM, 0
    if re.search(r"llama[._-]?cpp.*:(server|full)", image):
        return LLAMA_CPP, int(texts[:1] in (["--server"], ["-s"]) and ":full" in image)
    is_model = any(_MODEL_FLAG.fullmatch(text) or _ONLY_LLAMA_FLAG.fullmatch(text) for text in texts)
    could_be_engine = not image or re.search("vllm|sglang|llama", image)
    return (_engine_of_flags(texts), 0) if is_model and could_be_engine and texts[0].startswith("-") else None


def _unresolved_engine(words: list[Word], texts: list[str]) -> tuple[ForeignEngine, int] | None:
    """A program such as `$(which vllm)` is known by its arguments."""
    at = int(texts[0] in ("exec", "nohup"))
    if at + 1 >= len(words) or not words[at].gap or texts[at]:
        return None
    if texts[at + 1] == "serve":
        return VLLM, at + 2
    is_llama_cpp = texts[at + 1].startswith("-") and _engine_of_flags(texts) is LLAMA_CPP
    return (LLAMA_CPP, at + 1) if is_llama_cpp else None


def _engine_of_flags(texts: list[str]) -> ForeignEngine:
    is_llama_cpp = "-m" in texts or any(map(_ONLY_LLAMA_FLAG.fullmatch, texts))
    return LLAMA_CPP if is_llama_cpp else VLLM
