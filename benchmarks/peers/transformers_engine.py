"""This is transformers' `generate`, without `torch.compile`."""

import torch
import transformers
from engine import Engine, Sampling, Setup, Tokens, obey

from peers.weights import draw_weights

_MOST_BATCHED_TOKENS = 128  # The faster kind of experts copies their weights for every token.


class Transformers(Engine):
    def __init__(self, setup: Setup) -> None:
        config = transformers.AutoConfig.from_pretrained(setup.folder)
        with torch.device("cuda"):
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        draw_weights(self._model)

    def describe(self) -> str:
        return f"transformers {transformers.__version__}"

    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        settings = {"do_sample": True, "top_k": 0, **sampling} if sampling["temperature"] else {"do_sample": False}
        tokens = torch.tensor(prompts, device="cuda")
        model = self._model
        model.set_experts_implementation("batched_mm" if tokens.numel() <= _MOST_BATCHED_TOKENS else "grouped_mm")
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new_tokens, **settings)
        return tokens[:, -new_tokens:].tolist()


if __name__ == "__main__":
    obey(Transformers)
