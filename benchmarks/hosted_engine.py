"""This is Snug with all its experts in RAM, as hand_off.py runs it. It suits any released commit."""

from engine import Engine, Sampling, Setup, Tokens, obey

from snugllm import LLM, SamplingParams


class Hosted(Engine):
    def __init__(self, setup: Setup) -> None:
        limits = {"kv_cache_tokens": setup.longest, "max_num_seqs": 1, "max_num_batched_tokens": 16}
        self._llm = LLM(setup.folder, load_format="dummy", skip_tokenizer_init=True, gpu_experts=0, **limits)

    def describe(self) -> str:
        plan = self._llm.plan
        return f"{plan.limits} at {plan.speeds}"

    def generate(self, prompts: Tokens, new_tokens: int, sampling: Sampling) -> Tokens:
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)
        results = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        return [result.outputs[0].token_ids for result in results]

    def probed_bandwidth(self) -> float:
        """Return the bytes a second at which the planner saw the CPU read experts."""
        return self._llm.plan.speeds.ram

    def token_bytes(self) -> int:
        """Return the bytes of RAM that one token reads."""
        return self._llm.plan.reads.host


if __name__ == "__main__":
    obey(Hosted)
