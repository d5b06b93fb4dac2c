"""Comparing the logits that the engine samples from with transformers'."""

import random

import torch
from transformers import AutoModelForCausalLM

from snugllm import SamplingParams

# In bfloat16, a few tokens in a hundred choose another expert than in float32, and those make most of the error.
# So comparing two such errors takes hundreds of tokens.
MANY_PROMPTS = [1, 2, 17, 75, *range(20, 36)]


def random_prompts(lengths, vocab_size, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def generate(llm, prompts, params):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [result.outputs[0].token_ids for result in results]


def generate_beside_failure(llm, failing_prompt, prompts, params):
    """The answers to prompts that share their steps with one whose logits are not finite."""
    (failing,) = llm._frontend.start(failing_prompt, params)
    llm._open[failing.job.request_id] = failing
    llm.engine.submit(failing.job)
    answers = generate(llm, prompts, params)
    while not failing.finish_reason:
        llm._step(failing)
    assert failing.finish_reason == "error"
    return answers


def generate_with_logits(llm, prompts, new_tokens):
    """Each prompt's answer, and one row of logits for each token of each answer."""
    runner, rows = llm.engine.runner, {}
    launch = runner.launch

    def recording(step):
        wait = launch(step)
        if llm.plan.gpu:
            torch.cuda.synchronize()
        for span, logits in zip(step.spans, runner.program.logits, strict=False):
            if span.samples:
                rows[span.request_id, span.end] = logits.to("cpu", copy=True)
        return wait

    runner.launch = recording
    # Drawn tokens, unlike a random model's greedy ones, do not fall into a loop. Answers end at different steps.
    params = [SamplingParams(seed=i, max_tokens=new_tokens + i, ignore_eos=True) for i in range(len(prompts))]
    answers = generate(llm, prompts, params)
    del runner.launch
    return answers, torch.stack([rows[key] for key in sorted(rows)])


def exercise(llm, lengths, new_tokens):
    """Prompts, answers and logits of fresh prompts, and then of ones that go on from a cached prefix."""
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


@torch.no_grad()
def reference_logits(folder, dtype, prompts, answers, device="cpu"):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device)
    if model.config.model_type == "glm4_moe_lite":  # transformers gives these norms DeepSeek's epsilon, not GLM's.
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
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
