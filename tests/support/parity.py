"""These compare the logits that the engine samples from with transformers', or for Kimi-K3 with mlx-lm's."""

import json
import random
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from snugllm import SamplingParams
from snugllm.spec.messages import Abort, Job
from snugllm.spec.sampling import Sampling
from tests.support.kimi_k3 import mlx_logits
from tests.support.newest import model_class

# In bfloat16, a few tokens in a hundred choose another expert than in float32, and those make most of the error.
# So comparing two such errors takes hundreds of tokens.
MANY_PROMPTS = [1, 2, 17, 75, *range(20, 36)]

DEVICES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda", "gpu_memory": "8GiB"}, id="gpu", marks=pytest.mark.gpu),
]

_UNUSED_IDS = 10**9  # `LLM` numbers its own requests from 0.


def random_prompts(lengths, vocab_size, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def generate(llm, prompts, params):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [result.outputs[0].token_ids for result in results]


def generate_beside_failure(llm, failing_prompt, prompts, params):
    """Return the answers to prompts that share their steps with one whose logits are not finite.

    `LLM` would raise that one's error in place of any answer, so the jobs go straight to its engine.
    """
    temperature = 1.0 if params.temperature is None else params.temperature
    sampling = Sampling(temperature=temperature, logit_bias=params.logit_bias)
    answers = {}
    for request_id, prompt in enumerate([failing_prompt, *prompts], start=_UNUSED_IDS):
        llm.engine.submit(Job(request_id=request_id, prompt=prompt, max_tokens=params.max_tokens, sampling=sampling))
        answers[request_id] = []
    endings = {}
    while not llm.engine.idle:
        for update in llm.engine.step():
            answers[update.request_id].append(update.token)
            if update.finish_reason:
                endings[update.request_id] = update.finish_reason
    assert endings[_UNUSED_IDS] == "error"
    return list(answers.values())[1:]


def generate_with_logits(llm, prompts, new_tokens):
    """Return each prompt's answer, and one row of logits for each token of each answer."""
    rows = defaultdict(list)
    # Drawn tokens, unlike a random model's greedy ones, do not fall into a loop. Answers end at different steps.
    params = [SamplingParams(seed=i, max_tokens=new_tokens + i, ignore_eos=True) for i in range(len(prompts))]
    with llm.watch_logits(lambda request_id, position, logits: rows[request_id].append(logits)):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    outputs = [result.outputs[0] for result in results]
    logits = torch.stack([row for output in outputs for row in rows[output.request_id]])
    return [output.token_ids for output in outputs], logits


def exercise(llm, lengths, new_tokens):
    """Return the prompts, answers and logits of fresh prompts, and then of ones that go on from a cached prefix."""
    vocab_size = llm.plan.model.vocab_size
    fresh = random_prompts(lengths, vocab_size)
    longest = max(fresh, key=len)
    # On the cache: a single new token, a few, and many.
    cut = len(longest) // 16 * 16
    cached = [longest[:cut] + tail for tail in random_prompts([1, 3, 70], vocab_size, seed=1)]
    fresh_answers, fresh_logits = generate_with_logits(llm, fresh, new_tokens)
    cached_answers, cached_logits = generate_with_logits(llm, cached, new_tokens)
    assert llm.counters.cached_tokens == 3 * cut > 0
    return fresh + cached, fresh_answers + cached_answers, torch.cat([fresh_logits, cached_logits])


def serve_random_traffic(llm, rng):
    """Return the prompts, answers and logits of requests that share prefixes, of which some are cancelled."""
    rows = defaultdict(dict)
    llm.engine.runner.on_logits = lambda request_id, position, logits: rows[request_id].update({position: logits})
    stems = random_prompts([70, 70], vocab_size=200)
    prompts = []
    answers = defaultdict(list)
    while len(prompts) < 16 or not llm.engine.idle:
        if len(prompts) < 16 and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.choice([0, 35, 50, 70])] + rng.choices(range(200), k=rng.randint(1, 20))
            llm.engine.submit(Job(len(prompts), prompt, rng.randint(1, 24), Sampling(seed=len(prompts))))
            prompts.append(prompt)
        if prompts and rng.random() < 0.15:
            llm.engine.submit(Abort(rng.randrange(len(prompts))))
        for update in llm.engine.step():
            answers[update.request_id].append(update.token)
    logits = [rows[each][len(prompts[each]) + index] for each in answers for index in range(len(answers[each]))]
    return [prompts[each] for each in answers], list(answers.values()), torch.stack(logits)


def assert_evicted_prompts_return(llm, folder):
    """Three prompts take turns in a pool that holds one. Each then goes on from its first four pages."""
    first = random_prompts([75] * 3, vocab_size=50)
    prompts = [*first, *([*prompt, 7] for prompt in first)]
    runs = [generate_with_logits(llm, [prompt], new_tokens=3) for prompt in prompts]
    assert llm.counters.cached_tokens == 3 * 64
    answers = [answer for (answer,), _ in runs]
    assert_matches(folder, "float32", prompts, answers, torch.cat([logits for _, logits in runs]))


@torch.no_grad()
def reference_logits(folder, dtype, prompts, answers, device="cpu"):
    model_type = json.loads(Path(folder, "config.json").read_bytes())["model_type"]
    if model_type in ("kimi_k3", "kimi_k31"):
        return mlx_logits(folder, dtype, prompts, answers)
    model = model_class(model_type).from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device)
    if model.config.model_type in ("glm4_moe_lite", "glm_moe_dsa"):  # transformers has DeepSeek's epsilon here.
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
    if model.config.model_type == "deepseek_v4":  # In transformers 5.17, its float32 norms change their input's type.
        for name, module in model.named_modules():
            if name.endswith("norm") and hasattr(module, "weight"):
                module.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
    if model.config.model_type == "gpt_oss":  # transformers 5.17 clamps at 7, whatever the config says.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer[:-1]], device=device)
        rows.append(model(tokens, logits_to_keep=len(answer)).logits[0].float().cpu())
    return torch.cat(rows)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_matches(folder, dtype, prompts, answers, logits, device="cpu"):
    """float32 is within 1e-4 in every row. A 16-bit type errs at most twice as much as transformers does in it."""
    exact = reference_logits(folder, torch.float32, prompts, answers, device)
    if dtype == "float32":
        assert max(map(relative_error, logits, exact)) < 1e-4
    else:
        ours = relative_error(logits, exact)
        theirs = relative_error(reference_logits(folder, getattr(torch, dtype), prompts, answers, device), exact)
        print(f"{dtype} error: Snug {ours:.4f}, transformers {theirs:.4f}")
        assert ours <= 2 * theirs
