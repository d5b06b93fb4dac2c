"""This is vLLM's `LLM`, with its compiled kernels, `torch.compile` and CUDA graphs."""

import json
from pathlib import Path

import vllm
from engine import MOST_REQUESTS, Sampling, Setup, SteppedEngine, Tokens, obey
from mix import Request
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind

from peers.weights import draw_weights

SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,  # Fresh prompts would only pay for it.
    "max_num_seqs": MOST_REQUESTS,
    "max_num_batched_tokens": 16384,  # This is its default on a large GPU.
    "kv_cache_memory_bytes": 12 * 2**30,  # which is as many of Qwen3-30B's tokens as Snug gets
    "gpu_memory_utilization": 0.85,
}
_BY_FAMILY = {
    # Its other kernels for prompts need FlashInfer. It keeps its states in the KV cache's memory.
    "qwen3_5_moe": {"language_model_only": True, "gdn_prefill_backend": "triton", "kv_cache_memory_bytes": 24 * 2**30},
}

# Its own random weights are within 0.001, norms too, and leave integers undrawn.
DummyModelLoader.load_weights = lambda _loader, model, _config: draw_weights(model)


def _graph_sizes(setup: Setup, family: str) -> list[int]:
    """Return those of its default graphs that the timed steps replay. It starts sooner without the others."""
    largest = 1024 if family == "gpt_oss" else 512
    defaults = [1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)]
    if setup.has_mix:
        return defaults
    steps = [size for size in (*setup.batches, *setup.prompts) if size <= largest]
    return sorted({1, *(min(graph for graph in defaults if graph >= size) for size in steps)})


def _params(new_tokens: int, sampling: Sampling) -> vllm.SamplingParams:
    return vllm.SamplingParams(
        max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **sampling
    )


class Vllm(SteppedEngine):
    def __init__(self, setup: Setup) -> None:
        family = json.loads(Path(setup.folder, "config.json").read_bytes())["model_type"]
        graphs = {"cudagraph_capture_sizes": _graph_sizes(setup, family)}
        sizes = {"max_model_len": setup.longest, "compilation_config": graphs}
        self._llm = vllm.LLM(setup.folder, **SETTINGS | _BY_FAMILY.get(family, {}) | sizes | dict(setup.options))

    def describe(self) -> str:
        return f"vLLM {vllm.__version__}"

    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(inputs, _params(new_tokens, sampling), use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    def submit(self, number: int, request: Request, sampling: Sampling) -> None:
        prompt = {"prompt_token_ids": request.prompt}
        self._llm.llm_engine.add_request(f"mix-{number}", prompt, _params(request.new_tokens, sampling))

    def step(self) -> int:
        return sum(output.finished for output in self._llm.llm_engine.step())


if __name__ == "__main__":
    obey(Vllm)
