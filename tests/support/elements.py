"""Kimi-K3, DeepSeek-V3.2 and V4 come without a template. These are small tokenisers in their layouts, and calls."""

import base64
import json
import re

from tests.support.tokenisers import save_tokeniser

_MERGES = ['="', ' "', '"\n', "ro", "le", "role", " role", '=""', "<|", "|>", "th", "in", "thin", "think", "ab"]
K3_RANKS = {token: rank for rank, token in enumerate([*(bytes([n]) for n in range(256)), *map(str.encode, _MERGES)])}
K3_MARKERS = ["<|open|>", "<|close|>", "<|sep|>"]
K3_SPECIAL = {text: n for n, text in enumerate(["[BOS]", "[EOS]", "<|end_of_msg|>", *K3_MARKERS], len(K3_RANKS))}
K3_VOCAB = len(K3_RANKS) + 256

V32_END = "<｜end▁of▁sentence｜>"
V32_TOKENS = ["<｜begin▁of▁sentence｜>", "｜DSML｜", V32_END, "<think>", "<｜User｜>", "</think>", "<｜Assistant｜>"]


def xtml(text):
    """Write `[tag]` and `[/tag]` with Kimi-K3's markers."""
    text = re.sub(r"\[/([a-z]+)\]", r"<|close|>\1<|sep|>", text)
    return re.sub(r"\[([a-z]+(?: [^]]*)?)\]", r"<|open|>\1<|sep|>", text)


def dsml(text):
    """Write `[tag]` and `[/tag]` with DeepSeek's marker."""
    return re.sub(r"\[(/?)([a-z_]+(?: [^]]*)?)\]", r"<\1｜DSML｜\2>", text)


XTML_CALL = xtml(
    '[tools][call tool="find_train" index="1"][argument key="to" type="string"]Oslo[/argument]'
    '[argument key="seats" type="number"]2[/argument][/call][/tools]'
)
DSML_CALL = dsml(
    '[function_calls]\n[invoke name="find_train"]\n[parameter name="to" string="true"]Oslo[/parameter]\n'
    '[parameter name="seats" string="false"]2[/parameter]\n[/invoke]\n[/function_calls]'
)
V4_CALL = DSML_CALL.replace("function_calls", "tool_calls")


def save_k3(folder):
    """As in the published files, the markers are not special, and the end token is that of a document."""
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in K3_RANKS.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": t, "special": t not in K3_MARKERS} for t, n in K3_SPECIAL.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for code in ("tokenization_kimi.py", "encoding_k3.py"):
        (folder / code).write_text("raise RuntimeError('The code ran')")
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3"}))
    return folder


def save_v32(folder, template=None):
    """DSML's token is added, and not special."""
    save_tokeniser(folder, template, V32_TOKENS)
    path = folder / "tokenizer_config.json"
    named = {"bos_token": V32_TOKENS[0], "eos_token": V32_END}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    return folder


def save_v4(folder, in_encoder=None):
    """Its markup has V3.2's tokens. With `in_encoder`, it comes with code that holds this text."""
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    if in_encoder:
        (folder / "encoding").mkdir()
        (folder / "encoding" / "encoding_dsv4.py").write_text(f"raise RuntimeError({in_encoder!r})")
    return save_v32(folder)
