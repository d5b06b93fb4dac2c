"""Print vLLM's drafts for one small model, as a line of tests/data/drafts-vllm.jsonl.

    python -m tests.support.peer_drafters FOLDER
    VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_USE_V2_MODEL_RUNNER=0 python benchmarks/peers/vllm_drafts.py FOLDER/CASE

Each row has a context, the drafts that follow it, and the gap between the two largest logits of each draft. The case
glm_moe_dsa needs `--dtype bfloat16`.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer

_PROMPTS = 16
_ENGINE = {
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "max_model_len": 128,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.02,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", default="float16")
    args = parser.parse_args()
    drafter = json.loads((args.folder / "speculative_config.json").read_bytes())
    if "model" in drafter:
        drafter["model"] = str(args.folder / drafter["model"])
    is_recurrent = "qwen3" in args.folder.name
    extra: dict[str, Any] = {"gdn_prefill_backend": "triton"} if is_recurrent else {}
    if "qwen3_5" in args.folder.name:
        extra["language_model_only"] = True
    drafted: list[tuple[int, float]] = []

    def note_and_sample(proposer: Any, hidden: Any) -> Any:
        logits, tokens = proposer.model.compute_logits(hidden).float().topk(2)
        drafted.extend(zip(tokens[:, 0].tolist(), (logits[:, 0] - logits[:, 1]).tolist(), strict=True))
        return tokens[:, 0].contiguous()

    llm = vllm.LLM(str(args.folder), speculative_config=drafter, dtype=args.dtype, **_ENGINE, **extra)
    SpecDecodeBaseProposer._greedy_sample = note_and_sample
    rng = random.Random(0)
    params = vllm.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, detokenize=False)
    rows = []
    for index in range(_PROMPTS):
        prompt = [rng.randrange(256) for _ in range(1 + index * index // 8)]
        if is_recurrent and len(prompt) == 1:
            continue  # vLLM takes it for a decode, and goes on from the last request's state.
        drafted.clear()
        [result] = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        tokens, gaps = zip(*drafted[: drafter["num_speculative_tokens"]], strict=True)
        rows.append([[*prompt, result.outputs[0].token_ids[0]], tokens, [round(gap, 3) for gap in gaps]])
    record = {"case": args.folder.name, "vllm": vllm.__version__, "dtype": args.dtype, "rows": rows}
    print(json.dumps(record, separators=(",", ":")))


if __name__ == "__main__":
    main()
